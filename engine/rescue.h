// The slow way to erase, for when the caches cannot do it: an ordinary erase reads the row, which
// may be damaged, and needs a slot for its tombstone, of which a full disk leaves none.
#ifndef EMBERTIER_ENGINE_RESCUE_H_
#define EMBERTIER_ENGINE_RESCUE_H_

#include <span>

#include "absl/status/status.h"
#include "engine/core.h"

namespace embertier {

enum class Erasing { kAll, kDamaged };

// Needs kExclusive. Erases `keys`, or only the damaged among them, straight in the home.
absl::Status EraseInHome(Core& core, std::span<const Key> keys, Erasing which);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_RESCUE_H_
