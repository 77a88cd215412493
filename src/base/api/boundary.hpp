// Where C++ meets the C ABI: exceptions become statuses, and strings get a home.
#pragma once

#include <string>

#include "attentile/attentile.h"

namespace attentile::api {

// Call it in a catch block. Keeps "operation: message" as this thread's last error.
attentile_status record_current_exception(const char* operation) noexcept;

const char* last_error() noexcept;

template <typename Body>
attentile_status guarded(const char* operation, const Body& body) noexcept {
  try {
    body();
    return ATTENTILE_OK;
  } catch (...) {
    return record_current_exception(operation);
  }
}

// For a parameter through which a function returns its answer.
void require_destination(const void* pointer, const char* name);

// Keeps `text` until this thread next keeps one.
const char* keep_text(std::string text);

}  // namespace attentile::api
