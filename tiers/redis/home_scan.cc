#include "tiers/redis/home_scan.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"

namespace embertier::redis {
namespace {

constexpr size_t kPageBytes = size_t{1} << 20;
constexpr int kMostRestarts = 8;

}  // namespace

absl::StatusOr<size_t> HomeScan::Next(std::span<Key> keys, std::byte* rows, TableId* tables) {
  if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
  size_t count = 0;
  while (count < keys.size()) {
    if (next_ + 1 >= page_.size()) {
      // Rows already taken go out first, so that an error loses none.
      if (count != 0 || bucket_ == identity_.buckets) break;
      RETURN_IF_ERROR(Advance());
      continue;
    }
    const std::string& field = page_[next_];
    const std::string& row = page_[next_ + 1];
    if (field.size() == sizeof(Key)) {
      const Key key = KeyOfField(field);
      if (row.size() != identity_.row_bytes) {
        return WrongRowSize(key, row.size(), identity_.row_bytes);
      }
      if (seen_.insert(key).second) {
        std::memcpy(rows + count * row_bytes_, row.data(), row_bytes_);
        keys[count++] = key;
      }
    } else if (field != kWritesField) {
      ++walk_.strangers;
    }
    next_ += 2;
  }
  return count;
}

absl::Status HomeScan::Advance() {
  if (walk_.pages == 0 || walk_.cursor != "0") return FetchPage();
  if (!Whole()) {
    ended_before_ = true;
    return StartAgain();
  }
  ++bucket_;
  seen_.clear();
  restarts_ = 0;
  ended_before_ = false;
  walk_ = {};
  return {};
}

absl::Status HomeScan::FetchPage() {
  const size_t page_rows = std::clamp<size_t>(kPageBytes / (identity_.row_bytes + 1), 1, 4096);
  QueryCommands commands;
  commands.watched = true;
  commands.Add(bucket_, {"HLEN"});
  commands.Add(bucket_, {"HSCAN", walk_.cursor, "COUNT", std::to_string(page_rows)});
  commands.Add(bucket_, {"HLEN"});
  RETURN_IF_ERROR(buckets_.Run(commands));

  const auto sample = [&](size_t request) {
    return Sample{NumberIn<size_t>(commands.reply(request)[0]) - 1, commands.parts[request].writes};
  };
  const std::pair source(commands.requests[1].node, commands.requests[1].server);
  if (walk_.pages == 0) walk_ = {.source = source, .first = sample(0)};
  if (source.second == 0 || source != walk_.source) return StartAgain();

  // The set does not survive an exception while it grows, and Next must not lose rows to one.
  if (const size_t keys = seen_.size() + commands.reply(1).size() / 2;
      keys > seen_.capacity() / 4 * 3) {
    seen_ = KeySet(seen_.begin(), seen_.end(), keys / 3 * 4 + 16);
  }
  walk_.cursor = commands.reply(1)[0];
  walk_.last = sample(2);
  ++walk_.pages;
  page_ = std::move(commands.reply(1));
  next_ = 1;
  return {};
}

absl::Status HomeScan::StartAgain() {
  walk_ = {};
  if (++restarts_ <= kMostRestarts) return {};
  restarts_ = 0;
  return absl::UnavailableError(
      "a scan keeps meeting different servers at one address; use one that leads to one server");
}

bool HomeScan::Whole() const {
  if (walk_.pages == 1) return true;
  const size_t met = seen_.size() + walk_.strangers;
  // If keys only came, or only went, the longer of the two counts all that a walk can meet.
  if (!ended_before_) return met == std::max(walk_.first.rows, walk_.last.rows);
  // The length proves nothing of a hash that keeps changing, but one failover spoils one walk.
  return walk_.first != walk_.last || met >= walk_.last.rows;
}

}  // namespace embertier::redis
