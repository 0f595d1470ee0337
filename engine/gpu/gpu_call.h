// One call's batch on the device, and the steps that need no lock of the pipeline.
#ifndef EMBERTIER_ENGINE_GPU_GPU_CALL_H_
#define EMBERTIER_ENGINE_GPU_GPU_CALL_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "embertier/table.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier {

struct GpuCall {
  // Bags in device memory.
  struct Pooling {
    const int64_t* offsets = nullptr;
    float* scales = nullptr;
    uint32_t* bag_of = nullptr;
  };

  Pooling ScaleBags(const Bags& bags, Placement placement);
  // Gives the error that the same offsets would get in host memory.
  absl::Status ExplainOffsets() const;
  // Lets only the first `granted` new keys of the batch through.
  absl::Status CreateOnly(uint64_t granted);
  // Attaches a write's mask to its failure.
  absl::Status Failed(const absl::Status& status) const;

  gpu::Batch batch;
  gpu::Touch touch;
  std::span<const uint8_t> skip = {};
  std::span<const int64_t> device_offsets = {};
  std::vector<uint8_t> refused = {};  // Empty unless the table is full. Includes `skip`.
  bool applied = false;  // Set by a write that ran after the host had counted its new keys.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_CALL_H_
