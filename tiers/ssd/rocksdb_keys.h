// How RocksDB stores and orders keys.
#ifndef EMBERTIER_TIERS_SSD_ROCKSDB_KEYS_H_
#define EMBERTIER_TIERS_SSD_ROCKSDB_KEYS_H_

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/keys.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {

// A table above an unsigned key. It is stored big-endian, so this is RocksDB's order.
using FullKey = __uint128_t;

inline FullKey FullKeyOf(Key key, TableId table) {
  return FullKey{table} << 64 | static_cast<uint64_t>(key);
}
inline Key KeyOf(FullKey full) { return static_cast<Key>(full); }
inline TableId TableOf(FullKey full) { return static_cast<TableId>(full >> 64); }

// A plain table's keys are stored without their table.
constexpr size_t StoredKeyBytes(bool collection) {
  return sizeof(Key) + (collection ? sizeof(TableId) : 0);
}

class StoredKey {
 public:
  StoredKey() = default;
  StoredKey(FullKey full, size_t size) : size_(size) {
    bytes_[0] = static_cast<char>(full >> 72);
    bytes_[1] = static_cast<char>(full >> 64);
    Store64(&bytes_[sizeof(TableId)], __builtin_bswap64(static_cast<uint64_t>(full)));
  }

  // `bytes` has either size of StoredKeyBytes.
  static FullKey Parse(std::string_view bytes) {
    FullKey table = 0;
    for (const char byte : bytes.substr(0, bytes.size() - sizeof(Key))) {
      table = table << 8 | static_cast<uint8_t>(byte);
    }
    return table << 64 | __builtin_bswap64(Load64(&bytes[bytes.size() - sizeof(Key)]));
  }

  std::string_view bytes() const { return {&bytes_[kMost - size_], size_}; }
  // The least string that comes after it.
  std::string_view successor() const { return {&bytes_[kMost - size_], size_ + 1U}; }

 private:
  static constexpr size_t kMost = StoredKeyBytes(/*collection=*/true);

  std::array<char, kMost + 1> bytes_ = {};
  uint8_t size_ = 0;
};

// Both ends belong to it.
struct KeyRange {
  static KeyRange OfTables(TableId from, TableId to) {
    return {FullKeyOf(0, from), FullKeyOf(-1, to)};
  }

  FullKey first = 0;
  FullKey last = 0;
};

// The keys of some tables that a scan has yet to reach.
class KeyRanges {
 public:
  // `tables` are sorted.
  explicit KeyRanges(std::span<const TableId> tables) {
    for (size_t end = tables.size(), begin = 0; end != 0; end = begin) {
      begin = end - 1;
      while (begin != 0 && tables[begin - 1] + 1 == tables[begin]) --begin;
      ranges_.push_back(KeyRange::OfTables(tables[begin], tables[end - 1]));
    }
  }

  bool empty() const { return ranges_.empty(); }
  const KeyRange& front() const { return ranges_.back(); }
  // `reached` is in the first range.
  void DropThrough(FullKey reached) {
    if (reached == front().last) {
      ranges_.pop_back();
    } else {
      ranges_.back().first = reached + 1;
    }
  }

 private:
  std::vector<KeyRange> ranges_;  // The first is last.
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ROCKSDB_KEYS_H_
