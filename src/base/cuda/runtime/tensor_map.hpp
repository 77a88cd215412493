// Hands a tensor's description to the driver, which encodes it for the copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "base/cuda/runtime/check.hpp"
#include "base/row_map.hpp"

namespace attentile::cuda {

inline CUtensorMap encode_tensor_map(void* data, const RowMap& rows) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr uint32_t kEveryElement[RowMap::kRank] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, RowMap::kRank, data, rows.sizes, rows.stride_bytes,
      rows.box, kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(Fault::device_error, "the CUDA driver refused a tensor map, with error ", status);
  }
  return map;
}

}  // namespace attentile::cuda
