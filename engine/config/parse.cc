#include <cerrno>
#include <cstdio>
#include <map>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "embertier/config.h"
#include "engine/config/document.h"
#include "engine/config/schema.h"
#include "engine/config/tables.h"
#include "engine/config/values.h"

namespace embertier::settings {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTables[] = {"tables"};

// Something wrong, and its line; 0 if it has none.
struct Mistake {
  int line = 0;
  std::string message;
};
using MaybeMistake = std::optional<Mistake>;

// Where the keys of the top level, or of one table, were given. An empty key is its section's
// header, and the empty section's header is the table's.
class Lines {
 public:
  // TOML itself refuses a repeat only if it is spelled alike.
  MaybeMistake Note(const char* section, const char* key, int line, const std::string& name) {
    const auto [first, added] = lines_.try_emplace({section, key}, line);
    if (added) return std::nullopt;
    return Mistake{line, absl::StrCat(name, " is already on line ", first->second)};
  }

  // 0 if absent.
  int Of(const std::string& section, const std::string& key) const {
    const auto found = lines_.find({section, key});
    return found == lines_.end() ? 0 : found->second;
  }

  int Nearest(const Fault& fault) const {
    for (const int line : {Of(fault.section, fault.key), Of(fault.section, "")}) {
      if (line != 0) return line;
    }
    return Of("", "");
  }

 private:
  std::map<std::pair<std::string, std::string>, int> lines_;
};

// Reads entries into the fields of the top level, or of a table.
class Scope {
 public:
  // `top` is null for the top level itself.
  Scope(std::vector<Field> fields, const Scope* top) : fields_(std::move(fields)), top_(top) {
    for (const Field& field : fields_) {
      std::vector<const char*>& keys = keys_[field.section];
      if (keys.empty() && *field.section != '\0') sections_.push_back(field.section);
      keys.push_back(field.key);
    }
    if (top == nullptr) sections_.push_back(kTables[0]);
  }

  MaybeMistake Read(const Entry& entry, Lines& lines) const {
    if (entry.value.type != Value::Type::kTable) return ReadKey("", entry, lines);
    const std::optional<size_t> index = FindSpelling(entry.key, sections_);
    if (!index) return Mistake{entry.line, UnknownSection(entry.key)};
    const char* section = sections_[*index];
    const std::string header = absl::StrCat("[", section, "]");
    if (MaybeMistake mistake = lines.Note(section, "", entry.line, header)) return mistake;
    for (const Entry& each : entry.entries) {
      if (MaybeMistake mistake = ReadKey(section, each, lines)) return mistake;
    }
    return std::nullopt;
  }

  // For when every kind is known. Relative paths start at `folder`.
  MaybeMistake Finish(const Lines& lines, const fs::path& folder) const {
    for (const Field& field : fields_) {
      const int line = lines.Of(field.section, field.key);
      if (line == 0) continue;
      if (const std::string problem = field.misfit(); !problem.empty()) {
        return Mistake{line, field.Describe("", problem)};
      }
      if (field.path != nullptr && !field.path->empty()) *field.path = folder / *field.path;
    }
    return std::nullopt;
  }

 private:
  MaybeMistake ReadKey(const char* section, const Entry& entry, Lines& lines) const {
    for (const Field& field : fields_) {
      if (std::string_view(field.section) != section || !Spells(entry.key, field)) continue;
      if (auto mistake = lines.Note(section, field.key, entry.line, field.Name())) return mistake;
      const absl::Status status = field.read(entry.value);
      if (status.ok()) return std::nullopt;
      return Mistake{entry.line, field.Describe(Show(entry.value), status.message())};
    }
    const std::string place = *section == '\0' ? "" : absl::StrCat(" in [", section, "]");
    return Mistake{entry.line, absl::StrCat("unknown key \"", Printable(entry.key), "\"", place,
                                            "; ", AdviceFor(section, entry.key))};
  }

  static bool Spells(const std::string& key, const Field& field) {
    return FindSpelling(key, {&field.key, 1}).has_value();
  }

  std::string UnknownSection(const std::string& name) const {
    if (top_ != nullptr) {
      if (const std::optional<size_t> index = FindSpelling(name, top_->sections_)) {
        return absl::StrCat("[", top_->sections_[*index],
                            "] belongs to the whole collection; move it out of the table");
      }
    }
    return absl::StrCat("unknown section [", Printable(name), "]; ", Suggest(name, sections_),
                        top_ == nullptr ? "" : " (a table's name with a dot goes in quotes)");
  }

  std::string AdviceFor(const std::string& section, const std::string& key) const {
    if (section == "redis" && (key == "host" || key == "port" || key == "password")) {
      return "make it part of url = \"redis://:PASSWORD@HOST:PORT/0\"";
    }
    if (const std::optional<size_t> index = FindSpelling(key, sections_)) {
      return absl::StrCat("it is a section: write [", top_ == nullptr ? "" : "tables.NAME.",
                          sections_[*index], "] on a line of its own, and its keys below");
    }
    if (const std::string home = HomeOf(key); !home.empty()) return "it belongs " + home;
    if (top_ != nullptr) {
      if (key == "name") return "a table's name is the NAME of its [tables.NAME]";
      if (FindSpelling(key, top_->sections_)) return "it is a section of the whole collection";
      if (const std::string home = top_->HomeOf(key); !home.empty()) {
        return "it belongs to the whole collection, " + home;
      }
    }
    return Suggest(key, keys_.at(section));
  }

  // Empty if no section has the key.
  std::string HomeOf(const std::string& key) const {
    std::vector<std::string> homes;
    for (const Field& field : fields_) {
      if (!Spells(key, field)) continue;
      if (*field.section == '\0') {
        return top_ == nullptr ? "at the top, above the first section"
                               : "right under [tables.NAME]";
      }
      homes.push_back(absl::StrCat("[", top_ == nullptr ? "" : "tables.NAME.", field.section, "]"));
    }
    return homes.empty() ? "" : absl::StrCat("in ", absl::StrJoin(homes, " or "));
  }

  std::vector<Field> fields_;
  const Scope* top_;
  std::vector<const char*> sections_;
  std::map<std::string, std::vector<const char*>> keys_;  // By section.
};

// Turns the entries of one document into a Config.
class Parser {
 public:
  explicit Parser(std::string source) : source_(std::move(source)) {}
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;

  // Relative paths start at `folder`.
  absl::StatusOr<Config> Run(std::string_view text, const fs::path& folder) {
    ASSIGN_OR_RETURN(const std::vector<Entry> entries, ReadDocument(text, source_));
    if (const MaybeMistake mistake = Read(entries, folder)) return Report(*mistake);
    return std::move(config_);
  }

  absl::StatusOr<TableConfig> RunOnTable(std::string_view name, std::string_view text) {
    Entry table{.key = std::string(name), .line = 1, .value = {.type = Value::Type::kTable}};
    ASSIGN_OR_RETURN(table.entries, ReadDocument(text, source_));
    if (const MaybeMistake mistake = ReadTable(table)) return Report(*mistake);
    return std::move(config_.tables[0]);
  }

 private:
  absl::Status Report(const Mistake& mistake) const {
    const std::string line = mistake.line == 0 ? "" : absl::StrCat(":", mistake.line);
    return absl::InvalidArgumentError(absl::StrCat(source_, line, ": ", mistake.message));
  }

  MaybeMistake Read(const std::vector<Entry>& entries, const fs::path& folder) {
    for (const Entry& entry : entries) {
      const bool tables = FindSpelling(entry.key, kTables).has_value();
      if (auto mistake = tables ? ReadTables(entry) : top_.Read(entry, lines_)) return mistake;
    }
    if (MaybeMistake mistake = top_.Finish(lines_, folder)) return mistake;
    if (lines_.Of("gpu", "") == 0) config_.gpu.reset();
    if (lines_.Of("redis", "") == 0) config_.redis.reset();
    if (lines_.Of("ssd", "") == 0) config_.ssd.reset();
    const std::optional<Fault> fault = FindFault(config_);
    if (!fault) return std::nullopt;
    const Lines& lines = fault->table ? lines_of_tables_[*fault->table] : lines_;
    return Mistake{lines.Nearest(*fault), fault->message};
  }

  MaybeMistake ReadTables(const Entry& tables) {
    if (auto mistake = lines_.Note(kTables[0], "", tables.line, "[tables]")) return mistake;
    if (tables.entries.empty()) {
      return Mistake{tables.line, "[tables] names no table; write a [tables.NAME] for each"};
    }
    for (const Entry& table : tables.entries) {
      if (const MaybeMistake mistake = ReadTable(table)) {
        return Mistake{mistake->line, InTable(table.key, mistake->message)};
      }
    }
    return std::nullopt;
  }

  MaybeMistake ReadTable(const Entry& table) {
    if (table.value.type != Value::Type::kTable) {
      return Mistake{table.line,
                     "it must be a section, [tables.NAME], with its keys below; defaults for all "
                     "tables go above the first section"};
    }
    table_ = WithEverySection();
    Lines& lines = lines_of_tables_.emplace_back();
    lines.Note("", "", table.line, "");
    for (const Entry& entry : table.entries) {
      if (MaybeMistake mistake = in_table_.Read(entry, lines)) return mistake;
    }
    TableConfig& kept = config_.tables.emplace_back(table_);
    kept.name = table.key;
    if (lines.Of("initializer", "") == 0) kept.initializer.reset();
    if (lines.Of("optimizer", "") == 0) kept.optimizer.reset();
    if (lines.Of("admission", "") == 0) kept.admission.reset();
    if (lines.Of("expiry", "") == 0) kept.expiry.reset();
    return in_table_.Finish(lines, {});
  }

  std::string source_;
  Config config_ = WithEveryTier();
  TableConfig table_ = WithEverySection();  // The one being read.
  Scope top_{FieldsOf(config_), nullptr};
  Scope in_table_{FieldsOf(table_), &top_};
  Lines lines_;
  std::vector<Lines> lines_of_tables_;
};

// Stops just past the limit, so that a wrong, huge file is refused at once.
absl::StatusOr<std::string> ReadStart(const fs::path& path) {
  const std::string failure = "cannot read the config " + path.string();
  FILE* const file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, failure);
  std::string text;
  char piece[8192];
  while (text.size() <= kMaxConfigBytes && std::feof(file) == 0 && std::ferror(file) == 0) {
    text.append(piece, std::fread(piece, 1, sizeof(piece), file));
  }
  const int error = std::ferror(file) != 0 ? errno : 0;
  std::fclose(file);
  if (error != 0) return absl::ErrnoToStatus(error, failure);
  return text;
}

}  // namespace
}  // namespace embertier::settings

namespace embertier {

absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, settings::ReadStart(path));
  std::error_code error;
  const std::filesystem::path full = std::filesystem::absolute(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the working directory");
  return settings::Parser(path.string()).Run(text, full.parent_path());
}

absl::StatusOr<Config> ParseConfig(std::string_view text) {
  return settings::Parser("config").Run(text, {});
}

absl::StatusOr<TableConfig> ParseTable(std::string_view name, std::string_view text) {
  return settings::Parser(settings::InTable(name, "config")).RunOnTable(name, text);
}

}  // namespace embertier
