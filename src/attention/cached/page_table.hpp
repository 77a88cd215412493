// A paged cache, as the Hopper forward kernel takes it.
#pragma once

#include <cstdint>

#include "base/divisor.hpp"
#include "base/strided.hpp"

namespace attentile {

struct PageTable {
  static constexpr int kLeastPageRows = 16;
  // Tiles of keys start at multiples of this.
  static constexpr int kAlignment = 64;

  Strided<const int32_t> pages;  // absent for a contiguous tensor
  int width = 0;                 // the pages of one sequence
  int64_t pool = 0;              // and of all
  Divisor page_size;             // a multiple of kLeastPageRows

  ATTENTILE_HOST_DEVICE bool present() const { return pages.present(); }

  // The most rows that are sure to lie in one page: a power of two.
  ATTENTILE_HOST_DEVICE int box_rows(int tile_rows) const {
    const int sizes = page_size.value() | tile_rows | kAlignment;
    return sizes & -sizes;
  }
};

}  // namespace attentile
