// Erases that RocksDB could not take, because it refuses every write once the disk is full. They
// wait here, and hide their rows, until it can.
#ifndef EMBERTIER_TIERS_SSD_PENDING_ERASES_H_
#define EMBERTIER_TIERS_SSD_PENDING_ERASES_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_set>
#include <vector>

#include "tiers/store.h"

namespace embertier::ssd {

// Safe to call from many threads.
class PendingErases {
 public:
  bool any() const { return any_.load(); }
  bool all() const { return all_.load(); }
  std::vector<Key> keys() const;

  void Add(std::span<const Key> keys);
  void AddAll();
  void Forget();

  // A flag for each key.
  std::vector<uint8_t> Hidden(std::span<const Key> keys) const;
  // `rows` without the keys that wait now. Neither looks at `all`.
  std::unique_ptr<RowScan> Filter(std::unique_ptr<RowScan> rows, size_t row_bytes) const;

 private:
  std::atomic<bool> any_{false};
  std::atomic<bool> all_{false};
  mutable std::mutex mutex_;
  std::unordered_set<Key> keys_;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_PENDING_ERASES_H_
