#include "engine/snapshot/collection.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/file.h"
#include "base/status.h"

namespace embertier::snapshot {
namespace {

namespace fs = std::filesystem;

std::string Unescaped(std::string_view folder) {
  std::string name;
  for (size_t i = 0; i < folder.size(); ++i) {
    const std::string_view digits = folder.substr(i + 1, 2);
    const bool escape =
        folder[i] == '%' && digits.size() == 2 && std::ranges::all_of(digits, absl::ascii_isxdigit);
    name += escape ? absl::HexStringToBytes(Absl(digits)) : std::string(1, folder[i]);
    i += escape ? 2 : 0;
  }
  return name;
}

std::vector<uint64_t> SavesOf(const Manifest& manifest) {
  std::vector<uint64_t> saves;
  for (const Share& share : manifest.shares) {
    if (share.save != 0) saves.push_back(share.save);
  }
  return saves;
}

}  // namespace

std::string TableFolder(std::string_view name) {
  std::string folder;
  for (const char letter : name) {
    if (letter == '/' || letter == '%' || absl::ascii_iscntrl(letter) ||
        (letter == '.' && folder.empty())) {
      absl::StrAppendFormat(&folder, "%%%02X", letter);
    } else {
      folder += letter;
    }
  }
  return folder;
}

std::vector<std::string> ListTables(const fs::path& folder) {
  const std::vector<std::string> none;
  std::vector<std::string> names;
  for (const std::string& entry : ListDirectory(folder).value_or(none)) {
    const auto ours = [](const std::string& file) {
      return file == kManifestFile || file.starts_with("saving-") ||
             (file.starts_with("part-") && file.ends_with(".safetensors"));
    };
    std::string name = Unescaped(entry);
    if (TableFolder(name) == entry &&
        std::ranges::any_of(ListDirectory(folder / entry).value_or(none), ours)) {
      names.push_back(std::move(name));
    }
  }
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<std::vector<Manifest>> ReadManifests(const fs::path& folder,
                                                    std::span<const std::string> names) {
  std::vector<Manifest> manifests;
  manifests.reserve(names.size());
  const std::string* first = nullptr;
  std::vector<uint64_t> first_saves;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(manifests.emplace_back(), ReadManifest(folder / TableFolder(name)));
    // One that was saved by itself was put there on purpose.
    const std::vector<uint64_t> saves = SavesOf(manifests.back());
    if (saves.empty()) continue;
    if (first == nullptr) {
      first = &name;
      first_saves = saves;
    } else if (saves != first_saves) {
      return absl::FailedPreconditionError(
          absl::StrCat(folder.native(), " has the tables \"", *first, "\" and \"", name,
                       "\" from different saves, as after one that was interrupted; use another "
                       "snapshot, or load each table from its own folder"));
    }
  }
  return manifests;
}

absl::StatusOr<Writers> Writers::Begin(std::vector<Target> targets, bool together) {
  constexpr double kBufferBytes = 16 << 20;
  constexpr size_t kMostKeptOpen = 4;
  const auto bytes_of = [](const Target& target) {
    const uint64_t rows = target.options.expected_rows.value_or(1 << 20) + 1;
    return static_cast<double>(rows * target.manifest.schema.layout().row_bytes());
  };
  double all_bytes = 0;
  for (const Target& target : targets) all_bytes += bytes_of(target);
  const uint64_t save = together ? NewShareId({}, 0) : 0;
  Writers writers;
  for (Target& target : targets) {
    if (together) target.options.save = save;
    if (targets.size() > kMostKeptOpen) {
      target.options.among_many = true;
      target.options.buffer_bytes =
          std::clamp<size_t>(static_cast<size_t>(kBufferBytes * bytes_of(target) / all_bytes), 4096,
                             target.options.buffer_bytes);
    }
    ASSIGN_OR_RETURN(
        writers.writers_[target.table],
        Writer::Begin(target.folder, std::move(target.manifest), std::move(target.options)));
  }
  return writers;
}

absl::Status Writers::Append(KeySpan keys, const std::byte* rows, size_t row_bytes) {
  absl::Status status;
  keys.ForRuns([&](TableId table, std::span<const Key> run, size_t first) {
    if (status.ok()) status = of(table).Append(run, rows + first * row_bytes);
  });
  return status;
}

absl::StatusOr<std::map<TableId, Identity>> Writers::Finish() {
  for (const auto& [table, writer] : writers_) RETURN_IF_ERROR(writer->FinishRows());
  std::map<TableId, Identity> identities;
  // A manifest that names waiting keys comes after theirs.
  for (const bool last : {false, true}) {
    for (const auto& [table, writer] : writers_) {
      if (writer->has_waiting() != last) continue;
      ASSIGN_OR_RETURN(identities[table], writer->Finish());
    }
  }
  return identities;
}

}  // namespace embertier::snapshot
