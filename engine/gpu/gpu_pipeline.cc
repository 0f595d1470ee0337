// A batch of hits locks the table once: Find, then the call's kernels. A batch with misses
// also holds `moving_` while it reads them from below. Only its holder adds or removes keys, so a
// key that it saw missing stays missing, and no fill can be stale. Hits never wait for it.
//
// Lock order: moving_, the writer's pause, the table.
#include "engine/gpu/gpu_pipeline.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/guarded.h"
#include "base/status.h"
#include "engine/gpu/gpu_call.h"
#include "engine/gpu/gpu_writer.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier {
namespace {

using gpu::Columns;
using gpu::Counters;
using gpu::Space;
using gpu::Touch;
using gpu::Workspace;
using Lease = gpu::WorkspacePool::Lease;
using TableLock = gpu::HashTier::TableLock;

int64_t Nanoseconds(std::chrono::nanoseconds time) { return time.count(); }
int64_t Now() { return Nanoseconds(std::chrono::steady_clock::now().time_since_epoch()); }

class GpuPipeline final : public GpuTiers, public GpuBudget {
 public:
  GpuPipeline(const Config& config, TableState& table, LowerTiers& lower, Stalls& stalls)
      : layout_(table.spec.layout),
        lower_(lower),
        table_(table),
        stalls_(stalls),
        has_stores_(config.redis || config.ssd),
        backlog_(lower, layout_.row_bytes()) {
    if (FollowsHome(config)) {
      // Longer than any uptime, and short enough not to overflow.
      const std::chrono::milliseconds forever = std::chrono::hours(1000000);
      lifetime_ = Nanoseconds(std::min(config.max_staleness, forever));
    }
  }

  absl::Status Open(int device, const Config& config, const gpu::Budget& budget) {
    ASSIGN_OR_RETURN(device_, gpu::OpenDevice(device));
    ASSIGN_OR_RETURN(tier_, gpu::HashTier::Open(*device_, budget.rows, table_.spec,
                                                config.eviction.policy, lifetime_.has_value()));
    if (config.read_only) return absl::OkStatus();
    ASSIGN_OR_RETURN(
        writer_, GpuWriter::Open(*device_, *tier_, budget, lower_, config.eviction.threads > 0));
    return absl::OkStatus();
  }

  GpuTiers& size_class(size_t /*number*/) override { return *this; }

  absl::StatusOr<std::vector<int64_t>> ReadOffsets(std::span<const int64_t> offsets, size_t stride,
                                                   Placement placement) override {
    std::vector<int64_t> all(offsets.size());
    ASSIGN_OR_RETURN(const Lease work, Borrow(offsets.size(), placement));
    work->Download(all.data(), work->Input(offsets, "offsets"), all.size());
    RETURN_IF_ERROR(work->Finish());
    std::vector<int64_t> picked;
    for (size_t i = 0; i < all.size(); i += stride) picked.push_back(all[i]);
    return picked;
  }

  absl::Status Lookup(const Batch& features, std::span<float> rows,
                      const LookupOptions& options) override {
    const std::span<const Key> keys = features.bags.keys;
    const int64_t step = table_.step;
    const Timed timed(read_latency_);
    ASSIGN_OR_RETURN(const Lease work, Borrow(keys.size(), features.placement));
    GpuCall call{gpu::Batch(*tier_, *work, work->Input(keys, "keys"), keys.size(),
                            work->Output(options.found, "found")),
                 rows.empty() ? Touch::kNone : Touch::kLookup};
    gpu::Batch& batch = call.batch;
    float* out = work->Output(rows, "rows");
    float* state = work->Output(options.state, "state");
    const float* defaults = work->Input(options.defaults, "defaults");
    const uint32_t stride = options.defaults.size() > layout_.dim ? layout_.dim : 0;
    const Columns columns = Columns::For(layout_, {out, defaults});
    batch.view.creates = options.insert;
    if (options.insert) batch.Dedup(gpu::Batch::Leader::kFirst);
    absl::Status status = Run(call, [&] {
      if (options.insert) {
        work->Launch(gpu::Assign{.table = batch.table,
                                 .batch = batch.view,
                                 .rows = defaults,
                                 .step = step,
                                 .row_stride = stride,
                                 .only_absent = true,
                                 .wide = columns.wide},
                     keys.size(), columns.lanes);
      }
      if (rows.empty()) return;
      work->Launch(gpu::Gather{batch.table, batch.view, out, state, defaults, stride, columns.wide},
                   keys.size(), columns.lanes);
    });
    if (!status.ok() && !call.applied) return status;
    work->Deliver(rows, out);
    work->Deliver(options.state, state);
    work->Deliver(options.found, batch.view.found);
    status.Update(work->Finish());
    return status;
  }

  absl::Status LookupPooled(const Batch& features, std::span<float> pooled) override {
    const Bags& bags = features.bags;
    const Placement placement = features.placement;
    const Timed timed(read_latency_);
    ASSIGN_OR_RETURN(const Lease work,
                     Borrow(std::max(bags.keys.size(), bags.offsets.size()), placement));
    GpuCall call{gpu::Batch(*tier_, *work, work->Input(bags.keys, "keys"), bags.keys.size()),
                 Touch::kLookup};
    float* out = work->Output(pooled, "pooled");
    const GpuCall::Pooling pooling = call.ScaleBags(bags, placement);
    const Columns columns = Columns::For(layout_, {out});
    RETURN_IF_ERROR(Run(call, [&] {
      work->Launch(gpu::Pool{call.batch.table, call.batch.view, pooling.offsets, pooling.scales,
                             out, columns.wide},
                   bags.offsets.size() - 1, columns.lanes);
    }));
    work->Deliver(pooled, out);
    return work->Finish();
  }

  absl::Status Upsert(TableState& /*table*/, std::span<const Key> keys, std::span<const float> rows,
                      const UpsertOptions& options, int64_t step) override {
    const Timed timed(write_latency_);
    ASSIGN_OR_RETURN(const Lease work, Borrow(keys.size(), options.placement));
    GpuCall call{gpu::Batch(*tier_, *work, work->Input(keys, "keys"), keys.size()), Touch::kWrite};
    gpu::Assign assign{.rows = work->Input(rows, "rows"),
                       .state = work->Input(options.state, "state"),
                       .steps = work->Input(options.steps, "steps"),
                       .scores = work->Input(options.scores, "scores"),
                       .step = step,
                       .row_stride = layout_.dim};
    const Columns columns = Columns::For(layout_, {assign.rows});
    assign.wide = columns.wide;
    call.batch.view.creates = true;
    call.batch.Dedup(gpu::Batch::Leader::kLast);
    return Run(call, [&] {
      assign.table = call.batch.table;
      assign.batch = call.batch.view;
      work->Launch(assign, keys.size(), columns.lanes);
    });
  }

  absl::Status Update(const Batch& update, std::span<const float> given,
                      std::span<const uint8_t> skip) override {
    const UpdateParams& params = update.parts.front().params;
    const Timed timed(write_latency_);
    const Bags& bags = update.bags;
    ASSIGN_OR_RETURN(const Lease work,
                     Borrow(std::max(bags.keys.size(), bags.offsets.size()), update.placement));
    GpuCall call{gpu::Batch(*tier_, *work, work->Input(bags.keys, "keys"), bags.keys.size()),
                 Touch::kWrite, skip};
    gpu::Batch& batch = call.batch;
    batch.view.creates = true;
    batch.view.skip = work->Copied(skip);
    const float* values = work->Input(given, "grads");
    const GpuCall::Pooling pooling =
        bags.offsets.empty() ? GpuCall::Pooling{} : call.ScaleBags(bags, update.placement);
    const gpu::Terms terms = GroupTerms(batch, values, pooling.scales, pooling.bag_of);
    const uint32_t lanes = params.rule == Rule::kRowwiseAdagrad
                               ? gpu::kWarpLanes
                               : Columns::For(layout_, {values}).lanes;
    return Run(call, [&] {
      work->Launch(gpu::Optimize{batch.table, batch.view, terms, params}, bags.keys.size(), lanes);
    });
  }

  // An erase goes down at once. A tombstone kept here would hold room in a full home that the
  // count had already given to another key.
  absl::Status Erase(TableState& /*table*/, std::span<const Key> keys,
                     Placement placement) override {
    const Timed timed(write_latency_);
    ASSIGN_OR_RETURN(const Lease work, Borrow(keys.size(), placement));
    gpu::Batch batch(*tier_, *work, work->Input(keys, "keys"), keys.size());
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
    if (count > 0) status = backlog_.Erase({erased, count});
    table_.count.Remove(count);
    if (status.ok()) return status;
    ++errors_;
    return WithApplied(status, keys.size(), [](size_t) { return true; });
  }

  absl::Status Prefetch(KeySpan keys) override {
    ASSIGN_OR_RETURN(const Lease work, Borrow(keys.size(), {}));
    GpuCall call{gpu::Batch(*tier_, *work, work->Copied(keys.keys), keys.size()), Touch::kPrefetch};
    return Run(call, [] {});
  }

  absl::Status Flush() override {
    if (writer_ != nullptr) {
      if (backlog_.size() > 0) {
        const std::lock_guard moving(moving_);
        RETURN_IF_ERROR(backlog_.Drain());
      }
      RETURN_IF_ERROR(writer_->WriteAll());
    }
    return lower_.Flush();
  }

  absl::Status Drop(std::span<const TableId> tables) override {
    ASSIGN_OR_RETURN(const Lease work, Borrow(0, {}));
    const std::lock_guard moving(moving_);
    const std::unique_lock paused = writer_ ? writer_->Pause() : std::unique_lock<std::mutex>();
    TableLock(*tier_, *work).Clear();
    backlog_.Clear();
    RETURN_IF_ERROR(work->Finish());
    return lower_.Drop(tables);
  }

  absl::Status ListUnwritten(KeyList& keys) override {
    ASSIGN_OR_RETURN(const Lease work, Borrow(0, {}));
    const std::lock_guard moving(moving_);
    std::vector<Key> here(backlog_.keys().begin(), backlog_.keys().end());
    RETURN_IF_ERROR(tier_->ListUnwritten(*work, here));
    keys.append(here, 0);
    return lower_.ListUnwritten(keys);  // Last, because rows may go down meanwhile.
  }

  absl::Status Peek(KeySpan keys, std::byte* rows, uint8_t* found) override {
    const std::lock_guard moving(moving_);
    RETURN_IF_ERROR(lower_.Peek(keys, rows, found));
    backlog_.Overlay(keys.keys, rows, found);
    ASSIGN_OR_RETURN(const Lease work, Borrow(keys.size(), {}));
    return tier_->Overlay(*work, keys.keys, rows, found);
  }

  absl::Status EraseThrough(KeySpan keys) override {
    std::vector<Key> sorted(keys.keys.begin(), keys.keys.end());
    std::ranges::sort(sorted);
    ASSIGN_OR_RETURN(const Lease work, Borrow(keys.size(), {}));
    gpu::Batch batch(*tier_, *work, work->Copied(keys.keys), keys.size());
    batch.Dedup(gpu::Batch::Leader::kFirst);
    Key* vacated = work->Take<Key>(keys.size());
    RETURN_IF_ERROR(work->Finish());

    const std::lock_guard moving(moving_);
    const std::unique_lock paused = writer_->Pause();
    RETURN_IF_ERROR(lower_.EraseThrough(keys));
    backlog_.Forget(sorted);
    return Vacate(batch, vacated).status();
  }

  TierStats Describe() override {
    const absl::StatusOr<Counters> census = TakeCensus();
    if (!census.ok()) ++errors_;
    const Counters counters = census.value_or(Counters{});
    return {.name = "gpu",
            .detail = device_->name(),
            .hits = hits_,
            .misses = misses_,
            .rows = counters.listed,
            .bytes = counters.listed * layout_.row_bytes(),
            .capacity_rows = tier_->capacity(),
            .dirty_rows = counters.dirty + backlog_.size(),
            .evictions = evictions_,
            .bytes_read = rows_read_ * layout_.row_bytes(),
            .bytes_written = rows_written_ * layout_.row_bytes(),
            .errors = errors_ + (writer_ ? writer_->errors() : 0),
            .read_latency = read_latency_.Summary(),
            .write_latency = write_latency_.Summary()};
  }

 private:
  // What the tiers below hold for a batch's misses, in pinned memory.
  struct Fetched {
    std::span<Key> keys;
    std::byte* rows = nullptr;
    uint8_t* present = nullptr;
  };

  absl::StatusOr<Lease> Borrow(size_t items, Placement placement) {
    if (items <= gpu::kMaxRows) return tier_->pool().Borrow(placement);
    return absl::InvalidArgumentError(
        absl::StrCat("a GPU tier takes at most ", gpu::kMaxRows, " keys a call; split the batch"));
  }

  std::unique_lock<std::mutex> LockMoves() {
    std::unique_lock lock(moving_, std::try_to_lock);
    if (!lock) {
      const Timed timed(stalls_.fill);
      lock.lock();
    }
    return lock;
  }

  // Holding moving_ and the writer's pause. Frees the slots of the batch's keys, and lists those.
  absl::StatusOr<size_t> Vacate(gpu::Batch& batch, Key* vacated) {
    TableLock locked(*tier_, batch.work);
    batch.Find(locked, Touch::kNone);
    batch.work.Launch(gpu::Vacate{locked.table(), batch.view, vacated}, batch.view.size);
    ASSIGN_OR_RETURN(const Counters counters, batch.work.ReadCounters());
    return counters.listed;
  }

  absl::StatusOr<Counters> TakeCensus() {
    ASSIGN_OR_RETURN(const Lease work, Borrow(0, {}));
    const TableLock locked(*tier_, *work);
    work->Launch(gpu::Census{locked.table(), work->counters()}, tier_->capacity());
    return work->ReadCounters();
  }

  // Gives every key a place, then has `apply` queue the call's kernels. `apply` takes no memory.
  absl::Status Run(GpuCall& call, absl::FunctionRef<void()> apply) {
    if (lifetime_) call.batch.stale_until = Now() - *lifetime_;
    absl::StatusOr<bool> done = RunHits(call, apply);
    absl::Status status = done.status();
    if (done.ok() && !*done) {
      status = RunMisses(call, apply);
      if (writer_ != nullptr && call.touch != Touch::kNone) writer_->Demand(call.batch.miss_count);
    }
    if (!call.refused.empty()) status.Update(table_.count.Full());
    return status.ok() ? status : call.Failed(status);
  }

  // False, with nothing applied, if the batch has misses.
  absl::StatusOr<bool> RunHits(GpuCall& call, absl::FunctionRef<void()> apply) {
    gpu::Batch& batch = call.batch;
    TableLock locked(*tier_, batch.work);
    batch.Find(locked, call.touch);
    batch.view.gated = true;
    apply();
    batch.view.gated = false;
    ASSIGN_OR_RETURN(const Counters counters, batch.work.ReadCounters());
    if (counters.bad_offsets != 0) return call.ExplainOffsets();
    if (call.touch != Touch::kPrefetch) {
      hits_ += batch.view.size - counters.missing;
      misses_ += counters.missing;
      (batch.view.creates ? rows_written_ : rows_read_) += batch.view.size;
    }
    table_.nonfinite_gradients += counters.nonfinite;
    if (counters.missing != 0) return false;
    if (counters.absent != 0) RETURN_IF_ERROR(CreateAndApply(call, counters.absent, apply));
    return true;
  }

  absl::Status RunMisses(GpuCall& call, absl::FunctionRef<void()> apply) {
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
    RETURN_IF_ERROR(work.Finish());  // The upload overlaps other calls' kernels.

    uint32_t unplaced = 0;
    Key* keys = nullptr;
    std::byte* rows = nullptr;
    uint8_t* dirty = nullptr;
    {
      TableLock locked(*tier_, work);
      batch.Find(locked, call.touch == Touch::kNone ? Touch::kNone : Touch::kPin);
      batch.Install(backlog_.size() == 0 ? call.touch : Touch::kNone, gpu::kDirty | gpu::kWriting,
                    read_at);
      if (!writes) apply();
      ASSIGN_OR_RETURN(const Counters counters, work.ReadCounters());
      evictions_ += counters.evicted;
      if (!writes) return absl::OkStatus();
      unplaced = counters.unplaced;
      backlog_.Reserve(unplaced, unplaced);
      keys = work.Take<Key>(unplaced);
      rows = work.Take<std::byte>(unplaced * layout_.row_bytes());
      dirty = work.Take<uint8_t>(unplaced);
      RETURN_IF_ERROR(CreateAndApply(call, counters.absent, apply));
    }
    if (unplaced == 0) return absl::OkStatus();

    // The rows that stayed in scratch go down now, through the buffers that brought them up.
    const Timed timed(stalls_.room);
    work.Launch(gpu::CopyOut{batch.table, batch.misses.unplaced, keys, rows, dirty}, unplaced,
                tier_->row_lanes());
    work.Download(below.keys.data(), keys, unplaced);
    work.Download(below.rows, rows, unplaced * layout_.row_bytes());
    work.Download(below.present, dirty, unplaced);
    RETURN_IF_ERROR(work.Finish());
    return WriteThrough(below.keys.first(unplaced), below.rows, below.present);
  }

  absl::Status WriteThrough(std::span<Key> keys, std::byte* rows, const uint8_t* dirty) {
    const size_t row_bytes = layout_.row_bytes();
    size_t count = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (dirty[i] == 0) continue;
      if (count != i) memcpy(rows + count * row_bytes, rows + i * row_bytes, row_bytes);
      keys[count++] = keys[i];
    }
    absl::Status status = count > 0 ? backlog_.Write(keys.first(count), rows) : absl::OkStatus();
    if (!status.ok()) ++errors_;
    return status;
  }

  // Under the TableLock that counted `absent`.
  absl::Status CreateAndApply(GpuCall& call, uint32_t absent, absl::FunctionRef<void()> apply) {
    const uint64_t granted = absent > 0 ? table_.count.TryAdd(absent) : 0;
    absl::Status status =
        granted < absent ? Guarded([&] { return call.CreateOnly(granted); }) : absl::OkStatus();
    if (status.ok()) apply();
    const absl::StatusOr<Counters> counters = call.batch.work.ReadCounters();
    status.Update(counters.status());
    if (counters.ok()) table_.nonfinite_gradients += counters->nonfinite;
    call.applied = status.ok();
    if (!status.ok()) table_.count.Remove(granted);
    return status;
  }

  absl::Status FindMisses(gpu::Batch& batch, Fetched& below) {
    {
      TableLock locked(*tier_, batch.work);
      batch.Find(locked, Touch::kNone);
    }
    RETURN_IF_ERROR(batch.ListMisses());
    const size_t count = batch.miss_count;
    below = {{batch.work.Take<Key>(count, Space::kPinned), count},
             batch.work.Take<std::byte>(count * layout_.row_bytes(), Space::kPinned),
             batch.work.Take<uint8_t>(count, Space::kPinned)};
    batch.work.Download(below.keys.data(), batch.misses.keys, count);
    return batch.work.Finish();
  }

  // Holding moving_.
  absl::Status Fetch(gpu::Batch& batch, Fetched& below) {
    RETURN_IF_ERROR(FindMisses(batch, below));
    if (below.keys.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(lower_.ReadRows(below.keys, below.rows, below.present));
    backlog_.Overlay(below.keys, below.rows, below.present);
    return absl::OkStatus();
  }

  // Waits for the stores without moving_, which the current step may need. The rows are then
  // fetched from the host tier, to which the two together are one use.
  absl::Status WarmHost(gpu::Batch& batch) {
    Fetched below;
    RETURN_IF_ERROR(FindMisses(batch, below));
    return below.keys.empty() ? absl::OkStatus() : lower_.Prefetch(below.keys);
  }

  const RowLayout layout_;
  LowerTiers& lower_;
  TableState& table_;
  Stalls& stalls_;
  const bool has_stores_;
  std::optional<int64_t> lifetime_;  // Of a cached row, in nanoseconds.

  std::atomic<uint64_t> hits_{0};
  std::atomic<uint64_t> misses_{0};
  std::atomic<uint64_t> rows_read_{0};
  std::atomic<uint64_t> rows_written_{0};
  std::atomic<uint64_t> evictions_{0};
  std::atomic<uint64_t> errors_{0};
  Histogram read_latency_;
  Histogram write_latency_;

  std::mutex moving_;
  GpuBacklog backlog_;  // Guarded by moving_.
  std::unique_ptr<gpu::Device> device_;
  std::unique_ptr<gpu::HashTier> tier_;
  std::unique_ptr<GpuWriter> writer_;  // Null if read-only.
};

absl::Status Unusable(const GpuConfig& config, const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return status;
  if (config.optional) return absl::UnavailableError(status.message());
  return absl::UnavailableError(
      absl::StrCat("[gpu] ", status.message(), "; ",
                   absl::IsResourceExhausted(status) ? "lower its capacity" : "remove the section",
                   ", or set optional = true to go on without a GPU"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<GpuBudget>> OpenGpu(const Config& config, Tables tables,
                                                   std::span<LowerTiers* const> lower,
                                                   Stalls& stalls) {
  TableState& table = *tables.front();
  if (table.in_collection) return absl::UnimplementedError("a collection has no GPU tier yet");
  const GpuConfig settings = config.gpu.value_or(GpuConfig{});
  ASSIGN_OR_RETURN(const gpu::Budget budget,
                   gpu::Budget::For(settings, table.spec.layout.row_bytes()));
  auto pipeline = std::make_unique<GpuPipeline>(config, table, *lower.front(), stalls);
  const absl::Status status = pipeline->Open(settings.device, config, budget);
  if (!status.ok()) return Unusable(settings, status);
  return std::unique_ptr<GpuBudget>(std::move(pipeline));
}

absl::StatusOr<Footprint::Tier> GpuFootprint(const GpuConfig& config,
                                             std::span<const size_t> row_bytes) {
  ASSIGN_OR_RETURN(const gpu::Budget budget, gpu::Budget::For(config, row_bytes.back()));
  Footprint::Tier tier{"gpu", budget.rows, budget.device_bytes, budget.pinned_bytes};
  if (config.device == GpuConfig::kEmulated) tier.host_bytes += tier.device_bytes;
  return tier;
}

absl::StatusOr<std::string> ProbeGpu(const GpuConfig& config) {
  const absl::StatusOr<std::unique_ptr<gpu::Device>> device = gpu::OpenDevice(config.device);
  if (!device.ok()) return Unusable(config, device.status());
  return (*device)->name();
}

}  // namespace embertier
