// Streams a snapshot's rows in bounded memory, reading ahead on another thread.
#ifndef EMBERTIER_ENGINE_SNAPSHOT_READER_H_
#define EMBERTIER_ENGINE_SNAPSHOT_READER_H_

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/snapshot/background.h"
#include "engine/snapshot/manifest.h"
#include "engine/snapshot/part.h"

namespace embertier::snapshot {

struct ReadOptions {
  // Gives this shard's keys, from the parts that can hold any. One of several whose keys a caller
  // places gets the share of its rank.
  ShardConfig shard = {};
  std::vector<Slot> slots = {};  // The state to give. The snapshot has each, by name and width.
  bool keys_only = false;        // Still reads and checks everything.
  // For an int8 table: gives int8 weights as they are, and refuses others that it cannot store.
  // With `keys_only` it gives those others, for the caller to check.
  bool for_int8 = false;
  // Asked once about each of the shard's rows, perhaps on another thread. By default all are
  // wanted.
  std::function<bool(Key)> wanted = {};
  bool read_ahead = true;  // With false, it takes no second core.
};

// Any of these may be empty. A key's erasure never comes after its row.
struct Chunk {
  std::span<const Key> erased;
  std::span<const Key> keys;
  std::span<const int64_t> steps;
  std::span<const float> weights;     // [n, dim]
  std::span<const float> state;       // [n, state_dim]
  std::span<const std::byte> stored;  // In place of `weights`, by ReadOptions::for_int8.
};

// Checks that every part is there, with the right size and header. Where that takes a download,
// only those that `reader` will read.
absl::Status CheckParts(const std::filesystem::path& folder, const Manifest& manifest,
                        const ShardConfig& reader = {});
// The size of all parts together.
uint64_t PartBytes(const Manifest& manifest);

class Reader {
 public:
  // `manifest` outlives the reader.
  Reader(std::filesystem::path folder, const Manifest& manifest, ReadOptions options);

  // Null at the end. A batch lasts until the next call. Damage may show as late as the end of its
  // part, so rows are known to be right only once the end is reached.
  absl::StatusOr<const Chunk*> Next();
  // From 0 to 1.
  double progress() const;

 private:
  struct Buffer {
    Block block;
    Chunk batch;
    bool end = false;
    // For what cannot be used where it was read.
    std::vector<uint32_t> picked;
    std::vector<Key> keys;
    std::vector<int64_t> steps;
    std::vector<float> weights;
    std::vector<float> state;
    std::vector<std::byte> stored;
  };

  absl::Status Fill(Buffer& buffer);
  absl::Status Decode(Buffer& buffer) const;
  absl::Status DecodeWeightsOf(Buffer& buffer) const;

  const std::filesystem::path folder_;
  const Schema& schema_;
  const ReadOptions options_;
  std::vector<size_t> slot_columns_;
  std::vector<const Part*> parts_;
  size_t next_part_ = 0;
  std::unique_ptr<PartReader> part_;
  uint64_t entries_ = 0;
  uint64_t entries_given_ = 0;
  std::array<Buffer, 2> buffers_;
  size_t filling_ = 0;
  Background background_;
};

}  // namespace embertier::snapshot

#endif  // EMBERTIER_ENGINE_SNAPSHOT_READER_H_
