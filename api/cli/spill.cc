#include "api/cli/spill.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "base/file.h"
#include "base/status.h"
#include "kernels/hash.h"

namespace embertier::cli {
namespace {

constexpr uint64_t kGroupBytes = uint64_t{32} << 20;
constexpr size_t kAllBuffersBytes = size_t{16} << 20;
constexpr size_t kLeastBufferBytes = 4096;
constexpr size_t kReadBytes = size_t{1} << 20;

struct Header {
  Key key;
  uint64_t tag;
};

size_t WholeRecords(size_t bytes, size_t record_bytes) {
  return std::max<size_t>(1, bytes / record_bytes) * record_bytes;
}

}  // namespace

Spill::Spill(std::filesystem::path parent, size_t payload_bytes, uint64_t join_bytes)
    : parent_(std::move(parent)),
      record_bytes_(sizeof(Header) + payload_bytes),
      groups_(join_bytes / kGroupBytes + 1),
      buffer_bytes_(WholeRecords(std::max(kLeastBufferBytes, kAllBuffersBytes / groups_.size()),
                                 record_bytes_)) {}

Spill::~Spill() {
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

absl::Status Spill::Add(Key key, size_t tag, const std::byte* payload) {
  // Rows leave an import group by group. By IndexHash itself, each group would crowd into one
  // corner of the index of the table that loads them.
  const size_t group = ScaleTo(static_cast<uint32_t>(Mix64(IndexHash(key))), groups_.size());
  std::vector<std::byte>& buffer = groups_[group].buffer;
  if (buffer.size() == buffer_bytes_) RETURN_IF_ERROR(WriteOut(group));
  buffer.reserve(buffer_bytes_);
  const Header header{key, tag};
  const auto* head = reinterpret_cast<const std::byte*>(&header);
  buffer.insert(buffer.end(), head, head + sizeof(header));
  buffer.insert(buffer.end(), payload, payload + record_bytes_ - sizeof(header));
  return absl::OkStatus();
}

// There can be more groups than a process may have open files.
absl::Status Spill::WriteOut(size_t group) {
  if (folder_.empty()) {
    std::string name = parent_ / "embertier-scratch-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) return FileError(errno, "make a folder in", parent_);
    folder_ = name;
  }
  Group& from = groups_[group];
  const File::Mode mode = from.file_bytes == 0 ? File::Mode::kCreate : File::Mode::kUpdate;
  ASSIGN_OR_RETURN(const File file, File::Open(folder_ / std::to_string(group), mode));
  RETURN_IF_ERROR(file.WriteAt(from.file_bytes, from.buffer));
  from.file_bytes += from.buffer.size();
  from.buffer.clear();
  return absl::OkStatus();
}

void Spill::Replay(std::span<const std::byte> records, Use use) const {
  for (size_t at = 0; at < records.size(); at += record_bytes_) {
    Header header;
    std::memcpy(&header, &records[at], sizeof(header));
    use(header.key, header.tag, records.data() + at + sizeof(header));
  }
}

absl::Status Spill::Drain(size_t group, Use use) {
  const Group from = std::exchange(groups_[group], {});
  if (from.file_bytes > 0) {
    ASSIGN_OR_RETURN(const File file,
                     File::Open(folder_ / std::to_string(group), File::Mode::kRead));
    std::vector<std::byte> records(WholeRecords(kReadBytes, record_bytes_));
    for (uint64_t at = 0; at < from.file_bytes; at += records.size()) {
      records.resize(std::min<uint64_t>(records.size(), from.file_bytes - at));
      RETURN_IF_ERROR(file.ReadAt(at, records));
      Replay(records, use);
    }
    RETURN_IF_ERROR(RemoveFile(file.path()));
  }
  Replay(from.buffer, use);
  return absl::OkStatus();
}

}  // namespace embertier::cli
