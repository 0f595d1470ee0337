#include "base/text.h"

#include <bit>
#include <charconv>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace embertier {
namespace {

bool Continues(char byte) { return (byte & 0xc0) == 0x80; }

template <typename Integer>
std::optional<Key> ParseWhole(std::string_view text, int base) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return static_cast<Key>(value);
}

}  // namespace

std::optional<Key> ParseKey(std::string_view text) {
  if (text.starts_with("0x") || text.starts_with("0X")) {
    return ParseWhole<uint64_t>(text.substr(2), 16);
  }
  if (const size_t point = text.find('.'); point != std::string_view::npos) {
    if (text.find_first_not_of('0', point + 1) != std::string_view::npos) return std::nullopt;
    text = text.substr(0, point);
  }
  if (text.starts_with('-')) return ParseWhole<int64_t>(text, 10);
  return ParseWhole<uint64_t>(text.substr(text.starts_with('+') ? 1 : 0), 10);
}

bool IsUtf8(std::string_view text) {
  static constexpr uint32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  for (size_t at = 0; at < text.size();) {
    const auto first = static_cast<unsigned char>(text[at++]);
    const int length = std::countl_one(first);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t code = first & (0x7fU >> length);
    for (int i = 1; i < length; ++i, ++at) {
      if (at == text.size() || !Continues(text[at])) return false;
      code = code << 6 | (text[at] & 0x3f);
    }
    if (code < kLeast[length] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return false;
  }
  return true;
}

std::string Shortened(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  while (bytes > 0 && Continues(text[bytes])) --bytes;
  return std::string(text.substr(0, bytes)) + "...";
}

std::string SomeNames(std::span<const std::string> names) {
  const size_t shown = std::min<size_t>(names.size(), 8);
  return absl::StrCat(
      "\"", absl::StrJoin(names.first(shown), "\", \""), "\"",
      shown < names.size() ? absl::StrCat(" and ", names.size() - shown, " more") : "");
}

}  // namespace embertier
