#include "base/validation/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

namespace attentile {
namespace {

// Stands for step * x, where x is any whole number from 0 to limit.
struct Term {
  int64_t step;
  int64_t limit;
};

// A sum of terms, kept in order of falling step.
class BoundedSum {
 public:
  void add(Term term) {
    if (term.step == 0 || term.limit == 0) return;
    size_t place = count_++;
    for (; place > 0 && terms_[place - 1].step < term.step; --place) {
      terms_[place] = terms_[place - 1];
    }
    terms_[place] = term;
  }

  // One term for each axis, in bytes. Its values are the elements' distances from either end.
  void add_axes(const Argument& argument) {
    for (int axis = 0; axis < argument.rank(); ++axis) {
      add({.step = std::abs(argument.stride_from_end(axis)) * size_of(argument.type()),
           .limit = argument.size_from_end(axis) - 1});
    }
  }

  std::span<const Term> terms() const { return {terms_.data(), count_}; }

  // Whether the sum takes any value from target - slack to target.
  bool reaches(int64_t target, int64_t slack) {
    fuse_terms();
    reach_[count_] = 0;
    divisor_[count_] = 0;
    for (size_t i = count_; i-- > 0;) {
      reach_[i] = reach_[i + 1] + terms_[i].step * terms_[i].limit;
      divisor_[i] = std::gcd(divisor_[i + 1], terms_[i].step);
    }
    return search(0, target, slack);
  }

 private:
  static constexpr size_t kCapacity = size_t{2} * ATTENTILE_MAX_RANK;

  // A term whose step is a multiple of a smaller one's, which leaves no gap between two of those
  // steps, only extends the smaller one's range. This reduces most views to two or three terms.
  void fuse_terms() {
    size_t kept = 0;
    for (size_t i = 0; i < count_; ++i) {
      const Term large = terms_[i];
      Term* const end = terms_.data() + count_;
      Term* const small = std::find_if(terms_.data() + i + 1, end, [&](Term term) {
        return large.step <= term.step * (term.limit + 1) && large.step % term.step == 0;
      });
      if (small == end) {
        terms_[kept++] = large;
      } else {
        small->limit += large.step / small->step * large.limit;
      }
    }
    count_ = kept;
  }

  bool search(size_t first, int64_t target, int64_t slack) {
    if (target < 0 || target - slack > reach_[first]) return false;
    if (first == count_) return true;
    if (target % divisor_[first] > slack) return false;
    const Term term = terms_[first];
    for (int64_t x = std::min(term.limit, target / term.step); x >= 0 && budget_-- > 0; --x) {
      const int64_t rest = target - term.step * x;
      if (rest - slack > reach_[first + 1]) break;
      if (search(first + 1, rest, slack)) return true;
    }
    return false;
  }

  size_t count_ = 0;
  int64_t budget_ = 1 << 16;
  std::array<Term, kCapacity> terms_{};
  // The largest value, and the greatest common divisor of the steps, of the terms from each on.
  std::array<int64_t, kCapacity + 1> reach_{};
  std::array<int64_t, kCapacity + 1> divisor_{};
};

// Whether one or more steps along the first axis can be undone by steps, either way, along the
// rest.
bool first_axis_collides(std::span<const Term> axes) {
  const Term first = axes.front();
  int64_t reach_of_rest = 0;
  for (const Term axis : axes.subspan(1)) reach_of_rest += axis.step * axis.limit;
  if (reach_of_rest < first.step) return false;

  // Each index difference is shifted so that it starts at 0.
  BoundedSum difference;
  difference.add({.step = first.step, .limit = first.limit - 1});
  for (const Term axis : axes.subspan(1)) {
    difference.add({.step = axis.step, .limit = 2 * axis.limit});
  }
  return difference.reaches(reach_of_rest - first.step, 0);
}

}  // namespace

AddressRange address_range(const Argument& argument) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int axis = 0; axis < argument.rank(); ++axis) {
    const int64_t reach = argument.stride_from_end(axis) * (argument.size_from_end(axis) - 1);
    (reach < 0 ? lowest : highest) += reach;
  }
  const int64_t element_bytes = size_of(argument.type());
  return {.begin = argument.address() + static_cast<uintptr_t>(lowest * element_bytes),
          .end = argument.address() + static_cast<uintptr_t>((highest + 1) * element_bytes)};
}

bool overlaps_itself(const Argument& argument) {
  for (int axis = 0; axis < argument.rank(); ++axis) {
    if (argument.size_from_end(axis) > 1 && argument.stride_from_end(axis) == 0) return true;
  }
  BoundedSum offsets;
  offsets.add_axes(argument);
  for (auto axes = offsets.terms(); axes.size() > 1; axes = axes.subspan(1)) {
    if (first_axis_collides(axes)) return true;
  }
  return false;
}

bool overlap(const Argument& a, const Argument& b) {
  const AddressRange range_of_a = address_range(a);
  const AddressRange range_of_b = address_range(b);
  if (!range_of_a.intersects(range_of_b)) return false;

  // Walk up from a's first byte and down from b's last. They meet if the two distances, and the
  // positions within the two elements, add up to the gap between those bytes.
  BoundedSum distances;
  distances.add_axes(a);
  distances.add_axes(b);
  const auto gap = static_cast<int64_t>(range_of_b.end - 1 - range_of_a.begin);
  return distances.reaches(gap, size_of(a.type()) + size_of(b.type()) - 2);
}

}  // namespace attentile
