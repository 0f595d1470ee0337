#include "tiers/ssd/lock_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <optional>
#include <tuple>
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

bool LockedByOther(int fd, uint64_t byte, bool in_doubt) {
  struct flock range = Range(F_WRLCK, byte, 1);
  if (fd < 0) return false;
  return fcntl(fd, F_OFD_GETLK, &range) == 0 ? range.l_type != F_UNLCK : in_doubt;
}

// Nothing if a copy of the directory, made of links, has the same file.
std::optional<uint64_t> PrivateSize(const std::filesystem::path& path) {
  struct stat info = {};
  if (lstat(path.c_str(), &info) != 0 || !S_ISREG(info.st_mode) || info.st_nlink != 1) {
    return std::nullopt;
  }
  return info.st_size;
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
                       for (LockFile* file : Get().files) file->CloseAll();
                       Get().files.clear();
                       Get().mutex.unlock();
                     });
      return made;
    }();
    return *registry;
  }

  // At load, so that no fork finds it half made.
  [[maybe_unused]] static inline const Registry& made_early = Get();

  std::mutex mutex;
  std::vector<LockFile*> files;
};

absl::StatusOr<std::unique_ptr<LockFile>> LockFile::Open(const std::filesystem::path& path,
                                                         bool writer) {
  std::unique_ptr<LockFile> file(new LockFile(path));
  const std::filesystem::path folder = path.parent_path();
  const std::lock_guard lock(Registry::Get().mutex);
  Registry::Get().files.push_back(file.get());
  file->folder_fd_ = open(folder.c_str(), O_CLOEXEC | O_DIRECTORY | O_RDONLY);
  if (file->folder_fd_ < 0 && errno != ENOENT) return FileError(errno, "open", folder);
  // A new file would look to that writer like a replaced one.
  if (writer) RETURN_IF_ERROR(file->CheckNoWriter());
  file->fd_ =
      open(path.c_str(), O_CLOEXEC | O_NONBLOCK | (writer ? O_RDWR | O_CREAT : O_RDONLY), 0666);
  if (file->fd_ < 0 && (writer || errno != ENOENT)) return FileError(errno, "open", path);
  return file;
}

LockFile::~LockFile() {
  // Closing alone would leave the locks to a child that has yet to close its copy.
  ReleaseAll();
  const std::lock_guard lock(Registry::Get().mutex);
  std::erase(Registry::Get().files, this);
  CloseAll();
}

void LockFile::CloseAll() {
  for (int* fd : {&fd_, &folder_fd_}) {
    if (*fd >= 0) close(std::exchange(*fd, -1));
  }
}

// Some file systems have no locks on folders.
bool LockFile::Locked(uint64_t byte) const {
  return LockedByOther(fd_, byte, /*in_doubt=*/true) ||
         LockedByOther(folder_fd_, byte, /*in_doubt=*/false);
}

absl::Status LockFile::InUse() const {
  return absl::FailedPreconditionError(
      absl::StrCat(path_.parent_path().native(),
                   " is in use by another writer; close that table, or set read_only = true"));
}

absl::Status LockFile::LockForWriting() {
  const int error = Set(fd_, Range(F_WRLCK, 0, 1));
  if (error == EAGAIN || error == EACCES) return InUse();
  if (error != 0) return FileError(error, "lock", path_);
  Set(folder_fd_, Range(F_RDLCK, 0, 1));  // A folder takes no other kind.
  return CheckNoWriter();
}

absl::Status LockFile::CheckNoWriter() const { return Locked(0) ? InUse() : absl::OkStatus(); }

// A file that is only gone does not count: cleaners of scratch disks remove what never changes.
bool LockFile::Replaced() const {
  const auto is_other = [](const std::filesystem::path& path, int fd) {
    return access(path.c_str(), F_OK) == 0 && !LeadsTo(path, fd);
  };
  return is_other(path_, fd_) || is_other(path_.parent_path(), folder_fd_);
}

uint64_t LockFile::LastCommit() const { return PrivateSize(path_).value_or(0); }

void LockFile::NoteCommit(uint64_t id) {
  // A failure leaves an older id, which refuses nothing that is sound.
  if (PrivateSize(path_)) std::ignore = ftruncate(fd_, static_cast<off_t>(id));
}

absl::Status LockFile::Hold(uint64_t commit_id) {
  Set(folder_fd_, Range(F_RDLCK, 1 + commit_id, 1));
  const int error = fd_ < 0 ? 0 : Set(fd_, Range(F_RDLCK, 1 + commit_id, 1));
  return error == 0 ? absl::OkStatus() : FileError(error, "lock", path_);
}

void LockFile::ReleaseAll() {
  for (const int fd : {fd_, folder_fd_}) Set(fd, Range(F_UNLCK, 0, 0));
}

bool LockFile::HeldByReader(uint64_t commit_id) const { return Locked(1 + commit_id); }

}  // namespace embertier::ssd
