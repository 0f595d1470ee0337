#include "api/cli/json.h"

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

namespace embertier::cli {
namespace {

// The fewest digits that read back as `number`.
template <typename Real>
std::string Digits(Real number) {
  if (!std::isfinite(number)) return "null";
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), number).ptr};
}

}  // namespace

Json::Json(float number) : text_(Digits(number)) {}

Json::Json(double number) : text_(Digits(number)) {}

// A path need not be UTF-8.
Json::Json(std::string_view text)
    : text_(nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)) {}

Json Json::Array(const std::vector<Json>& items) {
  Json array;
  array.text_ = "[";
  for (const Json& item : items) {
    if (&item != items.data()) array.text_ += ", ";
    array.text_ += item.text_;
  }
  array.text_ += ']';
  return array;
}

Json Json::Object(const Members& members) {
  Json object;
  object.text_ = "{";
  for (const auto& [name, value] : members) {
    if (object.text_.size() > 1) object.text_ += ", ";
    object.text_.append(Json(name).text_).append(": ").append(value.text_);
  }
  object.text_ += '}';
  return object;
}

}  // namespace embertier::cli
