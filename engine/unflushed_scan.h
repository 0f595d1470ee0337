#ifndef EMBERTIER_ENGINE_UNFLUSHED_SCAN_H_
#define EMBERTIER_ENGINE_UNFLUSHED_SCAN_H_

#include <memory>

#include "engine/cache_stack.h"
#include "engine/stores.h"

namespace embertier {

// All rows, for when the caches cannot be flushed: the home's, with the caches' newer ones in their
// place. It keeps 26 bytes for each of those.
absl::StatusOr<std::unique_ptr<RowScan>> ScanUnflushed(CacheStack& caches, Stores& stores,
                                                       const TableGroup& tables);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_UNFLUSHED_SCAN_H_
