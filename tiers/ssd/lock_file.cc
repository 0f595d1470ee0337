#include "tiers/ssd/lock_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/status.h"

namespace embertier::ssd {
namespace {

// Byte 0 is the writer's. Byte 1 + n stands for commit n. Other releases read these too.
struct flock Range(int type, uint64_t start, uint64_t length) {
  struct flock range = {};
  range.l_type = static_cast<int16_t>(type);
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(start);
  range.l_len = static_cast<off_t>(length);
  return range;
}

int Set(int fd, struct flock range) { return fcntl(fd, F_OFD_SETLK, &range) == 0 ? 0 : errno; }

// In doubt, a byte counts as locked.
bool Locked(int fd, uint64_t byte) {
  struct flock range = Range(F_WRLCK, byte, 1);
  return fd >= 0 && (fcntl(fd, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK);
}

}  // namespace

// These locks belong to an open file, so two tables of one process exclude each other. But a child
// would share them, and keep a dead trainer's directory locked: it closes its copies at once.
struct LockFile::Registry {
  static Registry& Get() {
    static Registry* const registry = [] {
      auto* made = new Registry;
      pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                     [] {
                       for (LockFile* file : Get().files) close(std::exchange(file->fd_, -1));
                       Get().files.clear();
                       Get().mutex.unlock();
                     });
      return made;
    }();
    return *registry;
  }

  std::mutex mutex;
  std::vector<LockFile*> files;
};

absl::StatusOr<std::unique_ptr<LockFile>> LockFile::Open(const std::filesystem::path& path,
                                                         bool writer) {
  std::unique_ptr<LockFile> file(new LockFile(path));
  const std::lock_guard lock(Registry::Get().mutex);
  file->fd_ =
      open(path.c_str(), O_CLOEXEC | O_NONBLOCK | (writer ? O_RDWR | O_CREAT : O_RDONLY), 0666);
  if (file->fd_ >= 0) {
    Registry::Get().files.push_back(file.get());
  } else if (writer || errno != ENOENT) {
    return FileError(errno, "open", path);
  }
  return file;
}

LockFile::~LockFile() {
  if (fd_ < 0) return;
  // Closing alone would leave the locks to a child that has yet to close its copy.
  ReleaseAll();
  const std::lock_guard lock(Registry::Get().mutex);
  std::erase(Registry::Get().files, this);
  close(fd_);
}

absl::Status LockFile::InUse() const {
  return absl::FailedPreconditionError(
      absl::StrCat(path_.parent_path().native(),
                   " is in use by another writer; close that table, or set read_only = true"));
}

absl::Status LockFile::LockForWriting() {
  const int error = Set(fd_, Range(F_WRLCK, 0, 1));
  if (error == EAGAIN || error == EACCES) return InUse();
  return error == 0 ? absl::OkStatus() : FileError(error, "lock", path_);
}

absl::Status LockFile::CheckNoWriter() const { return Locked(fd_, 0) ? InUse() : absl::OkStatus(); }

// A file that is only gone does not count: cleaners of scratch disks remove what never changes.
bool LockFile::Replaced() const {
  struct stat own = {};
  struct stat named = {};
  return fstat(fd_, &own) == 0 && stat(path_.c_str(), &named) == 0 &&
         (own.st_dev != named.st_dev || own.st_ino != named.st_ino);
}

absl::Status LockFile::Hold(uint64_t commit_id) {
  const int error = fd_ < 0 ? 0 : Set(fd_, Range(F_RDLCK, 1 + commit_id, 1));
  return error == 0 ? absl::OkStatus() : FileError(error, "lock", path_);
}

void LockFile::ReleaseAll() {
  if (fd_ >= 0) Set(fd_, Range(F_UNLCK, 0, 0));
}

bool LockFile::HeldByReader(uint64_t commit_id) const { return Locked(fd_, 1 + commit_id); }

}  // namespace embertier::ssd
