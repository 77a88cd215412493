// The one exception that the library throws inside itself. The API turns it into a status.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace attentile {

// Numbered as attentile_status.
enum class Fault : int32_t {
  invalid_argument = 1,
  invalid_type,
  unsupported,
  workspace_too_small,
  out_of_memory,
  device_error,
  internal_error
};

class Failure : public std::runtime_error {
 public:
  Failure(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <typename... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // or it would cut the text short if memory ran out
  (text << ... << parts);
  return text.str();
}

// The API puts the operation's name in front of the message.
template <typename... Parts>
[[noreturn]] void fail(Fault fault, const Parts&... parts) {
  throw Failure(fault, concatenate(parts...));
}

}  // namespace attentile
