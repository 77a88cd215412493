#include "base/validation/call_memory.hpp"

#include "base/failure.hpp"
#include "base/validation/overlap.hpp"

namespace attentile {
namespace {

AddressRange checked_address_range(const Argument& argument) {
  if (argument.empty()) return {};
  if (argument.address() == 0) {
    fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(),
         " and null data; expected a pointer");
  }
  const AddressRange range = address_range(argument);
  if (range.end < range.begin) {
    fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(), " and strides ",
         argument.strides(), " at address ", argument.view().data,
         "; expected it to stay within the address space");
  }
  return range;
}

void require_apart(const Argument& written, const Argument& other) {
  if (!overlap(written, other)) return;
  fail(Fault::invalid_argument, written.name(), " (at ", written.view().data, ") overlaps ",
       other.name(), " (at ", other.view().data, "); what a call writes needs memory of its own");
}

}  // namespace

Argument CallMemory::take(const char* name, const attentile_tensor* view, Access access) {
  const Argument argument(name, view);
  if (!argument.present()) return {name, nullptr};  // its other fields may hold anything
  check_view(argument);
  if (count_ > 0) require_device_of(argument, first());
  return add(argument, access);
}

Argument CallMemory::take_required(const char* name, const attentile_tensor* view, Access access) {
  require_present({name, view});
  return take(name, view, access);
}

Argument CallMemory::add(const Argument& argument, Access access) {
  if (access == Access::write && !argument.empty() && overlaps_itself(argument)) {
    fail(Fault::invalid_argument, argument.name(), " has shape ", argument.shape(), " and strides ",
         argument.strides(), ", so it overlaps itself; each element of a result needs its own ",
         "address");
  }
  return (entries_.at(count_++) = {argument.name(), access, argument.view()}).argument();
}

void CallMemory::check_addresses(void* workspace, int64_t workspace_bytes) const {
  std::array<AddressRange, kCapacity> ranges;
  for (size_t i = 0; i < count_; ++i) ranges[i] = checked_address_range(entries_[i].argument());

  for (size_t i = 0; i < count_; ++i) {
    if (entries_[i].access != Access::write) continue;
    for (size_t j = 0; j < count_; ++j) {
      if (i == j || !ranges[i].intersects(ranges[j])) continue;
      require_apart(entries_[i].argument(), entries_[j].argument());
    }
  }

  if (workspace == nullptr || workspace_bytes == 0) return;
  attentile_tensor view{};
  view.data = workspace;
  view.dtype = ATTENTILE_BOOL;
  view.rank = 1;
  view.shape[0] = workspace_bytes;
  view.strides[0] = 1;
  const Argument scratch("the workspace", &view);
  const AddressRange scratch_range = checked_address_range(scratch);
  for (size_t i = 0; i < count_; ++i) {
    if (scratch_range.intersects(ranges[i])) require_apart(scratch, entries_[i].argument());
  }
}

}  // namespace attentile
