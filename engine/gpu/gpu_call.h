// One call's batch on the device, and the steps that need no lock of the pipeline.
#ifndef EMBERTIER_ENGINE_GPU_GPU_CALL_H_
#define EMBERTIER_ENGINE_GPU_GPU_CALL_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "engine/pipeline.h"
#include "tiers/gpu/batch.h"

namespace embertier {

// A call of one feature uses the caller's arrays as they are. Otherwise the batch has the parts of
// this size class, end to end, and only their pieces of an array in host memory cross the link.
class GpuCall {
 public:
  // Bags in device memory.
  struct Pooling {
    const int64_t* offsets = nullptr;
    float* scales = nullptr;
    uint32_t* bag_of = nullptr;
    size_t bags = 0;
  };

  // `features` is by table number. `request` outlives the call.
  GpuCall(gpu::HashTier& tier, gpu::Workspace& work, std::span<const gpu::Feature> features,
          const Batch& request, gpu::Touch touch, uint8_t* found = nullptr);

  // The call's rows, gradients or pooled rows, as its features address them.
  const float* Input(std::span<const float> array, const char* name);
  float* Output(std::span<float> array, const char* name);
  // Waits for the call's work, and gives the caller what it wrote to `output`.
  absl::Status Deliver(std::span<float> array, const float* output);

  // `marks` is in host memory, over the caller's keys.
  void Skip(std::span<const uint8_t> marks);
  Pooling ScaleBags();
  // Gives the error that the same offsets would get in host memory.
  absl::Status ExplainOffsets() const;

  // These go by the batch's last ReadCounters.

  // Adds the new keys to their tables' counts, and skips those of a table that is full.
  absl::Status CountNewKeys();
  // Takes that back.
  void UncountNewKeys();
  void CountNonfinite();

  // Adds to `status` that a table was full, and attaches a write's mask to a failure.
  absl::Status Outcome(absl::Status status) const;

  gpu::Batch batch;
  const gpu::Touch touch;
  bool applied = false;  // Set by a write that ran after the host had counted its new keys.

 private:
  // Whether the parts' floats are copied through pinned memory.
  bool packed() const { return batch.many() != nullptr && !request_.placement.on_device; }
  size_t PackedFloats() const;
  // Calls copy(index in the caller's array, index in the packed one, floats) for each stretch.
  template <typename Copy>
  void ForFloats(Copy copy) const;
  absl::Status CreateOnlyGranted();

  const Batch& request_;
  std::vector<uint8_t> skip_;                 // By position, or empty.
  absl::InlinedVector<uint64_t, 1> granted_;  // New keys, by part.
  const TableState* full_ = nullptr;
  std::vector<uint8_t> refused_;  // Empty unless a table is full. Includes `skip_`.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_CALL_H_
