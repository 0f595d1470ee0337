// Takes rows and erases from the GPU tier to the tiers below.
#ifndef EMBERTIER_ENGINE_GPU_GPU_OUTBOX_H_
#define EMBERTIER_ENGINE_GPU_GPU_OUTBOX_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/timing.h"
#include "base/workers.h"
#include "engine/cache_stack.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier {

// Parcels land in the order in which they were posted. One that fails stays, with all behind it,
// and the outbox is then stuck until a Deliver succeeds. Safe to call from many threads.
class GpuOutbox {
 public:
  struct Parcel {
    KeySpan keys() const { return {{host.keys, size}, host.tables}; }

    gpu::WorkspacePool::Lease work;  // Its own stream, so it goes down while other rows come up.
    gpu::RowList device = {};
    gpu::RowList host = {};  // Pinned. Without rows, it erases its keys.
    size_t size = 0;
  };
  // A parcel or none, with all the memory that posting it takes.
  using Draft = std::list<Parcel>;

  // While it lives, no parcel lands.
  class Held {
   public:
    explicit Held(GpuOutbox& outbox) : outbox_(outbox), lock_(outbox.delivering_) {}

    // Corrects what was read from below, as if all parcels had landed.
    absl::Status Overlay(KeySpan keys, std::byte* rows, uint8_t* found) const;
    absl::Status List(KeyList& keys) const;
    // Drops the changes to the keys that are `gone`. Nothing may be posted meanwhile.
    absl::Status Forget(absl::FunctionRef<bool(TableId, Key)> gone) const;

   private:
    absl::Status ForParcels(absl::FunctionRef<void(Parcel&)> each) const;

    GpuOutbox& outbox_;
    const std::lock_guard<std::mutex> lock_;
  };

  // Without `background`, Send delivers on the caller's thread. Deliveries add to `time`.
  GpuOutbox(gpu::HashTier& tier, LowerTiers& lower, bool background, TotalTime& time);

  // Room for that many rows, in scratch.
  absl::StatusOr<Draft> DraftRows(size_t rows);
  absl::StatusOr<Draft> DraftErases(size_t keys);
  // A parcel in memory that is the caller's.
  absl::StatusOr<Draft> DraftIn(const gpu::RowList& device, const gpu::RowList& host);

  // Starts to download the first `size` of the draft's rows, which are on the device. It cannot
  // fail. Parcels that may share a key are posted under the table's lock, or Alone.
  void Post(Draft draft, size_t size);
  // How many have been posted.
  uint64_t posted() const { return posted_; }
  // Sees to it that they land, unless the outbox is stuck.
  void Send();
  // Returns when the first `count` have landed, and lends a hand.
  absl::Status Deliver(uint64_t count);
  // The same, but gives up at once if the outbox is stuck.
  bool TryDeliver(uint64_t count);
  // Reads from below, as if all parcels had landed.
  absl::Status ReadThrough(KeySpan keys, std::byte* rows, uint8_t* found);

  bool stuck() const { return stuck_; }
  uint64_t keys() const { return keys_; }
  uint64_t errors() const { return errors_; }

 private:
  absl::Status DeliverLocked(uint64_t count);

  gpu::HashTier& tier_;
  LowerTiers& lower_;
  TotalTime& time_;
  std::atomic<uint64_t> posted_{0};
  std::atomic<uint64_t> landed_{0};
  std::atomic<uint64_t> keys_{0};
  std::atomic<uint64_t> errors_{0};
  std::atomic<bool> stuck_{false};

  std::mutex delivering_;  // Guards the parcels' contents. Taken first.
  std::mutex mutex_;       // Guards the list itself.
  std::list<Parcel> parcels_;

  std::optional<Job> job_;  // Last, so that it stops first.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_OUTBOX_H_
