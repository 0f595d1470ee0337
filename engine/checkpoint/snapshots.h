// Saves and loads. They are called with Core::snapshotting and Core::maintenance held,
// the floating-point mode set, and no pass of the gate.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_SNAPSHOTS_H_
#define EMBERTIER_ENGINE_CHECKPOINT_SNAPSHOTS_H_

#include <filesystem>
#include <mutex>

#include "engine/core.h"

namespace embertier {

struct SnapshotPlace {
  std::filesystem::path FolderOf(const TableState& table) const;

  Tables tables;
  const std::filesystem::path& folder;
  bool folder_each = false;  // For a collection. Otherwise there is one table.
};

// Writers wait until the rows are copied, or with an SSD home only until it has them; from then on
// `maintenance` is free too. After a failure the next delta is what it would have been without
// this call.
absl::Status SaveSnapshot(Core& core, const SnapshotPlace& place, const SaveOptions& options,
                          std::unique_lock<std::mutex>& maintenance);

// The same for the next version of the root at `place`.
absl::StatusOr<uint64_t> PublishVersion(Core& core, const SnapshotPlace& place,
                                        const PublishOptions& options,
                                        std::unique_lock<std::mutex>& maintenance);

// `place` has a snapshot or a root. One that is damaged or does not fit changes nothing. A load
// that fails part-way leaves its tables unfinished.
absl::Status LoadSnapshot(Core& core, const SnapshotPlace& place, const LoadOptions& options);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_SNAPSHOTS_H_
