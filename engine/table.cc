// Checks each call's arguments, takes the gate, and hands the call to the top tier.
#include "embertier/table.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/guarded.h"
#include "base/names.h"
#include "base/status.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/core.h"
#include "engine/owner.h"
#include "engine/prefetcher.h"
#include "engine/whole_table.h"
#include "kernels/float_mode.h"

namespace embertier {
namespace {

using Mode = Gate::Mode;

constexpr size_t kMostKeys = size_t{1} << 30;
constexpr size_t kLongestTag = 1024;

absl::Status CheckLength(const char* name, size_t length, size_t count, size_t width = 1) {
  if (length == count * width) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " has ", length, " values, but needs ",
                                                 count,
                                                 width == 1 ? "" : absl::StrCat(" x ", width)));
}

absl::Status CheckOptional(const char* name, size_t length, size_t count, size_t width = 1) {
  return length == 0 ? absl::OkStatus() : CheckLength(name, length, count, width);
}

absl::Status CheckBags(const Bags& bags, Placement placement) {
  if (static_cast<size_t>(bags.combiner) >= kNames<Combiner>.size()) {
    return absl::InvalidArgumentError("the combiner must be sum, mean or sqrtn");
  }
  if (bags.offsets.size() > kMostKeys) {
    return absl::InvalidArgumentError(absl::StrCat("a batch has at most ", kMostKeys, " bags"));
  }
  RETURN_IF_ERROR(CheckOptional("weights", bags.weights.size(), bags.keys.size()));
  if (placement.on_device && !bags.offsets.empty()) return absl::OkStatus();
  return CheckOffsets(bags.offsets, bags.keys.size());
}

// What every call into the engine runs inside.
template <typename Call>
auto InEngine(const Call& call) -> decltype(call()) {
  const DefaultFloatMode float_mode;
  return Guarded(call);
}

}  // namespace

struct Table::Impl {
  explicit Impl(Config config)
      : table(std::move(config)), prefetcher([this](std::span<const Key> keys) {
          return RunBatch(Mode::kRead, keys.size(), {},
                          [&] { return core.tiers().Prefetch(keys); });
        }) {}

  absl::Status CheckWritable() const {
    if (!table.config.read_only) return absl::OkStatus();
    return absl::FailedPreconditionError("the table was opened with read_only = true");
  }

  absl::Status CheckVersioned() const {
    if (table.config.ssd) return absl::OkStatus();
    return absl::FailedPreconditionError("commits need an [ssd] tier; use a snapshot instead");
  }

  // Runs `call` beside other batches.
  template <typename Call>
  auto RunBatch(Mode mode, size_t keys, Placement placement, Call call) -> decltype(call()) {
    return RunBatch(mode, mode == Mode::kWrite ? Wholeness::kWhole : Wholeness::kReadable, keys,
                    placement, call);
  }

  template <typename Call>
  auto RunBatch(Mode mode, Wholeness needed, size_t keys, Placement placement, Call call)
      -> decltype(call()) {
    RETURN_IF_ERROR(owner.Check());
    if (keys > kMostKeys) {
      return absl::InvalidArgumentError(absl::StrCat("a batch has at most ", kMostKeys, " keys"));
    }
    const Gate::Pass pass = core.gate.Enter(mode);
    RETURN_IF_ERROR(core.Check(needed));
    if (placement.on_device && !core.has_gpu()) {
      return absl::InvalidArgumentError("a batch in device memory needs a [gpu] tier");
    }
    if (mode == Mode::kWrite) {
      RETURN_IF_ERROR(CheckWritable());
      core.uncommitted.store(true, std::memory_order_relaxed);
    }
    return InEngine(call);
  }

  // Runs `call` while no other commit, load or the like does. A save may be streaming.
  template <typename Call>
  auto Maintain(Wholeness needed, Call call) -> decltype(call()) {
    RETURN_IF_ERROR(owner.Check());
    const std::lock_guard lock(core.maintenance);
    RETURN_IF_ERROR(core.Check(needed));
    return InEngine(call);
  }

  // The same with no save either. `call` gets the lock on `maintenance`, and checks the table.
  template <typename Call>
  absl::Status MaintainAlone(Call call) {
    RETURN_IF_ERROR(owner.Check());
    const std::lock_guard alone(core.snapshotting);
    std::unique_lock maintenance(core.maintenance);
    return InEngine([&] { return call(maintenance); });
  }

  // Gives a write that met a damaged row or a full disk a second try, with the table to itself.
  template <typename Call>
  absl::Status Rescue(const absl::Status& failure, Placement placement, Call call) {
    if (!table.config.ssd || placement.on_device) return failure;
    const absl::Status rescued = Maintain(Wholeness::kWhole, [&] {
      const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
      return call();
    });
    return rescued.ok() || TriedKeys(rescued) ? rescued : failure;
  }

  absl::Status ApplyGradients(UpdateBatch batch, const GradientOptions& options) {
    const OptimizerKind kind = table.config.optimizer.kind;
    if (kind == OptimizerKind::kNone || kind == OptimizerKind::kExternal) {
      return absl::FailedPreconditionError(absl::StrCat(
          "gradients need a fused [optimizer], but its kind is \"", NameOf(kind), "\""));
    }
    if (options.lr && !(std::isfinite(*options.lr) && *options.lr >= 0)) {
      return absl::InvalidArgumentError(absl::StrCat("lr must be 0 or more, not ", *options.lr));
    }
    if (kind == OptimizerKind::kFtrl && options.lr == 0.0) {
      return absl::InvalidArgumentError("ftrl divides by lr, which must be above 0");
    }
    if (options.step && (*options.step < 1 || *options.step > kLastStep)) {
      return absl::InvalidArgumentError(
          absl::StrCat("step must be from 1 to 2^62, not ", *options.step));
    }
    RETURN_IF_ERROR(CheckOptional("skip", options.skip.size(), batch.bags.keys.size()));
    batch.skip = options.skip;
    batch.placement = options.placement;
    return RunBatch(Mode::kWrite, batch.bags.keys.size(), batch.placement, [&] {
      const int64_t before = options.step ? table.step.exchange(*options.step) : table.step++;
      int64_t step = options.step.value_or(before + 1);
      batch.params = table.spec.GradientParams(options.lr, step);
      if (batch.bags.keys.empty()) return absl::OkStatus();
      absl::Status status = Guarded([&] { return core.pipeline().Update(batch); });
      if (!status.ok() && !TriedKeys(status)) table.step.compare_exchange_strong(step, before);
      return status;
    });
  }

  static constexpr int64_t kLastStep = int64_t{1} << 62;

  Owner owner;
  TableState table;
  Core core{table};
  Prefetcher prefetcher;
};

absl::StatusOr<std::unique_ptr<Table>> Internals::Open(const Config& config,
                                                       const HomeWrapper& wrap) {
  return InEngine([&]() -> absl::StatusOr<std::unique_ptr<Table>> {
    RETURN_IF_ERROR(ValidateConfig(config));
    auto impl = std::make_unique<Table::Impl>(WithDefaults(config));
    RETURN_IF_ERROR(impl->core.Open(wrap));
    return std::unique_ptr<Table>(new Table(std::move(impl)));
  });
}

Core& Internals::CoreOf(Table& table) { return table.impl_->core; }

absl::StatusOr<std::unique_ptr<Table>> Table::Open(const Config& config) {
  return Internals::Open(config, {});
}

Table::Table(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Table::~Table() {
  if (!impl_->owner.is_current()) {
    [[maybe_unused]] const Impl* const parents = impl_.release();
    return;
  }
  const Core& core = impl_->core;
  if (!core.closed && core.uncommitted && config().ssd && !config().read_only) {
    impl_->table.Warn("was not closed, and will reopen at its last commit");
  }
  Close({.commit = false}).IgnoreError();
}

absl::Status Table::Close(const CloseOptions& options) {
  Core& core = impl_->core;
  return impl_->MaintainAlone([&](auto&) {
    if (core.closed) return absl::OkStatus();
    const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
    return core.Close(options.commit);
  });
}

absl::Status Table::Lookup(std::span<const Key> keys, std::span<float> rows,
                           const LookupOptions& options) {
  const size_t n = keys.size();
  RETURN_IF_ERROR(CheckLength("rows", rows.size(), n, dim()));
  if (options.defaults.size() != dim()) {
    RETURN_IF_ERROR(CheckOptional("defaults, unless one row,", options.defaults.size(), n, dim()));
  }
  RETURN_IF_ERROR(CheckOptional("found", options.found.size(), n));
  RETURN_IF_ERROR(CheckOptional("state", options.state.size(), n, state_dim()));
  return impl_->RunBatch(options.insert ? Mode::kWrite : Mode::kRead, n, options.placement, [&] {
    return n == 0 ? absl::OkStatus()
                  : impl_->core.pipeline().Lookup(keys, rows, options, impl_->table.step);
  });
}

absl::Status Table::LookupPooled(const Bags& bags, std::span<float> pooled, Placement placement) {
  RETURN_IF_ERROR(CheckBags(bags, placement));
  RETURN_IF_ERROR(CheckLength("pooled", pooled.size(), bags.offsets.size() - 1, dim()));
  return impl_->RunBatch(Mode::kRead, bags.keys.size(), placement, [&] {
    return impl_->core.pipeline().LookupPooled(bags, pooled, placement);
  });
}

absl::Status Table::Contains(std::span<const Key> keys, std::span<uint8_t> found,
                             Placement placement) {
  RETURN_IF_ERROR(CheckLength("found", found.size(), keys.size()));
  return impl_->RunBatch(Mode::kRead, keys.size(), placement, [&] {
    if (keys.empty()) return absl::OkStatus();
    return impl_->core.pipeline().Lookup(keys, {}, {.found = found, .placement = placement}, 0);
  });
}

absl::Status Table::Upsert(std::span<const Key> keys, std::span<const float> rows,
                           const UpsertOptions& options) {
  const size_t n = keys.size();
  RETURN_IF_ERROR(CheckLength("rows", rows.size(), n, dim()));
  RETURN_IF_ERROR(CheckOptional("state", options.state.size(), n, state_dim()));
  RETURN_IF_ERROR(CheckOptional("steps", options.steps.size(), n));
  RETURN_IF_ERROR(CheckOptional("scores", options.scores.size(), n));
  Core& core = impl_->core;
  const auto upsert = [&] {
    return n == 0 ? absl::OkStatus()
                  : core.pipeline().Upsert(keys, rows, options, impl_->table.step);
  };
  absl::Status status = impl_->RunBatch(Mode::kWrite, n, options.placement, upsert);
  if (!absl::IsDataLoss(status)) return status;
  return impl_->Rescue(status, options.placement, [&] {
    RETURN_IF_ERROR(EraseInHome(core, impl_->table, keys, Erasing::kDamaged));
    core.uncommitted = true;
    return upsert();
  });
}

absl::Status Table::Accumulate(std::span<const Key> keys, std::span<const float> deltas,
                               Placement placement) {
  RETURN_IF_ERROR(CheckLength("deltas", deltas.size(), keys.size(), dim()));
  Core& core = impl_->core;
  return impl_->RunBatch(Mode::kWrite, keys.size(), placement, [&] {
    if (!keys.empty()) {
      RETURN_IF_ERROR(core.pipeline().Update({.bags = {.keys = keys},
                                              .terms = deltas,
                                              .params = impl_->table.spec.AccumulateParams(
                                                  impl_->table.step, impl_->table.accumulations),
                                              .placement = placement}));
    }
    ++impl_->table
          .accumulations;  // Only now, so that the retry of a failed call rounds as it would have.
    return absl::OkStatus();
  });
}

absl::Status Table::ApplyGradients(std::span<const Key> keys, std::span<const float> grads,
                                   const GradientOptions& options) {
  RETURN_IF_ERROR(CheckLength("grads", grads.size(), keys.size(), dim()));
  return impl_->ApplyGradients({.bags = {.keys = keys}, .terms = grads}, options);
}

absl::Status Table::ApplyPooledGradients(const Bags& bags, std::span<const float> grads,
                                         const GradientOptions& options) {
  RETURN_IF_ERROR(CheckBags(bags, options.placement));
  RETURN_IF_ERROR(CheckLength("grads", grads.size(), bags.offsets.size() - 1, dim()));
  return impl_->ApplyGradients({.bags = bags, .terms = grads}, options);
}

absl::Status Table::Erase(std::span<const Key> keys, Placement placement) {
  Core& core = impl_->core;
  absl::Status status = impl_->RunBatch(Mode::kWrite, keys.size(), placement, [&] {
    return keys.empty() ? absl::OkStatus() : core.pipeline().Erase(keys, placement);
  });
  if (!absl::IsDataLoss(status) && !absl::IsResourceExhausted(status)) return status;
  return impl_->Rescue(status, placement,
                       [&] { return EraseInHome(core, impl_->table, keys, Erasing::kAll); });
}

absl::Status Table::Clear() {
  Core& core = impl_->core;
  return impl_->MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(core.Check(Wholeness::kAny));
    RETURN_IF_ERROR(impl_->CheckWritable());
    const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
    return ClearTable(core, impl_->table);
  });
}

absl::StatusOr<uint64_t> Table::EraseOlderThan(int64_t step) {
  return impl_->Maintain(Wholeness::kWhole, [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(impl_->CheckWritable());
    return EraseOldRows(impl_->core, impl_->table, step);
  });
}

absl::StatusOr<std::shared_ptr<PendingPrefetch>> Table::Prefetch(std::span<const Key> keys) {
  return impl_->RunBatch(
      Mode::kRead, keys.size(), {}, [&]() -> absl::StatusOr<std::shared_ptr<PendingPrefetch>> {
        const bool useful = impl_->core.has_gpu() || impl_->core.home() != nullptr;
        return impl_->prefetcher.Start(useful ? keys : keys.first(0));
      });
}

absl::StatusOr<std::unique_ptr<Exporter>> Table::Export(const ExportOptions& options) {
  Core& core = impl_->core;
  return impl_->RunBatch(
      Mode::kRead, Wholeness::kWhole, 0, {}, [&]() -> absl::StatusOr<std::unique_ptr<Exporter>> {
        ASSIGN_OR_RETURN(const bool flushed, core.TryFlush());
        ASSIGN_OR_RETURN(std::unique_ptr<RowScan> scan, ScanAll(core, impl_->table, flushed));
        return impl_->table.exports.Start(std::move(scan), impl_->table.spec.layout, options);
      });
}

absl::StatusOr<uint64_t> Table::Size() {
  return impl_->RunBatch(Mode::kRead, 0, {}, [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(impl_->core.Refresh());
    return impl_->table.count.rows();
  });
}

absl::StatusOr<Stats> Table::GetStats() {
  return impl_->RunBatch(Mode::kRead, Wholeness::kAny, 0, {},
                         [&]() -> absl::StatusOr<Stats> { return impl_->core.Describe(); });
}

int64_t Table::step() const {
  if (FollowsHome(config())) {
    impl_->RunBatch(Mode::kRead, 0, {}, [&] { return impl_->core.Refresh(); }).IgnoreError();
  }
  return impl_->table.step;
}

absl::Status Table::SetStep(int64_t step) {
  if (step < 0 || step > Impl::kLastStep) {
    return absl::InvalidArgumentError(absl::StrCat("step must be from 0 to 2^62, not ", step));
  }
  return impl_->RunBatch(Mode::kWrite, 0, {}, [&] {
    impl_->table.step = step;
    return absl::OkStatus();
  });
}

const Config& Table::config() const { return impl_->table.config; }
size_t Table::dim() const { return impl_->table.spec.layout.dim; }
const std::vector<Slot>& Table::slots() const { return impl_->table.spec.slots; }
size_t Table::state_dim() const { return impl_->table.spec.layout.state_dim; }

absl::Status Table::Flush() {
  Core& core = impl_->core;
  RETURN_IF_ERROR(impl_->RunBatch(Mode::kRead, 0, {}, [&] { return core.tiers().Flush(); }));
  if (!config().redis || config().ssd || config().read_only) return absl::OkStatus();
  // Readers of a Redis home see the step and the size too.
  return impl_->Maintain(Wholeness::kReadable, [&] {
    const Gate::Pass pass = core.gate.Enter(Mode::kFreeze);
    return core.PublishState();
  });
}

absl::StatusOr<uint64_t> Table::Commit(std::string_view tag) {
  RETURN_IF_ERROR(impl_->CheckVersioned());
  RETURN_IF_ERROR(impl_->CheckWritable());
  if (tag.size() > kLongestTag) {
    return absl::InvalidArgumentError(absl::StrCat("a tag has at most ", kLongestTag, " bytes"));
  }
  return impl_->Maintain(Wholeness::kWhole, [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(impl_->core.FlushAhead(/*sync=*/true));
    const Gate::Pass pass = impl_->core.gate.Enter(Mode::kFreeze);
    return impl_->core.Commit(tag);
  });
}

absl::StatusOr<std::vector<CommitInfo>> Table::Commits() {
  RETURN_IF_ERROR(impl_->CheckVersioned());
  return impl_->Maintain(Wholeness::kAny, [&]() -> absl::StatusOr<std::vector<CommitInfo>> {
    return impl_->core.home()->Commits();
  });
}

absl::Status Table::Rollback(uint64_t commit_id) {
  Core& core = impl_->core;
  return impl_->MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(impl_->CheckVersioned());
    RETURN_IF_ERROR(impl_->CheckWritable());
    if (core.closed) return core.Check(Wholeness::kAny);
    const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
    return core.Rollback(commit_id);
  });
}

absl::Status Table::Save(const std::filesystem::path& folder, const SaveOptions& options) {
  return impl_->MaintainAlone([&](std::unique_lock<std::mutex>& maintenance) {
    RETURN_IF_ERROR(impl_->core.Check(Wholeness::kWhole));
    if (!config().read_only) impl_->core.uncommitted = true;
    return SaveSnapshot(impl_->core, impl_->table, folder, options, maintenance);
  });
}

absl::Status Table::Load(const std::filesystem::path& folder) {
  return impl_->MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(impl_->core.Check(Wholeness::kAny));
    if (!config().read_only) impl_->core.uncommitted = true;
    return LoadSnapshot(impl_->core, impl_->table, folder);
  });
}

int ShardOf(Key key, int shards) { return static_cast<int>(WorkerOf(key, std::max(shards, 1))); }

}  // namespace embertier
