// Changes some tables to what their layers say. It checks all of them before it changes any.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_LOADER_H_
#define EMBERTIER_ENGINE_CHECKPOINT_LOADER_H_

#include <functional>
#include <vector>

#include "engine/checkpoint/snapshots.h"
#include "engine/checkpoint/table_load.h"

namespace embertier {

class Loader {
 public:
  // `version` is that of a root, if the layers are.
  Loader(Core& core, const SnapshotPlace& place, const LoadOptions& options,
         VersionStamp version = {});

  // In the order of the place's tables. One that is left out is empty after a full load.
  absl::Status Add(TableState& table, std::vector<Layer> layers);
  absl::Status Load();

 private:
  enum class Method {
    kRefill,     // Clears the tables, and fills them.
    kOverwrite,  // Erases the rows that a full snapshot lacks, and writes the others in place.
    kDelta,
  };
  using RowsAfter = std::function<absl::StatusOr<uint64_t>(const TableLoad&)>;

  absl::Status AddWaiting(const TableLoad& load);
  absl::Status CheckRoom(bool full, const RowsAfter& rows_after) const;
  absl::Status EraseAllOthers(Tables emptied);
  absl::Status Apply(Method method);
  bool CanUndo() const;
  bool CanOverwrite() const;
  absl::Status LoadFull();
  absl::Status ReplaceRows();
  absl::Status FillEmptyTables();
  absl::Status LoadDelta();

  Core& core_;
  const SnapshotPlace& place_;
  const bool with_state_;
  const VersionStamp version_;
  const bool served_;                   // This process's lookups go on.
  const std::vector<TableState*> all_;  // With their waiting keys.
  std::vector<TableLoad> loads_;
  std::vector<TableState*> uncounted_;  // Of waiting keys that are not to be loaded.
  std::vector<TableState*> lacking_;    // The tables that have no layers.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_LOADER_H_
