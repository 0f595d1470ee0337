// manifest.json: what a snapshot folder holds. docs/formats.md describes each field.
#ifndef EMBERTIER_ENGINE_SNAPSHOT_MANIFEST_H_
#define EMBERTIER_ENGINE_SNAPSHOT_MANIFEST_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "kernels/hash.h"
#include "kernels/row_layout.h"

namespace embertier::snapshot {

// Only int8 rows, and keys that a caller placed, need this one. All else is written as version 1.
inline constexpr int kVersion = 2;
inline constexpr const char* kManifestFile = "manifest.json";
// Inside a snapshot, that of its waiting keys. No table of a collection gets a folder of this name.
inline constexpr const char* kWaitingFolder = "%waiting";
inline constexpr uint64_t kMaxManifestBytes = uint64_t{64} << 20;
inline constexpr size_t kMaxDim = 65536;
inline constexpr size_t kMaxSlots = 1024;
inline constexpr const char* kWayOut =
    "`embertier save SNAPSHOT NEW_FOLDER --skip-damaged` copies what is intact";

// Names a snapshot by the ids of its shares, in rank order. A shard that saved knows only its own,
// and has 0 for the others.
using Identity = std::vector<uint64_t>;

// Whether the two could name one snapshot. An empty one names none.
bool Matches(const Identity& a, const Identity& b);
// An id for shard `rank`'s share of a snapshot. A full one draws all of it. A delta inherits the
// upper half from `parent`, so that a chain can be recognized without a record of its members.
uint64_t NewShareId(const Identity& parent, int rank);
// Whether the two go back to one full snapshot, or one of them is that.
bool SameChain(const Identity& a, const Identity& b);
// A few characters for messages.
std::string ShortName(const Identity& identity);

// Whether `shard` saves `key` if it has it.
inline bool Owns(const ShardConfig& shard, Key key) {
  return shard.by == ShardBy::kCaller || std::cmp_equal(WorkerOf(key, shard.count), shard.rank);
}

// What every part of a snapshot has in common.
struct Schema {
  size_t dim = 0;
  DType dtype = DType::kFloat32;
  std::vector<Slot> slots;
  bool delta = false;

  RowLayout layout() const;
  bool operator==(const Schema&) const = default;
};

// "keys", "steps" and so on, in the order of their data in a part.
std::vector<std::string> TensorNames(const Schema& schema);

struct Part {
  std::string file;
  uint64_t rows = 0;
  uint64_t erased = 0;
  std::vector<uint64_t> checksums;  // In the order of TensorNames.
};

// What one shard saved: only keys that it owns.
struct Share {
  int rank = 0;
  uint64_t id = 0;  // From NewShareId, and never 0.
  int64_t step = 0;
  std::vector<Part> parts;
  uint64_t save = 0;    // Alike in all tables that this shard saved in one call; 0 for one alone.
  int64_t time_ms = 0;  // When its rows were taken, if they were published.
};

struct Manifest {
  std::string name;
  Schema schema;
  OptimizerConfig optimizer;
  InitializerConfig initializer;
  std::optional<uint64_t> seed;  // Unset, with the initializer, if the rows were imported.
  int64_t step = 0;
  uint64_t accumulations = 0;
  Identity parent;  // Of a delta.
  int shard_count = 1;
  ShardBy shard_by = ShardBy::kKey;
  std::vector<Share> shares;  // By rank. A shard's record of an unfinished save has only its own.
  bool incomplete = false;    // It was saved past damage, so rows may be missing or wrong.
  bool has_waiting = false;   // In kWaitingFolder.

  // Whether any share may have any key.
  bool placed_by_caller() const { return shard_by == ShardBy::kCaller && shard_count > 1; }
  Identity identity() const;
  uint64_t rows() const;
  uint64_t erased() const;
};

std::string FormatManifest(const Manifest& manifest);
// Damage is DataLoss; a newer version, or JSON of another kind, FailedPrecondition.
absl::StatusOr<Manifest> ParseManifest(std::string_view text);
// Makes the checksum in a manifest's text agree with the rest of it.
void Seal(std::string& text);
// The text that agrees with its checksum and differs from `text` in one bit, if there is one. The
// search is quadratic, so it is not made beyond 256 KiB.
std::optional<std::string> MendOneBit(std::string text);

// Errors name `file`.
absl::StatusOr<Manifest> ReadManifestFile(const std::filesystem::path& file);
// The manifest of a complete snapshot.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder);
// For whoever is about to use the rows.
void WarnIfIncomplete(const std::filesystem::path& folder, const Manifest& manifest);
// Adds kWayOut to an error that says that a snapshot's file is damaged or gone.
absl::Status WithWayOut(const absl::Status& status);

// `text` as a JSON string, with its quotes.
std::string JsonString(std::string_view text);
// 16 lower-case digits.
std::string Hex(uint64_t value);
std::optional<uint64_t> FromHex(std::string_view text);

}  // namespace embertier::snapshot

#endif  // EMBERTIER_ENGINE_SNAPSHOT_MANIFEST_H_
