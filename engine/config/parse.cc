#include <cerrno>
#include <cstdio>
#include <map>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "embertier/config.h"
#include "engine/config/document.h"
#include "engine/config/schema.h"
#include "engine/config/values.h"

namespace embertier::settings {
namespace {

namespace fs = std::filesystem;

std::string Printable(const std::string& key) { return absl::Utf8SafeCEscape(Shortened(key, 64)); }

// Turns the entries of one document into a Config.
class Parser {
 public:
  explicit Parser(std::string source) : source_(std::move(source)) {
    for (const Field& field : fields_) {
      std::vector<const char*>& keys = keys_[field.section];
      if (keys.empty() && *field.section != '\0') sections_.push_back(field.section);
      keys.push_back(field.key);
    }
  }
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;

  // Relative paths start at `folder`.
  absl::StatusOr<Config> Run(std::string_view text, const fs::path& folder) {
    ASSIGN_OR_RETURN(const std::vector<Entry> entries, ReadDocument(text, source_));
    for (const Entry& entry : entries) {
      if (const absl::Status status = Read(entry); !status.ok()) {
        return Refuse(entry.line, status.message());
      }
    }
    for (const Field& field : fields_) {
      const int line = LineOf(field.section, field.key);
      if (line == 0) continue;
      if (const std::string problem = field.misfit(); !problem.empty()) {
        return Refuse(line, field.Describe("", problem));
      }
      if (field.path != nullptr && !field.path->empty()) *field.path = folder / *field.path;
    }

    Config config = config_;
    if (LineOf("gpu", "") == 0) config.gpu.reset();
    if (LineOf("redis", "") == 0) config.redis.reset();
    if (LineOf("ssd", "") == 0) config.ssd.reset();
    if (const std::optional<Fault> fault = FindFault(config)) {
      const int line = LineOf(fault->section, fault->key);
      return Refuse(line != 0 ? line : LineOf(fault->section, ""), fault->message);
    }
    return config;
  }

 private:
  absl::Status Read(const Entry& entry) {
    const bool top_level = entry.section.empty();
    if (top_level && entry.value.type == Value::Type::kTable) {
      ASSIGN_OR_RETURN(const char* section, FindSection(entry.key));
      return Note(section, "", entry.line, absl::StrCat("[", section, "]"));
    }
    const char* section = "";
    if (!top_level) {
      ASSIGN_OR_RETURN(section, FindSection(entry.section));
    }
    for (const Field& field : fields_) {
      if (std::string_view(field.section) != section || !Spells(entry.key, field)) continue;
      RETURN_IF_ERROR(Note(section, field.key, entry.line, field.Name()));
      const absl::Status status = field.read(entry.value);
      if (status.ok()) return absl::OkStatus();
      return absl::InvalidArgumentError(field.Describe(Show(entry.value), status.message()));
    }
    return absl::InvalidArgumentError(absl::StrCat(
        "unknown key \"", Printable(entry.key), "\"",
        top_level ? "" : absl::StrCat(" in [", section, "]"), "; ", AdviceFor(section, entry.key)));
  }

  static bool Spells(const std::string& key, const Field& field) {
    return FindSpelling(key, {&field.key, 1}).has_value();
  }

  absl::StatusOr<const char*> FindSection(const std::string& name) const {
    if (const std::optional<size_t> index = FindSpelling(name, sections_)) return sections_[*index];
    return absl::InvalidArgumentError(
        absl::StrCat("unknown section [", Printable(name), "]; ", Suggest(name, sections_)));
  }

  std::string AdviceFor(const std::string& section, const std::string& key) const {
    if (section == "redis" && (key == "host" || key == "port" || key == "password")) {
      return "make it part of url = \"redis://:PASSWORD@HOST:PORT/0\"";
    }
    if (const std::optional<size_t> index = FindSpelling(key, sections_)) {
      return absl::StrCat("it is a section: write [", sections_[*index],
                          "] on a line of its own, and its keys below");
    }
    std::vector<std::string> homes;
    for (const Field& field : fields_) {
      if (!Spells(key, field)) continue;
      if (*field.section == '\0') return "it belongs at the top, above the first section";
      homes.push_back(absl::StrCat("[", field.section, "]"));
    }
    if (!homes.empty()) return absl::StrCat("it belongs in ", absl::StrJoin(homes, " or "));
    return Suggest(key, keys_.at(section));
  }

  // TOML itself refuses a repeat only if it is spelled alike.
  absl::Status Note(const char* section, const char* key, int line, const std::string& name) {
    const auto [first, added] = lines_.try_emplace({section, key}, line);
    if (added) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(name, " is already on line ", first->second));
  }

  // 0 if absent. An empty key stands for the section's header.
  int LineOf(const std::string& section, const std::string& key) const {
    const auto found = lines_.find({section, key});
    return found == lines_.end() ? 0 : found->second;
  }

  absl::Status Refuse(int line, absl::string_view message) const {
    return absl::InvalidArgumentError(
        absl::StrCat(source_, line == 0 ? "" : absl::StrCat(":", line), ": ", message));
  }

  std::string source_;
  Config config_ = WithEveryTier();
  std::vector<Field> fields_ = FieldsOf(config_);
  std::vector<const char*> sections_;
  std::map<std::string, std::vector<const char*>> keys_;  // By section.
  std::map<std::pair<std::string, std::string>, int> lines_;
};

// Stops just past the limit, so that a wrong, huge file is refused at once.
absl::StatusOr<std::string> ReadStart(const fs::path& path) {
  const std::string failure = "cannot read the config " + path.string();
  FILE* const file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, failure);
  std::string text(kMaxConfigBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file));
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

}  // namespace embertier
