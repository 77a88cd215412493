// The tensors of a product, as the copy engine sees them.
#pragma once

#include <optional>

#include "base/row_map.hpp"
#include "products/product.hpp"

namespace attentile::products {

struct BoxMaps {
  std::optional<RowMap> left;  // nothing if threads must copy it
  RowMap right;
  std::optional<RowMap> result;  // nothing if threads must write it
  // The product's axes, with coordinates in the maps in place of strides: the head in the low 32
  // bits, and the item above them.
  StackAxes items;
  StackAxes summands;
};

// A tensor has no map if it does not lie in vectors, has a negative stride, repeats a row, or has
// more than two stacking axes after all that can be merged are. Nothing if the right factor has
// none.
std::optional<BoxMaps> map_tensors(const Product& product);

}  // namespace attentile::products
