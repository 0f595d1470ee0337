// `embertier load`: fills or updates a collection or a table from snapshots.
#include <algorithm>

#include "api/cli/commands.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/terminal.h"
#include "base/status.h"
#include "embertier/collection.h"
#include "engine/config/tables.h"

namespace embertier::cli {
namespace {

// A home keeps the dim and optimizer that it was first opened with, and would refuse the corrected
// config. So a table in memory tries the snapshot first, and stops before it reads any row.
absl::Status CheckFit(const Config& config, const std::filesystem::path& folder,
                      const snapshot::Manifest& manifest) {
  if (manifest.schema.delta) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::unique_ptr<Table> table,
                   Table::Open({.dim = config.dim,
                                .optimizer = config.optimizer,
                                .host = {.rows = 1},
                                .interrupted = [] { return true; }}));
  const absl::Status status = table->Load(folder);
  RETURN_IF_ERROR(table->Close());
  return absl::IsFailedPrecondition(status) ? status : absl::OkStatus();
}

absl::Status CheckFitsTable(const Config& table, const std::string& folder, const char* needer) {
  if (HoldsCollection(folder)) return PointToTable(folder, needer);
  ASSIGN_OR_RETURN(const snapshot::Manifest manifest, snapshot::ReadManifest(folder));
  return CheckFit(table, folder, manifest);
}

absl::Status CheckFitsCollection(const std::vector<Config>& tables, const std::string& folder) {
  if (!HoldsCollection(folder)) {
    RETURN_IF_ERROR(snapshot::ReadManifest(folder).status());
    return UsageError(absl::StrCat(folder, " is one table's snapshot, and the config is a ",
                                   "collection's; name the table to fill with --table"));
  }
  ASSIGN_OR_RETURN(const std::vector<SavedTable> saved, ReadSavedTables(folder));
  bool any = false;
  for (const Config& table : tables) {
    const auto found = std::ranges::lower_bound(saved, table.name, {}, &SavedTable::name);
    if (found == saved.end() || found->name != table.name) continue;
    any = true;
    RETURN_IF_ERROR(
        Within("table " + Quoted(table.name), CheckFit(table, found->folder, found->manifest)));
  }
  // A full load would only empty them all.
  return any ? absl::OkStatus()
             : absl::FailedPreconditionError(folder + " has none of the config's tables");
}

// `owner` is `target`, or the collection that has it. Closes it either way.
template <typename Owner, typename Target>
absl::StatusOr<Stats> LoadAll(Owner& owner, Target& target, const std::vector<std::string>& folders,
                              size_t& loaded) {
  for (; loaded < folders.size(); ++loaded) {
    if (absl::Status status = target.Load(folders[loaded]); !status.ok()) {
      const bool commits = owner.config().ssd.has_value();
      owner.Close({.commit = false}).IgnoreError();
      if (loaded == 0) return status;
      return Within(commits ? "nothing was committed" : "loaded up to " + folders[loaded - 1],
                    status);
    }
  }
  ASSIGN_OR_RETURN(Stats stats, target.GetStats());
  RETURN_IF_ERROR(owner.Close());
  return stats;
}

Report Summarize(const Stats& stats) {
  const std::string subject =
      stats.tables.empty() ? "table" : "collection of " + Counted(stats.tables.size(), "table");
  Report report{absl::StrCat("the ", subject, " has ", HumanCount(stats.rows), " rows, at step ",
                             HumanCount(stats.step), "\n"),
                {{"rows", stats.rows}, {"step", stats.step}}};
  for (const TableStats& table : stats.tables) {
    report.json["tables"].push_back(
        {{"name", table.name}, {"rows", table.rows}, {"step", table.step}});
  }
  return report;
}

absl::StatusOr<Report> Load(const Arguments& arguments) {
  const std::string path = arguments.Text("CONFIG");
  ASSIGN_OR_RETURN(Config config, LoadConfig(path));
  if (!config.redis && !config.ssd) {
    return absl::FailedPreconditionError(absl::StrCat(
        path, " has no [redis] or [ssd] tier, so the rows would be gone when the command ends"));
  }
  if (config.read_only) {
    return absl::FailedPreconditionError(
        absl::StrCat(path, " has read_only = true; load through a copy of it without that line"));
  }
  const std::vector<Config> tables = ConfigsOfTables(config);
  const std::optional<std::string> chosen = arguments.Optional("--table");
  const auto table = chosen ? std::ranges::find(tables, *chosen, &Config::name) : tables.begin();
  if (table == tables.end()) {
    return UsageError(
        absl::StrCat("--table: ", path, " has no table ", Quoted(chosen.value_or(""))));
  }
  const bool all = !chosen && !config.tables.empty();
  // A mistyped last folder should not show only after the others have been loaded.
  const std::vector<std::string>& folders = arguments.List("SNAPSHOT");
  for (const std::string& folder : folders) {
    RETURN_IF_ERROR(all ? CheckFitsCollection(tables, folder)
                        : CheckFitsTable(*table, folder, chosen ? "--table" : "a table's config"));
  }

  CatchInterrupts();
  Progress progress("loading snapshots");
  size_t loaded = 0;
  config.gpu.reset();  // The rows only pass through.
  config.interrupted = [&] {
    progress.Update(loaded, folders.size());
    return Interrupted();
  };
  absl::StatusOr<Stats> stats;
  if (config.tables.empty()) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Table> alone, Table::Open(config));
    stats = LoadAll(*alone, *alone, folders, loaded);
  } else {
    ASSIGN_OR_RETURN(const std::unique_ptr<Collection> group, Collection::Open(config));
    stats = all ? LoadAll(*group, *group, folders, loaded)
                : LoadAll(*group, group->table(table - tables.begin()), folders, loaded);
  }
  if (!stats.ok()) return stats.status();
  return Summarize(*stats);
}

}  // namespace

Command LoadCommand() {
  return {"load",
          "Fill or update a collection or a table in Redis or on SSD from snapshots",
          {{"CONFIG", "The TOML file of a collection or a table", Parameter::kRequired},
           {"SNAPSHOT", "A full snapshot, deltas, or both, oldest first", Parameter::kRepeated},
           {"--table",
            "Load a table's snapshots into this table of a collection, and keep the others"}},
          Load};
}

}  // namespace embertier::cli
