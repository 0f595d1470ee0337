#include "engine/unflushed_scan.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"
#include "tiers/scans.h"

namespace embertier {
namespace {

class UnflushedScan : public RowScan {
 public:
  // `unwritten` is sorted.
  UnflushedScan(std::unique_ptr<RowScan> stored, CacheStack& caches, std::vector<Key> unwritten,
                size_t row_bytes)
      : stored_(std::move(stored)),
        unwritten_(std::move(unwritten)),
        newer_(ScanListed(
            KeyList(unwritten_), row_bytes,
            [&caches](KeySpan k, std::byte* r, uint8_t* f) { return caches.Peek(k.keys, r, f); })),
        row_bytes_(row_bytes) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId*) override {
    while (stored_) {
      ASSIGN_OR_RETURN(const size_t count, stored_->Next(keys, rows));
      if (count == 0) stored_.reset();
      ScannedRows some{keys.first(count), nullptr, rows, row_bytes_};
      some.Keep([&](size_t i) { return !std::ranges::binary_search(unwritten_, keys[i]); });
      if (some.size() > 0) return some.size();
    }
    return newer_->Next(keys, rows);
  }

 private:
  std::unique_ptr<RowScan> stored_;
  std::vector<Key> unwritten_;
  std::unique_ptr<RowScan> newer_;
  size_t row_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowScan>> ScanUnflushed(CacheStack& caches, Home& home,
                                                       size_t row_bytes) {
  std::vector<Key> unwritten;
  RETURN_IF_ERROR(caches.ListUnwritten(unwritten));
  std::ranges::sort(unwritten);
  unwritten.erase(std::unique(unwritten.begin(), unwritten.end()), unwritten.end());
  // Only now, so that the home has each row that went down before it could be listed.
  ASSIGN_OR_RETURN(std::unique_ptr<RowScan> stored, home.Scan());
  return std::make_unique<UnflushedScan>(std::move(stored), caches, std::move(unwritten),
                                         row_bytes);
}

}  // namespace embertier
