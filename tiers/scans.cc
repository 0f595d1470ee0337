#include "tiers/scans.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/pages.h"
#include "base/status.h"

namespace embertier {
namespace {

class ListedScan final : public RowScan {
 public:
  ListedScan(std::vector<Key> keys, size_t row_bytes, ReadRowsFunction read)
      : keys_(std::move(keys)), row_bytes_(row_bytes), read_(std::move(read)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
    size_t count = 0;
    while (count == 0 && next_ < keys_.size() && !keys.empty()) {
      const std::span<Key> wanted = keys.first(std::min(keys.size(), keys_.size() - next_));
      std::copy_n(&keys_[next_], wanted.size(), wanted.begin());
      std::vector<uint8_t> found(wanted.size());
      RETURN_IF_ERROR(read_(wanted, rows, found.data()));
      if (std::ranges::count(found, kDamagedRow) != 0) {
        return absl::DataLossError("a stored row is damaged; `embertier verify CONFIG` names it");
      }
      count = KeepRows(wanted, rows, row_bytes_, [&](size_t i) { return found[i] != 0; });
      next_ += wanted.size();
    }
    return count;
  }

 private:
  std::vector<Key> keys_;
  size_t row_bytes_;
  ReadRowsFunction read_;
  size_t next_ = 0;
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

std::unique_ptr<RowScan> ScanListed(std::vector<Key> keys, size_t row_bytes,
                                    ReadRowsFunction read) {
  return std::make_unique<ListedScan>(std::move(keys), row_bytes, std::move(read));
}

}  // namespace embertier
