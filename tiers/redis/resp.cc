#include "tiers/redis/resp.h"

#include <algorithm>

#include "base/status.h"
#include "tiers/redis/errors.h"

namespace embertier::redis {
namespace {

// Bounds on what a peer can make us hold. No reply to our commands comes near them.
constexpr size_t kLongestLine = size_t{1} << 16;
constexpr int64_t kLongestText = int64_t{1} << 30;
constexpr int64_t kMostValues = int64_t{1} << 24;

absl::Status NotRedis() {
  return absl::UnavailableError("the peer does not speak the Redis protocol; check the port");
}

}  // namespace

void Buffer::MakeRoom(size_t size) {
  if (begin_ != 0) std::copy(storage_.begin() + begin_, storage_.begin() + end_, storage_.begin());
  end_ -= begin_;
  begin_ = 0;
  if (storage_.size() - end_ < size) storage_.resize(2 * end_ + size);
}

void Buffer::Trim() {
  if (end_ == 0 && storage_.size() > (size_t{1} << 20)) storage_ = std::vector<char>();
}

void Buffer::AddHeader(char type, size_t number) {
  char* const start = Room(24).data();
  *start = type;
  char* const end = std::to_chars(start + 1, start + 21, number).ptr;
  end[0] = '\r';
  end[1] = '\n';
  Extend(end + 2 - start);
}

void Buffer::AddWord(std::string_view word) {
  AddHeader('$', word.size());
  char* const end = std::copy(word.begin(), word.end(), Room(word.size() + 2).data());
  end[0] = '\r';
  end[1] = '\n';
  Extend(word.size() + 2);
}

void Buffer::AddCommand(const Words& words) {
  AddCount(words.size());
  for (const std::string& word : words) AddWord(word);
}

absl::StatusOr<bool> Reply::Parse(std::string_view bytes) {
  start_ = bytes.data();
  while (missing_ > 0) {
    if (position_ == bytes.size()) return false;
    const char mark = bytes[position_];
    if (mark != '$' && mark != '*' && mark != ':' && mark != '+' && mark != '-') return NotRedis();
    size_t end = position_ + 1;
    while (end < bytes.size() && bytes[end] != '\r') ++end;
    if (end - position_ > kLongestLine) return NotRedis();
    size_t next = end + 2;
    if (next > bytes.size()) return false;

    Value value{mark == '-' ? Type::kError : Type::kText, 0, position_ + 1, end - position_ - 1};
    if (mark != '+' && mark != '-') {
      value.number = NumberIn(bytes.substr(value.offset, value.size), INT64_MIN);
      if (value.number == INT64_MIN) return NotRedis();
      if (mark == ':') {
        value.type = Type::kInteger;
      } else if (value.number < 0) {
        value = {Type::kNil, 0, 0, 0};
      } else if (mark == '*') {
        if (value.number > kMostValues - missing_) return NotRedis();
        value = {Type::kArray, value.number, 0, 0};
        missing_ += value.number;
      } else {
        if (value.number > kLongestText) return NotRedis();
        value = {Type::kText, 0, next, static_cast<size_t>(value.number)};
        next += value.size + 2;
        if (next > bytes.size()) return false;
      }
    }
    if (bytes[next - 2] != '\r' || bytes[next - 1] != '\n') return NotRedis();
    values_.push_back(value);
    position_ = next;
    --missing_;
  }
  return true;
}

void Reply::Reset() {
  position_ = 0;
  missing_ = 1;
  values_.clear();
}

size_t Reply::After(size_t i) const {
  for (int64_t left = 1; left > 0; --left, ++i) {
    if (type(i) == Type::kArray) left += number(i);
  }
  return i;
}

void Reply::Flatten(Words& words) const {
  for (size_t i = 0; i < size(); ++i) {
    if (type(i) != Type::kArray) words.emplace_back(text(i));
  }
}

absl::Status Reply::ToStatus() const {
  return type(0) == Type::kError ? StatusOfError(text(0)) : absl::OkStatus();
}

std::string InfoField(std::string_view info, std::string_view field) {
  const size_t line = info.find(absl::StrCat("\n", Absl(field), ":"));
  if (line == std::string_view::npos) return "";
  info.remove_prefix(line + field.size() + 2);
  return std::string(info.substr(0, info.find('\r')));
}

absl::Status UnexpectedReply(std::string_view command) {
  return absl::InternalError(absl::StrCat("unexpected reply to ", Absl(command)));
}

}  // namespace embertier::redis
