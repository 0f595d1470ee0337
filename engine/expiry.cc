#include "engine/expiry.h"

#include <algorithm>
#include <map>
#include <shared_mutex>

#include "base/guarded.h"
#include "base/status.h"
#include "engine/whole_table.h"

namespace embertier {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr size_t kMostKeysInAPiece = 16384;

}  // namespace

void Expiry::Start(TableState& table, int64_t oldest_kept) {
  if (oldest_kept == Horizon::kNone) return;
  core_.uncommitted = true;
  for (TableState* each : {&table, table.waiting}) {
    if (each == nullptr) continue;
    Horizon& horizon = each->horizon;
    // Counted first, so that whoever sees the step also waits for it.
    ++pending_;
    ++horizon.sweeps;
    int64_t before = horizon.oldest_kept;
    while (before < oldest_kept && !horizon.oldest_kept.compare_exchange_weak(before, oldest_kept))
      continue;
    if (before == Horizon::kNone) continue;
    --horizon.sweeps;
    --pending_;
  }
  // Without a thread, the next flush does the work.
  Attempt([&] {
    const std::lock_guard lock(job_mutex_);
    if (!job_) job_.emplace([this] { RunInBackground(); });
    job_->Wake();
  });
}

absl::Status Expiry::Purge(TableState& table, std::span<const Key> keys, Placement placement) {
  Horizon& horizon = table.horizon;
  if (horizon.oldest_kept == Horizon::kNone || keys.empty()) return absl::OkStatus();
  const std::shared_lock purging(horizon.purges);
  const int64_t oldest_kept = horizon.oldest_kept;
  if (oldest_kept == Horizon::kNone) return absl::OkStatus();
  return WithoutMask(core_.pipeline(table.size_class).Expire(table, keys, placement, oldest_kept));
}

absl::Status Expiry::Finish(Tables tables, bool interruptible) {
  for (size_t i = 0; i < tables.size() && pending(); ++i) {
    while (tables[i]->horizon.sweeps > 0) {
      if (interruptible) RETURN_IF_ERROR(CheckInterrupt(core_.config));
      RETURN_IF_ERROR(Advance(*tables[i]));
    }
  }
  return absl::OkStatus();
}

void Expiry::Cancel(Tables tables) {
  const std::lock_guard lock(mutex_);
  sweep_.reset();
  for (TableState* table : tables) {
    table->horizon.due = Horizon::kNone;
    End(*table, table->horizon.oldest_kept);
  }
}

void Expiry::RunInBackground() {
  while (pending() && !stopping_) {
    // Not kWrite, which a commit would hold off while it waits for this very sweep.
    const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kRead);
    const Tables all = core_.tables();
    const auto next =
        std::ranges::find_if(all, [](const TableState* each) { return each->horizon.sweeps > 0; });
    if (core_.closed || next == all.end()) return;
    if (const absl::Status status = Advance(**next); !status.ok()) {
      return (*next)->Warn("keeps the space of its expired rows until the next flush: ",
                           status.message());
    }
  }
}

absl::Status Expiry::Advance(TableState& wanted) {
  const std::lock_guard lock(mutex_);
  absl::Status status = Guarded([&] { return sweep_ ? Continue(*sweep_) : Begin(wanted); });
  if (!status.ok() || (sweep_ && sweep_->scan == nullptr)) sweep_.reset();
  return status;
}

// One scan serves all the tables of a size class, which mostly expire at the same step.
absl::Status Expiry::Begin(const TableState& wanted) {
  Sweep sweep{.group = {wanted.size_class, wanted.spec.layout.row_bytes()}};
  for (TableState* table : core_.tables()) {
    const int64_t oldest_kept = table->horizon.oldest_kept;
    if (table->size_class != wanted.size_class || oldest_kept == Horizon::kNone) continue;
    sweep.group.numbers.push_back(table->number);
    sweep.tables.emplace_back(table, oldest_kept);
  }
  if (sweep.tables.empty()) return absl::OkStatus();
  sweep.keys.resize(std::clamp<size_t>(kPieceBytes / sweep.group.row_bytes, 1, kMostKeysInAPiece));
  ASSIGN_OR_RETURN(sweep.rows, Pages::Map(sweep.keys.size() * sweep.group.row_bytes));
  RETURN_IF_ERROR(core_.tiers(wanted.size_class).Flush());
  ASSIGN_OR_RETURN(sweep.scan, ScanAll(core_, sweep.group, /*flushed=*/true));
  sweep_ = std::move(sweep);
  return absl::OkStatus();
}

absl::Status Expiry::Continue(Sweep& sweep) {
  KeyList& keys = sweep.keys;
  ASSIGN_OR_RETURN(const size_t count,
                   sweep.scan->Next(keys.keys, sweep.rows.data(), keys.tables.data()));
  if (count == 0) {
    sweep.scan.reset();
    // Only now is the space free, and do readers of the home miss the rows.
    RETURN_IF_ERROR(core_.tiers(sweep.group.size_class).Flush());
    for (const auto& [table, oldest_kept] : sweep.tables) End(*table, oldest_kept);
    return absl::OkStatus();
  }
  std::map<TableId, std::vector<Key>> old;
  for (size_t i = 0; i < count; ++i) {
    const int64_t step = RowLayout::Meta(sweep.rows.data() + i * sweep.group.row_bytes).step;
    if (step < core_.tables()[keys.tables[i]]->horizon.oldest_kept)
      old[keys.tables[i]].push_back(keys.keys[i]);
  }
  // A cache may have a later write, so each is looked at again.
  for (const auto& [table, some] : old) RETURN_IF_ERROR(Purge(*core_.tables()[table], some, {}));
  return absl::OkStatus();
}

// Unless the step has risen meanwhile, which takes another sweep.
void Expiry::End(TableState& table, int64_t oldest_kept) {
  Horizon& horizon = table.horizon;
  if (oldest_kept == Horizon::kNone ||
      !horizon.oldest_kept.compare_exchange_strong(oldest_kept, Horizon::kNone)) {
    return;
  }
  // A purge that still went by it could take a row that is upserted with an old step next.
  const std::lock_guard no_purges(horizon.purges);
  --horizon.sweeps;
  --pending_;
}

}  // namespace embertier
