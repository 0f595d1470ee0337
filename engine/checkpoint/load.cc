#include <algorithm>
#include <utility>

#include "base/guarded.h"
#include "base/names.h"
#include "base/status.h"
#include "base/text.h"
#include "engine/checkpoint/deltas.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/snapshot/collection.h"
#include "engine/snapshot/reader.h"
#include "engine/whole_table.h"

namespace embertier {
namespace {

namespace fs = std::filesystem;
using snapshot::Chunk;
using snapshot::Manifest;
using snapshot::Matches;
using snapshot::Reader;
using snapshot::ShortName;

std::string SlotNames(const std::vector<Slot>& slots) {
  std::string names;
  for (const Slot& slot : slots) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", slot.name, "[", slot.width, "]");
  }
  return names;
}

// One table's share of a load.
class TableLoad {
 public:
  TableLoad(Core& core, TableState& table, fs::path folder, Manifest manifest, bool with_state)
      : core_(core),
        table_(table),
        folder_(std::move(folder)),
        manifest_(std::move(manifest)),
        with_state_(with_state) {}

  TableState& table() const { return table_; }
  const Manifest& manifest() const { return manifest_; }
  bool is_delta() const { return manifest_.schema.delta; }
  absl::Status CheckParts() const { return snapshot::CheckParts(folder_, manifest_); }

  absl::Status CheckPlacement() const {
    const ShardConfig& shard = table_.config.shard;
    const bool alike = manifest_.placed_by_caller() && manifest_.shard_count == shard.count;
    if (alike || !OneShareOnly()) return absl::OkStatus();
    return Refuse(folder_.native(), " has ", manifest_.shard_count, " shard(s) by ",
                  NameOf(manifest_.shard_by),
                  ", and only the caller knows which keys belong to shard ", shard.rank, " of ",
                  shard.count,
                  "; load it with [shard] by = \"key\" or count = 1, or upsert each shard's rows");
  }

  absl::Status CheckSchema() {
    const snapshot::Schema& schema = manifest_.schema;
    if (schema.dim != table_.config.dim) {
      return Refuse(folder_.native(), " has dim ", schema.dim, ", and the table has dim ",
                    table_.config.dim);
    }
    if (schema.slots.empty() || !with_state_) return absl::OkStatus();
    for (const Slot& slot : table_.spec.slots) {
      const auto stored = std::ranges::find(schema.slots, slot.name, &Slot::name);
      if (stored != schema.slots.end() && stored->width == slot.width) continue;
      return Refuse(folder_.native(), " has the state of optimizer ",
                    NameOf(manifest_.optimizer.kind), " (", SlotNames(schema.slots),
                    "), and the table's ", NameOf(table_.config.optimizer.kind), " needs ",
                    SlotNames(table_.spec.slots),
                    "; to take the weights alone, load it with state = false");
    }
    slots_ = table_.spec.slots;
    return absl::OkStatus();
  }

  void WarnOfDifferences() const {
    const Config& config = table_.config;
    const auto warn = [&](const auto&... pieces) {
      LogWarning(absl::StrCat(folder_.native(), pieces...));
    };
    if (manifest_.seed && manifest_.initializer != config.initializer) {
      warn(" has another initializer than the table, so absent keys read differently");
    } else if (manifest_.seed && manifest_.seed != config.seed) {
      warn(" has seed ", *manifest_.seed, " and the table ", config.seed.value_or(0),
           ", so absent keys and 16-bit rounding may differ");
    }
    if (with_state_ && slots_ != table_.spec.slots)
      warn(" has no optimizer state, so the table's starts afresh");
    if (manifest_.schema.dtype != config.dtype && config.dtype != DType::kFloat32) {
      warn(" has ", NameOf(manifest_.schema.dtype), " weights, which were rounded to ",
           NameOf(config.dtype));
    }
  }

  // Reads and checks all of this shard's parts.
  absl::StatusOr<uint64_t> CountRows() const {
    uint64_t rows = 0;
    RETURN_IF_ERROR(
        ForEachChunk({.shard = table_.config.shard, .keys_only = true}, [&](const Chunk& chunk) {
          rows += chunk.keys.size();
          return absl::OkStatus();
        }));
    return rows;
  }

  void Begin() {
    table_.changes.BeginLoad(manifest_.identity());
    table_.unfinished = manifest_.schema.delta ? Unfinished::kDeltaLoad : Unfinished::kFullLoad;
  }

  absl::Status EraseRows() {
    for (const std::vector<Key>& keys : erased_)
      RETURN_IF_ERROR(pipeline().Erase(table_, keys, {}));
    return absl::OkStatus();
  }

  absl::Status WriteRows() {
    return ForEachChunk({table_.config.shard, slots_}, [&](const Chunk& chunk) {
      if (chunk.keys.empty()) return absl::OkStatus();
      return pipeline().Upsert(table_, chunk.keys, {chunk.weights, chunk.stored},
                               {.state = chunk.state, .steps = chunk.steps}, manifest_.step);
    });
  }

  void Finish() {
    table_.step = manifest_.step;
    table_.accumulations = manifest_.accumulations;
    table_.changes.FinishLoad(KeyLimit(core_, table_));
    if (!with_state_ && !manifest_.schema.slots.empty() && !table_.spec.slots.empty())
      table_.changes.NoteLoadedWithoutState();
    table_.unfinished = Unfinished::kNothing;
  }

  // False if the table is at this delta already. Needs a flush.
  absl::StatusOr<bool> DeltaIsNext() const {
    const ChangeLog::Lineage lineage = table_.changes.lineage();
    const auto refuse = [&](const auto&... why) {
      return Refuse("cannot load the delta ", folder_.native(), ": ", why...);
    };
    bool needed = true;
    if (!lineage.half_loaded.empty()) {
      if (!Matches(lineage.half_loaded, manifest_.identity())) return HalfLoaded(lineage);
    } else {
      needed = !Matches(lineage.parent, manifest_.identity());
      if (needed && !Matches(lineage.parent, manifest_.parent)) {
        return refuse("its parent is snapshot ", ShortName(manifest_.parent),
                      ", and the table's last save or load is ", ShortName(lineage.parent),
                      "; load the full snapshot and then each delta in order");
      }
      if (lineage.gap != Gap::kNone && (lineage.gap != Gap::kNoState || with_state_)) {
        return refuse(Explain(lineage.gap), "; load a full snapshot first");
      }
    }
    if (lineage.modified) {
      return refuse(
          "the table was written to after its last save or load; load a full snapshot "
          "first");
    }
    return needed;
  }

  // Every shard checks all parts, so that all take the delta or none does.
  absl::Status ReadErased() {
    const ShardConfig& shard = table_.config.shard;
    snapshot::ReadOptions options{.keys_only = true};
    if (OneShareOnly()) {
      RETURN_IF_ERROR(ForEachChunk(options, [](const Chunk&) { return absl::OkStatus(); }));
      options.shard = shard;
    }
    return ForEachChunk(options, [&](const Chunk& chunk) {
      std::vector<Key> mine;
      for (const Key key : chunk.erased) {
        if (snapshot::Owns(shard, key)) mine.push_back(key);
      }
      if (!mine.empty()) erased_.push_back(std::move(mine));
      return absl::OkStatus();
    });
  }

  absl::StatusOr<uint64_t> CountRowsAfterDelta() const {
    if (!is_delta()) return CountRows();
    uint64_t rows = table_.count.rows();
    RETURN_IF_ERROR(
        ForEachChunk({.shard = table_.config.shard, .keys_only = true}, [&](const Chunk& chunk) {
          ASSIGN_OR_RETURN(const uint64_t replaced, CountPresent(chunk.keys));
          ASSIGN_OR_RETURN(const uint64_t erased, CountPresent(chunk.erased));
          rows += chunk.keys.size() - replaced - erased;
          return absl::OkStatus();
        }));
    return rows;
  }

 private:
  Pipeline& pipeline() const { return core_.pipeline(table_.size_class); }
  bool OneShareOnly() const {
    return table_.config.shard.by == ShardBy::kCaller && table_.config.shard.count > 1;
  }

  absl::Status ForEachChunk(snapshot::ReadOptions options,
                            const std::function<absl::Status(const Chunk&)>& use) const {
    options.for_int8 = table_.config.dtype == DType::kInt8;
    Reader reader(folder_, manifest_, std::move(options));
    for (;;) {
      RETURN_IF_ERROR(CheckInterrupt(table_.config));
      ASSIGN_OR_RETURN(const Chunk* chunk, reader.Next());
      if (chunk == nullptr) return absl::OkStatus();
      RETURN_IF_ERROR(use(*chunk));
    }
  }

  absl::StatusOr<uint64_t> CountPresent(std::span<const Key> keys) const {
    if (keys.empty()) return 0;
    std::vector<uint8_t> found(keys.size());
    Part all{.table = &table_, .keys = keys.size()};
    RETURN_IF_ERROR(pipeline().Lookup({.bags = {keys}, .parts = {&all, 1}}, {}, {.found = found}));
    return std::ranges::count(found, 1);
  }

  Core& core_;
  TableState& table_;
  fs::path folder_;
  Manifest manifest_;
  bool with_state_;
  std::vector<Slot> slots_;  // The state to load: the table's slots, or none.
  std::vector<std::vector<Key>> erased_;
};

// Checks all tables before it changes any.
class Loader {
 public:
  Loader(Core& core, const SnapshotPlace& place)
      : core_(core), place_(place), all_(WithWaiting(place.tables)) {}

  absl::Status Load(const LoadOptions& options) {
    RETURN_IF_ERROR(ReadManifests(options));
    const bool delta = loads_[0].manifest().schema.delta;
    for (TableLoad& load : loads_) {
      if (load.is_delta() != delta && (!delta || load.table().counts_for == nullptr)) {
        return Refuse(place_.folder.native(),
                      " has both full snapshots and deltas; load each table from its own folder");
      }
      RETURN_IF_ERROR(load.CheckSchema());
      RETURN_IF_ERROR(load.CheckPlacement());
    }
    return delta ? LoadDelta() : LoadFull();
  }

 private:
  absl::Status ReadManifests(const LoadOptions& options) {
    std::vector<TableState*> found(place_.tables.begin(), place_.tables.end());
    std::vector<Manifest> manifests;
    if (place_.folder_each) {
      ASSIGN_OR_RETURN(manifests, MatchTables(found));
    } else {
      absl::StatusOr<Manifest> manifest = snapshot::ReadManifest(place_.folder);
      if (absl::IsNotFound(manifest.status()) && !snapshot::ListTables(place_.folder).empty()) {
        return absl::NotFoundError(
            absl::StrCat(place_.folder.native(), " is no table's snapshot, but its folders ",
                         SomeNames(snapshot::ListTables(place_.folder)), " are"));
      }
      ASSIGN_OR_RETURN(manifests.emplace_back(), std::move(manifest));
    }
    for (size_t i = 0; i < found.size(); ++i) {
      snapshot::WarnIfIncomplete(place_.FolderOf(*found[i]), manifests[i]);
      loads_.emplace_back(core_, *found[i], place_.FolderOf(*found[i]), std::move(manifests[i]),
                          options.state);
      if (found[i]->waiting != nullptr) RETURN_IF_ERROR(AddWaiting(loads_.back(), options));
    }
    lacking_ = WithWaiting(lacking_);
    return absl::OkStatus();
  }

  absl::Status AddWaiting(const TableLoad& load, const LoadOptions& options) {
    TableState& waiting = *load.table().waiting;
    if (!options.state || !load.manifest().has_waiting) {
      uncounted_.push_back(&waiting);
      return absl::OkStatus();
    }
    const fs::path folder = place_.FolderOf(waiting);
    absl::StatusOr<Manifest> manifest = snapshot::ReadManifest(folder);
    if (manifest.ok() && manifest->step != load.manifest().step)
      manifest = Refuse(folder.native(), " is of another save, as after one that was interrupted");
    if (!manifest.ok()) {
      return absl::Status(
          manifest.status().code(),
          absl::StrCat(manifest.status().message(),
                       "; a config without [admission] loads all but the counts of waiting keys"));
    }
    loads_.emplace_back(core_, waiting, folder, *std::move(manifest), options.state);
    return absl::OkStatus();
  }

  // The tables that a load empties first. For a delta, they are all of waiting keys.
  std::vector<TableState*> Replaced(bool full) const {
    if (full) return all_;
    std::vector<TableState*> replaced = uncounted_;
    for (const TableLoad& load : loads_) {
      if (!load.is_delta()) replaced.push_back(&load.table());
    }
    std::ranges::sort(replaced, {}, &TableState::number);
    return replaced;
  }

  // Leaves in `tables` those that the folder has, and gives their manifests.
  absl::StatusOr<std::vector<Manifest>> MatchTables(std::vector<TableState*>& tables) {
    const std::string& folder = place_.folder.native();
    const std::vector<std::string> saved = snapshot::ListTables(place_.folder);
    if (saved.empty()) {
      RETURN_IF_ERROR(snapshot::ReadManifest(place_.folder).status());
      return Refuse(folder,
                    " is the snapshot of one table; load it into that table of the collection");
    }
    std::vector<std::string> names;
    std::erase_if(tables, [&](TableState* table) {
      const bool lacking = !std::ranges::binary_search(saved, table->config.name);
      lacking ? lacking_.push_back(table) : names.push_back(table->config.name);
      return lacking;
    });
    if (tables.empty())
      return Refuse(folder, " has none of the collection's tables, only ", SomeNames(saved));
    ASSIGN_OR_RETURN(std::vector<Manifest> manifests,
                     snapshot::ReadManifests(place_.folder, names));
    std::ranges::sort(names);
    std::vector<std::string> unused;
    std::ranges::set_difference(saved, names, std::back_inserter(unused));
    if (!unused.empty())
      LogWarning(absl::StrCat(folder, " also has ", SomeNames(unused), ", which the config lacks"));
    return manifests;
  }

  // `rows_after` gives each table's size. A full load empties the tables that the folder lacks.
  absl::Status CheckRoom(
      bool full,
      const std::function<absl::StatusOr<uint64_t>(const TableLoad&)>& rows_after) const {
    const RowCount& any = loads_[0].table().count;
    uint64_t used = any.room() != nullptr ? any.room()->used.load() : 0;
    uint64_t rows = 0;
    for (const TableLoad& load : loads_) {
      ASSIGN_OR_RETURN(const uint64_t after, rows_after(load));
      rows += load.table().counts_for == nullptr ? after : 0;
      used += (after - load.table().count.rows()) * load.table().count.cost();
    }
    for (const TableState* table : lacking_)
      used -= full ? table->count.rows() * table->count.cost() : 0;
    for (const TableState* table : uncounted_) used -= table->count.rows() * table->count.cost();
    if (any.room() == nullptr || used <= any.room()->limit) return absl::OkStatus();
    return Within(
        absl::StrCat(place_.folder.native(), " would leave the ",
                     place_.folder_each ? "collection" : "table", " with ", rows, " rows"),
        any.Full());
  }

  // Needs kExclusive, or kFreeze if nothing is Replaced.
  absl::Status Apply(bool full) {
    const std::vector<TableState*> replaced = Replaced(full);
    std::vector<TableState*> emptied = uncounted_;
    if (full) emptied.insert(emptied.end(), lacking_.begin(), lacking_.end());
    for (TableLoad& load : loads_) load.Begin();
    for (TableState* table : emptied) table->unfinished = Unfinished::kFullLoad;
    // Redis learns of the load before any row changes, in case this process dies in it.
    RETURN_IF_ERROR(core_.PublishState());
    core_.uncommitted = !core_.config.read_only;
    if (!replaced.empty()) RETURN_IF_ERROR(core_.ClearTiers(replaced));
    // First, since they may make the room for the rest.
    for (TableLoad& load : loads_) RETURN_IF_ERROR(load.EraseRows());
    for (TableLoad& load : loads_) RETURN_IF_ERROR(load.WriteRows());
    RETURN_IF_ERROR(core_.Flush());
    for (TableLoad& load : loads_) load.Finish();
    for (TableState* table : emptied) {
      table->step = 0;
      table->accumulations = 0;
      table->changes.NoteCleared();
      table->unfinished = Unfinished::kNothing;
    }
    TellHome(core_);
    return absl::OkStatus();
  }

  // Whether clearing the tables undoes a load, before anybody has seen it. Then one pass over the
  // files both checks and loads them.
  bool CanUndo() const {
    return (core_.home() == nullptr || core_.versioned()) &&
           std::ranges::all_of(all_, [](const TableState* table) {
             const ChangeLog::Lineage lineage = table->changes.lineage();
             return table->count.rows() == 0 && lineage.parent.empty() &&
                    lineage.half_loaded.empty() && table->unfinished == Unfinished::kNothing;
           });
  }

  absl::Status LoadFull() {
    for (const TableLoad& load : loads_) RETURN_IF_ERROR(load.CheckParts());
    RETURN_IF_ERROR(ReplaceRows());
    for (const TableLoad& load : loads_) load.WarnOfDifferences();
    std::vector<std::string> names;
    names.reserve(lacking_.size());
    for (const TableState* table : lacking_) {
      if (table->counts_for == nullptr) names.push_back(table->config.name);
    }
    if (!names.empty())
      LogInfo(absl::StrCat(place_.folder.native(), " lacks ", SomeNames(names),
                           ", so the collection starts empty there"));
    return absl::OkStatus();
  }

  absl::Status ReplaceRows() {
    if (CanUndo()) {
      const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kExclusive);
      if (CanUndo()) return FillEmptyTables();
    }
    RETURN_IF_ERROR(CheckRoom(/*full=*/true, &TableLoad::CountRows));
    const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kExclusive);
    // A home that is away or full fails the load before it begins.
    RETURN_IF_ERROR(core_.versioned() ? core_.Flush() : core_.PublishState());
    return Apply(/*full=*/true);
  }

  absl::Status FillEmptyTables() {
    if (core_.config.shard.count == 1) {
      RETURN_IF_ERROR(
          CheckRoom(/*full=*/true, [](const TableLoad& load) { return load.manifest().rows(); }));
    }
    std::vector<StoredChanges> before;
    before.reserve(all_.size());
    for (const TableState* table : all_) before.push_back(table->changes.Store());
    absl::Status status = Guarded([this] { return Apply(/*full=*/true); });
    if (status.ok() || !ClearTables(core_, all_).ok()) return status;
    for (size_t i = 0; i < before.size(); ++i) all_[i]->changes.Restore(std::move(before[i]));
    return status;
  }

  absl::Status LoadDelta() {
    const Gate::Pass pass = core_.gate.Enter(
        Replaced(/*full=*/false).empty() ? Gate::Mode::kFreeze : Gate::Mode::kExclusive);
    RETURN_IF_ERROR(core_.Flush());
    std::vector<TableLoad> needed;
    bool next = false;
    for (TableLoad& load : loads_) {
      // Waiting keys that come whole go with their table, which is just before them.
      if (load.is_delta()) {
        ASSIGN_OR_RETURN(next, load.DeltaIsNext());
      }
      if (next) needed.push_back(std::move(load));
    }
    loads_.swap(needed);
    if (loads_.empty()) return absl::OkStatus();
    for (TableLoad& load : loads_) RETURN_IF_ERROR(load.ReadErased());
    // Only a home that is close to its capacity pays for the exact count.
    const auto at_most = [](const TableLoad& load) {
      return load.table().count.rows() + load.manifest().rows();
    };
    if (!CheckRoom(/*full=*/false, at_most).ok()) {
      RETURN_IF_ERROR(CheckRoom(/*full=*/false, &TableLoad::CountRowsAfterDelta));
    }
    return Apply(/*full=*/false);
  }

  Core& core_;
  const SnapshotPlace& place_;
  const std::vector<TableState*> all_;  // With their waiting keys.
  std::vector<TableLoad> loads_;
  std::vector<TableState*> uncounted_;  // Of waiting keys that are not to be loaded.
  std::vector<TableState*> lacking_;    // The tables that the folder does not have.
};

}  // namespace

absl::Status LoadSnapshot(Core& core, const SnapshotPlace& place, const LoadOptions& options) {
  RETURN_IF_ERROR(core.Check(place.tables, Wholeness::kAny));
  if (core.config.read_only && core.home() != nullptr) {
    return Refuse(
        "a read-only table cannot load into its Redis or SSD tier; load the snapshot "
        "through a table that is not read-only, such as with `embertier load`");
  }
  if (!core.config.read_only) core.uncommitted = true;
  return Loader(core, place).Load(options);
}

}  // namespace embertier
