#include "tests/support/faulty_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <stdexcept>

#include "tests/support/files.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kBlock = 4096;

class RuleHook final : public FileHook {
 public:
  explicit RuleHook(FileRule rule) : rule_(std::move(rule)) {}
  int Before(const FileEvent& event) override { return rule_(event); }

 private:
  FileRule rule_;
};

void Check(int64_t result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "ForgetfulFiles");
}

// What the disk has of a file that was written since its last sync.
struct Durable {
  Durable() = default;
  Durable(const Durable&) = delete;
  Durable& operator=(const Durable&) = delete;
  ~Durable() {
    if (fd >= 0) close(fd);
  }

  int fd = -1;  // Follows the file through renames, and keeps its inode number taken.
  uint64_t size = 0;
  std::map<uint64_t, std::string> blocks;
  std::map<uint64_t, std::string> lost;  // By a failed sync, and not written since.
};

struct NameChange {
  FileOp op;
  fs::path path;
  fs::path from;                        // kRename.
  std::optional<std::string> replaced;  // What `path` held.
};

}  // namespace

FaultyFiles::FaultyFiles(FileRule rule) {
  SetFileHook(std::make_shared<RuleHook>(std::move(rule)));
}

FaultyFiles::~FaultyFiles() { SetFileHook(nullptr); }

class ForgetfulFiles::Hook final : public FileHook {
 public:
  explicit Hook(FileRule rule) : rule_(std::move(rule)) {}

  int Before(const FileEvent& event) override {
    std::unique_lock lock(mutex_);
    const int error = cut_ || !rule_ ? 0 : rule_(event);
    if (cut_) return EIO;
    if (event.op == FileOp::kSync) Synced(event.path, error == 0);
    if (error != 0) return error;
    Note(event);
    lock.release();  // Until After.
    return 0;
  }

  void After(const FileEvent& /*event*/) override { mutex_.unlock(); }

  void CutPower(uint64_t seed) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(cut_, true)) return;
    std::mt19937_64 random(seed);
    const auto forget = [&] { return seed % 2 == 0 || random() % 2 == 0; };
    for (const auto& [inode, file] : files_) {
      const uint64_t size = forget() ? file.size : lseek(file.fd, 0, SEEK_END);
      for (const auto* blocks : {&file.lost, &file.blocks}) {
        for (const auto& [offset, bytes] : *blocks) {
          if (blocks == &file.lost || forget())
            Check(pwrite(file.fd, bytes.data(), kBlock, offset));
        }
      }
      Check(ftruncate(file.fd, size));
    }
    for (auto change = names_.rbegin(); change != names_.rend(); ++change) {
      if (!forget()) continue;
      std::error_code ignored;  // Its folder may be gone.
      if (change->op == FileOp::kRename) {
        fs::rename(change->path, change->from, ignored);
      } else {
        fs::remove_all(change->path, ignored);
      }
      if (change->replaced && fs::exists(change->path.parent_path())) {
        WriteText(change->path, *change->replaced);
      }
    }
  }

 private:
  void Note(const FileEvent& event) {
    const fs::path path = fs::absolute(event.op == FileOp::kRename ? event.to : event.path);
    switch (event.op) {
      case FileOp::kWrite:
      case FileOp::kDiscard:
        return Remember(path, event.offset, event.offset + event.size);
      case FileOp::kTruncate:
        return Remember(path, event.size, fs::file_size(path));
      case FileOp::kCreate:
      case FileOp::kMakeDirectory:
        if (fs::is_regular_file(path)) return Remember(path, 0, fs::file_size(path));
        if (!fs::exists(path)) names_.push_back({event.op, path});
        return;
      case FileOp::kRemove:
        if (fs::is_regular_file(path)) names_.push_back({event.op, path, {}, ReadText(path)});
        return;
      case FileOp::kRename:
        names_.push_back({event.op, path, event.path});
        if (fs::is_regular_file(path)) names_.back().replaced = ReadText(path);
        return;
      case FileOp::kSyncDirectory:
        std::erase_if(names_, [&](const NameChange& change) {
          std::error_code ignored;
          return fs::equivalent(change.path.parent_path(), path, ignored);
        });
        return;
      default:
        return;
    }
  }

  void Remember(const fs::path& path, uint64_t begin, uint64_t end) {
    struct stat info = {};
    if (stat(path.c_str(), &info) != 0) return;
    Durable& file = files_[info.st_ino];
    if (file.fd < 0) {
      Check(file.fd = open(path.c_str(), O_RDWR | O_CLOEXEC));
      file.size = info.st_size;
    }
    for (uint64_t offset = begin / kBlock * kBlock; offset < end; offset += kBlock) {
      if (file.lost.contains(offset)) file.blocks.insert(file.lost.extract(offset));
      const auto [block, first] = file.blocks.try_emplace(offset, kBlock, '\0');
      if (first) Check(pread(file.fd, block->second.data(), kBlock, offset));
    }
  }

  void Synced(const fs::path& path, bool succeeded) {
    struct stat info = {};
    if (stat(path.c_str(), &info) != 0 || !files_.contains(info.st_ino)) return;
    Durable& file = files_[info.st_ino];
    if (!succeeded) return file.lost.merge(file.blocks);
    file.blocks.clear();
    file.size = info.st_size;
    if (file.lost.empty()) files_.erase(info.st_ino);
  }

  const FileRule rule_;
  std::recursive_mutex mutex_;
  bool cut_ = false;
  std::map<ino_t, Durable> files_;
  std::vector<NameChange> names_;
};

ForgetfulFiles::ForgetfulFiles(FileRule rule) : hook_(std::make_shared<Hook>(std::move(rule))) {
  SetFileHook(hook_);
}

ForgetfulFiles::~ForgetfulFiles() { SetFileHook(nullptr); }

void ForgetfulFiles::CutPower(uint64_t seed) { hook_->CutPower(seed); }

}  // namespace embertier::test
