// How much of a cache a prefetch may take. Rows that it reads too early push out those of the
// batches before it, or are pushed out by them, and either way something is read twice.
#ifndef EMBERTIER_EVICTION_PREFETCH_BUDGET_H_
#define EMBERTIER_EVICTION_PREFETCH_BUDGET_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "embertier/types.h"

namespace embertier {

// It tells a batch's lookup by one of its keys; a wrong guess costs only speed. Safe to call from
// many threads.
class PrefetchBudget {
 public:
  // A batch that this many later ones have passed is taken for one that will never come.
  static constexpr uint8_t kMostAnnounced = 64;

  PrefetchBudget() { announced_.reserve(kMostAnnounced); }

  struct Grant {
    size_t keys = 0;        // The first so many are to be brought up now.
    bool tight = false;     // The batches under way take much of the cache.
    uint8_t under_way = 0;  // This batch, and those before it that may still need their rows.
  };

  // Takes the number of a batch's distinct keys, the last of them to occur, and the rows that the
  // cache holds.
  Grant Announce(uint64_t keys, Key witness, uint64_t capacity);
  struct Outlook {
    uint8_t later_batches = 0;    // Announced after this one.
    bool update_follows = false;  // Most likely, so its rows should stay for that.
  };

  Outlook NoteLookup(std::span<const Key> keys);
  void NoteUpdate();

 private:
  // After this many with no update, nobody seems to be training.
  static constexpr int kMostLookupsInAStep = 8;

  struct Announced {
    uint64_t keys;
    uint64_t granted;
    Key witness;  // The last to occur, and so one of the rarest.
  };

  std::atomic<bool> in_use_{false};  // Spares the mutex to callers that never prefetch.
  std::mutex mutex_;
  std::vector<Announced> announced_;  // Oldest first.
  uint64_t awaiting_update_ = 0;      // The keys looked up since the last update.
  int lookups_since_update_ = kMostLookupsInAStep;
  int unknown_lookups_ = 0;  // In a row.
};

}  // namespace embertier

#endif  // EMBERTIER_EVICTION_PREFETCH_BUDGET_H_
