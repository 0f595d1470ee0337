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
  ListedScan(KeyList keys, size_t row_bytes, ReadRowsFunction read)
      : keys_(std::move(keys)), row_bytes_(row_bytes), read_(std::move(read)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    size_t count = 0;
    while (count == 0 && next_ < keys_.size() && !keys.empty()) {
      const KeySpan wanted =
          keys_.span().subspan(next_, std::min(keys.size(), keys_.size() - next_));
      std::ranges::copy(wanted.keys, keys.begin());
      if (tables != nullptr) std::copy_n(wanted.tables, wanted.size(), tables);
      std::vector<uint8_t> found(wanted.size());
      RETURN_IF_ERROR(read_(wanted, rows, found.data()));
      if (std::ranges::count(found, kDamagedRow) != 0) {
        return absl::DataLossError("a stored row is damaged; `embertier verify CONFIG` names it");
      }
      ScannedRows read{keys.first(wanted.size()), tables, rows, row_bytes_};
      read.Keep([&](size_t i) { return found[i] != 0; });
      count = read.size();
      next_ += wanted.size();
    }
    return count;
  }

 private:
  KeyList keys_;
  size_t row_bytes_;
  ReadRowsFunction read_;
  size_t next_ = 0;
};

}  // namespace

absl::Status VisitRows(RowScan& scan, size_t row_bytes,
                       absl::FunctionRef<absl::Status(ScannedRows)> visit) {
  constexpr size_t kBatchBytes = size_t{512} << 10;  // Still in the processor's cache for `visit`.
  std::vector<Key> keys(std::max<size_t>(1, kBatchBytes / row_bytes));
  std::vector<TableId> tables(keys.size());
  ASSIGN_OR_RETURN(const Pages rows, Pages::Map(keys.size() * row_bytes));
  while (true) {
    ASSIGN_OR_RETURN(const size_t count, scan.Next(keys, rows.data(), tables.data()));
    if (count == 0) return absl::OkStatus();
    RETURN_IF_ERROR(visit({std::span(keys).first(count), tables.data(), rows.data(), row_bytes}));
  }
}

void ScannedRows::Keep(absl::FunctionRef<bool(size_t)> keep) {
  size_t kept = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!keep(i)) continue;
    if (kept != i) std::memcpy(row(kept), row(i), row_bytes);
    if (tables != nullptr) tables[kept] = tables[i];
    keys[kept++] = keys[i];
  }
  keys = keys.first(kept);
}

std::unique_ptr<RowScan> ScanListed(KeyList keys, size_t row_bytes, ReadRowsFunction read) {
  return std::make_unique<ListedScan>(std::move(keys), row_bytes, std::move(read));
}

}  // namespace embertier
