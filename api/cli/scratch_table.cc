#include "api/cli/scratch_table.h"

#include <sys/stat.h>

#include <cerrno>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "api/cli/command.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/probe.h"
#include "tiers/redis/redis.h"

namespace embertier::cli {

namespace fs = std::filesystem;

absl::StatusOr<fs::path> FolderBeside(const fs::path& ssd_path) {
  std::error_code error;
  fs::path path = fs::weakly_canonical(ssd_path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot reach " + ssd_path.string());
  if (!path.has_filename()) path = path.parent_path();
  fs::path folder = path.parent_path();
  struct stat outer = {};
  while (stat(folder.c_str(), &outer) != 0 && folder.has_relative_path()) {
    folder = folder.parent_path();
  }
  struct stat inner = {};
  if (stat(path.c_str(), &inner) == 0 && inner.st_dev != outer.st_dev) {
    return UsageError(path.string() +
                      " is a mount point, so a folder beside it is on another disk; name a folder "
                      "for the scratch table with --scratch");
  }
  return folder;
}

absl::Status WithScratchTables(Config config, const fs::path& folder,
                               absl::FunctionRef<absl::Status(Collection&)> use) {
  std::random_device random;
  config.name = absl::StrFormat("embertier-bench-%08x%08x", random(), random());
  config.read_only = false;
  config.shard = {};
  if (config.tables.empty()) config.tables = {{.name = "table"}};
  if (config.ssd) {
    config.ssd->path = folder / config.name;
    if (mkdir(config.ssd->path.c_str(), 0700) != 0) {
      return absl::ErrnoToStatus(errno, "cannot make a scratch folder in " + folder.string() +
                                            " (--scratch names another)");
    }
  }
  bool opened = false;
  const absl::Cleanup remove = [&] {
    std::error_code error;
    if (config.ssd) fs::remove_all(config.ssd->path, error);
    if (error) LogWarning("cannot remove " + config.ssd->path.string() + ": " + error.message());
    if (!config.redis || !opened) return;
    const absl::Status status = DestroyRedisTable(*config.redis, StoreSpecOf(config));
    if (status.ok()) return;
    LogWarning(absl::StrCat("cannot remove ", config.name, " from Redis: ", status.message()));
  };

  ASSIGN_OR_RETURN(const std::unique_ptr<Collection> collection, Collection::Open(config));
  opened = true;
  absl::Status status = use(*collection);
  status.Update(collection->Close({.commit = false}));
  return status;
}

}  // namespace embertier::cli
