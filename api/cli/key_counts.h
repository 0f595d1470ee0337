// Counts the keys of a trace as admission does: once for each batch that has them.
#ifndef EMBERTIER_API_CLI_KEY_COUNTS_H_
#define EMBERTIER_API_CLI_KEY_COUNTS_H_

#include <array>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "embertier/types.h"

namespace embertier::cli {

// Takes fewer than 2^32 ids.
class KeyCounts {
 public:
  struct Kept {
    uint32_t min_count = 0;
    uint64_t rows = 0;
    uint64_t ids = 0;          // All uses of the keys that get a row.
    uint64_t trained_ids = 0;  // Those in the batch that admits the key, or later.
  };

  // Batches come in order. True for a key's first use.
  bool Add(Key key, uint32_t batch);
  std::vector<Kept> KeptByEachMinCount() const;

 private:
  static constexpr std::array<uint32_t, 5> kMinCounts = {1, 2, 3, 5, 10};

  struct Count {
    uint32_t uses = 0;
    uint32_t batches = 0;
    uint32_t last_batch = 0;
  };

  absl::flat_hash_map<Key, Count> counts_;
  std::array<uint64_t, kMinCounts.size()> trained_ids_ = {};
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_KEY_COUNTS_H_
