// The parts of the C ABI that belong to no operation.
#include "attentile/attentile.h"
#include "base/api/boundary.hpp"
#include "base/api/target.hpp"

namespace api = attentile::api;

const char* attentile_last_error() { return api::last_error(); }

const char* attentile_version() { return ATTENTILE_VERSION; }

attentile_status attentile_info(const char** text) {
  return api::guarded("info", [&] {
    api::require_destination(text, "text");
    *text = api::keep_text("version: " ATTENTILE_VERSION "\n" + api::describe_machine());
  });
}
