// Checks each call's arguments, and hands it on as a batch of one part.
#include "embertier/table.h"

#include <algorithm>
#include <utility>

#include "engine/calls.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/rules.h"
#include "engine/whole_table.h"

namespace embertier {

using Mode = Gate::Mode;

struct Table::Impl {
  Tables alone() const { return core.tables().subspan(table.number, 1); }
  Pipeline& pipeline() const { return core.pipeline(table.size_class); }

  // `part` outlives the batch.
  Batch BatchOf(const Bags& bags, Placement placement, Part& part) const {
    part = {.table = &table, .keys = bags.keys.size()};
    return {bags,
            {&part, 1},
            std::max<size_t>(bags.offsets.size(), 1) - 1,
            table.spec.layout.dim,
            placement};
  }

  template <typename Call>
  auto Run(Mode mode, size_t keys, Placement placement, Call call) const -> decltype(call()) {
    return calls.Run(mode, alone(), mode == Mode::kWrite ? Wholeness::kWhole : Wholeness::kReadable,
                     keys, placement, call);
  }

  // Runs `write`, which stores or erases `keys` whatever their counts.
  template <typename Write>
  absl::Status Store(std::span<const Key> keys, Placement placement, std::span<const int64_t> steps,
                     Write write) const {
    if (keys.empty()) return absl::OkStatus();
    Part part;
    const Batch batch = BatchOf({keys}, placement, part);
    Rules rules(core, batch);
    RETURN_IF_ERROR(rules.BeforeStoring(steps));
    return write();
  }

  // Gives a write that met a damaged row or a full disk a second try, with the tiers to itself.
  template <typename Call>
  absl::Status Rescue(const absl::Status& failure, Placement placement, Call call) const {
    if (!core.config.ssd || placement.on_device) return failure;
    const absl::Status rescued = calls.Maintain(alone(), Wholeness::kWhole, [&] {
      const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
      return call();
    });
    return rescued.ok() || TriedKeys(rescued) ? rescued : failure;
  }

  absl::Status CheckPlain(const char* action) const {
    if (!table.in_collection) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "table \"", table.config.name, "\" is in a collection; ", action, " the collection"));
  }

  Calls& calls;
  TableState& table;
  std::unique_ptr<Calls> own_calls = {};  // Unless a collection has them.
  Core& core = calls.core;
};

absl::StatusOr<std::unique_ptr<Table>> Internals::Open(const Config& config,
                                                       const HomeWrapper& wrap) {
  return InEngine([&]() -> absl::StatusOr<std::unique_ptr<Table>> {
    if (!config.tables.empty()) {
      return absl::InvalidArgumentError("the config has [tables]; open it as a Collection");
    }
    ASSIGN_OR_RETURN(std::unique_ptr<Calls> calls, Calls::Open(config, wrap));
    std::unique_ptr<Table> table = Member(*calls, *calls->core.tables()[0]);
    table->impl_->own_calls = std::move(calls);
    return table;
  });
}

std::unique_ptr<Table> Internals::Member(Calls& calls, TableState& table) {
  return std::unique_ptr<Table>(
      new Table(std::make_unique<Table::Impl>(Table::Impl{calls, table})));
}

Core& Internals::CoreOf(Table& table) { return table.impl_->core; }

absl::StatusOr<std::unique_ptr<Table>> Table::Open(const Config& config) {
  return Internals::Open(config, {});
}

Table::Table(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Table::~Table() {
  if (impl_->own_calls) Calls::Destroy(std::move(impl_->own_calls));
}

absl::Status Table::Close(const CloseOptions& options) {
  RETURN_IF_ERROR(impl_->CheckPlain("close"));
  return impl_->calls.Close(options.commit);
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
  Part part;
  return impl_->calls.Lookup(impl_->BatchOf({keys}, options.placement, part), rows, options);
}

absl::Status Table::LookupPooled(const Bags& bags, std::span<float> pooled, Placement placement) {
  RETURN_IF_ERROR(CheckBags(bags, placement));
  RETURN_IF_ERROR(CheckLength("pooled", pooled.size(), bags.offsets.size() - 1, dim()));
  Part part;
  return impl_->calls.Lookup(impl_->BatchOf(bags, placement, part), pooled,
                             {.placement = placement});
}

absl::Status Table::Contains(std::span<const Key> keys, std::span<uint8_t> found,
                             Placement placement) {
  RETURN_IF_ERROR(CheckLength("found", found.size(), keys.size()));
  Part part;
  return impl_->calls.Lookup(impl_->BatchOf({keys}, placement, part), {},
                             {.found = found, .placement = placement});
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
    return impl_->Store(keys, options.placement, options.steps, [&] {
      return impl_->pipeline().Upsert(impl_->table, keys, {rows}, options, impl_->table.step);
    });
  };
  absl::Status status = impl_->Run(Mode::kWrite, n, options.placement, upsert);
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
  TableState& table = impl_->table;
  if (table.config.dtype == DType::kInt8) {
    return table.Named(absl::FailedPreconditionError(
        "int8 rows would lose small deltas; upsert whole rows, or use another dtype"));
  }
  return impl_->Run(Mode::kWrite, keys.size(), placement, [&] {
    Part part;
    const Batch batch = impl_->BatchOf({keys}, placement, part);
    part.params = table.spec.AccumulateParams(table.step, table.accumulations);
    RETURN_IF_ERROR(impl_->Store(keys, placement, {},
                                 [&] { return impl_->pipeline().Update(batch, deltas, {}); }));
    ++table.accumulations;  // Only now, so that the retry of a failed call rounds as it would have.
    return absl::OkStatus();
  });
}

absl::Status Table::ApplyGradients(std::span<const Key> keys, std::span<const float> grads,
                                   const GradientOptions& options) {
  RETURN_IF_ERROR(CheckLength("grads", grads.size(), keys.size(), dim()));
  Part part;
  return impl_->calls.ApplyGradients(impl_->BatchOf({keys}, options.placement, part), grads,
                                     options);
}

absl::Status Table::ApplyPooledGradients(const Bags& bags, std::span<const float> grads,
                                         const GradientOptions& options) {
  RETURN_IF_ERROR(CheckBags(bags, options.placement));
  RETURN_IF_ERROR(CheckLength("grads", grads.size(), bags.offsets.size() - 1, dim()));
  Part part;
  return impl_->calls.ApplyGradients(impl_->BatchOf(bags, options.placement, part), grads, options);
}

absl::Status Table::Erase(std::span<const Key> keys, Placement placement) {
  Core& core = impl_->core;
  absl::Status status = impl_->Run(Mode::kWrite, keys.size(), placement, [&] {
    return impl_->Store(keys, placement, {},
                        [&] { return impl_->pipeline().Erase(impl_->table, keys, placement); });
  });
  if (!absl::IsDataLoss(status) && !absl::IsResourceExhausted(status)) return status;
  return impl_->Rescue(status, placement, [&] {
    for (TableState* table : WithWaiting(impl_->alone()))
      RETURN_IF_ERROR(EraseInHome(core, *table, keys, Erasing::kAll));
    return absl::OkStatus();
  });
}

absl::Status Table::Clear() {
  Core& core = impl_->core;
  return impl_->calls.MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(core.Check(impl_->alone(), Wholeness::kAny));
    RETURN_IF_ERROR(impl_->calls.CheckWritable());
    const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
    return ClearTables(core, WithWaiting(impl_->alone()));
  });
}

absl::StatusOr<uint64_t> Table::EraseOlderThan(int64_t step) {
  return impl_->calls.Maintain(impl_->alone(), Wholeness::kWhole,
                               [&]() -> absl::StatusOr<uint64_t> {
                                 RETURN_IF_ERROR(impl_->calls.CheckWritable());
                                 return EraseOldRows(impl_->core, impl_->table, step);
                               });
}

absl::StatusOr<std::shared_ptr<PendingPrefetch>> Table::Prefetch(std::span<const Key> keys) {
  return Prefetch(keys, {});
}

absl::StatusOr<std::shared_ptr<PendingPrefetch>> Table::Prefetch(std::span<const Key> keys,
                                                                 Placement placement) {
  Part part;
  return impl_->calls.Prefetch(impl_->BatchOf({keys}, placement, part));
}

absl::StatusOr<std::unique_ptr<Exporter>> Table::Export(const ExportOptions& options) {
  Core& core = impl_->core;
  return impl_->calls.Run(Mode::kRead, impl_->alone(), Wholeness::kWhole, 0, {},
                          [&]() -> absl::StatusOr<std::unique_ptr<Exporter>> {
                            ASSIGN_OR_RETURN(const bool flushed, core.TryFlush());
                            ASSIGN_OR_RETURN(std::unique_ptr<RowScan> scan,
                                             ScanAll(core, impl_->table.group(), flushed));
                            return impl_->table.exports.Start(std::move(scan),
                                                              impl_->table.spec.layout, options);
                          });
}

absl::StatusOr<uint64_t> Table::Size() {
  return impl_->Run(Mode::kRead, 0, {}, [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(impl_->core.Refresh());
    RETURN_IF_ERROR(impl_->core.expiry.Finish(impl_->alone()));
    return impl_->table.count.rows();
  });
}

absl::StatusOr<Stats> Table::GetStats() {
  return impl_->calls.Run(Mode::kRead, impl_->alone(), Wholeness::kAny, 0, {},
                          [&]() -> absl::StatusOr<Stats> {
                            Stats stats = impl_->core.Describe(impl_->alone());
                            stats.name = config().name;
                            return stats;
                          });
}

int64_t Table::step() const {
  if (FollowsHome(config())) {
    impl_->Run(Mode::kRead, 0, {}, [&] { return impl_->core.Refresh(); }).IgnoreError();
  }
  return impl_->table.step;
}

absl::Status Table::SetStep(int64_t step) {
  if (step < 0 || step > kLastStep) {
    return absl::InvalidArgumentError(absl::StrCat("step must be from 0 to 2^62, not ", step));
  }
  return impl_->Run(Mode::kWrite, 0, {}, [&] {
    impl_->table.step = step;
    return absl::OkStatus();
  });
}

const Config& Table::config() const { return impl_->table.config; }
size_t Table::dim() const { return impl_->table.spec.layout.dim; }
const std::vector<Slot>& Table::slots() const { return impl_->table.spec.slots; }
size_t Table::state_dim() const { return impl_->table.spec.layout.state_dim; }

absl::Status Table::Flush() { return impl_->calls.Flush(impl_->alone()); }

absl::StatusOr<uint64_t> Table::Commit(std::string_view tag) {
  RETURN_IF_ERROR(impl_->CheckPlain("commit"));
  return impl_->calls.Commit(tag);
}

absl::StatusOr<std::vector<CommitInfo>> Table::Commits() { return impl_->calls.Commits(); }

absl::Status Table::Rollback(uint64_t commit_id) {
  RETURN_IF_ERROR(impl_->CheckPlain("roll back"));
  return impl_->calls.Rollback(commit_id);
}

absl::Status Table::Save(const std::filesystem::path& folder, const SaveOptions& options) {
  return impl_->calls.MaintainAlone([&](std::unique_lock<std::mutex>& maintenance) {
    return SaveSnapshot(impl_->core, {impl_->alone(), folder}, options, maintenance);
  });
}

absl::Status Table::Load(const std::filesystem::path& folder) { return Load(folder, {}); }

absl::Status Table::Load(const std::filesystem::path& folder, const LoadOptions& options) {
  return impl_->calls.MaintainAlone([&](auto&) {
    return LoadSnapshot(impl_->core, {impl_->alone(), folder}, options);
  });
}

absl::StatusOr<uint64_t> Table::Publish(const std::filesystem::path& root,
                                        const PublishOptions& options) {
  return impl_->calls.MaintainAlone([&](std::unique_lock<std::mutex>& maintenance) {
    return PublishVersion(impl_->core, {impl_->alone(), root}, options, maintenance);
  });
}

absl::StatusOr<uint64_t> Table::LoadedVersion() {
  return impl_->calls.Run(Mode::kRead, impl_->alone(), Wholeness::kAny, 0, {},
                          [&] { return impl_->core.LoadedVersion(impl_->alone()); });
}

int ShardOf(Key key, int shards) { return static_cast<int>(WorkerOf(key, std::max(shards, 1))); }

}  // namespace embertier
