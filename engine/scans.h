#ifndef EMBERTIER_ENGINE_SCANS_H_
#define EMBERTIER_ENGINE_SCANS_H_

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/pages.h"
#include "base/status.h"
#include "tiers/store.h"

namespace embertier {

// Runs a scan to its end. `visit` may rearrange the keys and rows that it is given.
inline absl::Status VisitRows(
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

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_SCANS_H_
