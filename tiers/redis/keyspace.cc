#include "tiers/redis/keyspace.h"

#include <random>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/process_lock.h"
#include "base/status.h"

namespace embertier::redis {
namespace {

// The smallest number whose decimal digits hash to `slot`.
uint32_t TagOf(int slot) {
  // The table takes a while to make, and a child forked meanwhile would wait for it forever.
  const ProcessLock lock;
  static const auto* const tags = [] {
    auto* found = new std::vector<uint32_t>(kSlots, UINT32_MAX);
    for (uint32_t tag = 0, left = kSlots; left > 0; ++tag) {
      uint32_t& entry = (*found)[SlotOf(std::to_string(tag))];
      if (entry != UINT32_MAX) continue;
      entry = tag;
      --left;
    }
    return found;
  }();
  return (*tags)[slot];
}

}  // namespace

// CRC-16/XMODEM, a byte at a time.
int SlotOf(std::string_view text) {
  uint32_t crc = 0;
  for (const char c : text) {
    uint32_t top = (crc >> 8 ^ static_cast<uint8_t>(c)) & 0xff;
    top ^= top >> 4;
    crc = (crc << 8 ^ top << 12 ^ top << 5 ^ top) & 0xffff;
  }
  return static_cast<int>(crc % kSlots);
}

std::string UniqueId() {
  std::random_device random;
  return absl::StrCat(absl::Hex(uint64_t{random()} << 32 | random(), absl::kZeroPad16));
}

Keyspace::Keyspace(std::string_view table, int rank) : prefix_("embertier:") {
  for (const char c : table) {
    if (absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.') {
      prefix_ += c;
    } else {
      absl::StrAppend(&prefix_, "%", absl::Hex(static_cast<uint8_t>(c), absl::kZeroPad2));
    }
  }
  absl::StrAppend(&prefix_, ":", rank, ":");
}

// Even steps give each node its share; the offset keeps tables out of each other's slots.
int Keyspace::BucketSlot(uint32_t bucket, uint32_t buckets) const {
  return static_cast<int>((SlotOf(prefix_) + bucket * kSlots / buckets) % kSlots);
}

std::string Keyspace::KeyIn(int slot, std::string_view name) const {
  return absl::StrCat(prefix_, "{", TagOf(slot), "}:", Absl(name));
}

}  // namespace embertier::redis
