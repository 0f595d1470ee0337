#ifndef EMBERTIER_ENGINE_UNFLUSHED_SCAN_H_
#define EMBERTIER_ENGINE_UNFLUSHED_SCAN_H_

#include <cstddef>
#include <memory>

#include "engine/cache_stack.h"
#include "tiers/store.h"

namespace embertier {

// All rows, for when the caches cannot be flushed: the home's, with the caches' newer ones in their
// place. It keeps 16 bytes for each of those.
absl::StatusOr<std::unique_ptr<RowScan>> ScanUnflushed(CacheStack& caches, Home& home,
                                                       size_t row_bytes);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_UNFLUSHED_SCAN_H_
