#include "engine/snapshot/folder.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/log.h"
#include "base/paths.h"
#include "base/status.h"

namespace embertier::snapshot {
namespace {

namespace fs = std::filesystem;

constexpr std::array kStateNames = {"begun", "done", "failed"};

std::vector<std::string> Words(const std::string& name) {
  return absl::StrSplit(name, absl::ByAnyChar("-."));
}

// The share that wrote a part, or a manifest that it had not yet renamed. Users' files have none.
std::optional<uint64_t> OwnerOf(const std::string& name) {
  const std::vector<std::string> words = Words(name);
  if (words.size() == 5 && words[0] == "part" && words[4] == "safetensors") {
    return FromHex(words[3]);
  }
  if (words.size() == 3 && words[0] == "manifest" && words[2] == "tmp") return FromHex(words[1]);
  return std::nullopt;
}

void RemoveParts(const fs::path& folder, uint64_t id) {
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    if (OwnerOf(name) == id) RemoveFile(folder / name).IgnoreError();
  }
}

uint64_t HashOfRun(std::string_view run_id) {
  return run_id.empty() ? 0 : XXH3_64bits(run_id.data(), run_id.size()) | 1;
}

// The parts' names are durable first, since the file will name them.
absl::Status WriteDurably(const fs::path& path, const Manifest& manifest) {
  const std::string text = FormatManifest(manifest);
  if (const absl::Status readable = ParseManifest(text).status(); !readable.ok()) {
    return absl::OutOfRangeError(absl::StrCat(
        "the table is beyond what a snapshot can describe; its manifest would read as: ",
        readable.message()));
  }
  ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kCreate));
  RETURN_IF_ERROR(file.WriteAt(0, std::as_bytes(std::span(text))));
  RETURN_IF_ERROR(file.Sync());
  return SyncDirectory(path.parent_path());
}

absl::Status Merge(const Manifest& record, Manifest& whole) {
  const auto conflict = [&](const char* what) {
    return absl::FailedPreconditionError(absl::StrCat("shard ", record.shares[0].rank, what));
  };
  if (record.schema.delta != whole.schema.delta) {
    return conflict(record.schema.delta ? " saved a delta, and this one a full snapshot"
                                        : " saved a full snapshot, and this one a delta");
  }
  if (record.schema != whole.schema) {
    return conflict(" saved another dim, dtype or optimizer; give each table a folder of its own");
  }
  if (record.shard_by != whole.shard_by) return conflict(" has another [shard] by than this one");
  if (record.has_waiting != whole.has_waiting)
    return conflict(" has another [admission] than this one");
  bool same_parent = record.parent.size() == whole.parent.size();
  for (size_t i = 0; same_parent && i < record.parent.size(); ++i) {
    if (whole.parent[i] == 0) whole.parent[i] = record.parent[i];
    same_parent = record.parent[i] == 0 || record.parent[i] == whole.parent[i];
  }
  if (!same_parent) return conflict(" saved a delta of another snapshot; save a full one instead");
  whole.step = std::max(whole.step, record.step);
  whole.accumulations = std::max(whole.accumulations, record.accumulations);
  whole.incomplete |= record.incomplete;
  whole.shares.push_back(record.shares[0]);
  return absl::OkStatus();
}

// What shard `rank` gave to `published`.
Manifest RecordIn(const Manifest& published, int rank) {
  Manifest record = published;
  record.shares = {published.shares[rank]};
  record.step = record.shares[0].step;
  for (size_t i = 0; i < record.parent.size(); ++i) {
    if (std::cmp_not_equal(i, rank)) record.parent[i] = 0;
  }
  return record;
}

}  // namespace

std::optional<PendingSave::Marker> PendingSave::Marker::Parse(const std::string& name) {
  const std::vector<std::string> words = Words(name);
  Marker marker;
  if (words.size() != 9 || !absl::SimpleAtoi(words[1], &marker.round) ||
      !absl::SimpleAtoi(words[2], &marker.shard.rank) ||
      !absl::SimpleAtoi(words[4], &marker.shard.count) ||
      !absl::SimpleAtoi(words[5], &marker.step) || marker.shard.rank >= marker.shard.count) {
    return std::nullopt;
  }
  marker.id = FromHex(words[6]).value_or(0);
  marker.run = FromHex(words[7]).value_or(0);
  for (const State state : {kBegun, kDone, kFailed}) {
    marker.state = state;
    if (marker.Name() == name) return marker;
  }
  return std::nullopt;
}

std::string PendingSave::Marker::Name() const {
  return absl::StrCat("saving-", round, "-", shard.rank, "-of-", shard.count, "-", step, "-",
                      Hex(id), "-", Hex(run), ".", kStateNames[state]);
}

PendingSave::PendingSave(fs::path folder, const Manifest& record, std::string_view run_id)
    : folder_(std::move(folder)),
      record_(record),
      mine_{.run = HashOfRun(run_id),
            .shard = {record.shares[0].rank, record.shard_count},
            .step = record.step,
            .id = record.shares[0].id} {}

PendingSave::~PendingSave() {
  if (!begun_ || finished_) return;
  if (!visible_) RemoveParts(folder_, mine_.id);
  if (mine_.shard.count == 1) return;
  Marker failed = mine_;
  failed.state = Marker::kFailed;
  if (RenameFile(folder_ / mine_.Name(), folder_ / failed.Name()).ok())
    SyncDirectory(folder_).IgnoreError();
}

fs::path PendingSave::PartPath(size_t index) const {
  return folder_ / absl::StrCat("part-", absl::Dec(mine_.shard.rank, absl::kZeroPad5), "-",
                                absl::Dec(index, absl::kZeroPad5), "-", Hex(mine_.id),
                                ".safetensors");
}

bool PendingSave::IsOfThisRun(const Marker& marker) const {
  return marker.run == mine_.run && marker.shard.count == mine_.shard.count;
}

absl::StatusOr<std::optional<Manifest>> PendingSave::Published() const {
  absl::StatusOr<Manifest> manifest = ReadManifest(folder_);
  if (manifest.ok()) return *std::move(manifest);
  // A damaged snapshot may be replaced. A manifest.json of another kind is not ours to overwrite.
  if (absl::IsNotFound(manifest.status()) || absl::IsDataLoss(manifest.status())) {
    return std::nullopt;
  }
  return manifest.status();
}

absl::StatusOr<std::vector<PendingSave::Marker>> PendingSave::Markers(
    const std::optional<Manifest>& published) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(folder_));
  const Identity used = published ? published->identity() : Identity();
  std::vector<Marker> markers;
  for (const std::string& name : names) {
    const std::optional<Marker> marker = Marker::Parse(name);
    if (!marker || !IsOfThisRun(*marker)) continue;
    const size_t rank = marker->shard.rank;
    if (rank >= used.size() || used[rank] != marker->id) markers.push_back(*marker);
  }
  std::ranges::stable_sort(markers, {}, &Marker::round);
  return markers;
}

// The deltas in between are only warned of: a job may reuse the folders that its replicas have
// loaded, and a job that was rolled back replaces deltas that it does not rest on.
absl::Status PendingSave::CheckMayReplace(const Manifest& published) const {
  if (!SameChain(published.identity(), record_.parent)) return absl::OkStatus();
  if (!published.schema.delta || Matches(published.identity(), record_.parent)) {
    return absl::FailedPreconditionError(absl::StrCat(
        folder_.native(), " holds the ", published.schema.delta ? "" : "full ",
        "snapshot that this delta builds on; use another folder, or save a full snapshot"));
  }
  if (!Matches(published.parent, record_.parent)) {
    LogWarning(absl::StrCat(
        folder_.native(), " holds another delta of this chain; if the new one rests on it, tables ",
        "that have not loaded it cannot follow until the next full snapshot"));
  }
  return absl::OkStatus();
}

absl::Status PendingSave::Begin() {
  if (folder_.empty()) return absl::InvalidArgumentError("the snapshot's path is empty");
  RETURN_IF_ERROR(CheckNotUrl(folder_));
  RETURN_IF_ERROR(MakeDirectories(folder_));
  ASSIGN_OR_RETURN(const std::optional<Manifest> published, Published());
  if (published) RETURN_IF_ERROR(CheckMayReplace(*published));
  if (mine_.shard.count > 1) RETURN_IF_ERROR(JoinRound(published));
  begun_ = true;
  return absl::OkStatus();
}

absl::Status PendingSave::JoinRound(const std::optional<Manifest>& published) {
  if (published && published->shard_count == mine_.shard.count) {
    previous_step_ = published->shares[mine_.shard.rank].step;
  }
  ASSIGN_OR_RETURN(const std::vector<Marker> markers, Markers(published));
  const uint64_t newest = markers.empty() ? 1 : markers.back().round;
  mine_.round = newest;
  for (const Marker& marker : markers) {
    if (marker.shard != mine_.shard) continue;
    // A shard may repeat its failed save alone, if it has not trained since.
    if (marker.state == Marker::kFailed && marker.step == mine_.step) continue;
    previous_step_ = marker.step;
    if (marker.round == newest) mine_.round = newest + 1;
  }
  RETURN_IF_ERROR(File::Open(folder_ / mine_.Name(), File::Mode::kCreate).status());
  for (const Marker& marker : markers) {
    if (marker.shard != mine_.shard) continue;
    // A finished share stays until a manifest replaces it: another shard may be publishing it.
    if (marker.state == Marker::kBegun) RemoveParts(folder_, marker.id);
    RemoveFile(folder_ / marker.Name()).IgnoreError();
  }
  return SyncDirectory(folder_);
}

absl::Status PendingSave::WriteRecord() {
  RETURN_IF_ERROR(WriteDurably(folder_ / mine_.Name(), record_));
  // A round that opened while this shard was writing is the one that the others are in.
  ASSIGN_OR_RETURN(const std::vector<Marker> markers, Markers(std::nullopt));
  Marker done = mine_;
  done.state = Marker::kDone;
  if (!markers.empty()) done.round = markers.back().round;
  RETURN_IF_ERROR(RenameFile(folder_ / mine_.Name(), folder_ / done.Name()));
  mine_ = done;
  visible_ = true;
  return SyncDirectory(folder_);
}

absl::StatusOr<std::optional<Manifest>> PendingSave::Assemble() const {
  std::optional<Manifest> nothing;
  ASSIGN_OR_RETURN(const std::optional<Manifest> published, Published());
  ASSIGN_OR_RETURN(const std::vector<Marker> markers, Markers(published));
  std::vector<const Marker*> latest(mine_.shard.count);
  for (const Marker& marker : markers) latest[marker.shard.rank] = &marker;
  if (latest[mine_.shard.rank] == nullptr) return nothing;  // Another shard has published.

  // A shard that an abandoned save never reached cannot tell that it was abandoned, and may have
  // joined its round, or even completed it. Its step shows that its share belongs to this save.
  // A named run has no need to guess.
  const auto came_early = [&](int64_t step) {
    return mine_.run == 0 && step == mine_.step && previous_step_.has_value() &&
           previous_step_ != step;
  };
  for (int rank = 0; rank < mine_.shard.count; ++rank) {
    const Marker* marker = latest[rank];
    const bool ready = marker != nullptr
                           ? marker->state == Marker::kDone &&
                                 (marker->round == mine_.round || came_early(marker->step))
                           : published && published->shard_count == mine_.shard.count &&
                                 came_early(published->shares[rank].step);
    if (!ready) return nothing;
  }

  Manifest whole = record_;
  whole.shares.clear();
  for (int rank = 0; rank < mine_.shard.count; ++rank) {
    const absl::StatusOr<Manifest> record = latest[rank] != nullptr
                                                ? ReadManifestFile(folder_ / latest[rank]->Name())
                                                : RecordIn(*published, rank);
    if (absl::IsNotFound(record.status())) return nothing;  // Another shard has published.
    RETURN_IF_ERROR(record.status());
    RETURN_IF_ERROR(Within(folder_.native(), Merge(*record, whole)));
  }
  return whole;
}

absl::Status PendingSave::Publish(const Manifest& manifest) {
  const fs::path temporary = folder_ / absl::StrCat("manifest-", Hex(mine_.id), ".tmp");
  RETURN_IF_ERROR(WriteDurably(temporary, manifest));
  CrashPoint("snapshot.before_manifest");
  RETURN_IF_ERROR(RenameFile(temporary, folder_ / kManifestFile));
  visible_ = true;
  RETURN_IF_ERROR(SyncDirectory(folder_));
  CrashPoint("snapshot.after_manifest");
  RemoveLeftovers(manifest);
  const auto [low, high] = std::ranges::minmax_element(manifest.shares, {}, &Share::step);
  if (low->step != high->step) {
    LogWarning(absl::StrCat(folder_.native(), ": shard ", low->rank, " saved at step ", low->step,
                            " and shard ", high->rank, " at step ", high->step));
  }
  return absl::OkStatus();
}

absl::Status PendingSave::Finish() {
  std::optional<Manifest> whole = record_;
  if (mine_.shard.count > 1) {
    RETURN_IF_ERROR(WriteRecord());
    ASSIGN_OR_RETURN(whole, Assemble());
  }
  if (whole) RETURN_IF_ERROR(Publish(*whole));
  finished_ = true;
  return absl::OkStatus();
}

// What these two fail to remove is harmless, and goes with the next save.

void PendingSave::Abandon(const fs::path& folder, std::string_view run_id) {
  const absl::StatusOr<Manifest> published = ReadManifest(folder);
  if (!published.ok() && !absl::IsNotFound(published.status())) return;
  const Identity used = published.ok() ? published->identity() : Identity();
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    const std::optional<Marker> marker = Marker::Parse(name);
    if (!marker || marker->run != HashOfRun(run_id)) continue;
    if (std::ranges::count(used, marker->id) == 0) RemoveParts(folder, marker->id);
    RemoveFile(folder / name).IgnoreError();
  }
}

void PendingSave::RemoveLeftovers(const Manifest& manifest) const {
  const Identity identity = manifest.identity();
  const std::set<uint64_t> used(identity.begin(), identity.end());
  const std::vector<std::string> names =
      ListDirectory(folder_).value_or(std::vector<std::string>());
  std::set<uint64_t> kept = used;
  for (const std::string& name : names) {
    const std::optional<Marker> marker = Marker::Parse(name);
    if (!marker) continue;
    // A shard removes its older markers, so any other of its own is of its next save.
    if (IsOfThisRun(*marker) && !used.contains(marker->id) && marker->round >= mine_.round) {
      kept.insert(marker->id);
    } else {
      RemoveFile(folder_ / name).IgnoreError();
    }
  }
  for (const std::string& name : names) {
    const std::optional<uint64_t> owner = OwnerOf(name);
    if (owner && !kept.contains(*owner)) RemoveFile(folder_ / name).IgnoreError();
  }
}

}  // namespace embertier::snapshot
