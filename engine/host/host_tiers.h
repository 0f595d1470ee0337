// The host tier and the stores below it. Drives each request through the cache to its end: reads
// the misses from the stores, and makes room by writing rows down.
#ifndef EMBERTIER_ENGINE_HOST_HOST_TIERS_H_
#define EMBERTIER_ENGINE_HOST_HOST_TIERS_H_

#include <atomic>
#include <memory>
#include <vector>

#include "base/timing.h"
#include "engine/cache_stack.h"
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
  // What a call keeps for the rows that it reads from the stores, at most.
  static constexpr size_t kReadBufferBytes = size_t{8} << 20;

  // `stores` is null if the host is the home. The referents outlive this.
  HostTiers(std::unique_ptr<HostCache> cache, Stores* stores, int threads, TableState& table,
            Stalls& stalls);

  HostCache& cache() { return *cache_; }
  PrefetchBudget& prefetches() { return prefetches_; }
  bool is_home() const { return stores_ == nullptr; }

  absl::Status Run(const Request& request);
  // The same, and a failure has the AppliedMask: over the batch of `dedup`, if that gave the keys.
  absl::Status RunWrite(const Request& request, const Dedup* dedup = nullptr);

  absl::Status Prefetch(std::span<const Key> keys) override;
  absl::Status ReadRows(std::span<const Key> keys, std::byte* rows, uint8_t* found) override;
  absl::Status WriteRows(std::span<const Key> keys, const std::byte* rows) override;
  absl::Status EraseRows(std::span<const Key> keys) override;
  absl::Status Flush() override;
  absl::Status Drop() override;
  absl::Status ListUnwritten(std::vector<Key>& keys) override;
  absl::Status Peek(std::span<const Key> keys, std::byte* rows, uint8_t* found) override;
  absl::Status EraseThrough(std::span<const Key> keys) override;
  void Describe(std::vector<TierStats>& tiers) override;

 private:
  class Call;

  std::unique_ptr<HostCache> cache_;
  const size_t row_bytes_ = cache_->options().row_bytes;
  Stores* stores_;
  TableState& table_;
  Stalls& stalls_;
  PrefetchBudget prefetches_{cache_->options().rows};
  Histogram read_latency_;
  Histogram write_latency_;
  std::atomic<uint64_t> rows_read_{0};
  std::atomic<uint64_t> rows_written_{0};
  std::unique_ptr<WriteBack> write_back_;  // Unless the host is the home.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_HOST_TIERS_H_
