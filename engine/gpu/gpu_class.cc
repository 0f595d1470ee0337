// A batch of hits locks the table once: Find, then the call's kernels. A batch with misses
// also holds `moving_` while it reads them from below. Only its holder adds or removes keys, so a
// key that it saw missing stays missing, and no fill can be stale. Hits never wait for it.
//
// Lock order: moving_, the writer's pause, the table. Nobody holds locks of two classes.
#include "engine/gpu/gpu_class.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/gpu/gpu_call.h"
#include "engine/gpu/gpu_writer.h"

namespace embertier {
namespace {

using gpu::Counters;
using gpu::Space;
using gpu::Touch;
using gpu::Workspace;
using Lease = gpu::WorkspacePool::Lease;
using TableLock = gpu::HashTier::TableLock;

int64_t Nanoseconds(std::chrono::nanoseconds time) { return time.count(); }
int64_t Now() { return Nanoseconds(std::chrono::steady_clock::now().time_since_epoch()); }

// Under the TableLock that counted the absent keys.
absl::Status CreateAndApply(GpuCall& call, absl::FunctionRef<void()> apply) {
  absl::Status status = call.CountNewKeys();
  if (status.ok()) apply();
  const absl::StatusOr<Counters> counters = call.batch.ReadCounters();
  status.Update(counters.status());
  if (counters.ok() && counters->nonfinite != 0) call.CountNonfinite();
  call.applied = status.ok();
  if (!status.ok()) call.UncountNewKeys();
  return status;
}

}  // namespace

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
      has_stores_(config.redis || config.ssd),
      backlog_(lower, options.shape.row_bytes),
      tier_(commons.pool, options.shape, config.eviction.policy, FollowsHome(config)) {
  if (FollowsHome(config)) {
    // Longer than any uptime, and short enough not to overflow.
    const std::chrono::milliseconds forever = std::chrono::hours(1000000);
    lifetime_ = Nanoseconds(std::min(config.max_staleness, forever));
  }
  if (!config.read_only)
    writer_ = std::make_unique<GpuWriter>(tier_, lower, config.eviction.threads > 0);
}

// Before any call, or with all locks and the table hidden and clean. Fails only if `share` > 0.
absl::Status GpuClass::Allocate(uint64_t share) {
  const gpu::Budget budget = gpu::Budget::Within(share, options_.shape);
  share_ = 0;
  filled_ = 0;
  if (writer_ != nullptr) RETURN_IF_ERROR(writer_->Allocate({}));
  RETURN_IF_ERROR(tier_.Allocate(budget.rows));
  if (writer_ != nullptr) RETURN_IF_ERROR(writer_->Allocate(budget));
  share_ = share;
  return absl::OkStatus();
}

// An erase goes down at once. A tombstone kept here would hold room in a full home that the
// count had already given to another key.
absl::Status GpuClass::Erase(TableState& table, std::span<const Key> keys, Placement placement) {
  const Timed timed(commons_.write_latency);
  const std::vector<TableId> tables(options_.shape.has_owner ? keys.size() : 0, table.number);
  ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), placement));
  gpu::Batch batch(tier_, *work, commons_.features[table.number], work->Input(keys, "keys"),
                   keys.size());
  batch.Dedup(gpu::Batch::Leader::kFirst);
  Key* vacated = work->Take<Key>(keys.size());
  Key* erased = work->Take<Key>(keys.size(), Space::kPinned);
  RETURN_IF_ERROR(work->Finish());

  const std::unique_lock moving = LockMoves();
  absl::Status status = backlog_.Drain();
  Fetched below;
  if (status.ok()) status = Fetch(batch, below);
  if (!status.ok()) return WithApplied(status, keys.size(), [](size_t) { return false; });
  backlog_.Reserve(keys.size(), 0);
  size_t count = 0;
  {
    const std::unique_lock paused = writer_->Pause();
    ASSIGN_OR_RETURN(count, Vacate(batch, vacated));
  }
  work->Download(erased, vacated, count);
  RETURN_IF_ERROR(work->Finish());
  for (size_t i = 0; i < below.keys.size(); ++i) {
    if (below.present[i] != 0) erased[count++] = below.keys[i];
  }
  if (count > 0)
    status = backlog_.Erase({{erased, count}, tables.empty() ? nullptr : tables.data()});
  table.count.Remove(count);
  if (status.ok()) return status;
  ++errors_;
  return WithApplied(status, keys.size(), [](size_t) { return true; });
}

absl::Status GpuClass::Prefetch(KeySpan keys) {
  std::vector<Part> parts;
  keys.ForRuns([&](TableId table, std::span<const Key> run, size_t first) {
    parts.push_back({.table = commons_.tables[table], .first_key = first, .keys = run.size()});
  });
  if (parts.empty()) return absl::OkStatus();
  const Batch request{.bags = {keys.keys}, .parts = parts};
  ASSIGN_OR_RETURN(const Lease work, Borrow(request));
  GpuCall call(tier_, *work, commons_.features, request, Touch::kPrefetch);
  return Run(call, [] {});
}

absl::Status GpuClass::Flush() {
  if (writer_ != nullptr) {
    if (backlog_.size() > 0) {
      const std::lock_guard moving(moving_);
      RETURN_IF_ERROR(backlog_.Drain());
    }
    const std::unique_lock paused = writer_->Pause();
    RETURN_IF_ERROR(writer_->WriteAll());
  }
  return lower_.Flush();
}

absl::Status GpuClass::Drop(std::span<const TableId> tables) {
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  const std::lock_guard moving(moving_);
  const std::unique_lock paused = PauseWriter();
  if (TableLock locked(tier_, *work); tables.size() == options_.tables) {
    locked.Clear();
    filled_ = 0;
  } else {
    work->Launch(gpu::VacateTables{locked.table(), work->Copied(tables),
                                   static_cast<uint32_t>(tables.size())},
                 tier_.capacity());
  }
  backlog_.Forget([&](TableId table, Key) { return std::ranges::binary_search(tables, table); });
  RETURN_IF_ERROR(work->Finish());
  return lower_.Drop(tables);
}

absl::Status GpuClass::ListUnwritten(KeyList& keys) {
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  const std::lock_guard moving(moving_);
  keys.append(backlog_.keys());
  RETURN_IF_ERROR(tier_.ListUnwritten(*work, keys));
  return lower_.ListUnwritten(keys);  // Last, because rows may go down meanwhile.
}

absl::Status GpuClass::Peek(KeySpan keys, std::byte* rows, uint8_t* found) {
  const std::lock_guard moving(moving_);
  RETURN_IF_ERROR(lower_.Peek(keys, rows, found));
  backlog_.Overlay(keys, rows, found);
  ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), {}));
  return tier_.Overlay(*work, keys, rows, found);
}

absl::Status GpuClass::EraseThrough(KeySpan keys) {
  std::vector<std::pair<TableId, Key>> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sorted[i] = {keys.table(i), keys[i]};
  std::ranges::sort(sorted);
  ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), {}));
  gpu::Batch batch(tier_, *work, keys);
  batch.Dedup(gpu::Batch::Leader::kFirst);
  Key* vacated = work->Take<Key>(keys.size());
  RETURN_IF_ERROR(work->Finish());

  const std::lock_guard moving(moving_);
  const std::unique_lock paused = writer_->Pause();
  RETURN_IF_ERROR(lower_.EraseThrough(keys));
  backlog_.Forget([&](TableId table, Key key) {
    return std::ranges::binary_search(sorted, std::pair(table, key));
  });
  return Vacate(batch, vacated).status();
}

void GpuClass::AddTo(TierStats& stats) {
  const absl::StatusOr<Counters> census = TakeCensus(stats.capacity_rows);
  if (!census.ok()) ++errors_;
  const Counters counters = census.value_or(Counters{});
  stats.hits += hits_;
  stats.misses += misses_;
  stats.rows += counters.listed;
  stats.bytes += counters.listed * tier_.row_bytes();
  stats.dirty_rows += counters.dirty + backlog_.size();
  stats.evictions += evictions_;
  stats.bytes_read += rows_read_ * tier_.row_bytes();
  stats.bytes_written += rows_written_ * tier_.row_bytes();
  stats.errors += errors_ + (writer_ ? writer_->errors() : 0);
}

// Once the table is hidden every batch misses, and so waits for moving_: no row gets dirty again.
void GpuClass::Resize(uint64_t share) {
  const Timed timed(commons_.stalls.room);
  const std::lock_guard moving(moving_);
  const std::unique_lock paused = PauseWriter();
  tier_.SetHidden(true);
  const auto allocate = [&](uint64_t bytes) { return Guarded([&] { return Allocate(bytes); }); };
  absl::Status status;
  if (writer_ == nullptr || Guarded([&] { return writer_->WriteAll(); }).ok()) {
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

std::unique_lock<std::mutex> GpuClass::PauseWriter() {
  return writer_ ? writer_->Pause() : std::unique_lock<std::mutex>();
}

std::unique_lock<std::mutex> GpuClass::LockMoves() {
  std::unique_lock lock(moving_, std::try_to_lock);
  if (!lock) {
    const Timed timed(commons_.stalls.fill);
    lock.lock();
  }
  return lock;
}

// Holding moving_ and the writer's pause. Frees the slots of the batch's keys, and lists those.
absl::StatusOr<size_t> GpuClass::Vacate(gpu::Batch& batch, Key* vacated) {
  TableLock locked(tier_, batch.work);
  batch.Find(locked, Touch::kNone);
  batch.work.Launch(gpu::Vacate{locked.table(), batch.view, vacated}, batch.view.size);
  ASSIGN_OR_RETURN(const Counters counters, batch.work.ReadCounters());
  return counters.listed;
}

absl::StatusOr<Counters> GpuClass::TakeCensus(uint64_t& capacities) {
  ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
  const TableLock locked(tier_, *work);
  capacities += tier_.capacity();
  work->Launch(gpu::Census{locked.table(), work->counters()}, tier_.capacity());
  return work->ReadCounters();
}

// Gives every key a place, then has `apply` queue the call's kernels. `apply` takes no memory.
absl::Status GpuClass::Run(GpuCall& call, absl::FunctionRef<void()> apply) {
  if (lifetime_) call.batch.stale_until = Now() - *lifetime_;
  absl::StatusOr<bool> done = RunHits(call, apply);
  absl::Status status = done.status();
  if (done.ok() && !*done) {
    status = RunMisses(call, apply);
    if (writer_ != nullptr && call.touch != Touch::kNone) writer_->Demand(call.batch.miss_count);
    if (commons_.balancer) commons_.balancer->Rebalance();
  }
  return call.Outcome(std::move(status));
}

// False, with nothing applied, if the batch has misses.
absl::StatusOr<bool> GpuClass::RunHits(GpuCall& call, absl::FunctionRef<void()> apply) {
  gpu::Batch& batch = call.batch;
  TableLock locked(tier_, batch.work);
  batch.Find(locked, call.touch);
  batch.view.gated = true;
  apply();
  batch.view.gated = false;
  ASSIGN_OR_RETURN(const Counters counters, batch.ReadCounters());
  if (counters.bad_offsets != 0) return call.ExplainOffsets();
  if (call.touch != Touch::kPrefetch) {
    hits_ += batch.view.size - counters.missing;
    misses_ += counters.missing;
    (batch.view.creates ? rows_written_ : rows_read_) += batch.view.size;
  }
  if (counters.nonfinite != 0) call.CountNonfinite();
  if (counters.missing != 0) return false;
  if (counters.absent != 0) RETURN_IF_ERROR(CreateAndApply(call, apply));
  return true;
}

absl::Status GpuClass::RunMisses(GpuCall& call, absl::FunctionRef<void()> apply) {
  gpu::Batch& batch = call.batch;
  Workspace& work = batch.work;
  const bool writes = batch.view.creates;
  if (call.touch == Touch::kPrefetch && has_stores_) RETURN_IF_ERROR(WarmHost(batch));

  const std::unique_lock moving =
      call.touch == Touch::kPrefetch ? std::unique_lock(moving_) : LockMoves();
  if (writes) RETURN_IF_ERROR(backlog_.Drain());
  const int64_t read_at = Now();
  Fetched below;
  RETURN_IF_ERROR(Fetch(batch, below));
  const bool any_rows =
      std::any_of(below.present, below.present + below.keys.size(), std::identity());
  batch.Stage(any_rows && call.touch != Touch::kNone ? below.rows : nullptr, below.present);
  const size_t watched = commons_.balancer && call.touch != Touch::kNone ? batch.miss_count : 0;
  batch.misses.left = work.Take<uint64_t>(watched);
  auto* left = work.Take<uint64_t>(watched, Space::kPinned);
  RETURN_IF_ERROR(work.Finish());  // The upload overlaps other calls' kernels.

  uint32_t unplaced = 0;
  Key* keys = nullptr;
  TableId* tables = nullptr;
  std::byte* rows = nullptr;
  uint8_t* dirty = nullptr;
  {
    TableLock locked(tier_, work);
    batch.Find(locked, call.touch == Touch::kNone ? Touch::kNone : Touch::kPin);
    batch.Install(backlog_.size() == 0 ? call.touch : Touch::kNone, gpu::kDirty | gpu::kWriting,
                  read_at);
    if (!writes) apply();
    work.Download(left, batch.misses.left, watched);
    ASSIGN_OR_RETURN(const Counters counters, batch.ReadCounters());
    evictions_ += counters.evicted;
    if (watched > 0) {
      filled_ = std::min<uint64_t>(filled_ + counters.filled, tier_.capacity());
      commons_.balancer->Missed(options_.number, below.span(), left);
    }
    if (!writes) return absl::OkStatus();
    unplaced = counters.unplaced;
    backlog_.Reserve(unplaced, unplaced);
    keys = work.Take<Key>(unplaced);
    tables = work.Take<TableId>(below.tables != nullptr ? unplaced : 0);
    rows = work.Take<std::byte>(unplaced * tier_.row_bytes());
    dirty = work.Take<uint8_t>(unplaced);
    RETURN_IF_ERROR(CreateAndApply(call, apply));
  }
  if (unplaced == 0) return absl::OkStatus();

  // The rows that stayed in scratch go down now, through the buffers that brought them up.
  const Timed timed(commons_.stalls.room);
  work.Launch(gpu::CopyOut{batch.table, batch.misses.unplaced, keys, tables, rows, dirty}, unplaced,
              tier_.row_lanes());
  work.Download(below.keys.data(), keys, unplaced);
  if (tables != nullptr) work.Download(below.tables, tables, unplaced);
  work.Download(below.rows, rows, unplaced * tier_.row_bytes());
  work.Download(below.present, dirty, unplaced);
  RETURN_IF_ERROR(work.Finish());
  return WriteThrough(below, unplaced);
}

// Of the first `size` of `out`, writes those that `present` now marks as dirty.
absl::Status GpuClass::WriteThrough(const Fetched& out, size_t size) {
  const size_t row_bytes = tier_.row_bytes();
  size_t count = 0;
  for (size_t i = 0; i < size; ++i) {
    if (out.present[i] == 0) continue;
    if (count != i) memcpy(out.rows + count * row_bytes, out.rows + i * row_bytes, row_bytes);
    if (out.tables != nullptr) out.tables[count] = out.tables[i];
    out.keys[count++] = out.keys[i];
  }
  absl::Status status =
      count > 0 ? backlog_.Write(out.span().first(count), out.rows) : absl::OkStatus();
  if (!status.ok()) ++errors_;
  return status;
}

absl::Status GpuClass::FindMisses(gpu::Batch& batch, Fetched& below) {
  {
    TableLock locked(tier_, batch.work);
    batch.Find(locked, Touch::kNone);
  }
  RETURN_IF_ERROR(batch.ListMisses());
  const size_t count = batch.miss_count;
  below = {{batch.work.Fetched(batch.misses.keys, count), count},
           batch.work.Fetched(batch.misses.tables, count),
           batch.work.Take<std::byte>(count * tier_.row_bytes(), Space::kPinned),
           batch.work.Take<uint8_t>(count, Space::kPinned)};
  return batch.work.Finish();
}

// Holding moving_.
absl::Status GpuClass::Fetch(gpu::Batch& batch, Fetched& below) {
  RETURN_IF_ERROR(FindMisses(batch, below));
  if (below.keys.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(lower_.ReadRows(below.span(), below.rows, below.present));
  backlog_.Overlay(below.span(), below.rows, below.present);
  return absl::OkStatus();
}

// Waits for the stores without moving_, which the current step may need. The rows are then
// fetched from the host tier, to which the two together are one use.
absl::Status GpuClass::WarmHost(gpu::Batch& batch) {
  Fetched below;
  RETURN_IF_ERROR(FindMisses(batch, below));
  return below.keys.empty() ? absl::OkStatus() : lower_.Prefetch(below.span());
}

}  // namespace embertier
