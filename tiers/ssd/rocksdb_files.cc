#include "tiers/ssd/rocksdb_files.h"

#include <rocksdb/file_system.h>

#include <cerrno>
#include <system_error>

#include "base/file.h"

namespace embertier::ssd {
namespace {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

// Gives an error as RocksDB's own file system would.
IOStatus Consult(const FileEvent& event) {
  const int error = ConsultFileHook(event);
  if (error == 0) return IOStatus::OK();
  const std::string path(event.path);
  const std::string cause = std::generic_category().message(error);
  if (error != ENOSPC) return IOStatus::IOError(path, cause);
  IOStatus status = IOStatus::NoSpace(path, cause);
  status.SetRetryable(true);
  return status;
}

class HookedReader final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  HookedReader(std::unique_ptr<rocksdb::FSRandomAccessFile> file, std::string path,
               const Mender& mender)
      : FSRandomAccessFileOwnerWrapper(std::move(file)), path_(std::move(path)), mender_(mender) {}

  IOStatus Read(uint64_t offset, size_t size, const IOOptions& options, Slice* result,
                char* scratch, IODebugContext* debug) const override {
    IOStatus status = Consult({FileOp::kRead, path_, offset, size});
    if (status.ok()) status = target()->Read(offset, size, options, result, scratch, debug);
    if (status.ok()) mender_.Apply(path_, offset, {scratch, result->size()});
    return status;
  }

  IOStatus MultiRead(rocksdb::FSReadRequest* requests, size_t count, const IOOptions& options,
                     IODebugContext* debug) override {
    if (!HasFileHook() && !mender_.any())
      return target()->MultiRead(requests, count, options, debug);
    return FSRandomAccessFile::MultiRead(  // NOLINT(bugprone-parent-virtual-call): one Read each.
        requests, count, options, debug);
  }

 private:
  const std::string path_;
  const Mender& mender_;
};

// For CURRENT and the manifest, which are read from start to end.
class MendedStream final : public rocksdb::FSSequentialFileOwnerWrapper {
 public:
  MendedStream(std::unique_ptr<rocksdb::FSSequentialFile> file, std::string path,
               const Mender& mender)
      : FSSequentialFileOwnerWrapper(std::move(file)), path_(std::move(path)), mender_(mender) {}

  IOStatus Read(size_t size, const IOOptions& options, Slice* result, char* scratch,
                IODebugContext* debug) override {
    IOStatus status = target()->Read(size, options, result, scratch, debug);
    if (!status.ok()) return status;
    mender_.Apply(path_, offset_, {scratch, result->size()});
    offset_ += result->size();
    return status;
  }

 private:
  const std::string path_;
  const Mender& mender_;
  uint64_t offset_ = 0;
};

class HookedWriter final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  HookedWriter(std::unique_ptr<rocksdb::FSWritableFile> file, std::string path)
      : FSWritableFileOwnerWrapper(std::move(file)), path_(std::move(path)) {}

  IOStatus Append(const Slice& data, const IOOptions& options, IODebugContext* debug) override {
    IOStatus status = Consult({FileOp::kWrite, path_, size_, data.size()});
    if (!status.ok()) return status;
    size_ += data.size();
    return target()->Append(data, options, debug);
  }

  IOStatus Append(const Slice& data, const IOOptions& options, const rocksdb::DataVerificationInfo&,
                  IODebugContext* debug) override {
    return Append(data, options, debug);
  }

  IOStatus Sync(const IOOptions& options, IODebugContext* debug) override {
    IOStatus status = Consult({FileOp::kSync, path_});
    return status.ok() ? target()->Sync(options, debug) : status;
  }

  IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
    IOStatus status = Consult({FileOp::kSync, path_});
    return status.ok() ? target()->Fsync(options, debug) : status;
  }

 private:
  const std::string path_;
  uint64_t size_ = 0;
};

class HookedFileSystem final : public rocksdb::FileSystemWrapper {
 public:
  explicit HookedFileSystem(const Mender& mender)
      : FileSystemWrapper(rocksdb::FileSystem::Default()), mender_(mender) {}

  const char* Name() const override { return "HookedFileSystem"; }

  IOStatus NewRandomAccessFile(const std::string& path, const rocksdb::FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<HookedReader>(std::move(*file), path, mender_);
    return status;
  }

  IOStatus NewSequentialFile(const std::string& path, const rocksdb::FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    IOStatus status = target()->NewSequentialFile(path, options, file, debug);
    if (status.ok() && mender_.any())
      *file = std::make_unique<MendedStream>(std::move(*file), path, mender_);
    return status;
  }

  IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext* debug) override {
    IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<HookedWriter>(std::move(*file), path);
    return status;
  }

 private:
  const Mender& mender_;
};

}  // namespace

std::unique_ptr<rocksdb::Env> HookedEnv(const Mender& mender) {
  return rocksdb::NewCompositeEnv(std::make_shared<HookedFileSystem>(mender));
}

}  // namespace embertier::ssd
