// The one seam for file I/O. Every error names its path; a full disk is ResourceExhausted, a
// missing file NotFound, and a file that ends early DataLoss.
#ifndef EMBERTIER_BASE_FILE_H_
#define EMBERTIER_BASE_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace embertier {

// An open file. The const methods are safe to call from many threads.
class File {
 public:
  enum class Mode {
    kRead,
    kUpdate,  // Reads and writes a file that exists.
    kCreate,  // Reads and writes a file that is made, or emptied.
  };

  // `direct` bypasses the page cache: buffers, offsets and sizes must then be aligned to the disk's
  // blocks. A file system that cannot do so gives Unimplemented. Anything but a regular file is
  // refused.
  static absl::StatusOr<File> Open(const std::filesystem::path& path, Mode mode,
                                   bool direct = false);

  File() = default;
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&& other) noexcept {
    std::swap(fd_, other.fd_);
    path_.swap(other.path_);
    return *this;
  }
  ~File();

  bool is_open() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  const std::filesystem::path& path() const { return path_; }

  // These two move all of `bytes`, or fail.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> bytes) const;
  absl::Status WriteAt(uint64_t offset, std::span<const std::byte> bytes) const;

  // After a failure the kernel may have dropped the writes, and a second Sync proves nothing.
  absl::Status Sync() const;
  // Asks the kernel to start writing a range, so that a later Sync has less to wait for.
  void StartWriteback(uint64_t offset, uint64_t size) const;
  absl::Status Truncate(uint64_t size) const;
  // Gives a range's blocks back to the file system, if it can; they then read as zeros.
  absl::Status Discard(uint64_t offset, uint64_t size) const;
  // Takes the blocks of a range, and makes the file that long. The hook sees a write.
  absl::Status Allocate(uint64_t offset, uint64_t size) const;
  absl::StatusOr<uint64_t> Size() const;

 private:
  int fd_ = -1;
  std::filesystem::path path_;
};

// Whether `path` leads to the file that is open as `fd`.
bool LeadsTo(const std::filesystem::path& path, int fd);

// A name that is made, renamed or removed is durable only after SyncDirectory on its folder.
absl::Status RenameFile(const std::filesystem::path& from, const std::filesystem::path& to);
// Removes a file or an empty folder. It is no error if there is none.
absl::Status RemoveFile(const std::filesystem::path& path);
absl::Status SyncDirectory(const std::filesystem::path& folder);
// Makes `folder` and its missing parents, durably.
absl::Status MakeDirectories(const std::filesystem::path& folder);
// The names in `folder`, sorted.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::filesystem::path& folder);

// After a crash `path` has its old contents or all of the new; after success, durably the new.
// Goes through "`path`.tmp", so one path has one writer at a time.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents);
// A file larger than `max_bytes` is OutOfRange, and takes no memory.
absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path, uint64_t max_bytes);

// "cannot `action` `path`: ...", with the code that suits the errno value `error`.
absl::Status FileError(int error, std::string_view action, const std::filesystem::path& path);

// Tests watch and fail file operations through one hook for the whole process.

enum class FileOp {
  kOpen,
  kCreate,
  kRead,
  kWrite,
  kSync,
  kTruncate,
  kDiscard,
  kRename,
  kRemove,
  kMakeDirectory,
  kSyncDirectory,
  kCrashPoint,
};

struct FileEvent {
  FileOp op;
  std::string_view path;     // For kCrashPoint, the point's name.
  uint64_t offset = 0;       // kRead, kWrite, kDiscard.
  uint64_t size = 0;         // The same; kTruncate: the new size.
  std::string_view to = {};  // kRename.
};

class FileHook {
 public:
  virtual ~FileHook() = default;

  // Called before the operation, on any thread. Gives 0, or an errno value to fail it with.
  virtual int Before(const FileEvent& event) = 0;
  // Called on the same thread once an operation that Before let through is over.
  virtual void After(const FileEvent& /*event*/) {}
};

// Null removes the hook.
void SetFileHook(std::shared_ptr<FileHook> hook);
bool HasFileHook();

// For I/O that does not go through File: reports `event`, and gives 0 or the errno value to fail
// with.
int ConsultFileHook(const FileEvent& event);

// Names a moment at which a test may end the process.
inline void CrashPoint(std::string_view name) { ConsultFileHook({FileOp::kCrashPoint, name}); }

}  // namespace embertier

#endif  // EMBERTIER_BASE_FILE_H_
