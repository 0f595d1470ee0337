// The operations on batches, as a cache tier does them. Table calls the top one.
#ifndef EMBERTIER_ENGINE_PIPELINE_H_
#define EMBERTIER_ENGINE_PIPELINE_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "embertier/table.h"
#include "engine/cache_stack.h"
#include "kernels/optimizer.h"

namespace embertier {

// Whether another process writes the home, as for a read-only table on Redis.
inline bool FollowsHome(const Config& config) {
  return config.read_only && config.redis && !config.ssd;
}

// The table's exact size. The top pipeline counts each key that it creates or erases.
class RowCount {
 public:
  // Claims room for up to `wanted` new keys, and says for how many.
  uint64_t TryAdd(uint64_t wanted);
  // Keys were erased, or added and then not created.
  void Remove(uint64_t count);
  // What to answer when TryAdd grants too few.
  absl::Status Full() const;

  uint64_t rows() const { return rows_.load(std::memory_order_relaxed); }
  // The most rows that the table has had at once.
  uint64_t most() const { return std::max(most_.load(std::memory_order_relaxed), rows()); }
  void Reset(uint64_t rows, uint64_t most = 0);
  uint64_t limit() const { return limit_; }
  // Before any other call. `section` is the config section that sets the limit.
  void SetLimit(uint64_t limit, const char* section);

 private:
  std::atomic<uint64_t> rows_{0};
  std::atomic<uint64_t> most_{0};  // Before the last Remove.
  uint64_t limit_ = UINT64_MAX;
  const char* section_ = "";
};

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
class Pipeline : public virtual CacheStack {
 public:
  // `rows` is empty for Contains. `step` is for the rows that `options.insert` creates.
  virtual absl::Status Lookup(std::span<const Key> keys, std::span<float> rows,
                              const LookupOptions& options, int64_t step) = 0;
  virtual absl::Status LookupPooled(const Bags& bags, std::span<float> pooled,
                                    Placement placement) = 0;
  virtual absl::Status Upsert(std::span<const Key> keys, std::span<const float> rows,
                              const UpsertOptions& options, int64_t step) = 0;
  virtual absl::Status Update(const UpdateBatch& batch) = 0;
  virtual absl::Status Erase(std::span<const Key> keys, Placement placement) = 0;

  // As in Stats.
  virtual uint64_t nonfinite_gradients() const = 0;
};

// Attaches the mask that AppliedMask reads. Where no memory is left for it, the error says so.
absl::Status WithApplied(absl::Status status, size_t keys, absl::FunctionRef<bool(size_t)> applied);

// Whether a failed write got as far as any key.
bool TriedKeys(const absl::Status& status);

// Checks offsets that are in host memory against the number of keys.
absl::Status CheckOffsets(std::span<const int64_t> offsets, size_t keys);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_PIPELINE_H_
