#include "tiers/redis/resp.h"

#include <hiredis.h>

#include <algorithm>
#include <new>

#include "base/guarded.h"
#include "base/status.h"
#include "tiers/redis/errors.h"

namespace embertier::redis {
namespace {

using Type = Reply::Type;

// Bounds on what a peer can make us hold, which hiredis lacks. No real reply comes near them.
constexpr size_t kLongestLine = size_t{1} << 16;
constexpr int64_t kLongestText = int64_t{1} << 30;
constexpr size_t kMostValues = size_t{1} << 24;
constexpr int kDeepestArray = 7;
// After each reply hiredis moves all that it has not read yet, so it gets a little at a time.
constexpr size_t kFeedBytes = size_t{16} << 10;

absl::Status NotRedis() {
  return absl::UnavailableError("the peer does not speak the Redis protocol; check the port");
}

}  // namespace

void AppendCommand(std::string& output, const Words& words, size_t more) {
  absl::StrAppend(&output, "*", words.size() + more, "\r\n");
  for (const auto& word : words) absl::StrAppend(&output, "$", word.size(), "\r\n", word, "\r\n");
}

void Reader::Start() {
  static constexpr auto add = [](const redisReadTask* task, auto... value) {
    return static_cast<Reader*>(task->privdata)->Add(value...);
  };
  static redisReplyObjectFunctions functions = {
      // hiredis skips the two bytes after a string unseen.
      .createString =
          [](auto* task, char* text, size_t size) {
            return add(task, task->type == REDIS_REPLY_ERROR ? Type::kError : Type::kText, 0,
                       std::string_view(text, size), text[size] == '\r' && text[size + 1] == '\n');
          },
      // The length is an int in 0.14, and a size_t in 1.x.
      .createArray =
          [](auto* task, auto size) {
            return add(task, Type::kArray, size, "", task->type == REDIS_REPLY_ARRAY);
          },
      .createInteger = [](auto* task, auto number) { return add(task, Type::kInteger, number); },
      .createNil = [](auto* task) { return add(task, Type::kNil, 0); }};
  hiredis_ = {redisReaderCreateWithFunctions(&functions), redisReaderFree};
  if (!hiredis_) throw std::bad_alloc();
  hiredis_->privdata = this;
  // Otherwise it remakes its buffer whenever that is empty, and 0.14 aborts if it cannot.
  hiredis_->maxbuf = 0;
}

void* Reader::Add(Type type, int64_t number, std::string_view text, bool legal) noexcept {
  if (type == Type::kArray) {
    announced_ += number;
    legal &= announced_ <= kMostValues && hiredis_->ridx <= kDeepestArray;
  }
  refused_ = !legal;
  const auto add = [&] {
    reply_.values_.push_back({type, number, reply_.texts_.size(), text.size()});
    reply_.texts_ += text;
  };
  return legal && Attempt(add) ? this : nullptr;
}

absl::StatusOr<bool> Reader::Next() {
  void* whole = nullptr;
  if (redisReaderGetReply(hiredis_.get(), &whole) != REDIS_OK) {
    if (hiredis_->err == REDIS_ERR_OOM && !refused_) throw std::bad_alloc();
    return NotRedis();
  }
  // 1.x also reads RESP3, and leaves out the values that we have no function for.
  if (whole != nullptr && reply_.size() != announced_) return NotRedis();
  if (whole != nullptr) return true;
  // What is left is part of a line, or the length of a string and part of that.
  const std::string_view left(hiredis_->buf + hiredis_->pos, hiredis_->len - hiredis_->pos);
  const std::string_view line = left.substr(0, left.find("\r\n"));
  if (line.size() > kLongestLine) return NotRedis();
  if (line != left && NumberIn(line) > kLongestText) return NotRedis();
  return false;
}

absl::Status Reader::Feed(std::string_view bytes, absl::FunctionRef<void(const Reply&)> take) {
  if (!hiredis_) Start();
  for (size_t fed = 0; fed < bytes.size(); fed += kFeedBytes) {
    const size_t size = std::min(kFeedBytes, bytes.size() - fed);
    if (redisReaderFeed(hiredis_.get(), &bytes[fed], size) != REDIS_OK) throw std::bad_alloc();
    while (hiredis_->pos < hiredis_->len) {
      ASSIGN_OR_RETURN(const bool whole, Next());
      if (!whole) break;
      take(reply_);
      reply_.values_.clear();
      reply_.texts_.clear();
      announced_ = 1;
    }
  }
  return {};
}

bool Reader::BetweenReplies() const { return !hiredis_ || hiredis_->ridx < 0; }

void Reader::Trim(size_t most) {
  if (!BetweenReplies() || reply_.texts_.capacity() <= most) return;
  hiredis_.reset();
  std::string().swap(reply_.texts_);
}

size_t Reply::After(size_t i) const {
  for (int64_t left = 1; left > 0; --left, ++i) {
    if (type(i) == Type::kArray) left += number(i);
  }
  return i;
}

Words Reply::Flatten() const {
  Words words;
  for (size_t i = 0; i < size(); ++i) {
    if (type(i) == Type::kArray) continue;
    words.push_back(type(i) == Type::kInteger ? std::to_string(number(i)) : std::string(text(i)));
  }
  if (words.empty()) words.emplace_back();
  return words;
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
