#include "engine/checkpoint/saver.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "engine/whole_table.h"
#include "kernels/convert_rows.h"
#include "tiers/scans.h"

namespace embertier {

using snapshot::Owns;
using snapshot::Writers;

absl::StatusOr<Saver> Saver::Freeze(Core& core) {
  core.FlushAhead(/*sync=*/false).IgnoreError();
  Gate::Pass pass = core.gate.Enter(Gate::Mode::kFreeze);
  RETURN_IF_ERROR(core.RefreshNotes());
  ASSIGN_OR_RETURN(const bool flushed, core.TryFlush());
  return Saver(core, std::move(pass), flushed);
}

absl::Status Saver::Begin(std::vector<Order> orders, std::string_view run_id) {
  std::vector<TableState*> scanned;
  std::map<size_t, KeyList> listed;  // By size class.
  for (Order& order : orders) {
    const std::optional<std::vector<Key>> written = AddTarget(order, run_id);
    if (!written) {
      scanned.push_back(order.table);
    } else if (!written->empty()) {
      listed[order.table->size_class].append(*written, order.table->number);
    }
  }
  for (const TableGroup& group : BySizeClass(scanned)) {
    ASSIGN_OR_RETURN(scans_.emplace_back(nullptr, group.row_bytes).first,
                     ScanAll(core_, group, flushed_));
  }
  for (auto& [size_class, keys] : listed) {
    const size_t row_bytes = core_.tables()[keys.tables[0]]->spec.layout.row_bytes();
    ASSIGN_OR_RETURN(scans_.emplace_back(nullptr, row_bytes).first,
                     ScanOnly(core_, std::move(keys)));
  }
  return absl::OkStatus();
}

std::optional<std::vector<Key>> Saver::AddTarget(Order& order, std::string_view run_id) {
  const TableState& table = *order.table;
  const Config& config = table.config;
  const bool whole_rows = !order.weights_as;
  Writers::Target& target = targets_.emplace_back(Writers::Target{
      .table = table.number,
      .folder = std::move(order.folder),
      .manifest = {.name = config.name,
                   .schema = {config.dim, order.weights_as.value_or(config.dtype),
                              whole_rows ? table.spec.slots : std::vector<Slot>(),
                              order.changes.has_value()},
                   .optimizer = whole_rows ? config.optimizer : OptimizerConfig(),
                   .initializer = config.initializer,
                   .seed = config.seed,
                   .step = (table.counts_for != nullptr ? *table.counts_for : table).step.load(),
                   .accumulations = table.accumulations.load(),
                   .shard_count = config.shard.count,
                   .shard_by = config.shard.by},
      .options = {.rank = config.shard.rank,
                  .run_id = std::string(run_id),
                  .expected_rows = table.count.rows(),
                  .save = order.save,
                  .time_ms = order.time_ms}});
  target.manifest.has_waiting = whole_rows && table.waiting != nullptr;
  sources_[table.number].saved = target.manifest.schema.layout();
  if (!order.changes) return std::nullopt;
  ChangeLog::Changes& changes = *order.changes;
  target.manifest.parent = std::move(order.parent);
  std::erase_if(changes.erased, [&](Key key) { return !Owns(config.shard, key); });
  target.options.erased = std::move(changes.erased);
  target.options.expected_rows.reset();
  if (changes.written) target.options.expected_rows = changes.written->size();
  sources_[table.number].since = changes.written ? 0 : changes.since;
  return std::move(changes.written);
}

absl::StatusOr<std::map<TableId, snapshot::Identity>> Saver::Write(
    std::unique_lock<std::mutex>& maintenance) {
  const auto thaw = [&] {
    pass_.Release();
    if (maintenance.owns_lock()) maintenance.unlock();
  };
  const absl::Cleanup lock_again = [&] {
    if (!maintenance.owns_lock()) maintenance.lock();
  };
  if (core_.versioned() && flushed_) thaw();
  ASSIGN_OR_RETURN(Writers writers, Writers::Begin(std::move(targets_), /*together=*/false));
  RETURN_IF_ERROR(Copy(writers));
  thaw();
  RETURN_IF_ERROR(CheckInterrupt(core_.config));
  return writers.Finish();
}

absl::Status Saver::Copy(Writers& writers) {
  const ShardConfig& shard = core_.config.shard;
  uint64_t foreign = 0;
  const auto copy = [&](ScannedRows rows) {
    absl::Status status = CheckInterrupt(core_.config);
    rows.Keep([&](size_t i) {
      if (RowLayout::Meta(rows.row(i)).epoch < sources_[rows.tables[i]].since) return false;
      foreign += Owns(shard, rows.keys[i]) ? 0 : 1;
      return Owns(shard, rows.keys[i]);
    });
    rows.span().ForRuns([&](TableId table, std::span<const Key> run, size_t first) {
      if (status.ok()) status = Append(writers, *core_.tables()[table], run, rows.row(first));
    });
    return status;
  };
  for (auto& [scan, row_bytes] : scans_) {
    RETURN_IF_ERROR(VisitRows(*scan, row_bytes, copy));
    scan.reset();
  }
  if (foreign > 0) {
    LogWarning(absl::StrCat("shard ", shard.rank, " of ", shard.count, " did not save ", foreign,
                            " keys that belong to other shards; route keys by shard_of, or set "
                            "[shard] by = \"caller\""));
  }
  return absl::OkStatus();
}

absl::Status Saver::Append(Writers& writers, const TableState& table, std::span<const Key> keys,
                           const std::byte* rows) {
  const RowLayout& from = table.spec.layout;
  const RowLayout& to = sources_[table.number].saved;
  if (to.dtype != from.dtype || to.state_dim != from.state_dim) {
    converted_.resize(std::max(converted_.size(), keys.size() * to.row_bytes()));
    RETURN_IF_ERROR(table.Named(ConvertRows(keys, from, rows, to, converted_.data())));
    rows = converted_.data();
  }
  return writers.of(table.number).Append(keys, rows);
}

}  // namespace embertier
