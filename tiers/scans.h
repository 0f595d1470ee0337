// What every kind of RowScan shares.
#ifndef EMBERTIER_TIERS_SCANS_H_
#define EMBERTIER_TIERS_SCANS_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tiers/store.h"

namespace embertier {

// Some of a scan's rows.
struct ScannedRows {
  size_t size() const { return keys.size(); }
  KeySpan span() const { return {keys, tables}; }
  std::byte* row(size_t at) const { return rows + at * row_bytes; }
  // Leaves only those at the positions to `keep`, in their order.
  void Keep(absl::FunctionRef<bool(size_t)> keep);

  std::span<Key> keys;
  TableId* tables = nullptr;  // As in RowScan::Next.
  std::byte* rows = nullptr;
  size_t row_bytes = 0;
};

// Runs a scan to its end. `visit` may rearrange what it is given, which has its tables.
absl::Status VisitRows(RowScan& scan, size_t row_bytes,
                       absl::FunctionRef<absl::Status(ScannedRows)> visit);

// As Store::Read.
using ReadRowsFunction = std::function<absl::Status(KeySpan, std::byte*, uint8_t*)>;

// Those of the distinct `keys` that exist, each as `read` gives it when it is next.
std::unique_ptr<RowScan> ScanListed(KeyList keys, size_t row_bytes, ReadRowsFunction read);

}  // namespace embertier

#endif  // EMBERTIER_TIERS_SCANS_H_
