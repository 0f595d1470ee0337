// One table's share of a load.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_TABLE_LOAD_H_
#define EMBERTIER_ENGINE_CHECKPOINT_TABLE_LOAD_H_

#include <filesystem>
#include <functional>
#include <vector>

#include "engine/checkpoint/key_set.h"
#include "engine/core.h"
#include "engine/snapshot/manifest.h"
#include "engine/snapshot/reader.h"

namespace embertier {

// A snapshot, full or a delta.
struct Layer {
  std::filesystem::path folder;
  snapshot::Manifest manifest;
};

// Loads a snapshot and any deltas on it as one: each key changes once, to what the newest layer
// that names it says. So nobody sees a row of a layer in between.
class TableLoad {
 public:
  // `layers` are the oldest first. With `served`, this process's lookups go on.
  TableLoad(Core& core, TableState& table, std::vector<Layer> layers, bool with_state, bool served)
      : core_(core),
        table_(table),
        layers_(std::move(layers)),
        with_state_(with_state),
        served_(served) {}

  TableState& table() const { return table_; }
  const snapshot::Manifest& manifest() const { return layers_.back().manifest; }
  bool is_delta() const { return layers_[0].manifest.schema.delta; }
  bool has_one_layer() const { return layers_.size() == 1; }

  absl::Status CheckFit();
  absl::Status CheckParts() const;
  void WarnOfDifferences() const;
  // False if the table is at this delta already. Needs a flush.
  absl::StatusOr<bool> DeltaIsNext() const;

  // Reads and checks all of this shard's parts. With `keep_keys` it remembers which keys get a row,
  // as more than one layer needs, and Has does.
  absl::Status Survey(bool keep_keys);
  // These three follow it.
  bool Has(Key key) const { return written_.contains(key); }
  uint64_t rows() const { return rows_; }
  absl::StatusOr<uint64_t> CountRowsAfter() const;

  void Begin(Unfinished meanwhile);
  absl::Status EraseRows();
  absl::Status WriteRows();
  void Finish();

 private:
  using Use = std::function<absl::Status(const snapshot::Chunk&)>;

  const std::string& folder() const { return layers_.back().folder.native(); }
  Pipeline& pipeline() const { return core_.pipeline(table_.size_class); }
  bool OneShareOnly() const;
  // Whether to leave lookups the other cores, and hold no stripe for long.
  bool IsGentle() const;
  absl::Status Survey(const Layer& layer);
  absl::Status CheckRows(const Layer& layer, const snapshot::Chunk& chunk) const;
  absl::Status Write(const snapshot::Chunk& chunk);
  absl::Status ForEachChunk(const Layer& layer, snapshot::ReadOptions options,
                            const Use& use) const;
  absl::StatusOr<uint64_t> CountPresent(const KeySet& keys) const;

  Core& core_;
  TableState& table_;
  std::vector<Layer> layers_;
  bool with_state_;
  bool served_;
  std::vector<Slot> slots_;  // The state to load: the table's slots, or none.
  bool keeps_keys_ = false;
  uint64_t rows_ = 0;
  KeySet written_;
  KeySet erased_;
  std::vector<float> fresh_state_;
};

// Erases `keys` a few at a time, so that a lookup never waits long for a stripe.
absl::Status EraseGently(Core& core, TableState& table, std::span<const Key> keys);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_TABLE_LOAD_H_
