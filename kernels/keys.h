// Keys together with their tables, as the tiers take them. Every 64-bit key is legal in every
// table, so a table's number cannot be folded into its keys.
#ifndef EMBERTIER_KERNELS_KEYS_H_
#define EMBERTIER_KERNELS_KEYS_H_

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embertier/types.h"

namespace embertier {

// A cache numbers tables as the config does, and a store by their lasting ids. A plain table is 0.
using TableId = uint16_t;

// The tables of one span have rows of one size: they are a size class.
struct KeySpan {
  KeySpan() = default;
  KeySpan(std::span<const Key> all_keys, const TableId* their_tables)
      : keys(all_keys), tables(their_tables) {}
  template <std::convertible_to<std::span<const Key>> Keys>
  KeySpan(const Keys& plain) : keys(plain) {}  // NOLINT(google-explicit-constructor)

  size_t size() const { return keys.size(); }
  bool empty() const { return keys.empty(); }
  Key operator[](size_t at) const { return keys[at]; }
  TableId table(size_t at) const { return tables != nullptr ? tables[at] : 0; }
  KeySpan subspan(size_t from, size_t count = std::dynamic_extent) const {
    return {keys.subspan(from, count), tables != nullptr ? tables + from : nullptr};
  }
  KeySpan first(size_t count) const { return subspan(0, count); }

  // Calls each(table, its keys, the position of the first) for each stretch of one table.
  template <typename Each>
  void ForRuns(Each each) const {
    for (size_t begin = 0, end = 0; begin < size(); begin = end) {
      end = tables != nullptr ? begin + 1 : size();
      while (end < size() && tables[end] == tables[begin]) ++end;
      each(table(begin), keys.subspan(begin, end - begin), begin);
    }
  }

  std::span<const Key> keys;
  const TableId* tables = nullptr;  // One for each key. Null if all are of table 0.
};

struct KeyList {
  KeyList() = default;
  explicit KeyList(KeySpan from) { append(from); }

  operator KeySpan() const { return span(); }  // NOLINT(google-explicit-constructor)
  KeySpan span() const { return {keys, tables.data()}; }
  size_t size() const { return keys.size(); }
  bool empty() const { return keys.empty(); }

  void push_back(Key key, TableId table) {
    keys.push_back(key);
    tables.push_back(table);
  }
  void append(std::span<const Key> more, TableId table) {
    keys.insert(keys.end(), more.begin(), more.end());
    tables.resize(keys.size(), table);
  }
  void append(KeySpan more) {
    more.ForRuns([this](TableId table, std::span<const Key> run, size_t) { append(run, table); });
  }
  void reserve(size_t count) {
    keys.reserve(count);
    tables.reserve(count);
  }
  void resize(size_t count) {
    keys.resize(count);
    tables.resize(count);
  }
  void clear() { resize(0); }

  std::vector<Key> keys;
  std::vector<TableId> tables;
};

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_KEYS_H_
