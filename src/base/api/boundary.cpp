#include "base/api/boundary.hpp"

#include <array>
#include <cstdio>
#include <new>
#include <utility>

#include "base/element_type.hpp"
#include "base/failure.hpp"

namespace attentile::api {
namespace {

// The internal enumerations are cast to and from the ABI's.
static_assert(static_cast<int>(Fault::invalid_argument) == ATTENTILE_INVALID_ARGUMENT &&
              static_cast<int>(Fault::internal_error) == ATTENTILE_INTERNAL_ERROR);
static_assert(static_cast<int>(ElementType::absent) == ATTENTILE_ABSENT &&
              static_cast<int>(ElementType::int64) == ATTENTILE_INT64);

// Of a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> error_text{};
thread_local std::string kept_text;

attentile_status record(const char* operation, Fault fault, const char* message) {
  static_cast<void>(
      std::snprintf(error_text.data(), error_text.size(), "%s: %s", operation, message));
  return static_cast<attentile_status>(fault);
}

}  // namespace

attentile_status record_current_exception(const char* operation) noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return record(operation, failure.fault(), failure.what());
  } catch (const std::bad_alloc&) {
    return record(operation, Fault::out_of_memory, "out of host memory");
  } catch (const std::exception& exception) {
    return record(operation, Fault::internal_error, exception.what());
  } catch (...) {
    return record(operation, Fault::internal_error, "an exception of unknown type");
  }
}

const char* last_error() noexcept { return error_text.data(); }

void require_destination(const void* pointer, const char* name) {
  if (pointer != nullptr) return;
  fail(Fault::invalid_argument, name, " is null; expected a place for the answer");
}

const char* keep_text(std::string text) {
  kept_text = std::move(text);
  return kept_text.c_str();
}

}  // namespace attentile::api
