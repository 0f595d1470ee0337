// Plain types that the whole API shares.
#ifndef EMBERTIER_TYPES_H_
#define EMBERTIER_TYPES_H_

#include <cstddef>
#include <cstdint>
#include <string>

#define EMBERTIER_API __attribute__((visibility("default")))

namespace embertier {

// Every value is a legal key.
using Key = int64_t;

// How weights are stored. Calls always take and give float32, and optimizer state is float32.
// kInt8 is a byte for each weight and a scale and an offset for each row, and takes no optimizer.
enum class DType { kFloat32, kFloat16, kBFloat16, kInt8 };

// How a bag's rows become one. With weights, kMean divides by their sum and kSqrtn by the root of
// the sum of their squares. A bag that is empty, or whose divisor is 0, gives zeros.
enum class Combiner { kSum, kMean, kSqrtn };

// Where the arrays of a call are. Device memory is experimental, and needs a GPU tier.
struct Placement {
  bool on_device = false;
  void* stream = nullptr;  // The cudaStream_t that the call is ordered on.
};

// One named part of a row's optimizer state: `width` floats from `offset`.
struct Slot {
  std::string name;
  size_t offset = 0;
  size_t width = 0;

  bool operator==(const Slot&) const = default;
};

struct CommitInfo {
  uint64_t id = 0;  // Rises with each commit of a directory.
  int64_t step = 0;
  std::string tag;

  bool operator==(const CommitInfo&) const = default;
};

}  // namespace embertier

#endif  // EMBERTIER_TYPES_H_
