// Maps a key's hash to its slot. Keys themselves lie beside their rows, which keeps the index small
// enough to stay mostly in the processor's cache.
#ifndef EMBERTIER_TIERS_HOST_SLOT_INDEX_H_
#define EMBERTIER_TIERS_HOST_SLOT_INDEX_H_

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#include "base/pages.h"
#include "kernels/hash.h"
#include "kernels/prefetch.h"

namespace embertier {

inline constexpr uint32_t kNoSlot = UINT32_MAX;

// Of a hash, bits 0-31 choose the bucket, 45-47 a counter in it, and 48-55 are the tag. The top
// bits choose the stripe.
class SlotIndex {
 public:
  static constexpr uint32_t kWays = 12;
  static constexpr uint32_t kMeanWays = 9;  // In use, at its capacity.

  struct alignas(64) Bucket {
    static constexpr uint32_t kStuck = 15;  // A counter that gets here stays.

    static uint32_t Shift(uint64_t hash) { return (hash >> 45 & 7) * 4; }
    uint32_t Passed(uint64_t hash) const { return passed >> Shift(hash) & kStuck; }
    void CountPassed(uint64_t hash, int change) {
      if (Passed(hash) != kStuck) passed += static_cast<uint32_t>(change) << Shift(hash);
    }

    std::array<uint8_t, kWays> tags;  // 0: empty.
    // Counts the keys that found it full and went on, in eight parts. In a full cache some key has
    // passed most buckets, so one count would send every miss a long way.
    uint32_t passed;
    std::array<uint32_t, kWays> slots;
  };

  // Reads the index, until it is reset.
  struct View {
    void Prefetch(uint64_t hash) const { PrefetchLine(&buckets[Home(hash)]); }

    void PrefetchOverflow(uint64_t hash) const {
      if (buckets[Home(hash)].Passed(hash) != 0) PrefetchLine(&buckets[Next(Home(hash))]);
    }

    // Without a branch: the key's slot as a rule, if it has one. A miss mostly gets slot 0, which
    // stays in the processor's cache.
    uint32_t Guess(uint64_t hash) const {
      const Bucket& bucket = buckets[Home(hash)];
      const uint32_t ways = Matches(bucket, Tag(hash));
      return bucket.slots[std::countr_zero(ways | (1U << (kWays - 1)))] & -uint32_t{ways != 0};
    }

    // The first slot under `hash` that is `wanted`, or kNoSlot.
    template <typename Wanted>
    uint32_t Find(uint64_t hash, Wanted wanted) const {
      uint32_t at = Home(hash);
      for (uint32_t left = size; left > 0; --left, at = Next(at)) {
        const Bucket& bucket = buckets[at];
        for (uint32_t ways = Matches(bucket, Tag(hash)); ways != 0; ways &= ways - 1) {
          const uint32_t slot = bucket.slots[std::countr_zero(ways)];
          if (wanted(slot)) return slot;
        }
        if (bucket.Passed(hash) == 0) break;
      }
      return kNoSlot;
    }

    uint32_t Home(uint64_t hash) const { return ScaleTo(static_cast<uint32_t>(hash), size); }
    uint32_t Next(uint32_t at) const { return at + 1 == size ? 0 : at + 1; }

    Bucket* buckets = nullptr;
    uint32_t size = 0;
  };

  static size_t BucketsFor(size_t slots) { return slots / kMeanWays + 1; }

  // How an index keeps up with its slots.
  struct Growth {
    // An elastic index, whose slots may never come near its capacity, is paid for by the row.
    // Beside the narrowest rows, such as those of waiting keys, its slack would be a large part.
    static Growth For(bool elastic, size_t row_bytes) {
      if (!elastic) return {3, 2.5, kMeanWays - 1};
      return row_bytes <= 32 ? Growth{1.3, 1.3, kMeanWays + 1} : Growth{2, 2.5, kMeanWays - 1};
    }

    // These two are times BucketsFor(slots).
    double after_reset;
    double most;
    uint32_t most_ways;
  };

  // `memory` has BucketsFor(capacity) buckets, and is touched only as the index grows.
  SlotIndex(Bucket* memory, uint32_t capacity, bool elastic, size_t row_bytes)
      : memory_(memory),
        limit_(BucketsFor(capacity)),
        elastic_(elastic),
        growth_(Growth::For(elastic, row_bytes)) {
    Reset(0);
  }

  bool Oversized(uint32_t slots) const {
    return view_.size > kFewestBuckets &&
           view_.size > growth_.most * static_cast<double>(BucketsFor(slots));
  }
  // Whether `slots` would be too many for the present size.
  bool Crowded(uint32_t slots) const {
    return view_.size < limit_ && slots > view_.size * growth_.most_ways;
  }

  // Empties it, with room for `slots` and to grow.
  void Reset(uint32_t slots) {
    constexpr size_t kMostOnHeap = 2048;
    const double wanted = growth_.after_reset * static_cast<double>(BucketsFor(slots));
    view_.size = std::min<size_t>(limit_, std::max(static_cast<size_t>(wanted), kFewestBuckets));
    const bool on_heap = elastic_ || (view_.size <= kMostOnHeap && view_.size < limit_);
    heap_.reset(on_heap ? new (std::nothrow) Bucket[view_.size] : nullptr);
    view_.buckets = heap_ ? heap_.get() : memory_;
    if (heap_) AskForHugePages(heap_.get(), view_.size * sizeof(Bucket));
    std::memset(view_.buckets, 0, view_.size * sizeof(Bucket));
  }

  const View& view() const { return view_; }

  void Insert(uint64_t hash, uint32_t slot) {
    for (uint32_t at = view_.Home(hash);; at = view_.Next(at)) {
      Bucket& bucket = view_.buckets[at];
      if (const uint32_t empty = Matches(bucket, 0); empty != 0) {
        bucket.tags[std::countr_zero(empty)] = Tag(hash);
        bucket.slots[std::countr_zero(empty)] = slot;
        return;
      }
      bucket.CountPassed(hash, 1);
    }
  }

  // `slot` is in the index, under `hash`.
  void Remove(uint64_t hash, uint32_t slot) {
    for (uint32_t at = view_.Home(hash);; at = view_.Next(at)) {
      Bucket& bucket = view_.buckets[at];
      for (uint32_t ways = Matches(bucket, Tag(hash)); ways != 0; ways &= ways - 1) {
        if (bucket.slots[std::countr_zero(ways)] != slot) continue;
        bucket.tags[std::countr_zero(ways)] = 0;
        return;
      }
      bucket.CountPassed(hash, -1);
    }
  }

 private:
  static constexpr size_t kFewestBuckets = 16;

  static uint8_t Tag(uint64_t hash) {
    return std::max<uint8_t>(static_cast<uint8_t>(hash >> 48), 1);
  }

  // A bit for each way that has `tag`.
  static uint32_t Matches(const Bucket& bucket, uint8_t tag) {
#ifdef __SSE2__
    const __m128i tags = _mm_load_si128(reinterpret_cast<const __m128i*>(&bucket));
    const __m128i equal = _mm_cmpeq_epi8(tags, _mm_set1_epi32(static_cast<int>(tag * 0x01010101U)));
    return _mm_movemask_epi8(equal) & ((1U << kWays) - 1);
#else
    uint32_t ways = 0;
    for (uint32_t way = 0; way < kWays; ++way) ways |= uint32_t{bucket.tags[way] == tag} << way;
    return ways;
#endif
  }

  Bucket* memory_;
  uint32_t limit_;
  bool elastic_;
  Growth growth_;
  View view_;
  std::unique_ptr<Bucket[]> heap_;  // A small index stays off `memory_` and its huge pages.
};

}  // namespace embertier

#endif  // EMBERTIER_TIERS_HOST_SLOT_INDEX_H_
