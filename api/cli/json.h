// JSON output for the commands.
#ifndef EMBERTIER_API_CLI_JSON_H_
#define EMBERTIER_API_CLI_JSON_H_

#include <concepts>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace embertier::cli {

// A finished value: Json::Object({{"rows", 3}, {"tiers", Json::Array({"host", "ssd"})}}).
class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;  // null
  // NOLINTBEGIN(google-explicit-constructor): values convert, so that lists read like JSON.
  Json(bool flag) : text_(flag ? "true" : "false") {}
  Json(std::integral auto number) : text_(std::to_string(number)) {}
  Json(float number);   // null if not finite.
  Json(double number);  // null if not finite.
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  // NOLINTEND(google-explicit-constructor)

  static Json Array(const std::vector<Json>& items);
  static Json Object(const Members& members);

  const std::string& text() const { return text_; }

 private:
  std::string text_ = "null";
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_JSON_H_
