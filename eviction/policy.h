// Chooses which slot of a cache goes next. It decides where a row lives, never whether a write
// survives.
#ifndef EMBERTIER_EVICTION_POLICY_H_
#define EMBERTIER_EVICTION_POLICY_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "embertier/config.h"
#include "eviction/slot_queue.h"
#include "kernels/hash.h"
#include "kernels/prefetch.h"

namespace embertier {

// "adaptive" is S3-FIFO: new rows pass through a small queue, and only those used again, or seen
// again soon after leaving, reach the main one. The others take the lowest rank of a sample.
// Not thread-safe. Only the constructor allocates.
class Policy {
 public:
  // An upper bound on the memory that it takes for each slot.
  static constexpr double kBytesPerSlot = 6.3;

  // Each slot's rank is a 32-bit word that the cache keeps, `stride` bytes after the last, so that
  // a hit touches no other memory. Under kScore the cache writes it; otherwise the policy does.
  Policy(EvictionPolicy kind, uint32_t capacity, std::byte* ranks, size_t stride);

  // For the two queues in which a cache may keep its victims.
  SlotQueue::Pool& queue_memory() { return queue_memory_; }

  EvictionPolicy kind() const { return kind_; }
  uint32_t Rank(uint32_t slot) const {
    uint32_t rank = 0;
    std::memcpy(&rank, ranks_ + slot * stride_, sizeof(rank));
    return rank;
  }

  // A slot got a new key, and that was its first use.
  void Insert(uint32_t slot, uint64_t hash);
  // The same for a slot that never left the policy.
  void Restart(uint32_t slot);

  // Whether it will outlast several turns of the whole cache, and another use would change nothing.
  bool IsHot(uint32_t slot) const {
    return kind_ == EvictionPolicy::kAdaptive && (Rank(slot) & kUses) == kUses;
  }
  // Makes a later Insert or Evicted of `hash` quicker.
  void Expect(uint64_t hash) const {
    if (!ghosts_.empty()) PrefetchLine(&ghosts_[GhostOf(hash)]);
  }

  void Touch(uint32_t slot) {
    if (kind_ == EvictionPolicy::kAdaptive) {
      if (!IsHot(slot)) SetRank(slot, Rank(slot) + 1);
    } else if (kind_ == EvictionPolicy::kLru) {
      SetRank(slot, ++clock_);
    } else if (kind_ == EvictionPolicy::kLfu && Rank(slot) != UINT32_MAX) {
      SetRank(slot, Rank(slot) + 1);
    }
  }

  // Takes the next victim out of the policy. Nothing if all are `busy`.
  std::optional<uint32_t> Victim(absl::FunctionRef<bool(uint32_t)> busy);
  // One of these follows for each victim: it was needed after all, or its key has left.
  void Spare(uint32_t slot);
  void Evicted(uint32_t slot, uint64_t hash);

  // The cache now has room for `slots`, which are at most those that it was made for.
  void Resize(uint32_t slots);
  // The cache has moved rows, with their ranks.
  void Renumber(absl::FunctionRef<uint32_t(uint32_t)> new_slot);

  void Clear();

 private:
  // The rank under kAdaptive.
  static constexpr uint32_t kUses = 3;
  static constexpr uint32_t kInMain = 4;

  void SetRank(uint32_t slot, uint32_t rank) {
    std::memcpy(ranks_ + slot * stride_, &rank, sizeof(rank));
  }
  uint32_t GhostOf(uint64_t hash) const { return ScaleTo(hash, ghosts_.size()); }
  uint32_t Pop(SlotQueue& queue);
  std::optional<uint32_t> FromSmall(absl::FunctionRef<bool(uint32_t)> busy, size_t keep,
                                    size_t patience);
  std::optional<uint32_t> FromMain(absl::FunctionRef<bool(uint32_t)> busy);
  std::optional<uint32_t> FromSample(absl::FunctionRef<bool(uint32_t)> busy);

  EvictionPolicy kind_;
  uint32_t capacity_;
  std::byte* ranks_;
  size_t stride_;
  uint32_t clock_ = 0;
  SlotQueue::Pool queue_memory_;
  SlotQueue small_{queue_memory_};
  SlotQueue main_{queue_memory_};
  std::vector<uint16_t> ghosts_;  // Fingerprints of keys that left the small queue.
};

}  // namespace embertier

#endif  // EMBERTIER_EVICTION_POLICY_H_
