// How shards that neither talk to nor wait for each other make one snapshot in a folder.
//
// Each leaves a marker when it begins, and turns it into a record of its share when it ends.
// Whoever then sees a record from every shard publishes the manifest, and removes the markers and
// the parts of earlier saves. Markers belong to a round. A shard that finds one of its own knows
// that an earlier save was never completed, and opens a new round, which the others join.
// Markers also belong to the job's run, if the caller names it, and other runs' do not count.
#ifndef EMBERTIER_ENGINE_SNAPSHOT_FOLDER_H_
#define EMBERTIER_ENGINE_SNAPSHOT_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/snapshot/manifest.h"

namespace embertier::snapshot {

class PendingSave {
 public:
  // `record` has this shard's share alone. It outlives this object, and gains the parts.
  PendingSave(std::filesystem::path folder, const Manifest& record, std::string_view run_id);
  // Takes back a save that has not finished.
  ~PendingSave();
  PendingSave(const PendingSave&) = delete;
  PendingSave& operator=(const PendingSave&) = delete;

  absl::Status Begin();
  std::filesystem::path PartPath(size_t index) const;
  // The parts have been synced.
  absl::Status Finish();

  // Removes the shares that the shards of a named run have left, unless a manifest has them.
  static void Abandon(const std::filesystem::path& folder, std::string_view run_id);

 private:
  // All of this is in the file's name.
  struct Marker {
    enum State { kBegun, kDone, kFailed };

    static std::optional<Marker> Parse(const std::string& name);
    std::string Name() const;

    uint64_t run = 0;  // A hash of its name, or 0 without one.
    uint64_t round = 0;
    ShardConfig shard;
    int64_t step = 0;
    uint64_t id = 0;
    State state = kBegun;
  };

  bool IsOfThisRun(const Marker& marker) const;
  absl::StatusOr<std::optional<Manifest>> Published() const;
  // Those of saves by this run and as many shards, which are not in `published`.
  absl::StatusOr<std::vector<Marker>> Markers(const std::optional<Manifest>& published) const;
  absl::Status CheckMayReplace(const Manifest& published) const;
  absl::Status JoinRound(const std::optional<Manifest>& published);
  absl::Status WriteRecord();
  // Nothing while a shard is still to finish.
  absl::StatusOr<std::optional<Manifest>> Assemble() const;
  absl::Status Publish(const Manifest& manifest);
  void RemoveLeftovers(const Manifest& manifest) const;

  const std::filesystem::path folder_;
  const Manifest& record_;
  Marker mine_;
  std::optional<int64_t> previous_step_;  // Of this shard's last save into the folder.
  bool begun_ = false;
  bool visible_ = false;  // A manifest may name the parts.
  bool finished_ = false;
};

}  // namespace embertier::snapshot

#endif  // EMBERTIER_ENGINE_SNAPSHOT_FOLDER_H_
