// Streams one shard's rows into a snapshot in bounded memory, writing on another thread.
#ifndef EMBERTIER_ENGINE_SNAPSHOT_WRITER_H_
#define EMBERTIER_ENGINE_SNAPSHOT_WRITER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/snapshot/background.h"
#include "engine/snapshot/folder.h"
#include "engine/snapshot/manifest.h"
#include "engine/snapshot/part.h"

namespace embertier::snapshot {

struct WriteOptions {
  int rank = 0;
  std::string run_id = {};
  std::vector<Key> erased = {};  // For a delta.
  // A wrong or missing count costs one more copy of the last part.
  std::optional<uint64_t> expected_rows = {};
  uint64_t part_bytes = uint64_t{256} << 20;
  size_t buffer_bytes = size_t{2} << 20;
  // Then it writes on the caller's thread, from one buffer, and keeps no file open.
  bool among_many = false;
  // As in Share.
  uint64_t save = 0;
  int64_t time_ms = 0;
};

// Adds what to do, to the error of an output that found no room.
absl::Status OrElsewhere(const absl::Status& status);

// Until the last shard's Finish, the folder reads as it did before. Destroying a writer that has
// not finished removes its files.
class Writer {
 public:
  // `manifest` has all but the shares.
  static absl::StatusOr<std::unique_ptr<Writer>> Begin(const std::filesystem::path& folder,
                                                       Manifest manifest, WriteOptions options);

  // `rows` are as the schema's RowLayout says. The keys are distinct, and this shard's.
  absl::Status Append(std::span<const Key> keys, const std::byte* rows);
  bool has_waiting() const { return manifest_.has_waiting; }
  void MarkIncomplete() { manifest_.incomplete = true; }
  // Makes the rows durable, if that is to come before Finish.
  absl::Status FinishRows();
  // Gives the snapshot's identity, as far as this shard knows it.
  absl::StatusOr<Identity> Finish();

 private:
  struct Buffer {
    std::vector<std::vector<std::byte>> columns;
    size_t rows = 0;
  };

  Writer(const std::filesystem::path& folder, Manifest manifest, WriteOptions options);

  absl::Status HandOver();
  absl::Status WriteRest();
  // These run in the background, or after it has been waited for.
  absl::Status Write(Buffer& buffer);
  absl::Status BeginPart(uint64_t rows_at_hand);
  absl::Status FinishPart();

  Manifest manifest_;
  const WriteOptions options_;
  const PartLayout shape_;
  const size_t buffer_rows_;
  PendingSave pending_;
  std::unique_ptr<PartWriter> part_;
  uint64_t rows_written_ = 0;
  std::array<Buffer, 2> buffers_;
  size_t filling_ = 0;
  bool rows_finished_ = false;
  Background background_;
};

}  // namespace embertier::snapshot

#endif  // EMBERTIER_ENGINE_SNAPSHOT_WRITER_H_
