#include "tiers/ssd/log_data.h"

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

namespace fs = std::filesystem;

// A symbolic link to a file that is in no other table's directory only puts it on another disk.
bool IsShared(const fs::path& path) {
  std::error_code error;
  const uintmax_t links = fs::hard_link_count(path, error);
  return !error && (links > 1 ||
                    (fs::is_symlink(path, error) &&
                     fs::exists(fs::canonical(path, error).parent_path() / kManifestName, error)));
}

absl::Status CopyKeepingHoles(const fs::path& from, const fs::path& to) {
  ASSIGN_OR_RETURN(const File source, File::Open(from, File::Mode::kRead));
  ASSIGN_OR_RETURN(const File copy, File::Open(to, File::Mode::kCreate));
  ASSIGN_OR_RETURN(const uint64_t size, source.Size());
  std::vector<std::byte> buffer(size_t{256} << 10);
  for (uint64_t offset = 0; offset < size; offset += buffer.size()) {
    const auto piece = std::span(buffer).first(std::min<uint64_t>(buffer.size(), size - offset));
    RETURN_IF_ERROR(source.ReadAt(offset, piece));
    if (std::ranges::all_of(piece, [](std::byte byte) { return byte == std::byte{0}; })) continue;
    RETURN_IF_ERROR(copy.WriteAt(offset, piece));
  }
  RETURN_IF_ERROR(copy.Truncate(size));
  return copy.Sync();
}

absl::Status Unshare(const fs::path& path) {
  const fs::path copy = path.native() + ".tmp";
  RETURN_IF_ERROR(RemoveFile(copy));
  if (!IsShared(path)) return absl::OkStatus();
  LogWarning(path.native() +
             " is linked to another directory; copying it, so that both stay whole");
  absl::Status status = CopyKeepingHoles(path, copy);
  if (status.ok()) status = RenameFile(copy, path);
  if (status.ok()) return SyncDirectory(path.parent_path());
  RemoveFile(copy).IgnoreError();
  return {status.code(), absl::StrCat(status.message(), "; make room for a copy of ", path.native(),
                                      ", or remove its other links")};
}

}  // namespace

absl::StatusOr<File> OpenData(const Directory& directory, const EngineOptions& options) {
  const fs::path path = directory.path() / kDataName;
  if (!options.read_only) RETURN_IF_ERROR(Unshare(path));
  absl::StatusOr<File> data = File::Open(
      path, options.read_only ? File::Mode::kRead : File::Mode::kUpdate, options.direct_io);
  if (!absl::IsNotFound(data.status())) return data;
  if (directory.newest_id() != 0) return Missing(path);
  if (options.read_only) return data;
  return File::Open(path, File::Mode::kCreate, options.direct_io);
}

absl::Status CheckDataIsOwn(const File& data) {
  if (!LeadsTo(data.path(), data.fd())) {
    return absl::FailedPreconditionError(
        data.path().native() +
        " was replaced or removed while this table was open; save a snapshot, and close without a "
        "commit");
  }
  if (!IsShared(data.path())) return absl::OkStatus();
  return absl::FailedPreconditionError(
      data.path().native() +
      " was hard-linked while this table was open, and going on would destroy that copy; remove "
      "the other link, and call again");
}

absl::Status CheckDataSize(const File& data, uint64_t least_bytes) {
  ASSIGN_OR_RETURN(const uint64_t size, data.Size());
  if (size >= least_bytes) return absl::OkStatus();
  return Damaged(data.path(), absl::StrCat("it was cut from ", least_bytes, " bytes to ", size,
                                           " while this table was open"));
}

}  // namespace embertier::ssd
