#include "engine/scans.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/pages.h"
#include "base/status.h"

namespace embertier {
namespace {

class CachedScan : public RowScan {
 public:
  CachedScan(CacheStack& caches, std::vector<Key> keys, size_t row_bytes)
      : caches_(caches), keys_(std::move(keys)), row_bytes_(row_bytes) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
    size_t count = 0;
    while (count == 0 && next_ < keys_.size()) {
      std::vector<uint8_t> found(std::min(keys.size(), keys_.size() - next_));
      std::copy_n(&keys_[next_], found.size(), keys.begin());
      RETURN_IF_ERROR(caches_.Peek(keys.first(found.size()), rows, found.data()));
      if (std::ranges::count(found, kDamagedRow) != 0) {
        return absl::DataLossError("a stored row is damaged; `embertier verify CONFIG` names it");
      }
      count = KeepRows(keys.first(found.size()), rows, row_bytes_,
                       [&](size_t i) { return found[i] != 0; });
      next_ += found.size();
    }
    return count;
  }

  std::span<const Key> keys() const { return keys_; }

 private:
  CacheStack& caches_;
  std::vector<Key> keys_;
  size_t row_bytes_;
  size_t next_ = 0;
};

class UnflushedScan : public RowScan {
 public:
  // `unwritten` is sorted.
  UnflushedScan(std::unique_ptr<RowScan> stored, CacheStack& caches, std::vector<Key> unwritten,
                size_t row_bytes)
      : stored_(std::move(stored)),
        newer_(caches, std::move(unwritten), row_bytes),
        row_bytes_(row_bytes) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
    while (stored_) {
      ASSIGN_OR_RETURN(const size_t count, stored_->Next(keys, rows));
      if (count == 0) stored_.reset();
      const size_t current = KeepRows(keys.first(count), rows, row_bytes_, [&](size_t i) {
        return !std::ranges::binary_search(newer_.keys(), keys[i]);
      });
      if (current > 0) return current;
    }
    return newer_.Next(keys, rows);
  }

 private:
  std::unique_ptr<RowScan> stored_;
  CachedScan newer_;
  size_t row_bytes_;
};

}  // namespace

absl::Status VisitRows(
    RowScan& scan, size_t row_bytes,
    absl::FunctionRef<absl::Status(std::span<Key> keys, std::byte* rows)> visit) {
  constexpr size_t kBatchBytes = size_t{512} << 10;  // Still in the processor's cache for `visit`.
  std::vector<Key> keys(std::max<size_t>(1, kBatchBytes / row_bytes));
  ASSIGN_OR_RETURN(const Pages rows, Pages::Map(keys.size() * row_bytes));
  while (true) {
    ASSIGN_OR_RETURN(const size_t count, scan.Next(keys, rows.data()));
    if (count == 0) return absl::OkStatus();
    RETURN_IF_ERROR(visit(std::span(keys).first(count), rows.data()));
  }
}

size_t KeepRows(std::span<Key> keys, std::byte* rows, size_t row_bytes,
                absl::FunctionRef<bool(size_t)> keep) {
  size_t kept = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!keep(i)) continue;
    if (kept != i) std::memcpy(rows + kept * row_bytes, rows + i * row_bytes, row_bytes);
    keys[kept++] = keys[i];
  }
  return kept;
}

std::unique_ptr<RowScan> ScanCached(CacheStack& caches, std::vector<Key> keys, size_t row_bytes) {
  return std::make_unique<CachedScan>(caches, std::move(keys), row_bytes);
}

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
