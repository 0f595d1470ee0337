#include "base/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/functional/function_ref.h"
#include "base/mirror.h"
#include "base/process_lock.h"
#include "base/status.h"

namespace embertier {
namespace {

namespace fs = std::filesystem;

std::atomic<bool> any_hook{false};

// Needs the ProcessLock. Never destroyed: background threads may use it while the process exits.
std::shared_ptr<FileHook>& TheHook() {
  static auto* const hook = new std::shared_ptr<FileHook>;
  return *hook;
}

// Runs `operation`, which gives 0 or an errno value, unless the hook fails it.
int Hooked(const FileEvent& event, absl::FunctionRef<int()> operation) {
  std::shared_ptr<FileHook> hook;
  if (HasFileHook()) {
    const ProcessLock lock;
    hook = TheHook();
  }
  if (!hook) return operation();
  if (const int error = hook->Before(event); error != 0) return error;
  const int error = operation();
  hook->After(event);
  return error;
}

// Gives 0 or the errno value of a system call, which is repeated if a signal interrupts it.
int ErrorOf(absl::FunctionRef<int()> call) {
  while (call() < 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

absl::Status Checked(int error, std::string_view action, const fs::path& path) {
  return error == 0 ? absl::OkStatus() : FileError(error, action, path);
}

absl::Status TellMirror(Mirror::Event event, const fs::path& path) {
  const std::shared_ptr<Mirror> mirror = MirrorOf(path);
  return mirror ? mirror->Handle(event, path) : absl::OkStatus();
}

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : fs::path(".");
}

absl::StatusCode CodeOf(int error) {
  switch (error) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
      return absl::StatusCode::kResourceExhausted;
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EEXIST:
      return absl::StatusCode::kAlreadyExists;
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::StatusCode::kPermissionDenied;
    case ENOTDIR:
    case EISDIR:
    case ENOTEMPTY:
    case ELOOP:
    case ENAMETOOLONG:
      return absl::StatusCode::kFailedPrecondition;
    default:
      return absl::StatusCode::kUnavailable;
  }
}

}  // namespace

absl::Status FileError(int error, std::string_view action, const fs::path& path) {
  return {CodeOf(error), absl::StrCat("cannot ", Absl(action), " ", path.native(), ": ",
                                      std::generic_category().message(error))};
}

absl::StatusOr<File> File::Open(const fs::path& path, Mode mode, bool direct) {
  const bool create = mode == Mode::kCreate;
  // Without O_NONBLOCK, opening a named pipe would wait for its other end.
  const int flags = O_CLOEXEC | O_NONBLOCK | (mode == Mode::kRead ? O_RDONLY : O_RDWR) |
                    (create ? O_CREAT | O_TRUNC : 0);
  RETURN_IF_ERROR(TellMirror(create ? Mirror::Event::kMade : Mirror::Event::kRead, path));
  File file;
  file.path_ = path;
  const int error = Hooked({create ? FileOp::kCreate : FileOp::kOpen, path.native()}, [&] {
    return ErrorOf([&] { return file.fd_ = open(path.c_str(), flags, 0666); });
  });
  RETURN_IF_ERROR(Checked(error, create ? "create" : "open", path));
  struct stat info = {};
  if (fstat(file.fd_, &info) != 0) return FileError(errno, "examine", path);
  if (!S_ISREG(info.st_mode)) {
    return absl::FailedPreconditionError(absl::StrCat(path.native(), " is not a regular file"));
  }
  if (fcntl(file.fd_, F_SETFL, direct ? O_DIRECT : 0) != 0) {
    if (!direct) return FileError(errno, "open", path);
    return absl::UnimplementedError(
        absl::StrCat("the file system of ", path.native(), " has no direct I/O"));
  }
  return file;
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

absl::Status File::ReadAt(uint64_t offset, std::span<std::byte> bytes) const {
  size_t done = 0;
  const int error = Hooked({FileOp::kRead, path_.native(), offset, bytes.size()}, [&] {
    while (done < bytes.size()) {
      const ssize_t got = pread(fd_, bytes.data() + done, bytes.size() - done, offset + done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) return errno;
      done += std::max<ssize_t>(got, 0);
    }
    return 0;
  });
  RETURN_IF_ERROR(Checked(error, "read", path_));
  if (done == bytes.size()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(path_.native(), " is cut short: it ends before byte ", offset + bytes.size()));
}

absl::Status File::WriteAt(uint64_t offset, std::span<const std::byte> bytes) const {
  const int error = Hooked({FileOp::kWrite, path_.native(), offset, bytes.size()}, [&] {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t put = pwrite(fd_, bytes.data() + done, bytes.size() - done, offset + done);
      if (put == 0) return ENOSPC;
      if (put < 0 && errno != EINTR) return errno;
      done += std::max<ssize_t>(put, 0);
    }
    return 0;
  });
  return Checked(error, "write", path_);
}

absl::Status File::Sync() const {
  const int error = Hooked({FileOp::kSync, path_.native()},
                           [&] { return ErrorOf([&] { return fdatasync(fd_); }); });
  return Checked(error, "sync", path_);
}

void File::StartWriteback(uint64_t offset, uint64_t size) const {
  // Without a flag to wait, this leaves write errors for Sync to report.
  sync_file_range(fd_, offset, size, SYNC_FILE_RANGE_WRITE);
}

absl::Status File::Truncate(uint64_t size) const {
  const int error = Hooked({FileOp::kTruncate, path_.native(), 0, size},
                           [&] { return ErrorOf([&] { return ftruncate(fd_, size); }); });
  return Checked(error, "resize", path_);
}

absl::Status File::Discard(uint64_t offset, uint64_t size) const {
  const int error = Hooked({FileOp::kDiscard, path_.native(), offset, size}, [&] {
    return ErrorOf(
        [&] { return fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size); });
  });
  return Checked(error, "free space in", path_);
}

absl::Status File::Allocate(uint64_t offset, uint64_t size) const {
  const int error = Hooked({FileOp::kWrite, path_.native(), offset, size}, [&] {
    return ErrorOf([&] { return (errno = posix_fallocate(fd_, offset, size)) == 0 ? 0 : -1; });
  });
  return Checked(error, "take space for", path_);
}

absl::StatusOr<uint64_t> File::Size() const {
  struct stat info = {};
  if (fstat(fd_, &info) != 0) return FileError(errno, "examine", path_);
  return info.st_size;
}

bool LeadsTo(const fs::path& path, int fd) {
  struct stat own = {};
  struct stat named = {};
  return fstat(fd, &own) == 0 && stat(path.c_str(), &named) == 0 && own.st_dev == named.st_dev &&
         own.st_ino == named.st_ino;
}

absl::Status RenameFile(const fs::path& from, const fs::path& to) {
  const int error = Hooked({FileOp::kRename, from.native(), 0, 0, to.native()}, [&] {
    return ErrorOf([&] { return rename(from.c_str(), to.c_str()); });
  });
  RETURN_IF_ERROR(Checked(error, absl::StrCat("rename ", from.native(), " to"), to));
  RETURN_IF_ERROR(TellMirror(Mirror::Event::kMoved, from));
  return TellMirror(Mirror::Event::kMade, to);
}

absl::Status RemoveFile(const fs::path& path) {
  RETURN_IF_ERROR(TellMirror(Mirror::Event::kRemoved, path));
  const int error = Hooked({FileOp::kRemove, path.native()},
                           [&] { return ErrorOf([&] { return std::remove(path.c_str()); }); });
  return Checked(error == ENOENT ? 0 : error, "remove", path);
}

absl::Status SyncDirectory(const fs::path& folder) {
  if (const auto mirror = MirrorOf(folder)) return mirror->Handle(Mirror::Event::kSync, folder);
  const int error = Hooked({FileOp::kSyncDirectory, folder.native()}, [&] {
    const int fd = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return errno;
    const int result = ErrorOf([&] { return fsync(fd); });
    close(fd);
    return result == EINVAL ? 0 : result;  // Some network file systems have no such call.
  });
  return Checked(error, "sync the folder", folder);
}

absl::Status MakeDirectories(const fs::path& folder) {
  std::error_code ignored;
  if (fs::is_directory(folder, ignored)) return absl::OkStatus();
  const fs::path parent = FolderOf(folder);
  if (parent != folder && !fs::exists(parent, ignored)) RETURN_IF_ERROR(MakeDirectories(parent));
  const int error = Hooked({FileOp::kMakeDirectory, folder.native()},
                           [&] { return ErrorOf([&] { return mkdir(folder.c_str(), 0777); }); });
  // Another process may be making the same folder.
  if (error != 0 && !fs::is_directory(folder, ignored)) {
    return FileError(error == EEXIST ? ENOTDIR : error, "make the folder", folder);
  }
  return SyncDirectory(parent);
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const fs::path& folder) {
  if (const auto mirror = MirrorOf(folder)) return mirror->List(folder);
  std::vector<std::string> names;
  const int error = Hooked({FileOp::kOpen, folder.native()}, [&] {
    DIR* stream = opendir(folder.c_str());
    if (stream == nullptr) return errno;
    for (;;) {
      errno = 0;
      const dirent* entry = readdir(stream);
      if (entry == nullptr) break;
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
    const int result = errno;
    closedir(stream);
    return result;
  });
  RETURN_IF_ERROR(Checked(error, "list", folder));
  std::sort(names.begin(), names.end());
  return names;
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view contents) {
  const fs::path temporary = path.native() + ".tmp";
  absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const File file, File::Open(temporary, File::Mode::kCreate));
    RETURN_IF_ERROR(file.WriteAt(0, std::as_bytes(std::span(contents))));
    RETURN_IF_ERROR(file.Sync());
    return RenameFile(temporary, path);
  }();
  if (status.ok()) return SyncDirectory(FolderOf(path));
  RemoveFile(temporary).IgnoreError();
  return status;
}

absl::StatusOr<std::string> ReadWholeFile(const fs::path& path, uint64_t max_bytes) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kRead));
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  if (size > max_bytes) {
    return absl::OutOfRangeError(
        absl::StrCat(path.native(), " has ", size, " bytes; such a file has at most ", max_bytes));
  }
  std::string contents(size, '\0');
  RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(contents))));
  return contents;
}

void SetFileHook(std::shared_ptr<FileHook> hook) {
  const ProcessLock lock;
  any_hook.store(hook != nullptr);
  TheHook().swap(hook);
}

bool HasFileHook() { return any_hook.load(std::memory_order_relaxed); }

int ConsultFileHook(const FileEvent& event) {
  return Hooked(event, [] { return 0; });
}

}  // namespace embertier
