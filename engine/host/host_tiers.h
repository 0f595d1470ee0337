// One size class of the host tier, and the stores below it. Drives each request through the cache
// to its end: reads the misses from the stores, and makes room by writing rows down.
#ifndef EMBERTIER_ENGINE_HOST_HOST_TIERS_H_
#define EMBERTIER_ENGINE_HOST_HOST_TIERS_H_

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "base/timing.h"
#include "engine/cache_stack.h"
#include "engine/host/spread.h"
#include "engine/stores.h"
#include "engine/table_state.h"
#include "eviction/prefetch_budget.h"
#include "eviction/write_back.h"
#include "kernels/dedup.h"
#include "tiers/host/batch_visit.h"
#include "tiers/host/host_cache.h"

namespace embertier {

class HostTiers final : public LowerTiers {
 public:
  // What a thread keeps for the rows that it reads from the stores, at most.
  static size_t ReadBufferBytes(const HostCache::Options& options) {
    return std::max<size_t>(
        {(size_t{8} << 20) / options.threads, size_t{1} << 20, options.row_bytes});
  }

  // What all size classes have in common.
  struct Shared {
    Tables tables;
    Stores* stores;  // Null if the host is the home.
    Stalls& stalls;
    // If set, told after a call how many bytes of slots it took from other keys, or freed.
    std::function<void(uint64_t)> note_turnover = {};
    Histogram read_latency = {};
    Histogram write_latency = {};
    std::atomic<uint64_t> bytes_read = 0;
    std::atomic<uint64_t> bytes_written = 0;
  };

  HostTiers(std::shared_ptr<HostCache> cache, Shared& shared, int threads);

  HostCache& cache() { return *cache_; }
  std::shared_ptr<HostCache> shared_cache() { return cache_; }
  const Spread& spread() const { return spread_; }
  // For a benchmark, between calls.
  void set_spread(const Spread& spread) { spread_ = spread; }
  PrefetchBudget& prefetches() { return prefetches_; }
  Tables tables() const { return shared_.tables; }
  bool is_home() const { return stores_ == nullptr; }

  WriteBack::Paused Pause() { return write_back_ ? write_back_->Pause() : WriteBack::Paused(); }
  // As HostCache::Shrink.
  uint64_t Shrink(uint64_t bytes);

  // Counts a call of that many keys in the stats, until the result dies.
  Timed<Histogram> Reading(size_t keys);
  Timed<Histogram> Writing(size_t keys);

  // These two run on one thread.
  absl::Status Run(const Request& request);
  // The request has the keys of the whole batch, or else those that `dedup` found in the share.
  absl::Status RunWrite(const Request& request, Share& share, const Dedup* dedup = nullptr);

  // Keys may repeat, and those of one table are best side by side.
  absl::Status Prefetch(KeySpan keys);

  absl::Status ReadRows(KeySpan keys, std::byte* rows, uint8_t* found, OnPiece read) override;
  absl::Status WriteRows(KeySpan keys, const std::byte* rows) override;
  absl::Status EraseRows(KeySpan keys) override;
  const Outage* outage() const override { return is_home() ? nullptr : &stores_->outage(); }
  absl::Status Flush() override;
  absl::Status Drop(std::span<const TableId> tables) override;
  absl::Status ListUnwritten(KeyList& keys) override;
  absl::Status Peek(KeySpan keys, std::byte* rows, uint8_t* found) override;
  absl::Status EraseThrough(KeySpan keys) override;

 private:
  class Call;

  void NoteTurnover(size_t slots);
  absl::Status ChangeRows(KeySpan keys, const std::byte* rows);

  std::shared_ptr<HostCache> cache_;
  const size_t row_bytes_ = cache_->options().row_bytes;
  Spread spread_{cache_->options()};
  Shared& shared_;
  Stores* const stores_ = shared_.stores;
  PrefetchBudget prefetches_;
  std::unique_ptr<WriteBack> write_back_;  // Unless the host is the home.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_HOST_TIERS_H_
