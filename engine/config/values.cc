#include "engine/config/values.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/paths.h"
#include "base/status.h"
#include "base/text.h"
#include "embertier/config.h"
#include "engine/config/units.h"

namespace embertier::settings {
namespace {

using Type = Value::Type;

constexpr uint64_t kMaxCapacity = uint64_t{1} << 50;
constexpr uint64_t kMaxRows = uint64_t{1} << 40;
constexpr int kMaxDevice = 1023;
constexpr size_t kMaxTextBytes = size_t{1} << 20;
constexpr size_t kMaxPathBytes = 4095;
constexpr std::chrono::milliseconds kMaxDuration = std::chrono::hours(24 * 365);

template <typename... Parts>
absl::Status Refuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

std::string Quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (absl::ascii_iscntrl(letter)) {
      absl::StrAppendFormat(&quoted, "\\u%04x", static_cast<int>(letter));
      continue;
    }
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
  }
  return quoted + '"';
}

absl::StatusOr<std::string> Expand(std::string_view text) {
  std::string expanded;
  while (!text.empty()) {
    if (text.starts_with("$${")) {
      expanded += "${";
      text.remove_prefix(3);
    } else if (text.starts_with("${")) {
      const size_t end = text.find('}');
      const std::string name(text.substr(2, end - 2));
      if (end == std::string_view::npos || name.empty() ||
          !std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; })) {
        return Refuse("has a ${ that does not start a ${NAME}; write $${ for a plain ${");
      }
      const char* value = std::getenv(name.c_str());
      if (value == nullptr) {
        return Refuse("needs the environment variable ", name, ", which is not set");
      }
      expanded += value;
      text.remove_prefix(end + 1);
    } else {
      expanded += text.front();
      text.remove_prefix(1);
    }
    if (expanded.size() > kMaxTextBytes) return Refuse("is longer than 1 MiB");
  }
  return expanded;
}

// Any plain value may come as a string, since that is all the environment has.
absl::StatusOr<std::string> AsWord(const Value& value, const char* expected) {
  if (value.type == Type::kInteger) return absl::StrCat(value.integer);
  if (value.type == Type::kFloat) return Real::Write(value.number);
  if (value.type != Type::kString) return Refuse("must be ", expected);
  ASSIGN_OR_RETURN(const std::string text, Expand(value.text));
  return std::string(absl::StripAsciiWhitespace(text));
}

// What a shell would replace at the start of a path.
bool StartsWithVariable(std::string_view path) {
  return path.size() > 1 && path[0] == '$' && (absl::ascii_isalpha(path[1]) || path[1] == '_');
}
bool NeedsDot(std::string_view path) { return path.starts_with('~') || StartsWithVariable(path); }

std::string Folded(std::string_view word) {
  std::string folded = absl::AsciiStrToLower(Absl(word));
  std::erase_if(folded, [](char c) { return c == '_' || c == '-' || c == ' '; });
  return folded;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string Show(const Value& value) {
  constexpr size_t kLongest = 80;
  switch (value.type) {
    case Type::kBoolean:
      return Flag::Write(value.integer != 0);
    case Type::kInteger:
      return absl::StrCat(value.integer);
    case Type::kFloat:
      return Real::Write(value.number);
    case Type::kString:
      return Quote(Shortened(value.text, kLongest));
    case Type::kList:
      return "[...]";
    case Type::kTable:
      return "{...}";
    default:
      return "(a date or time)";
  }
}

std::string WriteKey(std::string_view key) {
  const auto bare = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
  return !key.empty() && std::ranges::all_of(key, bare) ? std::string(key) : Quote(key);
}

std::string Printable(std::string_view key) { return absl::Utf8SafeCEscape(Shortened(key, 64)); }

std::optional<size_t> FindSpelling(std::string_view word, std::span<const char* const> names) {
  const std::string folded = Folded(word);
  for (size_t i = 0; i < names.size(); ++i) {
    if (folded == Folded(names[i])) return i;
  }
  return std::nullopt;
}

std::string Suggest(std::string_view word, std::span<const char* const> names) {
  // What other libraries call the same thing.
  static constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
      {"learningrate", "lr"},  {"epsilon", "eps"},   {"std", "stddev"},     {"size", "capacity"},
      {"embeddingdim", "dim"}, {"dimension", "dim"}, {"type", "kind"},      {"dir", "path"},
      {"fp32", "float32"},     {"fp16", "float16"},  {"half", "float16"},   {"bf16", "bfloat16"},
      {"cpu", "host"},         {"disk", "ssd"},      {"cuda", "gpu"},       {"minval", "low"},
      {"maxval", "high"},      {"uri", "url"},       {"worldsize", "count"}};
  const std::string folded = Folded(word.substr(0, 64));
  const char* nearest = nullptr;
  size_t least = 1 + (folded.size() + 2) / 3;
  for (const char* name : names) {
    const bool synonym = std::ranges::any_of(
        kSynonyms, [&](const auto& pair) { return pair.first == folded && pair.second == name; });
    const size_t distance = synonym ? 0 : EditDistance(folded, Folded(name));
    if (distance < least) {
      least = distance;
      nearest = name;
    }
  }
  if (nearest != nullptr) return absl::StrCat("did you mean \"", nearest, "\"?");
  return absl::StrCat("use one of ", absl::StrJoin(names.begin(), names.end(), ", "));
}

absl::StatusOr<bool> Flag::Read(const Value& value) {
  if (value.type == Type::kBoolean) return value.integer != 0;
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "true or false"));
  bool flag = false;
  if (!absl::SimpleAtob(word, &flag)) return Refuse("must be true or false");
  return flag;
}

absl::StatusOr<int64_t> Integer::Read(const Value& value) const {
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a whole number"));
  const absl::StatusOr<uint64_t> count = ParseCount(word);
  // Checked here too, before it is narrowed to its field.
  RETURN_IF_ERROR(Check(count.ok() ? static_cast<int64_t>(*count) : low - 1));
  return static_cast<int64_t>(*count);
}

absl::Status Integer::Check(int64_t number) const {
  if (number >= low && number <= high) return absl::OkStatus();
  return Refuse("must be a whole number from ", low, " to ", high);
}

absl::StatusOr<uint64_t> Seed::Read(const Value& value) {
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a whole number"));
  if (const std::optional<Key> bits = ParseKey(word)) return static_cast<uint64_t>(*bits);
  return Refuse("must be a whole number that fits in 64 bits");
}

// TOML's integers are signed.
std::string Seed::Write(uint64_t seed) {
  return seed >> 63 == 0 ? absl::StrCat(seed) : absl::StrCat("\"", seed, "\"");
}

absl::StatusOr<int> Device::Read(const Value& value) {
  static constexpr const char* kWords[] = {"local_rank", "emulated"};
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a number or a string"));
  if (const std::optional<size_t> index = FindSpelling(word, kWords)) {
    return *index == 0 ? GpuConfig::kLocalRank : GpuConfig::kEmulated;
  }
  int device = 0;
  if (!absl::SimpleAtoi(word, &device) || device < 0) return Check(kMaxDevice + 1);
  return device;
}

absl::Status Device::Check(int device) {
  if (device >= GpuConfig::kEmulated && device <= kMaxDevice) return absl::OkStatus();
  return Refuse("must be a number from 0 to ", kMaxDevice, R"(, "local_rank" or "emulated")");
}

std::string Device::Write(int device) {
  if (device == GpuConfig::kLocalRank) return Quote("local_rank");
  return device == GpuConfig::kEmulated ? Quote("emulated") : absl::StrCat(device);
}

absl::StatusOr<double> Real::Read(const Value& value) {
  if (value.type == Type::kFloat) return value.number;
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a number"));
  double number = 0;
  if (!absl::SimpleAtod(word, &number)) return Refuse("must be a number, such as 0.05 or 1e-3");
  return number;
}

absl::Status Real::Check(double number) const {
  if (!(std::abs(number) <= std::numeric_limits<float>::max())) {
    return Refuse("must be a finite number that fits in a float32");
  }
  if (range != kAny && number < 0) return Refuse("must not be negative");
  if (range == kBelowOne && number >= 1) return Refuse("must be less than 1");
  return absl::OkStatus();
}

std::string Real::Write(double number) {
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

absl::StatusOr<uint64_t> Capacity::Read(const Value& value) {
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a size, such as \"8GiB\""));
  absl::StatusOr<uint64_t> bytes = ParseBytes(word);
  if (bytes.ok() && *bytes == 0) return Refuse("must be more than 0");
  if (!bytes.ok() && bytes.status().message() == "has no unit") {
    const bool small = ParseCount(word).value_or(0) < 100'000;
    return Refuse("has no unit; write \"", word, small ? "GiB" : "B", "\", or use rows = ", word);
  }
  return bytes;
}

absl::Status Capacity::Check(uint64_t bytes) {
  if (bytes <= kMaxCapacity) return absl::OkStatus();
  return Refuse("must be at most ", FormatBytes(kMaxCapacity));
}

std::string Capacity::Write(uint64_t bytes) { return bytes == 0 ? "" : Quote(FormatBytes(bytes)); }

absl::StatusOr<uint64_t> Rows::Read(const Value& value) {
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a whole number"));
  absl::StatusOr<uint64_t> rows = ParseCount(word);
  if (!rows.ok() && ParseBytes(word).ok() && absl::EndsWithIgnoreCase(word, "b")) {
    return Refuse("is a size; use capacity for bytes");
  }
  if (rows.ok() && *rows == 0) return Refuse("must be more than 0");
  return rows;
}

absl::Status Rows::Check(uint64_t rows) {
  return rows <= kMaxRows ? absl::OkStatus() : Refuse("must be at most ", kMaxRows);
}

absl::StatusOr<std::chrono::milliseconds> Duration::Read(const Value& value) {
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a duration, such as \"2s\""));
  return ParseDuration(word);
}

absl::Status Duration::Check(std::chrono::milliseconds duration) const {
  if (duration >= least && duration <= kMaxDuration) return absl::OkStatus();
  return Refuse("must be from ", FormatDuration(least), " to ", FormatDuration(kMaxDuration));
}

std::string Duration::Write(std::chrono::milliseconds duration) {
  return Quote(FormatDuration(duration));
}

absl::StatusOr<std::string> Text::Read(const Value& value) {
  if (value.type != Type::kString) return Refuse("must be text, in quotes");
  return Expand(value.text);
}

absl::Status Text::Check(const std::string& text) const {
  if (text.size() > max_bytes) return Refuse("is longer than ", max_bytes, " bytes");
  if (absl::StrContains(text, '\0')) return Refuse("must not hold a zero byte");
  return IsUtf8(text) ? absl::OkStatus() : Refuse("must be UTF-8");
}

std::string Text::Write(const std::string& text) {
  return text.empty() ? "" : Quote(absl::StrReplaceAll(text, {{"${", "$${"}}));
}

absl::StatusOr<std::filesystem::path> Path::Read(const Value& value) {
  const absl::StatusOr<std::string> expanded = Text::Read(value);
  if (!expanded.ok()) return expanded.status();
  const std::string& text = *expanded;
  if (text.starts_with("./") && NeedsDot(text.substr(2))) {
    return std::filesystem::path(text.substr(2));
  }
  if (StartsWithVariable(value.text)) {
    return Refuse("starts with $; write ${NAME} for a variable, or ./$ for a plain $");
  }
  if (!text.starts_with('~')) return std::filesystem::path(text);
  if (text != "~" && !text.starts_with("~/")) {
    return Refuse("starts with ~ but not ~/; write the full path, or ./~ for a plain ~");
  }
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') return Refuse("starts with ~, but HOME is not set");
  return std::filesystem::path(home + text.substr(1));
}

absl::Status Path::Check(const std::filesystem::path& path) {
  if (!CheckNotUrl(path).ok()) {
    return Refuse(
        "is a URL, and only local paths work; for a folder that is named so, start with ./");
  }
  return Text{kMaxPathBytes}.Check(path.native());
}

std::string Path::Write(const std::filesystem::path& path) {
  return Text::Write(NeedsDot(path.native()) ? "./" + path.native() : path.native());
}

absl::StatusOr<size_t> Choice::Read(const Value& value) const {
  ASSIGN_OR_RETURN(const std::string word, AsWord(value, "a word, in quotes"));
  if (const std::optional<size_t> index = FindSpelling(word, names)) return *index;
  return Refuse("is unknown; ", Suggest(word, names));
}

absl::Status Choice::Check(size_t index) const {
  return index < names.size() ? absl::OkStatus() : Refuse("is unknown; ", Suggest("", names));
}

std::string Choice::Write(size_t index) const {
  return index < names.size() ? Quote(names[index]) : absl::StrCat(index);
}

}  // namespace embertier::settings
