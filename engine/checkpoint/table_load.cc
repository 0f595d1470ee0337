#include "engine/checkpoint/table_load.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/names.h"
#include "base/status.h"
#include "engine/checkpoint/deltas.h"
#include "engine/whole_table.h"
#include "kernels/convert_rows.h"

namespace embertier {
namespace {

using snapshot::Chunk;
using snapshot::Matches;
using snapshot::ShortName;

// Too few for a second thread, and a few microseconds under each stripe's lock.
constexpr size_t kGentleKeys = 512;
constexpr size_t kBulkKeys = 16384;

std::string SlotNames(const std::vector<Slot>& slots) {
  std::string names;
  for (const Slot& slot : slots) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", slot.name, "[", slot.width, "]");
  }
  return names;
}

template <typename Each>
absl::Status InPieces(const KeySet& keys, const Each& each) {
  std::vector<Key> piece;
  for (auto next = keys.begin(); next != keys.end(); piece.clear()) {
    for (; next != keys.end() && piece.size() < kBulkKeys; ++next) piece.push_back(*next);
    RETURN_IF_ERROR(each(piece));
  }
  return absl::OkStatus();
}

// Adds those of `keys` that are not in `unless`.
absl::Status Add(std::span<const Key> keys, KeySet& set, const KeySet& unless) {
  if (keys.empty()) return absl::OkStatus();
  if (!MakeRoom(set, keys.size())) return *kOutOfMemory;
  for (const Key key : keys) {
    if (!unless.contains(key)) set.insert(key);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status EraseGently(Core& core, TableState& table, std::span<const Key> keys) {
  const size_t most = core.home() == nullptr ? kGentleKeys : kBulkKeys;
  for (size_t first = 0; first < keys.size(); first += most) {
    const std::span piece = keys.subspan(first, std::min(most, keys.size() - first));
    RETURN_IF_ERROR(core.pipeline(table.size_class).Erase(table, piece, {}));
  }
  return absl::OkStatus();
}

bool TableLoad::OneShareOnly() const {
  return table_.config.shard.by == ShardBy::kCaller && table_.config.shard.count > 1;
}

// A store is better off with long batches, and its readers are mostly other processes.
bool TableLoad::IsGentle() const {
  return served_ && core_.home() == nullptr && table_.unfinished != Unfinished::kFullLoad;
}

absl::Status TableLoad::CheckFit() {
  const snapshot::Schema& schema = manifest().schema;
  if (schema.dim != table_.config.dim)
    return Refuse(folder(), " has dim ", schema.dim, ", and the table has dim ", table_.config.dim);
  if (!schema.slots.empty() && with_state_) slots_ = table_.spec.slots;
  for (const Slot& slot : slots_) {
    const auto stored = std::ranges::find(schema.slots, slot.name, &Slot::name);
    if (stored != schema.slots.end() && stored->width == slot.width) continue;
    return Refuse(folder(), " has the state of optimizer ", NameOf(manifest().optimizer.kind), " (",
                  SlotNames(schema.slots), "), and the table's ",
                  NameOf(table_.config.optimizer.kind), " needs ", SlotNames(table_.spec.slots),
                  "; to take the weights alone, load it with state = false");
  }
  for (size_t i = 1; i < layers_.size(); ++i) {
    const snapshot::Manifest& below = layers_[i - 1].manifest;
    if (Matches(layers_[i].manifest.parent, below.identity()) && below.schema.dim == schema.dim)
      continue;
    return absl::DataLossError(absl::StrCat(layers_[i].folder.native(), " is no delta on ",
                                            layers_[i - 1].folder.native()));
  }
  const ShardConfig& shard = table_.config.shard;
  const bool alike = manifest().placed_by_caller() && manifest().shard_count == shard.count;
  if (alike || !OneShareOnly()) return absl::OkStatus();
  return Refuse(
      folder(), " has ", manifest().shard_count, " shard(s) by ", NameOf(manifest().shard_by),
      ", and only the caller knows which keys belong to shard ", shard.rank, " of ", shard.count,
      "; load it with [shard] by = \"key\" or count = 1, or upsert each shard's rows");
}

absl::Status TableLoad::CheckParts() const {
  for (const Layer& layer : layers_)
    RETURN_IF_ERROR(snapshot::CheckParts(layer.folder, layer.manifest, table_.config.shard));
  return absl::OkStatus();
}

void TableLoad::WarnOfDifferences() const {
  const Config& config = table_.config;
  const auto warn = [&](const auto&... pieces) { LogWarning(absl::StrCat(folder(), pieces...)); };
  if (manifest().seed && manifest().initializer != config.initializer) {
    warn(" has another initializer than the table, so absent keys read differently");
  } else if (manifest().seed && manifest().seed != config.seed) {
    warn(" has seed ", *manifest().seed, " and the table ", config.seed.value_or(0),
         ", so absent keys and 16-bit rounding may differ");
  }
  if (with_state_ && slots_ != table_.spec.slots)
    warn(" has no optimizer state, so the table's starts afresh");
  if (manifest().schema.dtype != config.dtype && config.dtype != DType::kFloat32) {
    warn(" has ", NameOf(manifest().schema.dtype), " weights, which were rounded to ",
         NameOf(config.dtype));
  }
}

absl::StatusOr<bool> TableLoad::DeltaIsNext() const {
  const ChangeLog::Lineage lineage = table_.changes.lineage();
  const snapshot::Identity& parent = layers_[0].manifest.parent;
  const auto refuse = [&](const auto&... why) {
    return Refuse("cannot load the delta ", folder(), ": ", why...);
  };
  bool needed = true;
  if (!lineage.half_loaded.empty()) {
    // These layers then name every key that the stopped load may have changed.
    const auto was_its_goal = [&](const Layer& layer) {
      return Matches(lineage.half_loaded, layer.manifest.identity());
    };
    if (std::ranges::none_of(layers_, was_its_goal) || !Matches(lineage.parent, parent))
      return HalfLoaded(lineage);
    // Redis may since have lost rows that these layers do not name.
    if (served_ && lineage.gap == Gap::kUncleanStop) return HalfLoaded(lineage);
    const Unfinished left = table_.unfinished;
    if (left != Unfinished::kDeltaLoad && left != Unfinished::kNothing) return HalfLoaded(lineage);
  } else {
    needed = !Matches(lineage.parent, manifest().identity());
    if (needed && !Matches(lineage.parent, parent)) {
      return refuse("its parent is snapshot ", ShortName(parent),
                    ", and the table's last save or load is ", ShortName(lineage.parent),
                    "; load the full snapshot and then each delta in order");
    }
    if (lineage.gap != Gap::kNone && (lineage.gap != Gap::kNoState || with_state_))
      return refuse(Explain(lineage.gap), "; load a full snapshot first");
  }
  if (lineage.modified) {
    return refuse(
        "the table was written to after its last save or load; load a full snapshot first");
  }
  return needed;
}

absl::Status TableLoad::Survey(bool keep_keys) {
  keeps_keys_ = keep_keys;
  rows_ = 0;
  written_ = erased_ = KeySet();
  const uint64_t expected = layers_[0].manifest.rows() / table_.config.shard.count;
  if (keep_keys && !MakeRoom(written_, expected)) return *kOutOfMemory;
  for (const Layer& layer : layers_ | std::views::reverse) RETURN_IF_ERROR(Survey(layer));
  if (keep_keys) rows_ = written_.size();
  if (!is_delta()) erased_ = KeySet();
  return absl::OkStatus();
}

absl::Status TableLoad::Survey(const Layer& layer) {
  const ShardConfig& shard = table_.config.shard;
  // Every shard checks all parts of a saved delta, so that all take it or none does.
  if (is_delta() && shard.count > 1 && !served_) {
    RETURN_IF_ERROR(ForEachChunk(layer, {.keys_only = true},
                                 [&](const Chunk& chunk) { return CheckRows(layer, chunk); }));
  }
  std::vector<Key> erased;
  const auto note = [&](const Chunk& chunk) {
    RETURN_IF_ERROR(CheckRows(layer, chunk));
    rows_ += chunk.keys.size();
    erased.insert(erased.end(), chunk.erased.begin(), chunk.erased.end());
    return keeps_keys_ ? Add(chunk.keys, written_, erased_) : absl::OkStatus();
  };
  RETURN_IF_ERROR(ForEachChunk(layer, {.shard = shard, .keys_only = true}, note));
  return Add(erased, erased_, written_);
}

// Whether the table can store those of the rows that no later layer replaces or erases.
absl::Status TableLoad::CheckRows(const Layer& layer, const Chunk& chunk) const {
  const RowLayout& layout = table_.spec.layout;
  for (size_t i = 0; i < chunk.weights.size() / layout.dim; ++i) {
    const absl::Status status = CheckStorable(layout, chunk.keys.subspan(i, 1),
                                              chunk.weights.subspan(i * layout.dim, layout.dim));
    if (!status.ok() && !written_.contains(chunk.keys[i]) && !erased_.contains(chunk.keys[i]))
      return Within(layer.folder.native(), status);
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> TableLoad::CountRowsAfter() const {
  if (!is_delta()) return rows_;
  ASSIGN_OR_RETURN(const uint64_t replaced, CountPresent(written_));
  ASSIGN_OR_RETURN(const uint64_t erased, CountPresent(erased_));
  return table_.count.rows() + rows_ - replaced - erased;
}

void TableLoad::Begin(Unfinished meanwhile) {
  table_.changes.BeginLoad(manifest().identity());
  table_.unfinished = meanwhile;
}

absl::Status TableLoad::EraseRows() {
  return InPieces(erased_,
                  [&](std::span<const Key> keys) { return EraseGently(core_, table_, keys); });
}

absl::Status TableLoad::WriteRows() {
  for (const Layer& layer : layers_ | std::views::reverse) {
    snapshot::ReadOptions options{table_.config.shard, slots_};
    if (!has_one_layer()) options.wanted = [this](Key key) { return written_.erase(key) != 0; };
    RETURN_IF_ERROR(
        ForEachChunk(layer, std::move(options), std::bind_front(&TableLoad::Write, this)));
  }
  written_ = KeySet();
  fresh_state_ = {};
  return absl::OkStatus();
}

absl::Status TableLoad::Write(const Chunk& chunk) {
  const RowLayout& layout = table_.spec.layout;
  const bool in_place = table_.unfinished != Unfinished::kFullLoad;
  const size_t most = IsGentle() ? kGentleKeys : chunk.keys.size();
  for (size_t first = 0; first < chunk.keys.size(); first += most) {
    const size_t count = std::min(most, chunk.keys.size() - first);
    const auto part = [&](auto all, size_t width) {
      return all.empty() ? all : all.subspan(first * width, count * width);
    };
    UpsertOptions options{.state = part(chunk.state, layout.state_dim),
                          .steps = part(chunk.steps, 1)};
    if (in_place && options.state.empty()) {
      const std::vector<float>& initial = table_.spec.initial_state;
      while (fresh_state_.size() < count * layout.state_dim)
        fresh_state_.insert(fresh_state_.end(), initial.begin(), initial.end());
      options.state = std::span(fresh_state_).first(count * layout.state_dim);
    }
    RETURN_IF_ERROR(pipeline().Upsert(
        table_, part(chunk.keys, 1),
        {part(chunk.weights, layout.dim), part(chunk.stored, layout.weight_bytes())}, options,
        manifest().step));
  }
  return absl::OkStatus();
}

void TableLoad::Finish() {
  table_.step = manifest().step;
  table_.accumulations = manifest().accumulations;
  table_.changes.FinishLoad(KeyLimit(core_, table_));
  if (!with_state_ && !manifest().schema.slots.empty() && !table_.spec.slots.empty())
    table_.changes.NoteLoadedWithoutState();
  table_.unfinished = Unfinished::kNothing;
}

absl::Status TableLoad::ForEachChunk(const Layer& layer, snapshot::ReadOptions options,
                                     const Use& use) const {
  options.for_int8 = table_.config.dtype == DType::kInt8;
  options.read_ahead = !IsGentle();
  snapshot::Reader reader(layer.folder, layer.manifest, std::move(options));
  for (;;) {
    RETURN_IF_ERROR(CheckInterrupt(table_.config));
    ASSIGN_OR_RETURN(const Chunk* chunk, reader.Next());
    if (chunk == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(use(*chunk));
  }
}

absl::StatusOr<uint64_t> TableLoad::CountPresent(const KeySet& keys) const {
  uint64_t present = 0;
  RETURN_IF_ERROR(InPieces(keys, [&](std::span<const Key> some) {
    std::vector<uint8_t> found(some.size());
    Part all{.table = &table_, .keys = some.size()};
    absl::Status status =
        pipeline().Lookup({.bags = {some}, .parts = {&all, 1}}, {}, {.found = found});
    present += std::ranges::count(found, 1);
    return status;
  }));
  return present;
}

}  // namespace embertier
