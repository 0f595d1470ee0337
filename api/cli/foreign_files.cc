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
  if (!name.ends_with("_" + ending)) return std::nullopt;
  for (size_t end = name.size() - ending.size(); end-- > 0;) {
    if (name[end] == '_' && tables.contains(name.substr(0, end))) return name.substr(0, end);
  }
  return std::nullopt;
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

struct TfraFolder {
  static absl::StatusOr<TfraFolder> Read(const fs::path& source) {
    TfraFolder folder;
    ASSIGN_OR_RETURN(folder.path, FolderOfFiles(source));
    ASSIGN_OR_RETURN(const std::vector<std::string> files, ListDirectory(folder.path));
    for (const std::string& file : files) AddIfTfraFile(file, folder.tables);
    if (folder.tables.empty()) {
      return absl::NotFoundError(absl::StrCat(
          folder.path.native(), " has no TFRA files, such as NAME_mht_1of1_rank0_size1-keys; TFRA ",
          "writes them with save_to_file_system or a FileSystemSaver"));
    }
    for (const auto& [name, shards] : folder.tables) {
      if (!IsAuxiliary(name, folder.tables)) folder.variables.push_back(name);
    }
    return folder;
  }

  // The tables `names`, with their slots.
  absl::StatusOr<ForeignModel> Gather(const std::vector<std::string>& names) const {
    ForeignModel model;
    std::map<std::string, size_t> places;
    for (const std::string& name : names) {
      places[name] = model.tables.size();
      model.tables.push_back({name});
      ASSIGN_OR_RETURN(model.tables.back().weights, AllShards(path, name, tables.at(name)));
    }
    for (const auto& entry : tables) {
      const std::string& other = entry.first;
      std::optional<std::string> owner;
      const auto* const slot = std::ranges::find_if(kSlotNames, [&](const char* each) {
        owner = OwnerOf(other, each, tables);
        return owner && places.contains(*owner);
      });
      if (slot == kSlotNames.end()) {
        if (!places.contains(other)) model.left_out.push_back(other);
        continue;
      }
      ForeignTable& table = model.tables[places[owner.value_or("")]];
      if (table.slots.contains(*slot)) {
        return absl::FailedPreconditionError(
            absl::StrCat(path.native(), " has two tables for slot ", *slot, " of ", table.name,
                         ", such as ", other, "; move the files of one away"));
      }
      ASSIGN_OR_RETURN(table.slots[*slot], AllShards(path, other, entry.second));
    }
    return model;
  }

  fs::path path;
  TfraTables tables;
  std::vector<std::string> variables;  // The tables that belong to no other.
};

}  // namespace

std::string TfraStem(std::string name) {
  std::ranges::replace(name, '/', '_');
  return name;
}

absl::StatusOr<ForeignModel> FindTfraTable(const fs::path& source, std::string name) {
  ASSIGN_OR_RETURN(const TfraFolder folder, TfraFolder::Read(source));
  const std::vector<std::string>& choices = folder.variables;
  if (name.empty() && choices.size() == 1) name = choices[0];
  name = TfraStem(std::move(name));
  if (!folder.tables.contains(name)) {
    return UsageError(absl::StrCat("give --all, or --table and one of the tables in ",
                                   folder.path.native(), ": ", absl::StrJoin(choices, ", ")));
  }
  return folder.Gather({name});
}

absl::StatusOr<ForeignModel> FindTfraTables(const fs::path& source) {
  ASSIGN_OR_RETURN(const TfraFolder folder, TfraFolder::Read(source));
  return folder.Gather(folder.variables);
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
