#ifndef EMBERTIER_ENGINE_SCANS_H_
#define EMBERTIER_ENGINE_SCANS_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/cache_stack.h"
#include "tiers/store.h"

namespace embertier {

// Runs a scan to its end. `visit` may rearrange the keys and rows that it is given.
absl::Status VisitRows(RowScan& scan, size_t row_bytes,
                       absl::FunctionRef<absl::Status(std::span<Key> keys, std::byte* rows)> visit);

// Moves the keys and rows at the positions to `keep` to the front, and counts them.
size_t KeepRows(std::span<Key> keys, std::byte* rows, size_t row_bytes,
                absl::FunctionRef<bool(size_t)> keep);

// Those of the distinct `keys` that exist, each as it is when its turn comes.
std::unique_ptr<RowScan> ScanCached(CacheStack& caches, std::vector<Key> keys, size_t row_bytes);

// All rows, for when the caches cannot be flushed: the home's, with the caches' newer ones in their
// place. It keeps 8 bytes for each of those.
absl::StatusOr<std::unique_ptr<RowScan>> ScanUnflushed(CacheStack& caches, Home& home,
                                                       size_t row_bytes);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_SCANS_H_
