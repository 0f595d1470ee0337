// Takes rows and erases from the GPU tier to the tiers below.
#ifndef EMBERTIER_ENGINE_GPU_GPU_WRITER_H_
#define EMBERTIER_ENGINE_GPU_GPU_WRITER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/workers.h"
#include "engine/cache_stack.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier {

// Writes dirty slots down, and leaves their rows in place. A slot cannot be reused until its copy
// has landed, so a key is never read from below, or written twice, while a write is on its way.
class GpuWriter {
 public:
  // Without `background`, Demand writes on the caller's thread.
  GpuWriter(gpu::HashTier& tier, LowerTiers& lower, bool background);

  // `rows` more wanted a slot. Cleans cold rows in proportion, ahead of the next ones.
  void Demand(uint64_t rows);
  // No write is on its way while this is held. Take it before a TableLock.
  [[nodiscard]] std::unique_lock<std::mutex> Pause() { return std::unique_lock(mutex_); }

  // These two need the pause, as does a change of the tier's capacity.

  // Writes every row that was dirty at the call.
  absl::Status WriteAll();
  // Frees the staging buffers, and then takes those of `budget`. A tier with slots needs them.
  absl::Status Allocate(const gpu::Budget& budget);

  uint64_t errors() const { return errors_.load(); }

 private:
  void PayDebt();
  absl::Status WriteRange(uint32_t first, uint32_t slots, bool only_cold);

  gpu::HashTier& tier_;
  LowerTiers& lower_;
  std::atomic<uint32_t> staging_rows_{0};
  std::atomic<uint64_t> debt_{0};  // Slots to look at.
  std::atomic<uint64_t> errors_{0};

  std::mutex mutex_;  // Guards the staging buffers and the cursor.
  gpu::Memory device_staging_;
  gpu::Memory pinned_staging_;
  uint32_t cursor_ = 0;

  std::optional<Job> job_;  // Last, so that it stops first.
};

// Changes to keys that have no slot: rows that a call kept in scratch, and erases. They go down at
// once. If that fails they stay here, where reads see them, until Drain succeeds. For one thread at
// a time; while it is not empty, no key may get a slot.
class GpuBacklog {
 public:
  GpuBacklog(LowerTiers& lower, size_t row_bytes) : lower_(lower), row_bytes_(row_bytes) {}

  // Takes the memory for a Write of `rows` or an Erase of `keys`, before the change is made.
  void Reserve(size_t keys, size_t rows);
  // These two need an empty backlog. The change is safe whether or not they give an error.
  absl::Status Write(KeySpan keys, const std::byte* rows);
  absl::Status Erase(KeySpan keys);

  // Corrects what was read from below, as if the backlog had been drained.
  void Overlay(KeySpan keys, std::byte* rows, uint8_t* found) const;
  KeySpan keys() const { return keys_; }
  // Drops the changes to the keys that are `gone`.
  void Forget(absl::FunctionRef<bool(TableId, Key)> gone);
  absl::Status Drain();
  void Clear();

  // Safe from any thread.
  size_t size() const { return size_.load(); }

 private:
  LowerTiers& lower_;
  const size_t row_bytes_;
  KeyList keys_;
  std::vector<std::byte> rows_;  // Empty if the keys are erased.
  std::atomic<size_t> size_{0};
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_WRITER_H_
