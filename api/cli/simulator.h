#ifndef EMBERTIER_API_CLI_SIMULATOR_H_
#define EMBERTIER_API_CLI_SIMULATOR_H_

#include <cstdint>
#include <span>

#include "embertier/config.h"

namespace embertier {

// How many lookups of `keys`, after the first `warm_up`, would miss in a host tier of
// `capacity_rows` (1 or more) that starts empty. Under "score", all scores are taken as equal.
uint64_t CountMisses(EvictionPolicy policy, uint64_t capacity_rows, std::span<const Key> keys,
                     size_t warm_up = 0);

}  // namespace embertier

#endif  // EMBERTIER_API_CLI_SIMULATOR_H_
