// Checks each call's arguments, and cuts its batch into parts.
#include "embertier/collection.h"

#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/text.h"
#include "engine/calls.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/config/tables.h"

namespace embertier {

struct Collection::Impl {
  Tables tables() const { return calls->core.named_tables(); }

  absl::StatusOr<TableState*> TableOf(size_t feature, size_t index) const {
    if (index < tables().size()) return tables()[index];
    return absl::InvalidArgumentError(absl::StrCat("feature ", feature, " names table ", index,
                                                   ", but the collection has ", tables().size()));
  }

  // Fills `parts`, and counts the floats of their rows.
  absl::StatusOr<size_t> Cut(std::span<const Feature> features, size_t keys,
                             std::vector<Part>& parts) const {
    parts.reserve(features.size());
    size_t first_key = 0;
    size_t floats = 0;
    for (const Feature& feature : features) {
      ASSIGN_OR_RETURN(TableState* const table, TableOf(parts.size(), feature.table));
      if (feature.keys > keys - first_key) {
        return table->Named(absl::InvalidArgumentError(
            absl::StrCat("feature ", parts.size(), " has ", feature.keys, " keys, but only ",
                         keys - first_key, " are left for it")));
      }
      parts.push_back({table, first_key, feature.keys, 0, floats});
      first_key += feature.keys;
      floats += feature.keys * table->spec.layout.dim;
    }
    RETURN_IF_ERROR(CheckLength("keys", keys, first_key));
    return floats;
  }

  absl::StatusOr<Batch> CutPooled(std::span<const size_t> named, const Bags& bags,
                                  Placement placement, std::vector<Part>& parts) const {
    RETURN_IF_ERROR(CheckBags(bags, placement));
    const size_t features = named.empty() ? tables().size() : named.size();
    Batch batch{
        .bags = bags, .samples = (bags.offsets.size() - 1) / features, .placement = placement};
    if (batch.samples * features + 1 != bags.offsets.size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("offsets has ", bags.offsets.size(), " entries, but ", features,
                       " features of B samples need ", features, " x B + 1"));
    }
    parts.reserve(features);
    for (size_t i = 0; i < features; ++i) {
      ASSIGN_OR_RETURN(TableState* const table, TableOf(i, named.empty() ? i : named[i]));
      Part& part =
          parts.emplace_back(Part{table, 0, bags.keys.size(), i * batch.samples, batch.pooled_dim});
      batch.pooled_dim += table->spec.layout.dim;
      if (placement.on_device) continue;
      part.first_key = bags.offsets[part.first_bag];
      part.keys = bags.offsets[part.first_bag + batch.samples] - part.first_key;
    }
    batch.parts = parts;
    return batch;
  }

  std::optional<size_t> Find(std::string_view name) {
    const std::lock_guard lock(mutex);
    const auto found = indices.find(name);
    // Add enters the name first.
    if (found == indices.end() || found->second >= tables().size()) return std::nullopt;
    return found->second;
  }

  void Enter(TableState& table) {
    members[table.index] = Internals::Member(*calls, table);
    const std::lock_guard lock(mutex);
    indices[table.config.name] = table.index;
  }

  std::unique_ptr<Calls> calls;
  // By index, with a place for the most tables, so that an Add moves none.
  std::vector<std::unique_ptr<Table>> members{kMostTables};
  std::mutex mutex;  // For the two below.
  std::map<std::string_view, size_t> indices;
  std::list<Config> configs;  // Each that config() has given since an Add.
};

absl::StatusOr<std::unique_ptr<Collection>> Internals::OpenCollection(const Config& config,
                                                                      const HomeWrapper& wrap) {
  return InEngine([&]() -> absl::StatusOr<std::unique_ptr<Collection>> {
    if (config.tables.empty()) {
      return absl::InvalidArgumentError(
          "a collection needs a [tables.NAME] section for each table; open this config as a Table");
    }
    auto impl = std::make_unique<Collection::Impl>();
    ASSIGN_OR_RETURN(impl->calls, Calls::Open(config, wrap));
    for (TableState* table : impl->tables()) impl->Enter(*table);
    return std::unique_ptr<Collection>(new Collection(std::move(impl)));
  });
}

absl::StatusOr<std::unique_ptr<Collection>> Collection::Open(const Config& config) {
  return Internals::OpenCollection(config, {});
}

Collection::Collection(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Collection::~Collection() { Calls::Destroy(std::move(impl_->calls)); }

const Config& Collection::config() const {
  const Core& core = impl_->calls->core;
  if (core.config.tables.size() == table_count()) return core.config;
  const std::lock_guard lock(impl_->mutex);
  if (impl_->configs.empty() || impl_->configs.back().tables.size() != table_count())
    impl_->configs.push_back(core.CurrentConfig());
  return impl_->configs.back();
}

size_t Collection::table_count() const { return impl_->tables().size(); }
Table& Collection::table(size_t index) { return *impl_->members[index]; }

absl::StatusOr<size_t> Collection::IndexOf(std::string_view name) const {
  if (const std::optional<size_t> index = impl_->Find(name)) return *index;
  return Guarded([&] {
    std::vector<std::string> names;
    for (const TableState* table : impl_->tables()) names.push_back(table->config.name);
    return absl::NotFoundError(
        absl::StrCat("the collection has no table \"", Absl(name), "\", only ", SomeNames(names)));
  });
}

absl::Status Collection::Lookup(std::span<const Feature> features, std::span<const Key> keys,
                                std::span<float> rows, Placement placement) {
  return Guarded([&] {
    std::vector<Part> parts;
    ASSIGN_OR_RETURN(const size_t floats, impl_->Cut(features, keys.size(), parts));
    RETURN_IF_ERROR(CheckLength("rows", rows.size(), floats));
    return impl_->calls->Lookup({.bags = {keys}, .parts = parts, .placement = placement}, rows,
                                {.placement = placement});
  });
}

absl::Status Collection::ApplyGradients(std::span<const Feature> features,
                                        std::span<const Key> keys, std::span<const float> grads,
                                        const GradientOptions& options) {
  return Guarded([&] {
    std::vector<Part> parts;
    ASSIGN_OR_RETURN(const size_t floats, impl_->Cut(features, keys.size(), parts));
    RETURN_IF_ERROR(CheckLength("grads", grads.size(), floats));
    return impl_->calls->ApplyGradients(
        {.bags = {keys}, .parts = parts, .placement = options.placement}, grads, options);
  });
}

absl::Status Collection::LookupPooled(std::span<const size_t> tables, const Bags& bags,
                                      std::span<float> pooled, Placement placement) {
  return Guarded([&] {
    std::vector<Part> parts;
    ASSIGN_OR_RETURN(const Batch batch, impl_->CutPooled(tables, bags, placement, parts));
    RETURN_IF_ERROR(CheckLength("pooled", pooled.size(), batch.samples, batch.pooled_dim));
    return impl_->calls->Lookup(batch, pooled, {.placement = placement});
  });
}

absl::Status Collection::ApplyPooledGradients(std::span<const size_t> tables, const Bags& bags,
                                              std::span<const float> grads,
                                              const GradientOptions& options) {
  return Guarded([&] {
    std::vector<Part> parts;
    ASSIGN_OR_RETURN(const Batch batch, impl_->CutPooled(tables, bags, options.placement, parts));
    RETURN_IF_ERROR(CheckLength("grads", grads.size(), batch.samples, batch.pooled_dim));
    return impl_->calls->ApplyGradients(batch, grads, options);
  });
}

absl::StatusOr<std::shared_ptr<PendingPrefetch>> Collection::Prefetch(
    std::span<const Feature> features, std::span<const Key> keys) {
  return Prefetch(features, keys, {});
}

absl::StatusOr<std::shared_ptr<PendingPrefetch>> Collection::Prefetch(
    std::span<const Feature> features, std::span<const Key> keys, Placement placement) {
  return Guarded([&]() -> absl::StatusOr<std::shared_ptr<PendingPrefetch>> {
    std::vector<Part> parts;
    RETURN_IF_ERROR(impl_->Cut(features, keys.size(), parts).status());
    return impl_->calls->Prefetch({.bags = {keys}, .parts = parts, .placement = placement});
  });
}

absl::StatusOr<Stats> Collection::GetStats() {
  Calls& calls = *impl_->calls;
  return calls.Run(
      Gate::Mode::kRead, impl_->tables(), Wholeness::kAny, 0, {}, [&]() -> absl::StatusOr<Stats> {
        Stats stats = calls.core.Describe(impl_->tables());
        for (const TableState* table : impl_->tables()) {
          stats.tables.push_back({table->config.name, table->count.rows(), table->step,
                                  table->keys_looked_up, table->store_reads,
                                  table->nonfinite_gradients,
                                  table->waiting != nullptr ? table->waiting->count.rows() : 0,
                                  table->keys_admitted, table->keys_expired});
        }
        return stats;
      });
}

absl::Status Collection::Flush() { return impl_->calls->Flush(impl_->tables()); }
absl::StatusOr<uint64_t> Collection::Commit(std::string_view tag) {
  return impl_->calls->Commit(tag);
}
absl::StatusOr<std::vector<CommitInfo>> Collection::Commits() { return impl_->calls->Commits(); }
absl::Status Collection::Rollback(uint64_t commit_id) { return impl_->calls->Rollback(commit_id); }
absl::Status Collection::Close(const CloseOptions& options) {
  return impl_->calls->Close(options.commit);
}

absl::Status Collection::Save(const std::filesystem::path& folder, const SaveOptions& options) {
  return impl_->calls->MaintainAlone([&](std::unique_lock<std::mutex>& maintenance) {
    return SaveSnapshot(impl_->calls->core, {impl_->tables(), folder, /*folder_each=*/true},
                        options, maintenance);
  });
}

absl::Status Collection::Load(const std::filesystem::path& folder, const LoadOptions& options) {
  return impl_->calls->MaintainAlone([&](auto&) {
    return LoadSnapshot(impl_->calls->core, {impl_->tables(), folder, /*folder_each=*/true},
                        options);
  });
}

absl::StatusOr<uint64_t> Collection::Publish(const std::filesystem::path& root,
                                             const PublishOptions& options) {
  return impl_->calls->MaintainAlone([&](std::unique_lock<std::mutex>& maintenance) {
    return PublishVersion(impl_->calls->core, {impl_->tables(), root, /*folder_each=*/true},
                          options, maintenance);
  });
}

absl::StatusOr<uint64_t> Collection::LoadedVersion() {
  Calls& calls = *impl_->calls;
  return calls.Run(Gate::Mode::kRead, impl_->tables(), Wholeness::kAny, 0, {},
                   [&] { return calls.core.LoadedVersion(impl_->tables()); });
}

absl::StatusOr<size_t> Collection::Add(const TableConfig& table) {
  Core& core = impl_->calls->core;
  size_t index = 0;
  absl::Status status = impl_->calls->MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(core.Check(core.tables(), Wholeness::kAny));
    ASSIGN_OR_RETURN(Core::NewTable state, core.Prepare(table));
    index = state[0]->index;
    const absl::Cleanup unless_taken = [&] {
      const std::lock_guard lock(impl_->mutex);
      if (!state.empty()) impl_->indices.erase(table.name);
    };
    impl_->Enter(*state[0]);
    const Gate::Pass pass = core.gate.Enter(Gate::Mode::kExclusive);
    return core.Add(state);
  });
  if (!status.ok()) return status;
  return index;
}

absl::Status Collection::Drop(std::string_view name) {
  Core& core = impl_->calls->core;
  return impl_->calls->MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(core.Check(core.tables(), Wholeness::kAny));
    RETURN_IF_ERROR(impl_->calls->CheckWritable());
    if (impl_->Find(name)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "table \"", Absl(name),
          "\" is in the config; clear it, or open the collection without it and drop it then"));
    }
    const Gate::Pass pass = core.gate.Enter(Gate::Mode::kExclusive);
    return core.Drop(name);
  });
}

}  // namespace embertier
