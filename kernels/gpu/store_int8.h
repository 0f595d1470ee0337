#ifndef EMBERTIER_KERNELS_GPU_STORE_INT8_H_
#define EMBERTIER_KERNELS_GPU_STORE_INT8_H_

#include <cstddef>
#include <cstdint>

#include "kernels/gpu/tile.h"
#include "kernels/int8.h"

namespace embertier::gpu {

// Stores the row of weight(column), and says whether it fits. One lane does it all, since each code
// depends on the whole row.
template <typename Weight>
EMBERTIER_DEVICE bool StoreInt8(uint32_t dim, std::byte* stored, Weight weight) {
  Int8Range range;
  for (uint32_t c = 0; c < dim; ++c) range.Add(weight(c));
  const Int8Coder coder(range);
  for (uint32_t c = 0; c < dim; ++c) stored[c] = std::byte{coder.Code(weight(c))};
  const Int8Scale scale = coder.scale();
  memcpy(stored + dim, &scale, sizeof(scale));
  return coder.fits();
}

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_STORE_INT8_H_
