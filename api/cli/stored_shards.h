// The SSD directories under a config's path, and which of their commits belong together.
#ifndef EMBERTIER_API_CLI_STORED_SHARDS_H_
#define EMBERTIER_API_CLI_STORED_SHARDS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "api/cli/command.h"
#include "api/cli/damage.h"
#include "embertier/config.h"

namespace embertier::cli {

struct StoredShard {
  StoreSpec spec;
  std::string folder;
  absl::Status status;  // NotFound or DataLoss, if it has no commits to offer.
  std::vector<CommitInfo> commits;
};

// As many as wrote there, whatever [shard] says. `config` has an SSD tier.
absl::StatusOr<std::vector<StoredShard>> ListShards(const Config& config, DamageList& damage);

Parameter CommitFlag();

// For each shard whose status is good, its part of the newest instant that all of them committed.
// `wanted` is a tag or, where no commit has that tag, the first shard's id of the commit.
absl::StatusOr<std::vector<CommitInfo>> CommonCommit(const std::vector<StoredShard>& shards,
                                                     const std::optional<std::string>& wanted);

// As in `3 ("epoch 1", step 200)`.
std::string Describe(const CommitInfo& commit);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_STORED_SHARDS_H_
