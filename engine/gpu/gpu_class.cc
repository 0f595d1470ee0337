// What a size class does besides batches of rows: erases, flushes, and changes of size.
#include "engine/gpu/gpu_class.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>
#include <vector>

#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"

namespace embertier {

using gpu::Counters;
using gpu::Space;
using gpu::Touch;
using Alone = GpuMoves::Alone;
using Lease = gpu::WorkspacePool::Lease;
using TableLock = gpu::HashTier::TableLock;

absl::StatusOr<Lease> GpuCommons::Borrow(size_t items, Placement placement) {
  if (items <= gpu::kMaxRows) return pool.Borrow(placement);
  return absl::InvalidArgumentError(
      absl::StrCat("a GPU tier takes at most ", gpu::kMaxRows, " keys a call; split the batch"));
}

absl::StatusOr<std::unique_ptr<GpuClass>> GpuClass::Open(const Config& config,
                                                         const Options& options,
                                                         GpuCommons& commons, LowerTiers& lower) {
  auto opened = std::unique_ptr<GpuClass>(new GpuClass(config, options, commons, lower));
  RETURN_IF_ERROR(opened->Allocate(options.share));
  return opened;
}

GpuClass::GpuClass(const Config& config, const Options& options, GpuCommons& commons,
                   LowerTiers& lower)
    : options_(options),
      commons_(commons),
      lower_(lower),
      read_only_(config.read_only),
      tier_(commons.pool, options.shape, config.eviction.policy, FollowsHome(config)),
      outbox_(tier_, lower, !read_only_ && config.eviction.threads > 0, commons.phases.write_back) {
  if (FollowsHome(config)) {
    // Longer than any uptime, and short enough not to overflow.
    const std::chrono::milliseconds forever = std::chrono::hours(1000000);
    lifetime_ = std::chrono::nanoseconds(std::min(config.max_staleness, forever)).count();
  }
}

// Before any call, or with all locks and the table hidden and clean. Fails only if `share` > 0.
absl::Status GpuClass::Allocate(uint64_t share) {
  const gpu::Budget budget = gpu::Budget::Within(share, options_.shape);
  share_ = 0;
  filled_ = 0;
  staging_rows_ = 0;
  pinned_staging_.reset();
  device_staging_.reset();
  RETURN_IF_ERROR(tier_.Allocate(budget.rows));
  if (!read_only_ && budget.rows > 0) {
    // Both hold rows, keys and tables; the device's also has slots. A flush needs no new memory.
    gpu::Device& device = commons_.pool.device();
    ASSIGN_OR_RETURN(pinned_staging_, device.Allocate(Space::kPinned, budget.pinned_bytes));
    ASSIGN_OR_RETURN(device_staging_,
                     device.Allocate(Space::kDevice,
                                     budget.pinned_bytes + budget.staging_rows * sizeof(uint32_t)));
    staging_rows_ = budget.staging_rows;
  }
  share_ = share;
  return absl::OkStatus();
}

absl::Status GpuClass::Erase(TableState& table, std::span<const Key> keys, Placement placement) {
  return EraseUpTo(INT64_MAX, table, keys, placement);
}

absl::Status GpuClass::Expire(TableState& table, std::span<const Key> keys, Placement placement,
                              int64_t oldest_kept) {
  return EraseUpTo(oldest_kept - 1, table, keys, placement);
}

// An erase goes down at once. A tombstone kept here would hold room in a full home that the
// count had already given to another key.
absl::Status GpuClass::EraseUpTo(int64_t last_step, TableState& table, std::span<const Key> keys,
                                 Placement placement) {
  const Timed timed(commons_.write_latency);
  ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), placement));
  gpu::Batch batch(tier_, *work, commons_.features[table.number], work->Input(keys, "keys"),
                   keys.size());
  ASSIGN_OR_RETURN(GpuOutbox::Draft draft, outbox_.DraftErases(keys.size()));
  const gpu::RowList& erased = draft.front().host;
  RETURN_IF_ERROR(work->Finish());

  const Alone alone(moves_);
  const absl::StatusOr<size_t> stored = ListStored(batch, last_step, erased.keys);
  if (!stored.ok()) return WithApplied(stored.status(), keys.size(), [](size_t) { return false; });
  ASSIGN_OR_RETURN(const size_t cached, Vacate(batch, last_step, erased.keys + *stored));
  const size_t count = *stored + cached;
  if (count == 0) return absl::OkStatus();
  if (erased.tables != nullptr) std::fill_n(erased.tables, count, table.number);
  outbox_.Post(std::move(draft), count);
  const absl::Status status = outbox_.Deliver(outbox_.posted());
  table.count.Remove(count);
  if (last_step != INT64_MAX) table.keys_expired += count;
  return status.ok() ? status : WithApplied(status, keys.size(), [](size_t) { return true; });
}

// Alone. Finds the batch's keys, and lists those that only the tiers below have a row for.
absl::StatusOr<size_t> GpuClass::ListStored(gpu::Batch& batch, int64_t last_step, Key* listed) {
  // Lookups come here during a sweep, and go on while the home refuses writes.
  if (last_step == INT64_MAX) RETURN_IF_ERROR(outbox_.Deliver(outbox_.posted()));
  const bool landed = outbox_.TryDeliver(outbox_.posted());
  gpu::Workspace& work = batch.work;
  {
    TableLock locked(tier_, work);
    batch.Find(locked, Touch::kNone);
  }
  ASSIGN_OR_RETURN(const Counters counters, work.ReadCounters());
  const size_t count = counters.listed;
  if (count == 0) return 0;
  const Key* const keys = work.Fetched(batch.misses.keys, count);
  const TableId* const tables = work.Fetched(batch.misses.tables, count);
  auto* const rows = work.Take<std::byte>(count * tier_.row_bytes(), Space::kPinned);
  auto* const present = work.Take<uint8_t>(count, Space::kPinned);
  RETURN_IF_ERROR(work.Finish());
  const KeySpan missed{{keys, count}, tables};
  RETURN_IF_ERROR(landed ? lower_.ReadRows(missed, rows, present, [](size_t, size_t) {})
                         : outbox_.ReadThrough(missed, rows, present));
  size_t stored = 0;
  for (size_t i = 0; i < count; ++i) {
    if (present[i] != 0 && RowLayout::Meta(rows + i * tier_.row_bytes()).step <= last_step)
      listed[stored++] = keys[i];
  }
  return stored;
}

// Alone, after a Find. Frees the slots of the batch's keys, and lists those in host memory.
absl::StatusOr<size_t> GpuClass::Vacate(gpu::Batch& batch, int64_t last_step, Key* listed) {
  gpu::Workspace& work = batch.work;
  {
    const TableLock locked(tier_, work);
    work.ClearCounters();
    work.Launch(gpu::Vacate{locked.table(), batch.view, batch.misses.keys, last_step},
                batch.view.size);
  }
  ASSIGN_OR_RETURN(const Counters counters, work.ReadCounters());
  if (listed != nullptr) work.Download(listed, batch.misses.keys, counters.listed);
  RETURN_IF_ERROR(work.Finish());
  return counters.listed;
}

// Holding flushing_. The rows stay where they are, now clean.
absl::Status GpuClass::WriteAll() {
  const auto list_in = [&](std::byte* memory, size_t slots) {
    auto* const keys = reinterpret_cast<Key*>(memory + staging_rows_ * tier_.row_bytes());
    auto* const tables = reinterpret_cast<uint32_t*>(keys + staging_rows_) + slots;
    return gpu::RowList{memory, keys,
                        options_.shape.has_owner ? reinterpret_cast<TableId*>(tables) : nullptr};
  };
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  for (uint32_t first = 0; staging_rows_ > 0 && first < tier_.capacity(); first += staging_rows_) {
    RETURN_IF_ERROR(outbox_.Deliver(outbox_.posted()));  // Which frees the staging memory.
    const gpu::RowList leaving = list_in(device_staging_.get(), staging_rows_);
    ASSIGN_OR_RETURN(GpuOutbox::Draft draft,
                     outbox_.DraftIn(leaving, list_in(pinned_staging_.get(), 0)));
    auto* const slots = reinterpret_cast<uint32_t*>(leaving.keys + staging_rows_);
    const uint32_t count = std::min(staging_rows_, tier_.capacity() - first);
    const TableLock locked(tier_, *work);
    work->ClearCounters();
    work->Launch(gpu::ListDirty{locked.table(), work->counters(), slots, first}, count);
    work->Launch(gpu::CopyOut{locked.table(), work->counters(), slots, leaving}, count,
                 tier_.row_lanes());
    ASSIGN_OR_RETURN(const Counters counters, work->ReadCounters());
    outbox_.Post(std::move(draft), counters.dirty);
  }
  return outbox_.Deliver(outbox_.posted());
}

absl::Status GpuClass::Flush() {
  if (const std::lock_guard lock(flushing_); !read_only_) RETURN_IF_ERROR(WriteAll());
  return lower_.Flush();
}

absl::Status GpuClass::Drop(std::span<const TableId> tables) {
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  const Alone alone(moves_);
  const GpuOutbox::Held held(outbox_);
  if (TableLock locked(tier_, *work); tables.size() == options_.tables) {
    locked.Clear();
    filled_ = 0;
  } else {
    work->Launch(gpu::VacateTables{locked.table(), work->Copied(tables),
                                   static_cast<uint32_t>(tables.size())},
                 tier_.capacity());
  }
  RETURN_IF_ERROR(work->Finish());
  RETURN_IF_ERROR(
      held.Forget([&](TableId table, Key) { return std::ranges::binary_search(tables, table); }));
  return lower_.Drop(tables);
}

// From the top down, because rows may go down meanwhile.
absl::Status GpuClass::ListUnwritten(KeyList& keys) {
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  const Alone alone(moves_);
  RETURN_IF_ERROR(tier_.ListUnwritten(*work, keys));
  RETURN_IF_ERROR(GpuOutbox::Held(outbox_).List(keys));
  return lower_.ListUnwritten(keys);
}

absl::Status GpuClass::Peek(KeySpan keys, std::byte* rows, uint8_t* found) {
  const Alone alone(moves_);
  const GpuOutbox::Held held(outbox_);
  RETURN_IF_ERROR(lower_.Peek(keys, rows, found));
  RETURN_IF_ERROR(held.Overlay(keys, rows, found));
  ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), {}));
  return tier_.Overlay(*work, keys, rows, found);
}

absl::Status GpuClass::EraseThrough(KeySpan keys) {
  std::vector<std::pair<TableId, Key>> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sorted[i] = {keys.table(i), keys[i]};
  std::ranges::sort(sorted);
  ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), {}));
  gpu::Batch batch(tier_, *work, keys);
  RETURN_IF_ERROR(work->Finish());

  const Alone alone(moves_);
  const GpuOutbox::Held held(outbox_);
  RETURN_IF_ERROR(lower_.EraseThrough(keys));
  RETURN_IF_ERROR(held.Forget([&](TableId table, Key key) {
    return std::ranges::binary_search(sorted, std::pair(table, key));
  }));
  {
    TableLock locked(tier_, *work);
    batch.Find(locked, Touch::kNone);
  }
  return Vacate(batch, INT64_MAX, nullptr).status();
}

void GpuClass::AddTo(TierStats& stats) {
  const absl::StatusOr<Counters> census = TakeCensus(stats.capacity_rows);
  if (!census.ok()) ++errors_;
  const Counters counters = census.value_or(Counters{});
  stats.hits += hits_;
  stats.misses += misses_;
  stats.rows += counters.listed;
  stats.bytes += counters.listed * tier_.row_bytes();
  stats.dirty_rows += counters.dirty + outbox_.keys();
  stats.evictions += evictions_;
  stats.bytes_read += rows_read_ * tier_.row_bytes();
  stats.bytes_written += rows_written_ * tier_.row_bytes();
  stats.errors += errors_ + outbox_.errors();
}

// Once the table is hidden every batch misses, and so waits: no row gets dirty again.
void GpuClass::Resize(uint64_t share) {
  const Timed timed(commons_.stalls.room);
  const Alone alone(moves_);
  const std::lock_guard lock(flushing_);
  tier_.SetHidden(true);
  const auto allocate = [&](uint64_t bytes) { return Guarded([&] { return Allocate(bytes); }); };
  absl::Status status;
  if (Guarded([&] { return WriteAll(); }).ok()) {
    const uint64_t before = share_;
    status = allocate(share);
    if (!status.ok() && !allocate(std::min(before, share)).ok()) allocate(0).IgnoreError();
  }
  tier_.SetHidden(false);
  if (status.ok()) return;
  ++errors_;
  LogWarning(absl::StrCat("[gpu] rows of ", tier_.row_bytes(), " bytes have room for only ",
                          tier_.capacity(), " for now: ", status.message()));
}

absl::StatusOr<Lease> GpuClass::Borrow(const Batch& request) {
  return commons_.Borrow(std::max(request.bags.keys.size(), request.bags.offsets.size()),
                         request.placement);
}

absl::StatusOr<Counters> GpuClass::TakeCensus(uint64_t& capacities) {
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  const TableLock locked(tier_, *work);
  capacities += tier_.capacity();
  work->Launch(gpu::Census{locked.table(), work->counters()}, tier_.capacity());
  return work->ReadCounters();
}

}  // namespace embertier
