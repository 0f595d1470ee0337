#include "engine/unflushed_scan.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"
#include "tiers/scans.h"

namespace embertier {
namespace {

using SortedKeys = std::vector<std::pair<TableId, Key>>;

class UnflushedScan : public RowScan {
 public:
  UnflushedScan(std::unique_ptr<RowScan> stored, CacheStack& caches, SortedKeys unwritten,
                size_t row_bytes)
      : stored_(std::move(stored)), unwritten_(std::move(unwritten)), row_bytes_(row_bytes) {
    KeyList keys;
    keys.reserve(unwritten_.size());
    for (const auto& [table, key] : unwritten_) keys.push_back(key, table);
    newer_ = ScanListed(std::move(keys), row_bytes, std::bind_front(&CacheStack::Peek, &caches));
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    tables_.resize(keys.size());
    if (tables == nullptr) tables = tables_.data();
    while (stored_) {
      ASSIGN_OR_RETURN(const size_t count, stored_->Next(keys, rows, tables));
      if (count == 0) stored_.reset();
      ScannedRows current{keys.first(count), tables, rows, row_bytes_};
      current.Keep([&](size_t i) {
        return !std::ranges::binary_search(unwritten_, std::pair(tables[i], keys[i]));
      });
      if (current.size() > 0) return current.size();
    }
    return newer_->Next(keys, rows, tables);
  }

 private:
  std::unique_ptr<RowScan> stored_;
  SortedKeys unwritten_;
  std::unique_ptr<RowScan> newer_;
  size_t row_bytes_;
  std::vector<TableId> tables_;  // For a caller that does not want them.
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowScan>> ScanUnflushed(CacheStack& caches, Stores& stores,
                                                       const TableGroup& tables) {
  KeyList listed;
  RETURN_IF_ERROR(caches.ListUnwritten(listed));
  SortedKeys unwritten;
  for (size_t i = 0; i < listed.size(); ++i) {
    if (std::ranges::binary_search(tables.numbers, listed.tables[i]))
      unwritten.emplace_back(listed.tables[i], listed.keys[i]);
  }
  listed = {};
  std::ranges::sort(unwritten);
  unwritten.erase(std::unique(unwritten.begin(), unwritten.end()), unwritten.end());
  // Only now, so that the home has each row that went down before it could be listed.
  ASSIGN_OR_RETURN(std::unique_ptr<RowScan> stored, stores.Scan(tables.numbers));
  return std::make_unique<UnflushedScan>(std::move(stored), caches, std::move(unwritten),
                                         tables.row_bytes);
}

}  // namespace embertier
