// Undoes single flipped bits in RocksDB's files, in memory, as they are read.
#ifndef EMBERTIER_TIERS_SSD_ROCKSDB_MENDER_H_
#define EMBERTIER_TIERS_SSD_ROCKSDB_MENDER_H_

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/keys.h"

namespace embertier::ssd {

// The byte that a file should have.
struct Patch {
  std::filesystem::path file;
  uint64_t offset = 0;
  char byte = 0;
  KeyList keys;  // Of the rows in its block.
};

// The table file in `folder` that one of RocksDB's errors names.
std::optional<std::filesystem::path> TableNamedBy(const absl::Status& error,
                                                  const std::filesystem::path& folder);

// RocksDB parses a table file's footer and properties before it checks them, and may abort
// on damage there. Gives the patches that they and the blocks that lead to them need, or DataLoss.
absl::StatusOr<std::vector<Patch>> CheckTableEnd(const std::filesystem::path& path);

// Safe to call from many threads.
class Mender {
 public:
  Mender(std::filesystem::path folder, bool collection)
      : folder_(std::move(folder)), collection_(collection) {}

  const std::filesystem::path& folder() const { return folder_; }

  // If `error` is about the checksum of a block, looks for one bit that accounts for it.
  std::optional<Patch> Diagnose(const absl::Status& error) const;

  bool any() const { return any_.load(); }
  // False if it had that patch.
  bool Add(const Patch& patch);
  // `bytes` were read from `offset` of the file at `path`.
  void Apply(std::string_view path, uint64_t offset, std::span<char> bytes) const;

 private:
  const std::filesystem::path folder_;
  const bool collection_;
  std::atomic<bool> any_{false};
  mutable std::mutex mutex_;
  std::map<std::pair<std::string, uint64_t>, char> bytes_;  // By file name and offset.
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ROCKSDB_MENDER_H_
