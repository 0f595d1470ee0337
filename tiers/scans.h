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

// Runs a scan to its end. `visit` may rearrange the keys and rows that it is given.
absl::Status VisitRows(RowScan& scan, size_t row_bytes,
                       absl::FunctionRef<absl::Status(std::span<Key> keys, std::byte* rows)> visit);

// Moves the keys and rows at the positions to `keep` to the front, and counts them.
size_t KeepRows(std::span<Key> keys, std::byte* rows, size_t row_bytes,
                absl::FunctionRef<bool(size_t)> keep);

// As Store::Read.
using ReadRowsFunction = std::function<absl::Status(std::span<const Key>, std::byte*, uint8_t*)>;

// Those of the distinct `keys` that exist, each as `read` gives it when it is next.
std::unique_ptr<RowScan> ScanListed(std::vector<Key> keys, size_t row_bytes, ReadRowsFunction read);

}  // namespace embertier

#endif  // EMBERTIER_TIERS_SCANS_H_
