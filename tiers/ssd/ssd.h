// The SSD tier: a directory that holds a table's rows and commits, through one of two engines.
#ifndef EMBERTIER_TIERS_SSD_SSD_H_
#define EMBERTIER_TIERS_SSD_SSD_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "embertier/stats.h"
#include "tiers/store.h"

namespace embertier {

// Opens the shard's directory at its newest commit, and makes it if need be. A writer holds the
// directory's lock until the home is destroyed.
absl::StatusOr<std::unique_ptr<Home>> OpenSsd(const SsdConfig& config, const StoreSpec& spec);

Footprint::Tier SsdFootprint(const SsdConfig& config, size_t row_bytes);

// Says what OpenSsd would find, or gives the error that it would. Changes nothing.
absl::StatusOr<std::string> ProbeSsd(const SsdConfig& config, const StoreSpec& spec);

// The rest reads a directory without a table, to verify or rescue it. It writes nothing, so it
// works on a full disk.

// One that has neither kind of lost row was mended, in memory.
struct Damage {
  std::string file;
  std::string what;       // For people.
  std::vector<Key> keys;  // The rows that are lost, as far as they can be named.
  uint64_t unnamed_rows = 0;
};
using DamageSink = std::function<void(const Damage&)>;

// How many shards wrote under `config.path`. NotFound if none did.
absl::StatusOr<int> StoredShardCount(const SsdConfig& config);

// The kept commits of `spec.shard`, oldest first. Damage that it can get past goes to `report`.
absl::StatusOr<std::vector<CommitInfo>> StoredCommits(const SsdConfig& config,
                                                      const StoreSpec& spec,
                                                      const DamageSink& report);

struct StoredCommit {
  HomeState state;
  std::unique_ptr<RowScan> rows;  // Every intact row.
};

// Damage goes to `report`, here or during the scan, and reading goes on past it. DataLoss if there
// is no telling which rows the commit has.
absl::StatusOr<StoredCommit> ReadStoredCommit(const SsdConfig& config, const StoreSpec& spec,
                                              uint64_t commit_id, DamageSink report);

}  // namespace embertier

#endif  // EMBERTIER_TIERS_SSD_SSD_H_
