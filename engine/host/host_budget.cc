#include "engine/host/host_budget.h"

#include <algorithm>
#include <numeric>

#include "base/guarded.h"
#include "base/status.h"
#include "tiers/scans.h"

namespace embertier {
namespace {

absl::Status CopyHome(HostCache& from, HostTiers& to) {
  std::vector<TableId> all(to.tables().size());
  std::iota(all.begin(), all.end(), 0);
  RETURN_IF_ERROR(VisitRows(*from.Scan(all), from.options().row_bytes, [&](ScannedRows some) {
    return to.WriteRows(some.span(), some.rows);
  }));
  // A copy is no change for the next delta.
  return to.cache().DrainWritten([](KeySpan) {});
}

}  // namespace

HostBudget::HostBudget(const HostPlan& plan, Tables tables, Stores* stores, Stalls& stalls)
    : shared_{.tables = tables, .stores = stores, .stalls = stalls},
      balance_(plan.room, plan.size_classes.size()) {
  if (plan.size_classes.size() == 1) return;
  shared_.note_turnover = [this](uint64_t bytes) { NoteTurnover(bytes); };
}

absl::StatusOr<std::unique_ptr<HostBudget>> HostBudget::Open(const HostPlan& plan, Tables tables,
                                                             Stores* stores, int threads,
                                                             Stalls& stalls, HostBudget* before) {
  std::unique_ptr<HostBudget> budget(new HostBudget(plan, tables, stores, stalls));
  uint64_t taken = 0;
  for (HostCache::Options options : plan.size_classes) {
    if (options.elastic && stores != nullptr) options.spare = &budget->spare_bytes_;
    const std::shared_ptr<HostCache> old =
        before != nullptr && stores == nullptr ? before->CacheOf(options.row_bytes) : nullptr;
    std::shared_ptr<HostCache> cache = old;
    if (!old || !old->options().elastic || old->options().rows != options.rows) {
      ASSIGN_OR_RETURN(cache, HostCache::Create(options));
    }
    taken += cache->Share().bytes;
    budget->classes_.push_back(std::make_unique<HostTiers>(cache, budget->shared_, threads));
    if (old && old != cache) RETURN_IF_ERROR(CopyHome(*old, *budget->classes_.back()));
  }
  budget->spare_bytes_ = plan.room - std::min(plan.room, taken);
  return budget;
}

std::shared_ptr<HostCache> HostBudget::CacheOf(size_t row_bytes) {
  for (const auto& each : classes_) {
    if (each->cache().options().row_bytes == row_bytes) return each->shared_cache();
  }
  return nullptr;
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
