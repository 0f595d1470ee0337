// Finds the layers that a load needs: one snapshot, or the way to a version of a root.
#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/guarded.h"
#include "base/status.h"
#include "base/text.h"
#include "engine/checkpoint/deltas.h"
#include "engine/checkpoint/loader.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/snapshot/collection.h"
#include "engine/snapshot/root.h"
#include "engine/whole_table.h"

namespace embertier {
namespace {

using snapshot::Manifest;
using snapshot::Version;

// Leaves in `tables` those that are among the sorted `saved`, and gives their names.
absl::StatusOr<std::vector<std::string>> KeepSaved(std::vector<TableState*>& tables,
                                                   const std::vector<std::string>& saved,
                                                   const std::string& folder) {
  std::erase_if(tables, [&](const TableState* table) {
    return !std::ranges::binary_search(saved, table->config.name);
  });
  if (tables.empty())
    return Refuse(folder, " has none of the config's tables, only ", SomeNames(saved));
  std::vector<std::string> names;
  names.reserve(tables.size());
  for (const TableState* table : tables) names.push_back(table->config.name);
  return names;
}

absl::Status OfOneTable(const std::string& folder) {
  return Refuse(folder, " is the snapshot of one table; load it into that table of the collection");
}

// Leaves in `tables` those that the folder has, and gives their manifests.
absl::StatusOr<std::vector<Manifest>> MatchTables(const std::string& folder,
                                                  std::vector<TableState*>& tables) {
  const std::vector<std::string> saved = snapshot::ListTables(folder);
  if (saved.empty()) {
    RETURN_IF_ERROR(snapshot::ReadManifest(folder).status());
    return OfOneTable(folder);
  }
  ASSIGN_OR_RETURN(std::vector<std::string> names, KeepSaved(tables, saved, folder));
  ASSIGN_OR_RETURN(std::vector<Manifest> manifests, snapshot::ReadManifests(folder, names));
  std::ranges::sort(names);
  std::vector<std::string> unused;
  std::ranges::set_difference(saved, names, std::back_inserter(unused));
  if (!unused.empty())
    LogWarning(absl::StrCat(folder, " also has ", SomeNames(unused), ", which the config lacks"));
  return manifests;
}

absl::Status LoadFolder(Core& core, const SnapshotPlace& place, const LoadOptions& options) {
  std::vector<TableState*> found(place.tables.begin(), place.tables.end());
  std::vector<Manifest> manifests;
  if (place.folder_each) {
    ASSIGN_OR_RETURN(manifests, MatchTables(place.folder.native(), found));
  } else {
    absl::StatusOr<Manifest> manifest = snapshot::ReadManifest(place.folder);
    if (absl::IsNotFound(manifest.status()) && !snapshot::ListTables(place.folder).empty()) {
      return absl::NotFoundError(
          absl::StrCat(place.folder.native(), " is no table's snapshot, but its folders ",
                       SomeNames(snapshot::ListTables(place.folder)), " are"));
    }
    ASSIGN_OR_RETURN(manifests.emplace_back(), std::move(manifest));
  }
  Loader loader(core, place, options);
  for (size_t i = 0; i < found.size(); ++i)
    RETURN_IF_ERROR(loader.Add(*found[i], {{place.FolderOf(*found[i]), std::move(manifests[i])}}));
  return loader.Load();
}

// The way from wherever some tables are to one version.
class Way {
 public:
  Way(Core& core, const SnapshotPlace& place, const LoadOptions& options, const Version& goal)
      : core_(core),
        place_(place),
        options_(options),
        goal_(goal),
        tables_(place.tables.begin(), place.tables.end()) {}

  absl::Status Go() {
    RETURN_IF_ERROR(MatchTables());
    ASSIGN_OR_RETURN(const uint64_t now, core_.LoadedVersion(tables_));
    if (now == goal_.number) {
      if (!core_.config.read_only) RETURN_IF_ERROR(core_.Flush());
      if (std::ranges::all_of(tables_, std::bind_front(&Way::IsThere, this))) {
        // Also those that were added since, and that the version lacks.
        for (TableState* table : place_.tables) table->versions.SetLoaded({now, goal_.time_ms});
        return absl::OkStatus();
      }
    } else if (now >= goal_.base && now < goal_.number) {
      // The deltas are refused if the tables were written to, or are at another root's version.
      absl::Status status = LoadFrom(now + 1);
      if (!absl::IsFailedPrecondition(status)) return status;
    }
    return LoadFrom(goal_.base);
  }

 private:
  absl::Status MatchTables() {
    const std::string& root = place_.folder.native();
    if (!goal_.folder_each) return place_.folder_each ? OfOneTable(root) : absl::OkStatus();
    std::vector<std::string> published;
    published.reserve(goal_.tables.size());
    for (const auto& [name, identity] : goal_.tables) published.push_back(name);
    return KeepSaved(tables_, published, root).status();
  }

  const snapshot::Identity& GoalOf(const TableState& table) const {
    return goal_.folder_each ? goal_.tables.at(table.config.name) : goal_.tables.begin()->second;
  }

  bool IsThere(const TableState* table) const {
    const ChangeLog::Lineage lineage = table->changes.lineage();
    return table->unfinished == Unfinished::kNothing && !lineage.modified &&
           lineage.gap == Gap::kNone && snapshot::Matches(lineage.parent, GoalOf(*table));
  }

  absl::Status LoadFrom(uint64_t first) {
    Loader loader(core_, place_, options_, {goal_.number, goal_.time_ms});
    for (TableState* table : tables_) {
      std::vector<Layer> layers;
      for (uint64_t number = first; number <= goal_.number; ++number) {
        Layer& layer = layers.emplace_back();
        layer.folder = goal_.FolderOf(place_.folder, number, table->config.name);
        ASSIGN_OR_RETURN(layer.manifest, snapshot::ReadManifest(layer.folder));
        const Manifest& manifest = layer.manifest;
        if (manifest.schema.delta == (number == goal_.base) || !manifest.schema.slots.empty() ||
            (number == goal_.number && manifest.identity() != GoalOf(*table))) {
          return absl::DataLossError(
              absl::StrCat(layer.folder.native(), " is not what was published there"));
        }
      }
      RETURN_IF_ERROR(loader.Add(*table, std::move(layers)));
    }
    return loader.Load();
  }

  Core& core_;
  const SnapshotPlace& place_;
  const LoadOptions& options_;
  const Version& goal_;
  std::vector<TableState*> tables_;  // Those that the version has.
};

absl::Status LoadRoot(Core& core, const SnapshotPlace& place, const LoadOptions& options) {
  const std::filesystem::path& root = place.folder;
  absl::Status status = absl::NotFoundError(absl::StrCat(root.native(), " has no version yet"));
  // Files vanish as versions are pruned, but only once a newer one is there to go to.
  for (uint64_t tried = 0; absl::IsNotFound(status);) {
    uint64_t number = options.version;
    if (number == 0) {
      ASSIGN_OR_RETURN(number, snapshot::NewestNumber(root));
    }
    if (std::exchange(tried, number) == number) break;
    const absl::StatusOr<Version> goal = snapshot::ReadVersion(root, number);
    status = goal.ok() ? Way(core, place, options, *goal).Go() : goal.status();
    if (absl::IsNotFound(status)) RETURN_IF_ERROR(CheckInterrupt(core.config));
  }
  if (!absl::StrContains(status.message(), (root / "").native()) ||
      !(absl::IsNotFound(status) || absl::IsDataLoss(status))) {
    return status;
  }
  const std::string way_out = absl::StrCat("; ", snapshot::kWayOut);
  return {status.code(), absl::StrCat(absl::StripSuffix(status.message(), way_out),
                                      "; replicas go on once a full version is published")};
}

absl::Status Load(Core& core, const SnapshotPlace& place, const LoadOptions& options) {
  RETURN_IF_ERROR(core.Check(place.tables, Wholeness::kAny));
  if (core.config.read_only && core.home() != nullptr) {
    return Refuse(
        "a read-only table cannot load into its Redis or SSD tier; load the snapshot "
        "through a table that is not read-only, such as with `embertier load`");
  }
  const absl::StatusOr<std::vector<std::string>> names = ListDirectory(place.folder);
  if (absl::IsUnavailable(names.status())) return names.status();
  const bool root = options.version != 0 ||
                    (names.ok() && std::ranges::count(*names, snapshot::kManifestFile) == 0 &&
                     snapshot::IsRoot(place.folder));
  return root ? LoadRoot(core, place, options) : LoadFolder(core, place, options);
}

}  // namespace

absl::Status LoadSnapshot(Core& core, const SnapshotPlace& place, const LoadOptions& options) {
  absl::Status status = Guarded([&] { return Load(core, place, options); });
  for (TableState* table : place.tables) table->versions.NoteLoad(status);
  return status;
}

}  // namespace embertier
