// `embertier load`: fills or updates a collection or a table from snapshots or a root.
#include <algorithm>

#include "api/cli/commands.h"
#include "api/cli/follow.h"
#include "api/cli/load_target.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/terminal.h"
#include "base/status.h"
#include "embertier/collection.h"
#include "engine/config/tables.h"
#include "engine/config/units.h"
#include "engine/snapshot/root.h"

namespace embertier::cli {
namespace {

// A home keeps the dim and optimizer that it was first opened with, and would refuse the corrected
// config. So a table in memory tries the snapshot first, and stops before it reads any row.
absl::Status CheckFit(const Config& config, const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Table> table,
                   Table::Open({.name = config.name,
                                .dim = config.dim,
                                .optimizer = config.optimizer,
                                .host = {.rows = 1},
                                .interrupted = [] { return true; }}));
  const absl::Status status = table->Load(folder);
  RETURN_IF_ERROR(table->Close());
  return absl::IsFailedPrecondition(status) ? status : absl::OkStatus();
}

absl::Status CheckFit(const Config& config, const std::filesystem::path& folder,
                      const snapshot::Manifest& manifest) {
  return manifest.schema.delta ? absl::OkStatus() : CheckFit(config, folder);
}

// NotFound while it has no version.
absl::Status CheckFitsRoot(std::span<const Config> tables, const std::string& root) {
  ASSIGN_OR_RETURN(const uint64_t number, snapshot::NewestNumber(root));
  if (number == 0) return absl::NotFoundError(root + " has no published version");
  ASSIGN_OR_RETURN(const snapshot::Version newest, snapshot::ReadVersion(root, number));
  for (const Config& table : tables) {
    if (tables.size() == 1 || newest.tables.contains(table.name))
      RETURN_IF_ERROR(Within("table " + Quoted(table.name), CheckFit(table, root)));
  }
  return absl::OkStatus();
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

// Closes it either way.
absl::StatusOr<Stats> LoadAll(LoadTarget& target, const std::vector<std::string>& folders,
                              size_t& loaded) {
  for (; loaded < folders.size(); ++loaded) {
    if (absl::Status status = target.Load(folders[loaded]); !status.ok()) {
      const bool commits = target.commits();
      target.Close({.commit = false}).IgnoreError();
      if (loaded == 0) return status;
      return Within(commits ? "nothing was committed" : "loaded up to " + folders[loaded - 1],
                    status);
    }
  }
  ASSIGN_OR_RETURN(Stats stats, target.GetStats());
  RETURN_IF_ERROR(target.Close({}));
  return stats;
}

Report Summarize(const Stats& stats) {
  const std::string subject =
      stats.tables.empty() ? "table" : "collection of " + Counted(stats.tables.size(), "table");
  Report report{absl::StrCat("the ", subject, " has ", HumanCount(stats.rows), " rows, at step ",
                             HumanCount(stats.step), "\n"),
                {{"rows", stats.rows}, {"step", stats.step}}};
  if (stats.version) {
    report.text.insert(report.text.size() - 1, absl::StrCat(" of version ", stats.version->number));
    report.json["version"] = stats.version->number;
  }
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
  const std::span<const Config> filled = all ? std::span(tables) : std::span(&*table, 1);
  const std::optional<size_t> member =
      chosen ? std::optional(table - tables.begin()) : std::nullopt;
  const std::vector<std::string>& folders = arguments.List("SNAPSHOT");
  config.gpu.reset();  // The rows only pass through.
  if (arguments.Has("--follow")) {
    if (folders.size() != 1) return UsageError("--follow takes one root");
    const auto every = settings::ParseDuration(arguments.Text("--every"));
    if (!every.ok()) {
      return UsageError(
          absl::StrCat("--every \"", arguments.Text("--every"), "\" ", every.status().message()));
    }
    ASSIGN_OR_RETURN(const std::optional<Stats> last,
                     Follow({config, member, folders[0], *every,
                             [&] { return CheckFitsRoot(filled, folders[0]); }}));
    return last ? Summarize(*last) : Report{"", Json::object()};
  }

  // A mistyped last folder should not show only after the others have been loaded.
  for (const std::string& folder : folders) {
    RETURN_IF_ERROR(snapshot::IsRoot(folder) ? CheckFitsRoot(filled, folder)
                    : all
                        ? CheckFitsCollection(tables, folder)
                        : CheckFitsTable(*table, folder, chosen ? "--table" : "a table's config"));
  }

  CatchInterrupts();
  Progress progress("loading snapshots");
  size_t loaded = 0;
  config.interrupted = [&] {
    progress.Update(loaded, folders.size());
    return Interrupted();
  };
  ASSIGN_OR_RETURN(LoadTarget target, LoadTarget::Open(config, member));
  ASSIGN_OR_RETURN(const Stats stats, LoadAll(target, folders, loaded));
  return Summarize(stats);
}

}  // namespace

Command LoadCommand() {
  return {
      "load",
      "Fill or update a collection or a table in Redis or on SSD from snapshots or a root",
      {{"CONFIG", "The TOML file of a collection or a table", Parameter::kRequired},
       {"SNAPSHOT", "A root; or a full snapshot, deltas, or both, oldest first",
        Parameter::kRepeated},
       {"--table", "Load a table's snapshots into this table of a collection, and keep the others"},
       {"--follow", "Keep it at the root's newest version, until a signal comes",
        Parameter::kSwitch},
       {"--every", "How often --follow looks at the root", Parameter::kOptional, "100ms"}},
      Load};
}

}  // namespace embertier::cli
