#include "engine/checkpoint/snapshots.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/guarded.h"
#include "base/log.h"
#include "base/names.h"
#include "base/status.h"
#include "engine/snapshot/reader.h"
#include "engine/snapshot/writer.h"
#include "engine/whole_table.h"
#include "kernels/hash.h"
#include "tiers/scans.h"

namespace embertier {
namespace {

namespace fs = std::filesystem;
using snapshot::Chunk;
using snapshot::Manifest;
using snapshot::Matches;
using snapshot::Reader;
using snapshot::ShortName;

template <typename... Pieces>
absl::Status Refuse(const Pieces&... pieces) {
  return absl::FailedPreconditionError(absl::StrCat(pieces...));
}

bool Owns(const ShardConfig& shard, Key key) {
  return std::cmp_equal(WorkerOf(key, shard.count), shard.rank);
}

// Once this many keys have changed, scanning a store costs about as much as fetching them, and no
// memory. Rows in the host tier have no epoch to scan for.
uint64_t KeyLimit(Core& core, const TableState& table) {
  if (core.home() == nullptr) return UINT64_MAX;
  return std::max<uint64_t>(uint64_t{1} << 16, table.count.rows() / 16);
}

const char* Explain(Gap gap) {
  switch (gap) {
    case Gap::kCleared:
      return "the table was cleared after its last save or load";
    case Gap::kUncleanStop:
      return "the table's last writer did not close it, so what it changed in Redis is not known";
    default:
      return "more keys were erased or changed after the table's last save or load than it could "
             "keep in memory";
  }
}

absl::Status HalfLoaded(const ChangeLog::Lineage& lineage) {
  return Refuse("the load of snapshot ", ShortName(lineage.half_loaded),
                " stopped part-way; load it again, or load a full snapshot");
}

absl::Status CheckSavable(const TableState& table, const ChangeLog::Lineage& lineage, bool delta,
                          bool flushed) {
  if (!lineage.half_loaded.empty()) return HalfLoaded(lineage);
  if (!delta) return absl::OkStatus();
  if (FollowsHome(table.config))
    return Refuse("only the table that writes to Redis can save a delta");
  if (lineage.parent.empty()) {
    return Refuse("a delta needs an earlier save or load to build on; save a full snapshot first");
  }
  if (lineage.gap != Gap::kNone) return Refuse(Explain(lineage.gap), "; save a full snapshot");
  if (flushed) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "a delta needs the last tier to take the latest rows, and it is full or failing; save a full "
      "snapshot");
}

Manifest Describe(const TableState& table) {
  const Config& config = table.config;
  return {.name = config.name,
          .schema = {config.dim, config.dtype, table.spec.slots},
          .optimizer = config.optimizer,
          .initializer = config.initializer,
          .seed = config.seed,
          .step = table.step.load(),
          .accumulations = table.accumulations.load(),
          .shard_count = config.shard.count};
}

// Writes this shard's rows, without those from before the epoch `since`.
absl::Status CopyRows(const TableState& table, RowScan& scan, uint32_t since,
                      snapshot::Writer& writer) {
  const size_t row_bytes = table.spec.layout.row_bytes();
  uint64_t foreign = 0;
  const auto copy = [&](ScannedRows some) {
    const std::span<Key> keys = some.keys;
    std::byte* const rows = some.rows;
    RETURN_IF_ERROR(CheckInterrupt(table.config));
    some.Keep([&](size_t i) {
      if (RowLayout::Meta(rows + i * row_bytes).epoch < since) return false;
      if (Owns(table.config.shard, keys[i])) return true;
      ++foreign;
      return false;
    });
    return writer.Append(some.keys, rows);
  };
  RETURN_IF_ERROR(VisitRows(scan, row_bytes, copy));
  if (foreign > 0) {
    LogWarning(absl::StrCat("shard ", table.config.shard.rank, " of ", table.config.shard.count,
                            " did not save ", foreign,
                            " keys that belong to other shards; route keys by shard_of"));
  }
  return CheckInterrupt(table.config);
}

// The snapshot itself is in order by now. If this fails, Redis learns of it at the next flush or
// close, or else shows an unclean stop.
void TellHome(Core& core) {
  if (const absl::Status status = core.PublishState(); !status.ok()) {
    LogWarning(
        absl::StrCat("Redis does not yet know of the table's latest snapshot: ", status.message()));
  }
}

std::string SlotNames(const std::vector<Slot>& slots) {
  std::string names;
  for (const Slot& slot : slots) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", slot.name, "[", slot.width, "]");
  }
  return names;
}

class Loader {
 public:
  Loader(Core& core, TableState& table, const fs::path& folder, const Manifest& manifest)
      : core_(core), table_(table), folder_(folder), manifest_(manifest) {}

  absl::Status Load() {
    RETURN_IF_ERROR(CheckSchema());
    return manifest_.schema.delta ? LoadDelta() : LoadFull();
  }

 private:
  absl::Status CheckSchema() {
    const snapshot::Schema& schema = manifest_.schema;
    if (schema.dim != table_.config.dim) {
      return Refuse(folder_.native(), " has dim ", schema.dim, ", and the table has dim ",
                    table_.config.dim);
    }
    if (schema.slots.empty()) return absl::OkStatus();
    for (const Slot& slot : table_.spec.slots) {
      const auto stored = std::ranges::find(schema.slots, slot.name, &Slot::name);
      if (stored != schema.slots.end() && stored->width == slot.width) continue;
      return Refuse(folder_.native(), " has the state of optimizer ",
                    NameOf(manifest_.optimizer.kind), " (", SlotNames(schema.slots),
                    "), and the table's ", NameOf(table_.config.optimizer.kind), " needs ",
                    SlotNames(table_.spec.slots),
                    "; to take the weights alone, load it into a table without an optimizer and "
                    "save that");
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
    if (slots_ != table_.spec.slots) warn(" has no optimizer state, so the table's starts afresh");
    if (manifest_.schema.dtype != config.dtype && config.dtype != DType::kFloat32) {
      warn(" has ", NameOf(manifest_.schema.dtype), " weights, which were rounded to ",
           NameOf(config.dtype));
    }
  }

  absl::Status ForEachChunk(snapshot::ReadOptions options,
                            const std::function<absl::Status(const Chunk&)>& use) const {
    Reader reader(folder_, manifest_, std::move(options));
    for (;;) {
      RETURN_IF_ERROR(CheckInterrupt(table_.config));
      ASSIGN_OR_RETURN(const Chunk* chunk, reader.Next());
      if (chunk == nullptr) return absl::OkStatus();
      RETURN_IF_ERROR(use(*chunk));
    }
  }

  absl::Status CheckRoom(uint64_t rows) const {
    if (rows <= table_.count.limit()) return absl::OkStatus();
    return Within(absl::StrCat(folder_.native(), " would leave the table with ", rows, " rows"),
                  table_.count.Full());
  }

  absl::Status WriteRows() {
    RETURN_IF_ERROR(ForEachChunk({table_.config.shard, slots_}, [&](const Chunk& chunk) {
      if (chunk.keys.empty()) return absl::OkStatus();
      return core_.pipeline().Upsert(chunk.keys, chunk.weights,
                                     {.state = chunk.state, .steps = chunk.steps}, manifest_.step);
    }));
    return core_.tiers().Flush();
  }

  // Runs `change` as the load. Needs kFreeze or kExclusive.
  absl::Status Apply(const std::function<absl::Status()>& change) {
    table_.changes.BeginLoad(manifest_.identity());
    table_.unfinished = manifest_.schema.delta ? Unfinished::kDeltaLoad : Unfinished::kFullLoad;
    // Redis learns of the load before any row changes, in case this process dies in it.
    RETURN_IF_ERROR(core_.PublishState());
    core_.uncommitted = !table_.config.read_only;
    RETURN_IF_ERROR(change());
    table_.step.store(manifest_.step);
    table_.accumulations.store(manifest_.accumulations);
    table_.changes.FinishLoad(KeyLimit(core_, table_));
    table_.unfinished = Unfinished::kNothing;
    TellHome(core_);
    return absl::OkStatus();
  }

  // Whether clearing the table undoes a load, before anybody has seen it. Then one pass over the
  // files both checks and loads them.
  bool CanUndo() const {
    const ChangeLog::Lineage lineage = table_.changes.lineage();
    return table_.count.rows() == 0 && (core_.home() == nullptr || core_.versioned()) &&
           lineage.parent.empty() && lineage.half_loaded.empty() &&
           table_.unfinished == Unfinished::kNothing;
  }

  absl::Status LoadFull() {
    RETURN_IF_ERROR(snapshot::CheckParts(folder_, manifest_));
    RETURN_IF_ERROR(ReplaceRows());
    WarnOfDifferences();
    return absl::OkStatus();
  }

  absl::Status ReplaceRows() {
    if (CanUndo()) {
      const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kExclusive);
      if (CanUndo()) return FillEmptyTable();
    }
    uint64_t rows = 0;
    RETURN_IF_ERROR(
        ForEachChunk({.shard = table_.config.shard, .keys_only = true}, [&](const Chunk& chunk) {
          rows += chunk.keys.size();
          return absl::OkStatus();
        }));
    RETURN_IF_ERROR(CheckRoom(rows));
    const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kExclusive);
    // A home that is away or full fails the load before it begins.
    RETURN_IF_ERROR(core_.versioned() ? core_.tiers().Flush() : core_.PublishState());
    return ClearAndWriteRows();
  }

  absl::Status ClearAndWriteRows() {
    return Apply([this] {
      RETURN_IF_ERROR(core_.ClearTiers());
      return WriteRows();
    });
  }

  absl::Status FillEmptyTable() {
    if (table_.config.shard.count == 1) RETURN_IF_ERROR(CheckRoom(manifest_.rows()));
    StoredChanges before = table_.changes.Store();
    absl::Status status = Guarded([this] { return ClearAndWriteRows(); });
    if (!status.ok() && ClearTable(core_, table_).ok()) table_.changes.Restore(std::move(before));
    return status;
  }

  // False if the table is at this delta already. Needs a pass.
  absl::StatusOr<bool> DeltaIsNext() {
    RETURN_IF_ERROR(core_.tiers().Flush());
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
      if (lineage.gap != Gap::kNone) {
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

  // Counts those of `keys` that the table has.
  absl::StatusOr<uint64_t> CountPresent(std::span<const Key> keys) {
    std::vector<uint8_t> found(keys.size());
    if (!keys.empty()) RETURN_IF_ERROR(core_.pipeline().Lookup(keys, {}, {.found = found}, 0));
    return std::ranges::count(found, 1);
  }

  // Only a table that is close to its capacity pays for this pass.
  absl::Status CheckRoomForDelta() {
    uint64_t rows = table_.count.rows();
    if (rows + manifest_.rows() <= table_.count.limit()) return absl::OkStatus();
    RETURN_IF_ERROR(
        ForEachChunk({.shard = table_.config.shard, .keys_only = true}, [&](const Chunk& chunk) {
          ASSIGN_OR_RETURN(const uint64_t replaced, CountPresent(chunk.keys));
          ASSIGN_OR_RETURN(const uint64_t erased, CountPresent(chunk.erased));
          rows += chunk.keys.size() - replaced - erased;
          return absl::OkStatus();
        }));
    return CheckRoom(rows);
  }

  absl::Status LoadDelta() {
    const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kFreeze);
    ASSIGN_OR_RETURN(const bool needed, DeltaIsNext());
    if (!needed) return absl::OkStatus();
    // Every shard checks all parts, so that all take the delta or none does.
    std::vector<std::vector<Key>> erased;
    RETURN_IF_ERROR(ForEachChunk({.keys_only = true}, [&](const Chunk& chunk) {
      std::vector<Key> mine;
      for (const Key key : chunk.erased) {
        if (Owns(table_.config.shard, key)) mine.push_back(key);
      }
      if (!mine.empty()) erased.push_back(std::move(mine));
      return absl::OkStatus();
    }));
    RETURN_IF_ERROR(CheckRoomForDelta());
    return Apply([&] {
      for (const std::vector<Key>& keys : erased) RETURN_IF_ERROR(core_.pipeline().Erase(keys, {}));
      return WriteRows();
    });
  }

  Core& core_;
  TableState& table_;
  const fs::path& folder_;
  const Manifest& manifest_;
  std::vector<Slot> slots_;  // The state to load: the table's slots, or none.
};

}  // namespace

absl::Status SaveSnapshot(Core& core, TableState& table, const fs::path& folder,
                          const SaveOptions& options, std::unique_lock<std::mutex>& maintenance) {
  core.FlushAhead(/*sync=*/false).IgnoreError();
  Gate::Pass pass = core.gate.Enter(Gate::Mode::kFreeze);
  RETURN_IF_ERROR(core.RefreshNotes());
  ASSIGN_OR_RETURN(const bool flushed, core.TryFlush());
  const ChangeLog::Lineage lineage = table.changes.lineage();
  RETURN_IF_ERROR(CheckSavable(table, lineage, options.delta, flushed));

  Manifest manifest = Describe(table);
  snapshot::WriteOptions write{.rank = table.config.shard.rank,
                               .run_id = std::string(options.run_id),
                               .expected_rows = table.count.rows()};
  ChangeLog::Changes changes;
  if (options.delta) {
    manifest.schema.delta = true;
    manifest.parent = lineage.parent;
    changes = table.changes.changes();
    write.erased = std::move(changes.erased);
    std::erase_if(write.erased, [&](Key key) { return !Owns(table.config.shard, key); });
    write.expected_rows.reset();
    if (changes.written) write.expected_rows = changes.written->size();
  }
  const uint32_t since = changes.written ? 0 : changes.since;
  ASSIGN_OR_RETURN(std::unique_ptr<RowScan> scan,
                   changes.written ? ScanOnly(core, table, *std::move(changes.written))
                                   : ScanAll(core, table, flushed));
  const int64_t step = manifest.step;
  table.changes.BeginSave(KeyLimit(core, table));
  const absl::Cleanup abandon = [&table] { table.changes.AbandonSave(); };
  const bool frozen = !core.versioned() || !flushed;
  if (!frozen) {
    pass.Release();
    maintenance.unlock();
  }

  ASSIGN_OR_RETURN(const std::unique_ptr<snapshot::Writer> writer,
                   snapshot::Writer::Begin(folder, std::move(manifest), std::move(write)));
  RETURN_IF_ERROR(CopyRows(table, *scan, since, *writer));
  scan.reset();
  ASSIGN_OR_RETURN(snapshot::Identity identity, writer->Finish());
  if (!frozen) maintenance.lock();
  table.changes.FinishSave(std::move(identity));
  table.last_save.Set(step);
  // The home has yet to learn of the next delta's parent.
  core.uncommitted = !table.config.read_only;
  if (frozen) TellHome(core);
  return absl::OkStatus();
}

absl::Status LoadSnapshot(Core& core, TableState& table, const fs::path& folder) {
  if (table.config.read_only && core.home() != nullptr) {
    return Refuse(
        "a read-only table cannot load into its Redis or SSD tier; load the snapshot "
        "through a table that is not read-only, such as with `embertier load`");
  }
  ASSIGN_OR_RETURN(const Manifest manifest, snapshot::ReadManifest(folder));
  snapshot::WarnIfIncomplete(folder, manifest);
  return Loader(core, table, folder, manifest).Load();
}

}  // namespace embertier
