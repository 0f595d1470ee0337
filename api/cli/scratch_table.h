// Tables on a config's servers and disks that share no data with the config's own.
#ifndef EMBERTIER_API_CLI_SCRATCH_TABLE_H_
#define EMBERTIER_API_CLI_SCRATCH_TABLE_H_

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "embertier/collection.h"

namespace embertier::cli {

// An existing folder outside `ssd_path`, on the same file system.
absl::StatusOr<std::filesystem::path> FolderBeside(const std::filesystem::path& ssd_path);

// Opens `config`, a table's as a collection of one, under a random name, with its SSD tier in a new
// folder inside `folder`. Runs `use`, and removes all that it stored, whatever `use` gave.
absl::Status WithScratchTables(Config config, const std::filesystem::path& folder,
                               absl::FunctionRef<absl::Status(Collection&)> use);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_SCRATCH_TABLE_H_
