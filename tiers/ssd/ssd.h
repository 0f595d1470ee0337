// The SSD tier: a directory that holds the rows and commits of a table or a collection, through one
// of two engines.
#ifndef EMBERTIER_TIERS_SSD_SSD_H_
#define EMBERTIER_TIERS_SSD_SSD_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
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

// `row_bytes` is as in StoreSpec. For a collection, `tables` has the size of each one's rows.
Footprint::Tier SsdFootprint(const SsdConfig& config, size_t row_bytes,
                             std::span<const size_t> tables = {});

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
  std::optional<TableId> table;  // Of the lost rows, if it is known; it is for named ones.
};
using DamageSink = std::function<void(const Damage&)>;

// How many shards wrote under `config.path`. NotFound if none did.
absl::StatusOr<int> StoredShardCount(const SsdConfig& config);

// The kept commits of `spec.shard`, oldest first. Damage that it can get past goes to `report`.
absl::StatusOr<std::vector<CommitInfo>> StoredCommits(const SsdConfig& config,
                                                      const StoreSpec& spec,
                                                      const DamageSink& report);

// A table of a commit, and how many rows it should have.
struct CountedTable {
  TableId id = 0;
  uint64_t rows = 0;
};

class StoredCommit {
 public:
  virtual ~StoredCommit() = default;

  const HomeState& state() const { return state_; }
  // Every intact row of `tables`, which are sorted. Those of a collection are all stored in
  // `row_bytes`; a plain table gives the first so many bytes of its own. One scan is open at a
  // time.
  virtual absl::StatusOr<std::unique_ptr<RowScan>> Scan(size_t row_bytes,
                                                        std::vector<CountedTable> tables) = 0;

 protected:
  HomeState state_;
};

// Damage goes to `report`, here or during a scan, and reading goes on past it. DataLoss if there is
// no telling which rows the commit has.
absl::StatusOr<std::unique_ptr<StoredCommit>> ReadStoredCommit(const SsdConfig& config,
                                                               const StoreSpec& spec,
                                                               uint64_t commit_id,
                                                               DamageSink report);

}  // namespace embertier

#endif  // EMBERTIER_TIERS_SSD_SSD_H_
