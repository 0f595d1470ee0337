// `embertier load`: fills or updates a table from snapshots.
#include "api/cli/commands.h"
#include "api/cli/terminal.h"
#include "base/status.h"
#include "embertier/table.h"
#include "engine/snapshot/manifest.h"

namespace embertier::cli {
namespace {

// A home keeps the dim and optimizer that it was first opened with, and would refuse the corrected
// config. So a table in memory tries the snapshot first, and stops before it reads any row.
absl::Status CheckFit(const Config& config, const std::string& folder) {
  ASSIGN_OR_RETURN(const snapshot::Manifest manifest, snapshot::ReadManifest(folder));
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
  // A mistyped last folder should not show only after the others have been loaded.
  const std::vector<std::string>& folders = arguments.List("SNAPSHOT");
  for (const std::string& folder : folders) RETURN_IF_ERROR(CheckFit(config, folder));

  CatchInterrupts();
  Progress progress("loading snapshots");
  size_t loaded = 0;
  config.gpu.reset();  // The rows only pass through.
  config.interrupted = [&] {
    progress.Update(loaded, folders.size());
    return Interrupted();
  };
  ASSIGN_OR_RETURN(const std::unique_ptr<Table> table, Table::Open(config));
  for (; loaded < folders.size(); ++loaded) {
    if (absl::Status status = table->Load(folders[loaded]); !status.ok()) {
      table->Close({.commit = false}).IgnoreError();
      if (loaded == 0) return status;
      return Within(config.ssd ? "nothing was committed" : "loaded up to " + folders[loaded - 1],
                    status);
    }
  }
  ASSIGN_OR_RETURN(const uint64_t rows, table->Size());
  const int64_t step = table->step();
  RETURN_IF_ERROR(table->Close());
  return Report{
      absl::StrCat("the table has ", HumanCount(rows), " rows, at step ", HumanCount(step), "\n"),
      {{"rows", rows}, {"step", step}}};
}

}  // namespace

Command LoadCommand() {
  return {"load",
          "Fill or update a table in Redis or on SSD from snapshots",
          {{"CONFIG", "The table's config file", Parameter::kRequired},
           {"SNAPSHOT", "A full snapshot, deltas, or both, oldest first", Parameter::kRepeated}},
          Load};
}

}  // namespace embertier::cli
