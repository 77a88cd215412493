#include "base/staging.hpp"

#include <algorithm>
#include <cstdlib>

namespace attentile {
namespace {

int64_t vector_width(ElementType type) { return kVectorBytes / larger<int64_t>(size_of(type), 1); }

bool sums(const Layout& layout, const MatrixShape& shape) {
  for (int axis = 0; axis < shape.batch.axes; ++axis) {
    if (shape.batch.sizes[axis] != 1 && layout.batch[axis] == 0) return true;
  }
  return shape.parts_per_head != 1;
}

// Tensor maps hold strides as 40-bit counts of bytes.
const char* stride_obstacle(int64_t stride, ElementType type) {
  if (stride < 0) return "it has a negative stride";
  if (stride >= (int64_t{1} << 40) / kVectorBytes * vector_width(type))
    return "it has a stride of 2^40 bytes or more";
  if (stride * size_of(type) % kVectorBytes != 0) return "a stride is no multiple of 16 bytes";
  return nullptr;
}

const char* obstacle(const Layout& layout, const MatrixShape& shape, Staging::Direction direction) {
  if (direction == Staging::Direction::out && sums(layout, shape)) {
    return "it is a sum of partial results";
  }
  if (shape.whole_vectors && padded_columns(shape.columns, layout.type) != shape.columns) {
    return "its rows are no multiple of 16 bytes long";
  }
  if (layout.column != 1) return "its feature stride is not 1";
  if (layout.alignment < kVectorBytes) return "its address is not aligned to 16 bytes";
  for (const int64_t stride : layout.batch) {
    if (const char* reason = stride_obstacle(stride, layout.type)) return reason;
  }
  if (const char* reason = stride_obstacle(layout.head, layout.type)) return reason;
  return stride_obstacle(layout.row, layout.type);
}

// Packs axes from the innermost outwards.
class Packer {
 public:
  Packer(const Layout& layout, int64_t columns, Staging::Direction direction)
      : direction_(direction), elements_(padded_columns(columns, layout.type)) {
    const int64_t width = vector_width(layout.type);
    copy_.type = layout.type;
    copy_.columns = columns;
    copy_.column_stride = layout.column;
    vectors_ = {elements_ / width, columns > width ? layout.column * width : 0, width};
  }

  // Returns the axis's stride in the stand-in.
  int64_t add(int64_t size, int64_t caller_stride) {
    const bool broadcast = caller_stride == 0;
    if (size == 1 || (broadcast && size != 0 && direction_ == Staging::Direction::in)) return 0;
    const StridedCopy::Axis axis{size, caller_stride, elements_};
    if (broadcast && direction_ == Staging::Direction::out) {
      copy_.summed_axes[copy_.summed_axis_count++] = axis;
    } else {
      copy_.axes[copy_.axis_count++] = axis;
    }
    if (__builtin_mul_overflow(elements_, size, &elements_)) {
      fail(Fault::unsupported, "a copy of one tensor would have more than 2^63 elements");
    }
    return axis.packed_stride;
  }

  int64_t elements() const { return elements_; }

  StridedCopy finish() {
    StridedCopy::Axis* const begin = copy_.axes;
    StridedCopy::Axis* const end = begin + copy_.axis_count++;
    const auto finer = [](const StridedCopy::Axis& a, const StridedCopy::Axis& b) {
      return std::abs(a.caller_stride) < std::abs(b.caller_stride);
    };
    std::stable_sort(begin, end, finer);
    StridedCopy::Axis* const place = std::lower_bound(begin, end, vectors_, finer);
    std::move_backward(place, end, end + 1);
    *place = vectors_;
    copy_.vector_axis = static_cast<int>(place - begin);
    return copy_;
  }

 private:
  Staging::Direction direction_;
  int64_t elements_;
  StridedCopy::Axis vectors_;
  StridedCopy copy_;
};

}  // namespace

int64_t padded_columns(int64_t columns, ElementType type) {
  return round_up(larger<int64_t>(columns, 1), vector_width(type));
}

Staging stage_if_needed(Layout& layout, const MatrixShape& shape, Staging::Direction direction,
                        WorkspaceLayout& workspace) {
  Staging staging;
  if (!layout.present() || shape.heads == 0 || shape.rows == 0) return staging;
  staging.reason = obstacle(layout, shape, direction);
  if (!staging.needed()) return staging;

  Packer packer(layout, shape.columns, direction);
  layout.alignment = kVectorBytes;
  layout.column = 1;
  layout.row = packer.add(shape.rows, layout.row);
  const int64_t part_stride = packer.add(shape.parts_per_head, 0);
  const int64_t head_stride = packer.add(shape.heads, layout.head);
  layout.head = shape.parts_per_head > 1 ? part_stride : head_stride;
  for (int axis = shape.batch.axes - 1; axis >= 0; --axis) {
    layout.batch[axis] = packer.add(shape.batch.sizes[axis], layout.batch[axis]);
  }
  staging.direction = direction;
  staging.offset = workspace.reserve({packer.elements(), size_of(layout.type)});
  staging.copy = packer.finish();
  return staging;
}

Staging stage_zeros(const Layout& layout, const MatrixShape& shape) {
  const auto own_size = [](int64_t size, int64_t stride) { return stride == 0 ? 1 : size; };
  Packer packer(layout, own_size(shape.columns, layout.column), Staging::Direction::out);
  const auto add = [&](int64_t size, int64_t stride) {
    packer.add(own_size(size, stride), stride);
  };
  add(shape.rows, layout.row);
  add(shape.heads, layout.head);
  for (int axis = 0; axis < shape.batch.axes; ++axis)
    add(shape.batch.sizes[axis], layout.batch[axis]);
  packer.add(0, 0);
  return {"it is all zeros", Staging::Direction::out, 0, packer.finish()};
}

}  // namespace attentile
