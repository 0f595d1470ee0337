#include "engine/config/document.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "engine/config/units.h"

// Some malformed text breaks an assertion of toml++ 3.3 just before the code that reports it. With
// NDEBUG the compiler would be told to assume the assertion, so turn it off in this way instead.
#pragma push_macro("NDEBUG")
#undef NDEBUG
#define TOML_ASSERT(expression) static_cast<void>(0)
#undef TOML_SHARED_LIB
#undef TOML_HEADER_ONLY
#define TOML_HEADER_ONLY 1
#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>
#pragma pop_macro("NDEBUG")

namespace embertier::settings {
namespace {

constexpr int kMaxDepth = 16;

bool IsAscii(char letter) { return static_cast<unsigned char>(letter) < 0x80; }

// Refuses what toml++ cannot take safely: it recurses for each bracket and each dot of a key, and
// its test for white space is undefined for most letters beyond ASCII.
class Screen {
 public:
  explicit Screen(std::string_view text) : text_(text) {}

  // What is wrong on line(), or null.
  const char* Run() {
    int dots = 0;
    while (at_ < text_.size()) {
      const char letter = text_[at_];
      const bool quote = letter == '"' || letter == '\'';
      // toml++ would read on through it as part of the value.
      if (quote && in_bare_value_) return "a quote follows an unquoted value; quote all of it";
      Follow(letter);
      if (quote) {
        if (!SkipString(letter)) return "a backslash must start an escape, such as \\\\ or \\n";
        continue;
      }
      if (letter == '#') {
        at_ = std::min(text_.find('\n', at_), text_.size());
        continue;
      }
      if (!IsAscii(letter)) {
        return "found a curly quote, a no-break space or other text beyond ASCII outside a string; "
               "retype it, with straight quotes around text";
      }
      if (letter == '.') ++dots;
      if (letter == '\n' || letter == ',' || letter == '=') dots = 0;
      if (std::ssize(open_lists_) > kMaxDepth || dots > kMaxDepth)
        return "nested more than 16 levels deep";
      ++at_;
    }
    return nullptr;
  }

  int line() const { return 1 + std::ranges::count(text_.substr(0, at_), '\n'); }

 private:
  // Tracks whether keys or values stand here.
  void Follow(char letter) {
    const bool values = after_equals_ || (!open_lists_.empty() && open_lists_.back());
    if (absl::StrContains(" \t\r\n]},#", letter)) {
      in_bare_value_ = false;
    } else if (values && !absl::StrContains("\"'[{", letter)) {
      in_bare_value_ = true;
    }
    if (letter == '[' || letter == '{') open_lists_.push_back(values && letter == '[');
    if ((letter == ']' || letter == '}') && !open_lists_.empty()) open_lists_.pop_back();
    if (absl::StrContains("=\n,{", letter)) after_equals_ = letter == '=';
  }

  bool SkipString(char quote) {
    const std::string triple(3, quote);
    const bool long_form = text_.substr(at_).starts_with(triple);
    for (at_ += long_form ? 3 : 1; at_ < text_.size(); ++at_) {
      if (quote == '"' && text_[at_] == '\\') {
        const size_t next = text_.find_first_not_of(" \t\r\n", at_ + 1);
        if (next != std::string_view::npos && !IsAscii(text_[next])) return false;
        ++at_;
      } else if (long_form && text_.substr(at_).starts_with(triple)) {
        // Up to two quotes before the closing three belong to the string.
        at_ = std::min({text_.find_first_not_of(quote, at_), at_ + 5, text_.size()});
        break;
      } else if (!long_form && (text_[at_] == quote || text_[at_] == '\n')) {
        ++at_;
        break;
      }
    }
    return true;
  }

  std::string_view text_;
  size_t at_ = 0;
  std::vector<bool> open_lists_;  // For each open bracket: whether it is an array's.
  bool after_equals_ = false;
  bool in_bare_value_ = false;
};

// Advice for a line that is not TOML. It never repeats the value, which may hold a password.
std::string Advice(std::string_view text, size_t line_number) {
  for (size_t i = 1; i < line_number; ++i) {
    const size_t end = text.find('\n');
    if (end == std::string_view::npos) return "";
    text.remove_prefix(end + 1);
  }
  const std::string_view line =
      Std(absl::StripAsciiWhitespace(Absl(text.substr(0, text.find_first_of("\n#")))));
  if (line.empty() || line.front() == '[') return "";
  if (line.front() == ';' || line.starts_with("//")) return "; a comment starts with #";
  const size_t equals = line.find('=');
  if (equals == std::string_view::npos) return "; a setting is written key = value";
  const absl::string_view key = absl::StripAsciiWhitespace(Absl(line.substr(0, equals)));
  const absl::string_view value = absl::StripAsciiWhitespace(Absl(line.substr(equals + 1)));
  const auto in_key = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("_-.", c); };
  if (!std::ranges::all_of(key, in_key)) return "";
  if (value.empty()) return absl::StrCat("; give ", key, " a value");
  if (absl::EqualsIgnoreCase(value, "true") || absl::EqualsIgnoreCase(value, "false")) {
    return absl::StrCat("; write ", key, " = ", absl::AsciiStrToLower(value));
  }
  if (absl::StrContains("\"'[{", value.front())) return "";
  if (absl::StrContains(value, ',') && value.find_first_not_of("+-.,0123456789") == value.npos) {
    return absl::StrCat("; ", key, " ", ParseCount(Std(value)).status().message());
  }
  return absl::StrCat("; put the value of ", key, " in quotes");
}

Value ToValue(const toml::node& node) {
  using Type = Value::Type;
  if (const auto* flag = node.as_boolean()) return {.type = Type::kBoolean, .integer = flag->get()};
  if (const auto* whole = node.as_integer()) {
    return {.type = Type::kInteger, .integer = whole->get()};
  }
  if (const auto* real = node.as_floating_point()) {
    return {.type = Type::kFloat, .number = real->get()};
  }
  if (const auto* text = node.as_string()) return {.type = Type::kString, .text = text->get()};
  if (const auto* list = node.as_array()) {
    Value value{.type = Type::kList};
    for (const toml::node& item : *list) value.items.push_back(ToValue(item));
    return value;
  }
  return {.type = node.is_table() ? Type::kTable : Type::kDate};
}

Entry ToEntry(std::string_view section, const toml::key& key, const toml::node& node) {
  return {std::string(section), std::string(key.str()), static_cast<int>(key.source().begin.line),
          ToValue(node)};
}

}  // namespace

absl::StatusOr<std::vector<Entry>> ReadDocument(std::string_view text, const std::string& source) {
  const auto refuse = [&](size_t line, const std::string& problem) {
    return absl::InvalidArgumentError(absl::StrCat(source, ":", line, ": ", problem));
  };
  if (text.size() > kMaxConfigBytes) {
    return absl::InvalidArgumentError(absl::StrCat(source, ": a config is at most 1 MiB"));
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return refuse(1, "the text is UTF-16; save it as UTF-8");
  }
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  Screen screen(text);
  if (const char* problem = screen.Run()) return refuse(screen.line(), problem);

  toml::table root;
  try {
    root = toml::parse(text);
  } catch (const toml::parse_error& error) {
    const size_t line = error.source().begin.line;
    const std::string problem(error.description());
    const bool repeated = absl::StrContains(problem, "redefine");
    return refuse(line, absl::StrCat("not valid TOML (", problem, ")",
                                     repeated ? std::string() : Advice(text, line)));
  }

  std::vector<Entry> entries;
  for (const auto& [key, node] : root) {
    entries.push_back(ToEntry("", key, node));
    if (const toml::table* section = node.as_table()) {
      for (const auto& [name, value] : *section) entries.push_back(ToEntry(key.str(), name, value));
    }
  }
  std::ranges::stable_sort(entries, {}, &Entry::line);
  return entries;
}

}  // namespace embertier::settings
