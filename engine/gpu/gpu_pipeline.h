// The GPU tier as the top of a table or a collection.
#ifndef EMBERTIER_ENGINE_GPU_GPU_PIPELINE_H_
#define EMBERTIER_ENGINE_GPU_GPU_PIPELINE_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/timing.h"
#include "embertier/config.h"
#include "embertier/stats.h"
#include "engine/cache_stack.h"
#include "engine/pipeline.h"
#include "engine/table_state.h"

namespace embertier {

// One size class of the GPU tier, and all below it.
class GpuTiers : public CacheStack, public Pipeline {};

// Where the time of calls and prefetches has gone, in the order of a batch with misses.
struct GpuPhases {
  TotalTime probe;  // For a batch of hits, this is all.
  TotalTime claim;
  TotalTime earlier_write_backs;
  TotalTime gather;
  TotalTime upload;      // What is left of it after the gather.
  TotalTime install;     // With the call's own kernels.
  TotalTime write_back;  // Mostly in the background.
};

// The device, and its budget, which the size classes share.
class GpuBudget {
 public:
  virtual ~GpuBudget() = default;

  virtual GpuTiers& size_class(size_t number) = 0;
  // Every `stride`th of `offsets`, which are in device memory, from the first on.
  // InvalidArgument if any of them falls, so that no size class has to find that out late.
  virtual absl::StatusOr<std::vector<int64_t>> ReadOffsets(std::span<const int64_t> offsets,
                                                           size_t stride, Placement placement) = 0;
  virtual absl::StatusOr<std::vector<Key>> ReadKeys(std::span<const Key> keys,
                                                    Placement placement) = 0;
  // Points a batch in device memory to a copy of its keys, which lasts as long as the result. The
  // caller's stream waits for the copy, and the caller does not.
  virtual absl::StatusOr<std::shared_ptr<void>> CopyKeys(Batch& batch) = 0;
  virtual TierStats Describe() = 0;
  virtual const GpuPhases& phases() const = 0;
};

// `config.gpu` is set. `lower` has each size class, and the referents outlive the result.
// Unavailable if there is no usable GPU: no driver, no such device or too little memory on it.
absl::StatusOr<std::unique_ptr<GpuBudget>> OpenGpu(const Config& config, Tables tables,
                                                   std::span<LowerTiers* const> lower,
                                                   Stalls& stalls);

// `row_bytes` has each size class's, rising, and `tables` counts those of all. Touches no device.
absl::StatusOr<Footprint::Tier> GpuFootprint(const GpuConfig& config,
                                             std::span<const size_t> row_bytes, size_t tables);

// Names the device, or gives Unavailable.
absl::StatusOr<std::string> ProbeGpu(const GpuConfig& config);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_PIPELINE_H_
