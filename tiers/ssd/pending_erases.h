// Erases that RocksDB could not take, because it refuses every write once the disk is full. They
// wait here, and hide their rows, until it can.
#ifndef EMBERTIER_TIERS_SSD_PENDING_ERASES_H_
#define EMBERTIER_TIERS_SSD_PENDING_ERASES_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "tiers/store.h"

namespace embertier::ssd {

// Safe to call from many threads.
class PendingErases {
 public:
  bool any() const { return any_.load(); }
  bool all() const { return all_.load(); }
  KeyList keys() const;
  std::vector<TableId> tables() const;  // Sorted.

  void Add(KeySpan keys);
  void AddTables(std::span<const TableId> tables);
  void AddAll();
  void Forget();

  // A flag for each key.
  std::vector<uint8_t> Hidden(KeySpan keys) const;
  // `rows` without the keys that wait now. Neither looks at `all`, nor this one at `tables`.
  std::unique_ptr<RowScan> Filter(std::unique_ptr<RowScan> rows, size_t row_bytes) const;

 private:
  class FilteredScan;
  using KeySet = absl::flat_hash_set<std::pair<Key, TableId>>;

  std::atomic<bool> any_{false};
  std::atomic<bool> all_{false};
  mutable std::mutex mutex_;
  KeySet keys_;
  std::set<TableId> tables_;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_PENDING_ERASES_H_
