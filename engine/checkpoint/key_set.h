// A set of keys that survives a lack of memory.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_KEY_SET_H_
#define EMBERTIER_ENGINE_CHECKPOINT_KEY_SET_H_

#include <cstddef>

#include "absl/container/flat_hash_set.h"
#include "base/guarded.h"
#include "embertier/types.h"

namespace embertier {

using KeySet = absl::flat_hash_set<Key>;

// False without the memory. A set that runs out while it grows by itself is left corrupt, and it
// never grows while a quarter is free.
inline bool MakeRoom(KeySet& set, size_t more) {
  const size_t cells = (set.size() + more) * 4 / 3 + 32;
  return cells <= set.capacity() || Attempt([&] {
           KeySet larger(cells);
           for (const Key key : set) larger.insert(key);
           set.swap(larger);
         });
}

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_KEY_SET_H_
