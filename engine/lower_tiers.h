// The host tier and all below it, as the GPU tier sees them.
#ifndef EMBERTIER_ENGINE_LOWER_TIERS_H_
#define EMBERTIER_ENGINE_LOWER_TIERS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "engine/cache_stack.h"

namespace embertier {

// The keys of a call are distinct. These calls leave RowCount alone.
class LowerTiers : public virtual CacheStack {
 public:
  // Sets all of `found`, and the rows that were found.
  virtual absl::Status ReadRows(std::span<const Key> keys, std::byte* rows, uint8_t* found) = 0;
  // After an error each key holds its old or its new row, and the call may be repeated.
  virtual absl::Status WriteRows(std::span<const Key> keys, const std::byte* rows) = 0;
  virtual absl::Status EraseRows(std::span<const Key> keys) = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_LOWER_TIERS_H_
