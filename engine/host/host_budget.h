// The host tier: its size classes, and the memory that they share.
#ifndef EMBERTIER_ENGINE_HOST_HOST_BUDGET_H_
#define EMBERTIER_ENGINE_HOST_HOST_BUDGET_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/host/host_tiers.h"
#include "eviction/balance.h"

namespace embertier {

struct HostPlan {
  // What a home takes: rows with one size class, and otherwise bytes.
  uint64_t room = 0;
  std::vector<HostCache::Options> size_classes;

  uint64_t CostOfRow(size_t size_class) const {
    const HostCache::Options& options = size_classes[size_class];
    return options.elastic ? static_cast<uint64_t>(HostCache::BytesPerRow(options)) : 1;
  }
};

class HostBudget {
 public:
  // `stores` is null if the host is the home. `tables` are all. The referents outlive the result.
  // A home starts with the rows of `before`, which is flushed and idle, and stays usable.
  static absl::StatusOr<std::unique_ptr<HostBudget>> Open(const HostPlan& plan, Tables tables,
                                                          Stores* stores, int threads,
                                                          Stalls& stalls,
                                                          HostBudget* before = nullptr);

  // For more tables of the same size classes. No call is in flight.
  void SetTables(Tables tables) { shared_.tables = tables; }

  HostTiers& size_class(size_t number) { return *classes_[number]; }
  // Runs `action` while no rows are on their way to the stores.
  absl::Status WhilePaused(const std::function<absl::Status()>& action);
  TierStats Describe();

 private:
  HostBudget(const HostPlan& plan, Tables tables, Stores* stores, Stalls& stalls);

  // Null if there is no such size class.
  std::shared_ptr<HostCache> CacheOf(size_t row_bytes);
  void NoteTurnover(uint64_t bytes);
  void Rebalance();

  HostTiers::Shared shared_;
  std::atomic<uint64_t> spare_bytes_{0};
  std::atomic<uint64_t> turnover_bytes_{0};
  std::mutex balancing_;
  Balance balance_;
  std::vector<std::unique_ptr<HostTiers>> classes_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_HOST_BUDGET_H_
