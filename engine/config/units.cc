#include "engine/config/units.h"

#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"

namespace embertier::settings {
namespace {

struct Quantity {
  double number = 0;
  std::string unit;  // In lower case.
};

absl::StatusOr<Quantity> Split(std::string_view text) {
  std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(Absl(text)));
  std::erase(plain, '_');
  if (absl::StrContains(plain, ',')) {
    return absl::InvalidArgumentError(
        "has a comma; write a point before decimals, and _ or nothing between thousands");
  }
  Quantity quantity;
  const char* const end = plain.data() + plain.size();
  const auto [rest, error] = std::from_chars(plain.data(), end, quantity.number);
  if (error != std::errc() || !std::isfinite(quantity.number)) {
    return absl::InvalidArgumentError("is not a number");
  }
  if (quantity.number < 0) return absl::InvalidArgumentError("is negative");
  quantity.unit = std::string(absl::StripAsciiWhitespace(absl::string_view(rest, end - rest)));
  return quantity;
}

// Doubles hold every whole number up to here.
constexpr double kLargest = 0x1p53;

absl::StatusOr<uint64_t> Rounded(double value) {
  if (value >= kLargest) return absl::InvalidArgumentError("is too large");
  return static_cast<uint64_t>(std::llround(value));
}

}  // namespace

absl::StatusOr<uint64_t> ParseBytes(std::string_view text) {
  ASSIGN_OR_RETURN(const Quantity quantity, Split(text));
  const std::string_view unit = quantity.unit;
  if (unit.empty()) return absl::InvalidArgumentError("has no unit");
  if (unit == "b" || unit == "byte" || unit == "bytes") return Rounded(quantity.number);
  const size_t prefix = std::string_view("kmgtp").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (prefix == std::string_view::npos ||
      !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) {
    return absl::InvalidArgumentError(
        "has an unknown unit; use B, KiB, MiB, GiB or TiB, or kB, MB, GB or TB");
  }
  double bytes = quantity.number;
  for (size_t i = 0; i <= prefix; ++i) bytes *= rest == "b" ? 1000 : 1024;
  return Rounded(bytes);
}

absl::StatusOr<uint64_t> ParseCount(std::string_view text) {
  ASSIGN_OR_RETURN(const Quantity quantity, Split(text));
  const std::string_view unit = quantity.unit;
  if (!unit.empty() && unit != "k" && unit != "m") {
    return absl::InvalidArgumentError("is not a count, such as 1000000, 1e6 or \"1M\"");
  }
  const double count = quantity.number * (unit.empty() ? 1 : (unit == "k" ? 1e3 : 1e6));
  // The tolerance is for the rounding of a product such as 1.1 * 1000.
  if (std::abs(count - std::round(count)) > count * 1e-15) {
    return absl::InvalidArgumentError("is not a whole number");
  }
  return Rounded(count);
}

absl::StatusOr<std::chrono::milliseconds> ParseDuration(std::string_view text) {
  static constexpr std::pair<std::string_view, double> kUnits[] = {
      {"ms", 1},  {"msec", 1},  {"millisecond", 1}, {"s", 1e3},  {"sec", 1e3}, {"second", 1e3},
      {"m", 6e4}, {"min", 6e4}, {"minute", 6e4},    {"h", 36e5}, {"hr", 36e5}, {"hour", 36e5}};
  ASSIGN_OR_RETURN(Quantity quantity, Split(text));
  if (quantity.unit.empty()) {
    if (quantity.number == 0) return std::chrono::milliseconds(0);
    return absl::InvalidArgumentError("has no unit; write it as \"500ms\" or \"2s\"");
  }
  if (quantity.unit.size() > 2 && quantity.unit.back() == 's') quantity.unit.pop_back();
  for (const auto& [unit, milliseconds] : kUnits) {
    if (quantity.unit != unit) continue;
    ASSIGN_OR_RETURN(const uint64_t count, Rounded(quantity.number * milliseconds));
    return std::chrono::milliseconds(count);
  }
  return absl::InvalidArgumentError("has an unknown unit; use one of ms, s, min and h");
}

std::string FormatBytes(uint64_t bytes) {
  static constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < std::size(kUnits); bytes /= 1024) ++unit;
  return absl::StrCat(bytes, kUnits[unit]);
}

std::string FormatDuration(std::chrono::milliseconds duration) {
  const int64_t count = duration.count();
  if (count != 0 && count % 3'600'000 == 0) return absl::StrCat(count / 3'600'000, "h");
  return count % 1000 == 0 ? absl::StrCat(count / 1000, "s") : absl::StrCat(count, "ms");
}

}  // namespace embertier::settings
