#include "tiers/ssd/rocksdb_checkpoint.h"

#include <system_error>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

namespace fs = std::filesystem;

struct Fingerprint {
  uint64_t size = 0;
  uint64_t checksum = 0;  // 0 for a table file, whose blocks RocksDB checks as it reads them.
};

absl::StatusOr<Fingerprint> FingerprintOf(const fs::path& path) {
  if (!IsTable(path.native())) {
    ASSIGN_OR_RETURN(const std::string bytes, ReadCommitFile(path));
    return Fingerprint{bytes.size(), Checksum(bytes.data(), bytes.size())};
  }
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory) return Missing(path);
  if (error) return FileError(error.value(), "examine", path);
  return Fingerprint{size};
}

bool Mend(const fs::path& path, uint64_t checksum, Mender& mender) {
  std::string bytes = ReadCommitFile(path).value_or("");
  const std::optional<size_t> at =
      MendBit(bytes, [&] { return Checksum(bytes.data(), bytes.size()) == checksum; });
  return at && mender.Add({path, *at, bytes[*at]});
}

}  // namespace

absl::Status SealCheckpoint(const Directory& directory, uint64_t id, std::string_view notes) {
  const fs::path folder = directory.CommitPath(id);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(folder));
  Encoder out;
  out.Text(notes);
  for (const std::string& name : names) {
    // No row depends on the others.
    if (!IsTable(name) && name != "CURRENT" && !name.starts_with("MANIFEST-")) continue;
    ASSIGN_OR_RETURN(const Fingerprint print, FingerprintOf(folder / name));
    out.Text(name);
    out.Number(print.size);
    out.Number(print.checksum);
  }
  // Without a collection's notes no row has a name, so they can be mended at any size.
  if (directory.manifest().collection) {
    out.Text("");
    out.Locator();
  }
  return WriteFileAtomically(folder / kNotesName, std::move(out).Seal());
}

absl::StatusOr<std::string> CheckCheckpoint(const Directory& directory, uint64_t id,
                                            Mender* mender) {
  const fs::path folder = directory.CommitPath(id);
  const fs::path list = folder / kNotesName;
  ASSIGN_OR_RETURN(const std::string bytes, directory.ReadSealed(list));
  ASSIGN_OR_RETURN(Decoder in, Decoder::Unseal(bytes, list));
  const std::string_view notes = in.Text();
  do {
    const std::string_view name = in.Text();
    if (name.empty() && in.ok() && directory.manifest().collection) break;
    const fs::path path = folder / name;
    const uint64_t size = in.Number();
    const uint64_t checksum = in.Number();
    if (!in.ok()) return Damaged(list, "a field is missing");
    ASSIGN_OR_RETURN(const Fingerprint found, FingerprintOf(path));
    if (found.size != size) {
      return Damaged(path, absl::StrCat("it has ", found.size, " bytes, not ", size));
    }
    if (mender == nullptr && IsTable(path.native())) {
      ASSIGN_OR_RETURN(const std::vector<Patch> needed, CheckTableEnd(path));
      if (!needed.empty())
        return Damaged(path, absl::StrCat("byte ", needed[0].offset, " is wrong"));
    }
    if (found.checksum == checksum) continue;
    if (mender == nullptr || !Mend(path, checksum, *mender)) {
      return Damaged(path, "its checksum is wrong");
    }
    directory.ReportMended(path);
  } while (in.more());
  return std::string(notes);
}

absl::Status RemoveFolder(const fs::path& folder) {
  if (std::error_code error; fs::is_symlink(folder, error)) return RemoveFile(folder);
  const auto names = ListDirectory(folder);
  if (absl::IsNotFound(names.status())) return absl::OkStatus();
  RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) RETURN_IF_ERROR(RemoveFile(folder / name));
  return RemoveFile(folder);
}

// Table files never change, so links to them will do.
absl::Status CloneCheckpoint(const fs::path& from, const fs::path& to) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(from));
  RETURN_IF_ERROR(MakeDirectories(to));
  for (const std::string& name : names) {
    if (name == kNotesName) continue;
    std::error_code error;
    if (IsTable(name)) {
      fs::create_hard_link(from / name, to / name, error);
      if (!error) continue;
    }
    fs::copy_file(from / name, to / name, error);
    if (error) return FileError(error.value(), "copy", from / name);
    if (!IsTable(name)) continue;
    // Later checkpoints take a table file to be durable.
    ASSIGN_OR_RETURN(const File copy, File::Open(to / name, File::Mode::kRead));
    RETURN_IF_ERROR(copy.Sync());
  }
  return absl::OkStatus();
}

}  // namespace embertier::ssd
