// One call's batch on the device, and the steps that need no lock of the pipeline.
#ifndef EMBERTIER_ENGINE_GPU_GPU_CALL_H_
#define EMBERTIER_ENGINE_GPU_GPU_CALL_H_

#include <cstdint>
#include <span>
#include <utility>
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

  // While it lives the call has room in the home for all its keys, if there is that much. So new
  // keys cost no second wait. It must not outlive the table's lock, as others may wait for it.
  class Loan {
   public:
    explicit Loan(GpuCall& call);
    ~Loan();
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

   private:
    GpuCall& call_;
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
  // For bad offsets, gives the error that they would get in host memory.
  absl::StatusOr<gpu::Counters> ReadCounters();

  // These go by the last ReadCounters.

  // Without a Loan: adds the new keys to their tables' counts, and skips those of a full table.
  absl::Status CountNewKeys();
  // Takes that back.
  void UncountNewKeys();
  // The write has run.
  void NoteApplied();

  // Adds to `status` that a table was full, and attaches a write's mask to a failure.
  absl::Status Outcome(absl::Status status) const;

  gpu::Batch batch;
  const gpu::Touch touch;
  bool sets_weights = false;  // Of every key, whatever they were.
  bool applied = false;

 private:
  // Whether the parts' floats are copied through pinned memory.
  bool packed() const { return batch.many() != nullptr && !request_.placement.on_device; }
  size_t PackedFloats() const;
  // Calls copy(index in the caller's array, index in the packed one, floats) for each stretch.
  template <typename Copy>
  void ForFloats(Copy copy) const;
  absl::Status CreateOnlyGranted();

  const Batch& request_;
  std::vector<uint8_t> skip_;  // By position, or empty.
  // Each of the call's tables once, and the new keys that were counted for it.
  absl::InlinedVector<std::pair<TableState*, uint64_t>, 1> granted_;
  const int64_t* starts_ = nullptr;  // Of an uncut batch's parts; pinned.
  const TableState* full_ = nullptr;
  std::vector<uint8_t> refused_;  // Empty unless a table is full. Includes `skip_`.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_CALL_H_
