#include "api/cli/stored_tables.h"

#include <algorithm>

#include "api/cli/terminal.h"
#include "base/status.h"
#include "base/text.h"

namespace embertier::cli {

absl::StatusOr<std::vector<Catalog::Entry>> TablesOf(const StoreSpec& spec,
                                                     const HomeState& state) {
  if (!spec.collection) {
    return std::vector<Catalog::Entry>{
        {"", 0, spec.layout, spec.weights_layout, spec.row_bytes, state}};
  }
  ASSIGN_OR_RETURN(Catalog catalog, ReadCatalog(state.notes));
  return std::move(catalog.tables);
}

absl::StatusOr<Notes> NotesOfWholeTable(const Catalog::Entry& table) {
  absl::StatusOr<Notes> notes = ReadNotes(table.state.notes);
  if (!notes.ok()) return InTable(table.name, notes.status());
  if (notes->unfinished == Unfinished::kNothing && notes->changes.half_loaded.empty()) return notes;
  return InTable(table.name,
                 absl::DataLossError("it holds a load or a clear that stopped part-way"));
}

absl::StatusOr<RowCounts> VisitTables(const std::string& label,
                                      std::span<const Catalog::Entry> tables, ScanOpener open,
                                      RowVisitor visit) {
  struct Group {
    std::vector<CountedTable> tables;
    std::vector<std::string> names;
  };
  std::map<size_t, Group> by_size;
  RowCounts counts;
  uint64_t total = 0;
  for (const Catalog::Entry& table : tables) {
    Group& group = by_size[table.row_bytes];
    group.tables.push_back({table.id, table.state.rows});
    if (!table.name.empty()) group.names.push_back(table.name);
    counts[table.id] = 0;
    total += table.state.rows;
  }
  Progress progress(label);
  uint64_t done = 0;
  for (auto& [row_bytes, group] : by_size) {
    std::ranges::sort(group.tables, {}, &CountedTable::id);
    ASSIGN_OR_RETURN(const auto scan, open(row_bytes, std::move(group.tables)));
    absl::Status visited;
    absl::Status status = VisitRows(*scan, row_bytes, [&](ScannedRows some) {
      some.span().ForRuns([&](TableId table, auto run, size_t) { counts[table] += run.size(); });
      progress.Update(done += some.size(), total);
      return visited = visit(some);
    });
    if (status.ok()) continue;
    if (!visited.ok() || group.names.empty()) return status;
    return Within("reading the rows of " + SomeNames(group.names), status);
  }
  return counts;
}

absl::StatusOr<std::unique_ptr<CommitReader>> CommitReader::Open(const SsdConfig& ssd,
                                                                 const StoredShard& shard,
                                                                 uint64_t commit_id, Sink report) {
  std::unique_ptr<CommitReader> owner(new CommitReader(shard.folder, std::move(report)));
  CommitReader* const reader = owner.get();
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(reader->commit_,
                     ReadStoredCommit(ssd, shard.spec, commit_id,
                                      [reader](const Damage& damage) { reader->Report(damage); }));
    ASSIGN_OR_RETURN(reader->tables_, TablesOf(shard.spec, reader->commit_->state()));
    return absl::OkStatus();
  }();
  reader->opening_ = false;
  for (const Damage& damage : std::exchange(reader->early_, {})) reader->Report(damage);
  RETURN_IF_ERROR(status);
  return owner;
}

void CommitReader::Report(const Damage& damage) {
  if (opening_) {
    early_.push_back(damage);
    return;
  }
  const auto table = std::ranges::find_if(
      tables_, [&](const Catalog::Entry& each) { return damage.table == each.id; });
  lost_rows_of_any_table_ |= table == tables_.end() && damage.unnamed_rows > 0;
  report_(damage, table != tables_.end() ? table->name : "");
}

absl::StatusOr<RowCounts> CommitReader::Visit(const std::string& label,
                                              std::span<const Catalog::Entry> some,
                                              RowVisitor visit) {
  const auto open = [&](size_t row_bytes, std::vector<CountedTable> tables) {
    return commit_->Scan(row_bytes, std::move(tables));
  };
  ASSIGN_OR_RETURN(RowCounts counts, VisitTables(label, some, open, visit));
  // Where the damage does not say whose rows it took, the commit's counts do.
  for (const Catalog::Entry& table : some) {
    const uint64_t intact = counts[table.id];
    if (!lost_rows_of_any_table_ || table.name.empty() || intact >= table.state.rows) continue;
    report_({.file = folder_,
             .what = absl::StrCat("only ", HumanCount(intact), " of its ",
                                  HumanCount(table.state.rows), " rows can be read")},
            table.name);
  }
  return counts;
}

}  // namespace embertier::cli
