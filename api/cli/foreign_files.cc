#include "api/cli/foreign_files.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "api/cli/command.h"
#include "base/file.h"
#include "base/status.h"

namespace embertier::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTfraFolder = "TFRADynamicEmbedding";
constexpr std::string_view kShardMark = "_mht_";
// The slots of Keras's optimizers.
constexpr std::array kSlotNames = {"m",        "v",   "vhat", "accumulator", "linear",
                                   "momentum", "rms", "mg",   "accum_grad",  "accum_var"};
constexpr std::array kRestrictNames = {"timestamp", "frequency"};

// Shard `local`, from 1, of the `locals` in process `rank` of `size`. A bare table has size 0.
struct TfraShard {
  std::string Suffix() const {
    const std::string bare = absl::StrCat(Absl(kShardMark), local, "of", locals);
    return size == 0 ? bare : absl::StrCat(bare, "_rank", rank, "_size", size);
  }
  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 that a defaulted <=> compares with.
  auto operator<=>(const TfraShard&) const = default;

  uint32_t size = 0;
  uint32_t rank = 0;
  uint32_t locals = 0;
  uint32_t local = 0;
};

using TfraTables = std::map<std::string, std::set<TfraShard>>;

void AddIfTfraFile(const std::string& file, TfraTables& tables) {
  const size_t mark = file.rfind(kShardMark);
  if (mark == std::string::npos) return;
  const std::string suffix = file.substr(mark);
  const std::vector<std::string> numbers =
      absl::StrSplit(suffix, absl::ByAnyChar("_-abcdefghijklmnopqrstuvwxyz"), absl::SkipEmpty());
  TfraShard shard;
  const std::array fields = {&shard.local, &shard.locals, &shard.rank, &shard.size};
  for (size_t i = 0; i < std::min(numbers.size(), fields.size()); ++i) {
    if (!absl::SimpleAtoi(numbers[i], fields[i])) return;
  }
  if (suffix != shard.Suffix() + "-keys" && suffix != shard.Suffix() + "-values") return;
  tables[file.substr(0, mark)].insert(shard);
}

absl::StatusOr<fs::path> FolderOfFiles(const fs::path& source) {
  std::error_code ignored;
  if (fs::path saved_model = source / "variables" / kTfraFolder;
      fs::is_directory(saved_model, ignored)) {
    return saved_model;
  }
  ASSIGN_OR_RETURN(std::vector<std::string> names, ListDirectory(source));
  std::erase_if(names, [](const std::string& name) { return !name.starts_with(kTfraFolder); });
  if (names.size() > 1) {
    return UsageError(absl::StrCat(source.native(), " has several checkpoints; give one of ",
                                   absl::StrJoin(names, ", ")));
  }
  return names.empty() ? source : source / names[0];
}

// The table that `name` is the slot or restrict table `ending` of: of those that it starts with,
// the longest.
std::optional<std::string> OwnerOf(const std::string& name, const std::string& ending,
                                   const TfraTables& tables) {
  std::optional<std::string> owner;
  if (!name.ends_with("_" + ending)) return owner;
  for (const auto& [table, shards] : tables) {
    if (name.starts_with(table + "_") && table.size() + ending.size() < name.size()) owner = table;
  }
  return owner;
}

bool IsAuxiliary(const std::string& name, const TfraTables& tables) {
  const auto owned = [&](const char* ending) { return OwnerOf(name, ending, tables).has_value(); };
  return std::ranges::any_of(kSlotNames, owned) || std::ranges::any_of(kRestrictNames, owned);
}

absl::StatusOr<std::vector<ForeignShard>> AllShards(const fs::path& folder, const std::string& name,
                                                    const std::set<TfraShard>& found) {
  const auto file = [&](const TfraShard& shard, const char* kind) {
    return folder / absl::StrCat(name, shard.Suffix(), kind);
  };
  std::vector<ForeignShard> shards;
  TfraShard next{.size = found.begin()->size, .local = 1};
  for (const TfraShard& shard : found) {
    if (next.local == 1) next.locals = shard.locals;
    if (shard.size != found.rbegin()->size || shard.locals != next.locals ||
        next.rank == std::max(next.size, 1U)) {
      return absl::FailedPreconditionError(absl::StrCat(
          folder.native(), " has files of ", name, " from saves with different numbers of shards, ",
          "such as ", file(shard, "-keys").filename().native(), "; remove the older ones"));
    }
    if (shard != next) break;
    shards.push_back({file(shard, "-keys"), file(shard, "-values")});
    if (next.local++ == next.locals) {
      next.local = 1;
      ++next.rank;
    }
  }
  if (next.rank < std::max(next.size, 1U)) {
    return absl::NotFoundError(absl::StrCat("a shard is missing: ", file(next, "-keys").native()));
  }
  return shards;
}

}  // namespace

std::string TfraStem(std::string name) {
  std::ranges::replace(name, '/', '_');
  return name;
}

absl::StatusOr<ForeignTable> FindTfraTable(const fs::path& source, std::string name) {
  ASSIGN_OR_RETURN(const fs::path folder, FolderOfFiles(source));
  ASSIGN_OR_RETURN(const std::vector<std::string> files, ListDirectory(folder));
  TfraTables tables;
  for (const std::string& file : files) AddIfTfraFile(file, tables);
  if (tables.empty()) {
    return absl::NotFoundError(absl::StrCat(
        folder.native(), " has no TFRA files, such as NAME_mht_1of1_rank0_size1-keys; TFRA writes ",
        "them with save_to_file_system or a FileSystemSaver"));
  }
  std::vector<std::string> choices;
  for (const auto& [each, shards] : tables) {
    if (!IsAuxiliary(each, tables)) choices.push_back(each);
  }
  ForeignTable table{name.empty() && choices.size() == 1 ? choices[0] : TfraStem(std::move(name))};
  if (!tables.contains(table.name)) {
    return UsageError(absl::StrCat("--table must name one of the tables in ", folder.native(), ": ",
                                   absl::StrJoin(choices, ", ")));
  }
  ASSIGN_OR_RETURN(table.weights, AllShards(folder, table.name, tables[table.name]));
  for (const auto& entry : tables) {
    const std::string& other = entry.first;
    const auto* const slot = std::ranges::find_if(
        kSlotNames, [&](const char* each) { return OwnerOf(other, each, tables) == table.name; });
    if (slot == kSlotNames.end()) {
      if (other != table.name) table.left_out.push_back(other);
      continue;
    }
    if (table.slots.contains(*slot)) {
      return absl::FailedPreconditionError(
          absl::StrCat(folder.native(), " has two tables for slot ", *slot, " of ", table.name,
                       ", such as ", other, "; move the files of one away"));
    }
    ASSIGN_OR_RETURN(table.slots[*slot], AllShards(folder, other, entry.second));
  }
  return table;
}

absl::StatusOr<ForeignTable> FindHkvTable(const fs::path& source, const fs::path& values) {
  std::error_code ignored;
  ForeignShard shard{fs::is_directory(source, ignored) ? source / "keys" : source, values};
  if (values.empty()) {
    std::string name = shard.keys.filename();
    const size_t word = name.rfind("keys");
    if (word == std::string::npos) return UsageError("name the file of values with --values");
    shard.values = shard.keys.parent_path() / name.replace(word, 4, "values");
  }
  return ForeignTable{.weights = {shard}};
}

}  // namespace embertier::cli
