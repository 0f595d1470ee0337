// Locks between the tables, of this process or others, that have one directory open.
#ifndef EMBERTIER_TIERS_SSD_LOCK_FILE_H_
#define EMBERTIER_TIERS_SSD_LOCK_FILE_H_

#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"

namespace embertier::ssd {

// The locks end with this object or its process. A forked child neither keeps nor frees them.
class LockFile {
 public:
  // A reader of a directory that has no such file holds nothing.
  static absl::StatusOr<std::unique_ptr<LockFile>> Open(const std::filesystem::path& path,
                                                        bool writer);
  ~LockFile();
  LockFile(const LockFile&) = delete;
  LockFile& operator=(const LockFile&) = delete;

  // Both fail if another writer has the directory.
  absl::Status LockForWriting();
  absl::Status CheckNoWriter() const;
  // Whether the path now leads to another file, whose locks are not these.
  bool Replaced() const;

  // A reader holds a commit, and the writer keeps all that it needs.
  absl::Status Hold(uint64_t commit_id);
  void ReleaseAll();
  bool HeldByReader(uint64_t commit_id) const;

 private:
  struct Registry;

  explicit LockFile(std::filesystem::path path) : path_(std::move(path)) {}
  absl::Status InUse() const;

  std::filesystem::path path_;
  int fd_ = -1;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_LOCK_FILE_H_
