// Redis's wire format (RESP2), written and read in place, with no allocation for each value.
#ifndef EMBERTIER_TIERS_REDIS_RESP_H_
#define EMBERTIER_TIERS_REDIS_RESP_H_

#include <charconv>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace embertier::redis {

using Words = std::vector<std::string>;

// A queue of bytes.
class Buffer {
 public:
  std::string_view bytes() const { return {storage_.data() + begin_, end_ - begin_}; }
  void Consume(size_t size) {
    begin_ += size;
    if (begin_ == end_) begin_ = end_ = 0;
  }

  // Room for at least `size` more bytes, of which Extend keeps the first ones.
  std::span<char> Room(size_t size) {
    if (storage_.size() - end_ < size) MakeRoom(size);
    return std::span(storage_).subspan(end_);
  }
  void Extend(size_t size) { end_ += size; }

  // Frees the storage if it is empty and a large value has grown it.
  void Trim();

  // A command is its number of words, then the words.
  void AddCount(size_t words) { AddHeader('*', words); }
  void AddWord(std::string_view word);
  void AddCommand(const Words& words);

 private:
  void MakeRoom(size_t size);
  void AddHeader(char type, size_t number);

  std::vector<char> storage_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

// One reply: its values in order, each array followed by its elements.
class Reply {
 public:
  enum class Type : uint8_t { kText, kError, kInteger, kNil, kArray };

  // Goes on from where the last call stopped; `bytes` starts with the reply, and may have moved.
  // True once the reply is whole. It is then valid as long as `bytes` is.
  absl::StatusOr<bool> Parse(std::string_view bytes);
  void Reset();

  size_t wire_size() const { return position_; }
  size_t size() const { return values_.size(); }
  Type type(size_t i) const { return values_[i].type; }
  // An integer, or the length of an array.
  int64_t number(size_t i) const { return values_[i].number; }
  // Empty for nil and for an array.
  std::string_view text(size_t i) const { return {start_ + values_[i].offset, values_[i].size}; }
  // The index after value `i` and all that it holds.
  size_t After(size_t i) const;

  // Appends the text of all values but arrays.
  void Flatten(Words& words) const;
  // What an error reply means; OK for any other.
  absl::Status ToStatus() const;

 private:
  struct Value {
    Type type;
    int64_t number;
    size_t offset;
    size_t size;
  };

  const char* start_ = nullptr;
  size_t position_ = 0;
  int64_t missing_ = 1;
  std::vector<Value> values_;
};

// `text` as a number, or `otherwise`.
template <typename Number = int64_t>
Number NumberIn(std::string_view text, Number otherwise = 0) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? number : otherwise;
}

// One field of INFO's text; empty if there is none.
std::string InfoField(std::string_view info, std::string_view field);

absl::Status UnexpectedReply(std::string_view command);

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_RESP_H_
