#include "engine/host/host_budget.h"

#include <algorithm>

#include "base/guarded.h"
#include "base/status.h"

namespace embertier {

HostBudget::HostBudget(const HostPlan& plan, Tables tables, Stores* stores, Stalls& stalls)
    : shared_{.tables = tables, .stores = stores, .stalls = stalls},
      balance_(plan.room, plan.size_classes.size()) {
  if (plan.size_classes.size() == 1) return;
  shared_.note_turnover = [this](uint64_t bytes) { NoteTurnover(bytes); };
}

absl::StatusOr<std::unique_ptr<HostBudget>> HostBudget::Open(const HostPlan& plan, Tables tables,
                                                             Stores* stores, int threads,
                                                             Stalls& stalls) {
  std::unique_ptr<HostBudget> budget(new HostBudget(plan, tables, stores, stalls));
  uint64_t taken = 0;
  for (HostCache::Options options : plan.size_classes) {
    if (options.elastic && stores != nullptr) options.spare = &budget->spare_bytes_;
    ASSIGN_OR_RETURN(std::unique_ptr<HostCache> cache, HostCache::Create(options));
    taken += cache->Share().bytes;
    budget->classes_.push_back(
        std::make_unique<HostTiers>(std::move(cache), budget->shared_, threads));
  }
  budget->spare_bytes_ = plan.room - std::min(plan.room, taken);
  return budget;
}

// The call that crosses the mark does the work, which is about as much as the calls since have
// done.
void HostBudget::NoteTurnover(uint64_t bytes) {
  if (turnover_bytes_.fetch_add(bytes, std::memory_order_relaxed) + bytes < balance_.step()) return;
  const std::unique_lock lock(balancing_, std::try_to_lock);
  if (!lock) return;
  if (shared_.stores != nullptr) {
    turnover_bytes_ = 0;
    Attempt([this] { Rebalance(); });
  } else if (std::ranges::all_of(classes_,
                                 [](const auto& each) { return each->cache().Compact(); })) {
    turnover_bytes_ = 0;
  }
}

void HostBudget::Rebalance() {
  std::vector<Balance::Share> shares;
  shares.reserve(classes_.size());
  for (const auto& each : classes_) shares.push_back(each->cache().Share());
  const std::optional<Balance::Plan> plan = balance_.Next(shares);
  if (!plan) return;
  for (size_t i = 0; i < classes_.size(); ++i) {
    if (plan->given[i] == 0) continue;
    classes_[plan->taker]->cache().Grow(classes_[i]->Shrink(plan->given[i]));
  }
}

absl::Status HostBudget::WhilePaused(const std::function<absl::Status()>& action) {
  std::vector<WriteBack::Paused> paused;
  paused.reserve(classes_.size());
  for (const auto& each : classes_) paused.push_back(each->Pause());
  return action();
}

TierStats HostBudget::Describe() {
  TierStats stats{.name = "host",
                  .capacity_rows = classes_.back()->cache().options().rows,
                  .bytes_read = shared_.bytes_read,
                  .bytes_written = shared_.bytes_written,
                  .read_latency = shared_.read_latency.Summary(),
                  .write_latency = shared_.write_latency.Summary()};
  for (const auto& each : classes_) each->cache().AddTo(stats);
  return stats;
}

}  // namespace embertier
