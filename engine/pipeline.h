// A table's operations on batches, as its top tier does them.
#ifndef EMBERTIER_ENGINE_PIPELINE_H_
#define EMBERTIER_ENGINE_PIPELINE_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "embertier/table.h"
#include "kernels/optimizer.h"

namespace embertier {

// Gradients or deltas. Without `bags.offsets`, `terms` is [n, dim]; with them, [bags, dim].
struct UpdateBatch {
  Bags bags;
  std::span<const float> terms;
  std::span<const uint8_t> skip;  // [n] in host memory, or empty: keys to leave alone.
  UpdateParams params;
  Placement placement;
};

// Table has checked all lengths, and offsets that are in host memory; has set the floating-point
// mode; and passes no batch without keys, except to LookupPooled. A failed write gives
// WithApplied(...). Any number of threads may call at once.
class Pipeline {
 public:
  virtual ~Pipeline() = default;

  // `rows` is empty for Contains. `step` is for the rows that `options.insert` creates.
  virtual absl::Status Lookup(std::span<const Key> keys, std::span<float> rows,
                              const LookupOptions& options, int64_t step) = 0;
  virtual absl::Status LookupPooled(const Bags& bags, std::span<float> pooled,
                                    Placement placement) = 0;
  virtual absl::Status Upsert(std::span<const Key> keys, std::span<const float> rows,
                              const UpsertOptions& options, int64_t step) = 0;
  virtual absl::Status Update(const UpdateBatch& batch) = 0;
  virtual absl::Status Erase(std::span<const Key> keys, Placement placement) = 0;
};

// Attaches the mask that AppliedMask reads. Where no memory is left for it, the error says so.
absl::Status WithApplied(absl::Status status, size_t keys, absl::FunctionRef<bool(size_t)> applied);

// Whether a failed write got as far as any key.
bool TriedKeys(const absl::Status& status);

// Checks offsets that are in host memory against the number of keys.
absl::Status CheckOffsets(std::span<const int64_t> offsets, size_t keys);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_PIPELINE_H_
