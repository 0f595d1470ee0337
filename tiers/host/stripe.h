// One lock's worth of the host tier: slots, their index, and the order in which they are reused.
#ifndef EMBERTIER_TIERS_HOST_STRIPE_H_
#define EMBERTIER_TIERS_HOST_STRIPE_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "base/pages.h"
#include "embertier/stats.h"
#include "eviction/balance.h"
#include "eviction/policy.h"
#include "eviction/write_back.h"
#include "kernels/row_layout.h"
#include "tiers/host/slot_index.h"

namespace embertier {

enum class SlotState : uint16_t {
  kFree,
  kLive,
  kAbsent,   // The table has no such key. If dirty, a tombstone.
  kUnknown,  // Only the stores know.
  kFilling,  // A caller is reading it from the stores, and all others wait.
};

inline constexpr int kTableBits = 13;

// Lies right before its row, so that finding a row and using it touch the same memory.
struct SlotHeader {
  static constexpr uint8_t kDirty = 1;
  static constexpr uint8_t kWriting = 2;    // A copy is on its way down.
  static constexpr uint8_t kCold = 4;       // Chosen as a victim, and waiting its turn.
  static constexpr uint8_t kWanted = 8;     // Used since it became cold.
  static constexpr uint8_t kCounted = 16;   // A prefetch has counted its next use.
  static constexpr uint8_t kQueued = 32;    // Free, but still in the policy's queue.
  static constexpr uint8_t kLookedUp = 64;  // Its pin now waits for the step's update.

  std::byte* row() { return reinterpret_cast<std::byte*>(this + 1); }
  RowMeta& meta() { return RowLayout::Meta(row()); }
  // Fields of RowMeta that mean nothing to the host tier, borrowed.
  uint32_t& fill_index() { return meta().epoch; }    // While kFilling: among the batch's reads.
  uint32_t& scans_before() { return meta().epoch; }  // In a home: those begun when it was created.
  int64_t& read_time() { return meta().step; }       // In a table whose rows go stale.
  uint64_t hash() const { return IndexHash(key, table); }
  bool has(uint8_t any) const { return (flags & any) != 0; }
  void clear(uint8_t all) { flags &= ~all; }

  Key key;  // While free: the next free slot, or where its row has just moved.
  uint32_t rank;
  SlotState state : 3;
  TableId table : kTableBits;
  uint8_t flags;
  uint8_t pin;  // The prefetch that asked for it, until it has been used; or 0.
};
static_assert(sizeof(SlotHeader) == 16);

// Every method but `mutex`, `slot` and `limit` needs the mutex. None that changes a slot can throw.
class alignas(64) Stripe {
 public:
  struct Options {
    uint32_t capacity = 0;
    size_t row_bytes = 0;
    std::optional<EvictionPolicy> policy;  // None for a home that refuses when full.
    // It has an eighth of its victims clean ahead of need, up to about this many; 0 for a home.
    uint32_t reserve = 0;
    // An elastic stripe shares a budget with other size classes, so its memory follows its rows. A
    // cache starts with `first_limit` slots, and takes more from `spare` while that lasts.
    bool elastic = false;
    uint32_t first_limit = 0;
    std::atomic<uint64_t>* spare = nullptr;
    uint64_t slot_cost = 0;
    uint64_t shadow_slots = 0;
    size_t size_classes = 1;
  };

  struct Slots {
    SlotHeader& operator[](uint32_t at) const {
      return *reinterpret_cast<SlotHeader*>(first + at * stride);
    }

    std::byte* first;
    size_t stride;
  };

  // `slots` has room for `capacity` headers and rows.
  Stripe(const Options& options, Pages slots, SlotIndex::Bucket* buckets);

  std::mutex& mutex() { return mutex_; }
  Slots slots() const { return {slots_.data(), stride_}; }
  SlotHeader& slot(uint32_t at) const { return slots()[at]; }
  const SlotIndex::View& index() const { return index_.view(); }
  Policy* policy() { return has_policy_ ? &policy_ : nullptr; }
  // Slots from here on have never held a key.
  uint32_t high_water() const { return high_water_; }

  // The slots that it may use now.
  uint32_t limit() const { return limit_.load(std::memory_order_relaxed); }
  // Rises when rows move to other slots.
  uint32_t compactions() const { return compactions_; }

  uint32_t Find(Key key, TableId table, uint64_t hash) const {
    return index().Find(
        hash, [&](uint32_t at) { return slot(at).key == key && slot(at).table == table; });
  }

  bool HasUnusedSlot() const { return unused_ > 0; }
  // Gives `key` a slot, as kUnknown, in place of a clean victim if need be. kNoSlot if rows must
  // go down first, or if all are busy. Only a prefetch respects the pins to the last.
  uint32_t Allocate(Key key, TableId table, uint64_t hash, bool for_prefetch);
  // For a home.
  void Free(uint32_t at);
  // Says whose row it was.
  std::pair<Key, TableId> DropVictim();

  void Grow(uint32_t slots);
  // Lowers the limit by up to `slots`, as far as clean victims allow, and says by how many.
  uint32_t Shrink(uint32_t slots);
  // Moves the last rows into the free slots, and gives back the memory after them. No copy is on
  // its way down, and nobody is walking over the slots.
  void Compact();
  Shadow& shadow() { return shadow_; }

  void SetState(SlotHeader& header, SlotState state) {
    live_ += (state == SlotState::kLive ? 1 : 0) - (header.state == SlotState::kLive ? 1 : 0);
    header.state = state;
  }
  void MarkDirty(uint32_t at, SlotHeader& header) {
    if (header.has(SlotHeader::kDirty)) return;
    header.flags |= SlotHeader::kDirty;
    dirty_bits_[at / 64] |= uint64_t{1} << (at % 64);
    ++dirty_;
  }
  void MarkClean(uint32_t at);
  // For a cache: the key was erased, so the policy forgets its uses.
  void MarkAbsent(uint32_t at);
  // The first dirty slot from `from` on, or kNoSlot.
  uint32_t NextDirty(uint32_t from) const;

  // Only the pins of the last so many prefetches, this one included, still hold.
  void BeginPrefetch(uint8_t under_way);
  bool PinnedByLast(const SlotHeader& header, uint8_t prefetches) const {
    return header.pin != 0 && static_cast<uint8_t>(current_pin_ - header.pin) < prefetches;
  }
  void Pin(SlotHeader& header, bool looked_up) const {
    header.pin = current_pin_;
    header.flags =
        (header.flags & ~SlotHeader::kLookedUp) | (looked_up ? SlotHeader::kLookedUp : 0);
  }

  bool ShortOfCleanSlots() const {
    return dirty_ > 0 && unused_ + ready_.size() < reserve_ - reserve_ / 4 && !HasSpare();
  }
  // As in DirtySource; `number` is this stripe's. TakeCold says whether any slot came closer to
  // use.
  bool TakeCold(uint32_t number, Outgoing& batch);
  bool TakeDirty(uint32_t number, uint32_t& cursor, Outgoing& batch);

  void Clear();
  // Forgets the rows of `tables`, which are sorted.
  void Drop(std::span<const TableId> tables);
  void Count(uint64_t hits, uint64_t misses) {
    hits_ += hits;
    misses_ += misses;
  }
  void AddTo(TierStats& stats) const;

 private:
  bool HasSpare() const {
    return options_.spare != nullptr && limit() < options_.capacity &&
           options_.spare->load(std::memory_order_relaxed) / options_.slot_cost > reserve_;
  }
  bool Busy(const SlotHeader& header) const;
  bool ChooseVictim();
  // Gives a cold slot back to the policy if it is needed after all.
  bool Spared(uint32_t at);
  uint32_t TakeUnused();
  uint32_t EvictClean(bool for_prefetch);
  void PushFree(uint32_t at);
  void Move(uint32_t from, uint32_t to);
  void SetLimit(uint32_t limit);
  void TakeFromSpare();
  void RebuildIndex();
  void CopyOut(uint32_t number, uint32_t at, Outgoing& batch);

  const Options options_;
  Pages slots_;
  size_t stride_;
  size_t small_page_bytes_;  // Up to here, a huge page is made only once it is full.
  SlotIndex index_;
  bool has_policy_;
  Policy policy_;

  alignas(64) std::mutex mutex_;
  uint32_t high_water_ = 0;
  std::atomic<uint32_t> limit_{0};
  uint32_t unused_ = 0;  // Of the limit.
  uint32_t reserve_ = 0;
  uint32_t compactions_ = 0;
  uint32_t first_free_ = kNoSlot;
  uint32_t live_ = 0;
  uint32_t dirty_ = 0;
  std::vector<uint64_t> dirty_bits_;
  // The cold slots: those that were clean when last seen, and those that were not.
  SlotQueue ready_;
  SlotQueue to_write_;
  uint8_t current_pin_ = 0;
  uint8_t live_pins_ = 0;
  uint64_t hits_ = 0;
  uint64_t misses_ = 0;
  uint64_t evictions_ = 0;
  Shadow shadow_;
};

}  // namespace embertier

#endif  // EMBERTIER_TIERS_HOST_STRIPE_H_
