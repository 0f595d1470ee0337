#include "tiers/redis/row_batch.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "tiers/redis/keyspace.h"
#include "tiers/store.h"

namespace embertier::redis {
namespace {

static_assert(std::endian::native == std::endian::little, "fields and rows are stored as they are");

// The server is the limit, and spends less on a row in a long command. These stay short enough to
// keep its other clients waiting for about a millisecond.
constexpr size_t kKeysPerWrite = 1024;
constexpr size_t kKeysPerRead = 1024;
constexpr size_t kKeysPerErase = 128;
constexpr size_t kBytesPerCommand = size_t{512} << 10;

constexpr std::string_view kFieldHeader = "$8\r\n";
constexpr std::string_view kLineEnd = "\r\n";
constexpr size_t kFieldBytes = kFieldHeader.size() + sizeof(Key) + kLineEnd.size();

// A server that is out of memory refuses HINCRBY, but not in a script that has already written.
constexpr const char* kCountErase =
    "redis.call('HDEL', KEYS[1], '') return redis.call('HINCRBY', KEYS[1], ARGV[1], 1)";

size_t KeysPerCommand(size_t most, size_t row_bytes) {
  return std::clamp<size_t>(kBytesPerCommand / (row_bytes + 1), 1, most);
}

char* Put(char* to, const void* bytes, size_t size) {
  std::memcpy(to, bytes, size);
  return to + size;
}

char* Put(char* to, std::string_view text) { return Put(to, text.data(), text.size()); }

char* PutField(char* to, const Key& key) {
  return Put(Put(Put(to, kFieldHeader), &key, sizeof(key)), kLineEnd);
}

}  // namespace

Key KeyOfField(std::string_view field) {
  Key key = 0;
  std::memcpy(&key, field.data(), sizeof(key));
  return key;
}

absl::Status WrongRowSize(Key key, size_t size, size_t expected) {
  return absl::DataLossError(
      absl::StrCat("the row of key ", key, " has ", size, " bytes, not ", expected,
                   "; something else has written to this table, so erase or overwrite that key"));
}

KeyedBatch::KeyedBatch(std::span<const Key> keys, uint32_t buckets, size_t keys_per_command,
                       size_t trailers)
    : keys_(keys), keys_per_command_(keys_per_command), order_(keys.size()) {
  std::vector<size_t> next(buckets);
  for (const Key key : keys) ++next[BucketOf(key, buckets)];
  size_t start = 0;
  for (uint32_t bucket = 0; bucket < buckets; ++bucket) {
    const size_t count = std::exchange(next[bucket], start);
    if (count == 0) continue;
    parts.push_back({.bucket = bucket});
    requests.push_back({.commands = (count + keys_per_command - 1) / keys_per_command + trailers});
    starts_.push_back(start);
    start += count;
  }
  starts_.push_back(start);
  for (size_t i = 0; i < keys.size(); ++i) order_[next[BucketOf(keys[i], buckets)]++] = i;
}

std::span<const size_t> KeyedBatch::Chunk(size_t request, size_t command) const {
  const size_t end = starts_[request + 1];
  const size_t begin = std::min(end, starts_[request] + command * keys_per_command_);
  return std::span(order_).subspan(begin, std::min(keys_per_command_, end - begin));
}

void KeyedBatch::AddFields(std::span<const size_t> chunk, Buffer& output) const {
  char* to = output.Room(chunk.size() * kFieldBytes).data();
  for (const size_t i : chunk) to = PutField(to, keys_[i]);
  output.Extend(chunk.size() * kFieldBytes);
}

ReadBatch::ReadBatch(std::span<const Key> keys, uint32_t buckets, size_t stored_bytes,
                     size_t row_bytes, std::byte* rows, uint8_t* found)
    : KeyedBatch(keys, buckets, KeysPerCommand(kKeysPerRead, stored_bytes), 0),
      stored_bytes_(stored_bytes),
      row_bytes_(row_bytes),
      rows_(rows),
      found_(found) {}

void ReadBatch::Encode(size_t request, size_t command, Buffer& output) {
  const std::span<const size_t> chunk = Chunk(request, command);
  output.AddCount(3 + chunk.size());
  output.AddWord("HMGET");
  output.AddWord(parts[request].hash);
  output.AddWord(kWritesField);
  AddFields(chunk, output);
}

absl::Status ReadBatch::Decode(size_t request, size_t command, const Reply& reply) {
  const std::span<const size_t> chunk = Chunk(request, command);
  if (reply.size() != 2 + chunk.size()) return UnexpectedReply("HMGET");
  Part& part = parts[request];
  const int64_t writes = NumberIn(reply.text(1));
  part.writes = command == 0 ? writes : std::min(part.writes, writes);
  size_t value = 2;
  for (const size_t i : chunk) {
    found_[i] = reply.type(value) != Reply::Type::kNil;
    const std::string_view row = reply.text(value++);
    if (found_[i] == 0) continue;
    if (row.size() == stored_bytes_) {
      std::memcpy(rows_ + i * row_bytes_, row.data(), row_bytes_);
    } else {
      found_[i] = 0;
      part.damaged = true;
      wrong_sizes_[i] = row.size();
    }
  }
  return {};
}

absl::Status ReadBatch::MarkDamage() {
  absl::Status status;
  for (const auto& [i, size] : wrong_sizes_) {
    if (found_[i] != 0) continue;  // A later run found it whole.
    found_[i] = kDamagedRow;
    if (status.ok()) status = WrongRowSize(keys_[i], size, stored_bytes_);
  }
  return status;
}

WriteBatch::WriteBatch(std::span<const Key> keys, uint32_t buckets, size_t row_bytes,
                       const std::byte* rows)
    : KeyedBatch(keys, buckets, KeysPerCommand(kKeysPerWrite, row_bytes), 1),
      row_bytes_(row_bytes),
      rows_(rows),
      row_header_(absl::StrCat("$", row_bytes, "\r\n")) {
  watched = true;
}

void WriteBatch::Encode(size_t request, size_t command, Buffer& output) {
  const std::span<const size_t> chunk = Chunk(request, command);
  if (chunk.empty()) return output.AddCommand({"HINCRBY", parts[request].hash, kWritesField, "1"});
  output.AddCount(2 + 2 * chunk.size());
  output.AddWord("HSET");
  output.AddWord(parts[request].hash);
  const size_t size =
      chunk.size() * (kFieldBytes + row_header_.size() + row_bytes_ + kLineEnd.size());
  char* to = output.Room(size).data();
  for (const size_t i : chunk) {
    to = Put(PutField(to, keys_[i]), row_header_);
    to = Put(Put(to, rows_ + i * row_bytes_, row_bytes_), kLineEnd);
  }
  output.Extend(size);
}

absl::Status WriteBatch::Decode(size_t request, size_t command, const Reply& reply) {
  if (reply.type(0) != Reply::Type::kInteger) return UnexpectedReply("HSET");
  if (Chunk(request, command).empty()) {
    parts[request].writes = reply.number(0);
  } else {
    parts[request].added += reply.number(0);
  }
  return {};
}

EraseBatch::EraseBatch(std::span<const Key> keys, uint32_t buckets)
    : KeyedBatch(keys, buckets, kKeysPerErase, 1) {
  watched = true;
}

void EraseBatch::Encode(size_t request, size_t command, Buffer& output) {
  const std::span<const size_t> chunk = Chunk(request, command);
  if (chunk.empty()) {
    return output.AddCommand({"EVAL", kCountErase, "1", parts[request].hash, kWritesField});
  }
  output.AddCount(2 + chunk.size());
  output.AddWord("HDEL");
  output.AddWord(parts[request].hash);
  AddFields(chunk, output);
}

absl::Status EraseBatch::Decode(size_t request, size_t command, const Reply& reply) {
  if (reply.type(0) != Reply::Type::kInteger) return UnexpectedReply("HDEL");
  if (Chunk(request, command).empty()) {
    parts[request].writes = reply.number(0);
  } else {
    parts[request].added -= reply.number(0);
  }
  return {};
}

void QueryBatch::Add(uint32_t bucket, Words command) {
  parts.push_back({.bucket = bucket});
  requests.push_back({.commands = 2});
  command.emplace(command.begin() + 1);
  commands_.push_back(std::move(command));
  replies_.emplace_back();
}

void QueryBatch::Encode(size_t request, size_t command, Buffer& output) {
  if (command == 1) return output.AddCommand({"HGET", parts[request].hash, kWritesField});
  commands_[request][1] = parts[request].hash;
  output.AddCommand(commands_[request]);
}

absl::Status QueryBatch::Decode(size_t request, size_t command, const Reply& reply) {
  if (command == 1) {
    parts[request].writes = NumberIn(reply.text(0));
  } else {
    replies_[request].clear();
    reply.Flatten(replies_[request]);
    if (replies_[request].empty()) replies_[request].emplace_back();
  }
  return {};
}

}  // namespace embertier::redis
