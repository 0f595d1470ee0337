// Which worker gets which keys of a batch.
#ifndef EMBERTIER_API_PYTHON_NATIVE_ROUTES_H_
#define EMBERTIER_API_PYTHON_NATIVE_ROUTES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/types.h"

namespace embertier::python {

struct Routes {
  std::vector<Key> distinct;     // By owner, then by table, then by first appearance.
  std::vector<int64_t> inverse;  // Where each key is in `distinct`.
  std::vector<int64_t> counts;   // [owners, tables]
};

// Feature f has `sizes[f]` keys of table `tables[f]`.
absl::StatusOr<Routes> Route(std::span<const Key> keys, int shards, std::span<const int64_t> tables,
                             std::span<const int64_t> sizes);

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_ROUTES_H_
