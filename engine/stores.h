// The tiers below the host: a home, and perhaps Redis above it with clean copies.
#ifndef EMBERTIER_ENGINE_STORES_H_
#define EMBERTIER_ENGINE_STORES_H_

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "base/timing.h"
#include "engine/checkpoint/change_log.h"
#include "eviction/write_back.h"
#include "tiers/store.h"

namespace embertier {

class Stores {
 public:
  // `copies` may be null.
  Stores(std::unique_ptr<CopyStore> copies, std::unique_ptr<Home> home, size_t row_bytes,
         ChangeLog& changes);

  Home& home() { return *home_; }

  // With `promote`, rows from the home are also copied to Redis. That is safe only while the caller
  // has their slots reserved, so that no write of those keys can be under way.
  absl::Status Read(std::span<const Key> keys, std::byte* rows, uint8_t* found, bool promote);
  // As CacheStack::Peek, for the keys at `positions`.
  absl::Status Peek(std::span<const Key> keys, std::span<const size_t> positions, std::byte* rows,
                    uint8_t* found);
  absl::Status Write(Outgoing& batch);
  absl::Status Erase(std::span<const Key> keys);
  // For when the home's rows change by another way than Write.
  void ForgetCopies();

  void Describe(std::vector<TierStats>& tiers);

 private:
  // Counts and times the calls of one store.
  class Meter {
   public:
    Meter(Store* store, size_t row_bytes) : store_(store), row_bytes_(row_bytes) {}

    absl::Status Read(std::span<const Key> keys, std::byte* rows, uint8_t* found);
    absl::Status Write(std::span<const Key> keys, const std::byte* rows);
    absl::Status Erase(std::span<const Key> keys);
    TierStats Describe(const char* name);

   private:
    absl::Status Counted(absl::Status status);

    Store* store_;
    size_t row_bytes_;
    std::atomic<uint64_t> hits_{0};
    std::atomic<uint64_t> misses_{0};
    std::atomic<uint64_t> written_{0};
    std::atomic<uint64_t> errors_{0};
    Histogram read_latency_;
    Histogram write_latency_;
  };

  std::unique_ptr<CopyStore> copies_;
  std::unique_ptr<Home> home_;
  size_t row_bytes_;
  ChangeLog& changes_;
  Meter metered_copies_;
  Meter metered_home_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_STORES_H_
