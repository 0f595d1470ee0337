#include "api/cli/snapshot_rows.h"

#include <array>
#include <charconv>

#include "api/cli/command.h"
#include "api/cli/terminal.h"
#include "base/status.h"

namespace embertier::cli {

bool NamesSnapshot(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return path.extension() != ".toml";
  return std::filesystem::is_directory(path, ignored);
}

absl::Status CheckHoldsNoSnapshot(const std::filesystem::path& folder) {
  if (folder.empty()) return absl::InvalidArgumentError("the snapshot's path is empty");
  std::error_code ignored;
  if (!std::filesystem::exists(folder / snapshot::kManifestFile, ignored)) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(
      folder.native(), " already holds a snapshot; remove it, or name another folder"));
}

absl::Status ForEachBatch(const std::string& label, const std::filesystem::path& folder,
                          const snapshot::Manifest& manifest, snapshot::ReadOptions options,
                          const std::function<absl::Status(const snapshot::Chunk&)>& use) {
  snapshot::WarnIfIncomplete(folder, manifest);
  Progress progress(label);
  const uint64_t total = manifest.rows() + manifest.erased();
  snapshot::Reader reader(folder, manifest, std::move(options));
  for (;;) {
    RETURN_IF_ERROR(CheckInterrupt());
    ASSIGN_OR_RETURN(const snapshot::Chunk* batch, reader.Next());
    if (batch == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(use(*batch));
    progress.Update(static_cast<uint64_t>(reader.progress() * static_cast<double>(total)), total);
  }
}

std::string SlotNames(const std::vector<Slot>& slots) {
  std::string names;
  for (const Slot& slot : slots) absl::StrAppend(&names, names.empty() ? "" : ", ", slot.name);
  return names.empty() ? "none" : Printable(names);
}

void AppendFloat(std::string& text, float value) {
  std::array<char, 32> digits;
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
}

}  // namespace embertier::cli
