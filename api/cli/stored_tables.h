// The tables that a home holds, and their rows, without opening them. A plain table is a list of
// one, whose name is empty.
#ifndef EMBERTIER_API_CLI_STORED_TABLES_H_
#define EMBERTIER_API_CLI_STORED_TABLES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "api/cli/stored_shards.h"
#include "engine/checkpoint/catalog.h"
#include "engine/checkpoint/notes.h"
#include "tiers/scans.h"
#include "tiers/ssd/ssd.h"

namespace embertier::cli {

absl::StatusOr<std::vector<Catalog::Entry>> TablesOf(const StoreSpec& spec, const HomeState& state);

// DataLoss unless they are those of a whole table.
absl::StatusOr<Notes> NotesOfWholeTable(const Catalog::Entry& table);

using RowCounts = std::map<TableId, uint64_t>;
using RowVisitor = absl::FunctionRef<absl::Status(ScannedRows)>;
// As StoredCommit::Scan.
using ScanOpener =
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<RowScan>>(size_t, std::vector<CountedTable>)>;

// Makes one scan for each size of row, shows progress under `label`, and counts the rows of each.
absl::StatusOr<RowCounts> VisitTables(const std::string& label,
                                      std::span<const Catalog::Entry> tables, ScanOpener open,
                                      RowVisitor visit);

// One commit of one shard.
class CommitReader {
 public:
  // `table` is empty if the damage is of no one table, or of a plain one.
  using Sink = std::function<void(const Damage&, const std::string& table)>;

  // As ReadStoredCommit.
  static absl::StatusOr<std::unique_ptr<CommitReader>> Open(const SsdConfig& ssd,
                                                            const StoredShard& shard,
                                                            uint64_t commit_id, Sink report);

  const std::vector<Catalog::Entry>& tables() const { return tables_; }
  // Gives `visit` the intact rows of `some` of the tables.
  absl::StatusOr<RowCounts> Visit(const std::string& label, std::span<const Catalog::Entry> some,
                                  RowVisitor visit);

 private:
  CommitReader(std::string folder, Sink report)
      : folder_(std::move(folder)), report_(std::move(report)) {}

  void Report(const Damage& damage);

  const std::string folder_;
  const Sink report_;
  std::vector<Damage> early_;  // Met before the tables' names were known.
  bool opening_ = true;
  bool lost_rows_of_any_table_ = false;
  std::vector<Catalog::Entry> tables_;
  std::unique_ptr<StoredCommit> commit_;
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_STORED_TABLES_H_
