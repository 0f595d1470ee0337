// Every kernel, as one value that a device can be given.
#ifndef EMBERTIER_KERNELS_GPU_KERNEL_H_
#define EMBERTIER_KERNELS_GPU_KERNEL_H_

#include <cstdint>
#include <variant>

#include "kernels/gpu/index_kernels.h"
#include "kernels/gpu/move_kernels.h"
#include "kernels/gpu/row_kernels.h"
#include "kernels/gpu/update_kernels.h"

namespace embertier::gpu {

using Kernel =
    std::variant<CollectKeys, CollectBags, PickOffsets, Find, Reserve, Locate, ElectWriters, Vacate,
                 VacateTables, Census, Claim, TakeSlots, Install<OneFeature>, Install<ManyFeatures>,
                 Abandon, ListDirty, CopyOut, CopyFound, Gather<OneFeature>, Gather<ManyFeatures>,
                 Quantize, Assign, CheckBags, ScaleTerms, Pool<OneFeature>, Pool<ManyFeatures>,
                 ListSpans, SumRuns<OneFeature>, SumRuns<ManyFeatures>, Optimize<OneFeature>,
                 Optimize<ManyFeatures>, DenseGather>;

// A stable sort of (key, value) pairs by the low `bits` of the keys.
struct SortJob {
  const uint32_t* keys;
  const uint32_t* values;
  uint32_t* sorted_keys;
  uint32_t* sorted_values;
  uint32_t size;
  int bits;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_KERNEL_H_
