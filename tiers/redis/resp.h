// Redis's wire format (RESP2). hiredis reads it, with no allocation for each value.
#ifndef EMBERTIER_TIERS_REDIS_RESP_H_
#define EMBERTIER_TIERS_REDIS_RESP_H_

#include <charconv>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct redisReader;

namespace embertier::redis {

using Words = std::vector<std::string>;

// The caller appends the last `more` words itself. hiredis's encoder would allocate each command.
void AppendCommand(std::string& output, const Words& words, size_t more = 0);

// One reply: its values in order, each array followed by its elements.
class Reply {
 public:
  enum class Type : uint8_t { kText, kError, kInteger, kNil, kArray };

  size_t size() const { return values_.size(); }
  Type type(size_t i) const { return values_[i].type; }
  // An integer, or the length of an array.
  int64_t number(size_t i) const { return values_[i].number; }
  // Empty for an integer, nil and an array.
  std::string_view text(size_t i) const { return {&texts_[values_[i].offset], values_[i].size}; }
  // The index after value `i` and all that it holds.
  size_t After(size_t i) const;

  // All values but arrays, as text; one empty word if there are none.
  Words Flatten() const;
  // What an error reply means; OK for any other.
  absl::Status ToStatus() const;

 private:
  friend class Reader;

  struct Value {
    Type type;
    int64_t number;
    size_t offset;
    size_t size;
  };

  std::vector<Value> values_;
  std::string texts_;
};

// Turns what a server sends into replies. After an error or an exception it is of no more use.
class Reader {
 public:
  // Passes on each reply that `bytes` completes.
  absl::Status Feed(std::string_view bytes, absl::FunctionRef<void(const Reply&)> take);
  bool BetweenReplies() const;
  // Between replies, frees the storage if one has grown it above `most` bytes.
  void Trim(size_t most);

 private:
  void Start();
  // True once a reply is whole.
  absl::StatusOr<bool> Next();
  // What hiredis calls for each value. Null stops it.
  void* Add(Reply::Type type, int64_t number, std::string_view text = {},
            bool legal = true) noexcept;

  std::unique_ptr<redisReader, void (*)(redisReader*)> hiredis_{nullptr, nullptr};
  Reply reply_;
  size_t announced_ = 1;  // Values in the reply, by the lengths of its arrays so far.
  bool refused_ = false;
};

// `text` as a number, or 0. Unlike absl::SimpleAtoi, it takes no space or plus sign.
template <typename Number = int64_t>
Number NumberIn(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? number : 0;
}

// One field of INFO's text; empty if there is none.
std::string InfoField(std::string_view info, std::string_view field);

absl::Status UnexpectedReply(std::string_view command);

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_RESP_H_
