#include "engine/table_state.h"

#include <map>

#include "base/status.h"
#include "kernels/hash.h"

namespace embertier {
namespace {

uint64_t DigestOf(const Initializer& init) {
  const bool seeded = init.shape != Initializer::Shape::kConstant;
  const uint64_t numbers =
      uint64_t{BitCast<uint32_t>(init.offset)} << 32 | BitCast<uint32_t>(init.scale);
  return Mix64(Mix64(Mix64(seeded ? init.seed : 0) + static_cast<uint64_t>(init.shape)) + numbers);
}

const char* WayOutOf(Unfinished unfinished) {
  switch (unfinished) {
    case Unfinished::kDeltaLoad:
      return "the load of a delta stopped part-way; load it again, load a full snapshot, or roll "
             "back to a commit";
    case Unfinished::kFullLoad:
      return "a load stopped part-way, so rows are missing; load a full snapshot, clear the table, "
             "or roll back to a commit";
    case Unfinished::kServedOverwrite:
    case Unfinished::kOverwrite:
      return "a load stopped part-way, so some rows are old and some new; load a full snapshot or "
             "a root, clear the table, or roll back to a commit";
    case Unfinished::kClear:
      return "a clear failed part-way; repeat it, load a full snapshot, or roll back to a commit";
    default:
      return "a rollback failed part-way; repeat it, or reopen the table";
  }
}

}  // namespace

std::vector<TableState*> WithWaiting(Tables tables) {
  std::vector<TableState*> all;
  for (TableState* table : tables) {
    all.push_back(table);
    if (table->waiting != nullptr) all.push_back(table->waiting);
  }
  return all;
}

std::vector<TableGroup> BySizeClass(Tables tables) {
  std::map<size_t, TableGroup> groups;
  for (const TableState* table : tables) {
    const TableGroup empty{table->size_class, table->spec.layout.row_bytes()};
    groups.try_emplace(table->size_class, empty).first->second.numbers.push_back(table->number);
  }
  std::vector<TableGroup> list;
  list.reserve(groups.size());
  for (auto& [size_class, group] : groups) list.push_back(std::move(group));
  return list;
}

absl::Status TableState::Named(absl::Status status) const {
  if (status.ok() || !in_collection) return status;
  return Within(absl::StrCat("table \"", config.name, "\""), status);
}

absl::Status TableState::Check(Wholeness needed) const {
  const Unfinished left = unfinished;
  const bool readable = left == Unfinished::kDeltaLoad || left == Unfinished::kServedOverwrite;
  const Wholeness met = left == Unfinished::kNothing ? Wholeness::kWhole
                        : readable                   ? Wholeness::kReadable
                                                     : Wholeness::kAny;
  if (needed <= met && left != Unfinished::kRollback) return absl::OkStatus();
  return Named(absl::FailedPreconditionError(WayOutOf(left)));
}

HomeState TableState::Stored() const {
  return {.step = (counts_for != nullptr ? *counts_for : *this).step,
          .rows = count.rows(),
          .notes = WriteNotes({.accumulations = accumulations,
                               .initial_rows = DigestOf(spec.initializer),
                               .changes = changes.Store(),
                               .unfinished = unfinished,
                               .most_rows = count.most(),
                               .origin = {{config.name, config.seed.value_or(0)}},
                               .version = versions.loaded()}),
          .filling = unfinished == Unfinished::kFullLoad};
}

absl::StatusOr<Notes> TableState::Adopt(const HomeState& stored) {
  ASSIGN_OR_RETURN(Notes notes, ReadNotes(stored.notes));
  if (!stored.clean) notes.changes.gap = Gap::kUncleanStop;
  step = stored.step;
  accumulations = notes.accumulations;
  count.Reset(stored.rows, notes.most_rows);
  changes.Restore(std::exchange(notes.changes, {}));
  // The writer may finish what it has begun, so a reader's home checks that for itself.
  if (!FollowsHome(config)) unfinished = notes.unfinished;
  TakeVersion(notes);
  return notes;
}

void TableState::TakeVersion(const Notes& notes) {
  versions.SetLoaded(notes.version,
                     FollowsHome(config) && notes.unfinished != Unfinished::kNothing);
}

void TableState::WarnOfOrigin(const Notes& notes) const {
  const uint64_t seed = config.seed.value_or(0);
  const bool same_initial_rows =
      !notes.initial_rows || notes.initial_rows == DigestOf(spec.initializer);
  if (notes.origin && notes.origin->name != config.name && config.ssd) {
    Warn("(seed ", seed, ") opened ", config.ssd->path.native(), ", which table \"",
         notes.origin->name, "\" (seed ", notes.origin->seed,
         ") wrote; unless it was renamed, give each table an [ssd] path of its own");
  }
  if (!same_initial_rows) {
    Warn(
        "was stored with another seed or initializer, so keys that are absent now read "
        "differently");
  }
  if (!changes.lineage().half_loaded.empty()) {
    Warn("was stored in the middle of a load, and may lack rows; load that snapshot again");
  }
}

}  // namespace embertier
