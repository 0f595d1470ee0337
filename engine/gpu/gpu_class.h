// One size class of the GPU tier: a hash table, and the calls that go through it.
#ifndef EMBERTIER_ENGINE_GPU_GPU_CLASS_H_
#define EMBERTIER_ENGINE_GPU_GPU_CLASS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/timing.h"
#include "engine/gpu/gpu_balancer.h"
#include "engine/gpu/gpu_call.h"
#include "engine/gpu/gpu_moves.h"
#include "engine/gpu/gpu_outbox.h"
#include "engine/gpu/gpu_pipeline.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier {

// What the size classes of a device have in common.
struct GpuCommons {
  // InvalidArgument if a call has too many `items`, be they keys or offsets.
  absl::StatusOr<gpu::WorkspacePool::Lease> Borrow(size_t items, Placement placement);

  gpu::WorkspacePool pool;
  Stalls& stalls;
  // These two are by table number.
  std::vector<TableState*> tables;
  std::vector<gpu::Feature> features = {};
  std::optional<GpuBalancer> balancer = {};  // If there are several classes.
  Histogram read_latency = {};
  Histogram write_latency = {};
  GpuPhases phases = {};
};

class GpuClass final : public GpuTiers, public GpuBalancer::Member {
 public:
  struct Options {
    size_t number = 0;
    size_t tables = 0;  // How many it has.
    gpu::SlotShape shape = {};
    uint64_t share = 0;  // Of the budget, in bytes.
  };

  // `commons` and `lower` outlive the result.
  static absl::StatusOr<std::unique_ptr<GpuClass>> Open(const Config& config,
                                                        const Options& options, GpuCommons& commons,
                                                        LowerTiers& lower);

  absl::Status Lookup(const Batch& request, std::span<float> rows,
                      const LookupOptions& options) override;
  absl::Status LookupPooled(const Batch& request, std::span<float> pooled) override;
  absl::Status Update(const Batch& request, std::span<const float> given,
                      std::span<const uint8_t> skip) override;
  absl::Status Upsert(TableState& table, std::span<const Key> keys, const GivenWeights& rows,
                      const UpsertOptions& options, int64_t step) override;
  absl::Status Erase(TableState& table, std::span<const Key> keys, Placement placement) override;
  absl::Status Expire(TableState& table, std::span<const Key> keys, Placement placement,
                      int64_t oldest_kept) override;
  absl::Status Prefetch(const Batch& request) override;
  uint32_t clock() const override { return tier_.clock(); }

  absl::Status Flush() override;
  absl::Status Drop(std::span<const TableId> tables) override;
  absl::Status ListUnwritten(KeyList& keys) override;
  absl::Status Peek(KeySpan keys, std::byte* rows, uint8_t* found) override;
  absl::Status EraseThrough(KeySpan keys) override;

  size_t slot_bytes() const override { return options_.shape.bytes(); }
  uint64_t share() const override { return share_; }
  uint64_t filled() const override { return filled_; }
  void Resize(uint64_t share) override;

  // Adds its counts to those of the other classes.
  void AddTo(TierStats& stats);

 private:
  class Passage;

  GpuClass(const Config& config, const Options& options, GpuCommons& commons, LowerTiers& lower);

  absl::Status Allocate(uint64_t share);
  absl::StatusOr<gpu::WorkspacePool::Lease> Borrow(const Batch& request);
  absl::StatusOr<gpu::Counters> TakeCensus(uint64_t& capacities);
  absl::Status WriteAll();
  absl::Status EraseUpTo(int64_t last_step, TableState& table, std::span<const Key> keys,
                         Placement placement);
  absl::StatusOr<size_t> ListStored(gpu::Batch& batch, int64_t last_step, Key* listed);
  absl::StatusOr<size_t> Vacate(gpu::Batch& batch, int64_t last_step, Key* listed);

  // Gives every key a place, and has `apply` queue the call's kernels, perhaps more than once.
  absl::Status Run(GpuCall& call, absl::FunctionRef<void()> apply);

  const Options options_;
  GpuCommons& commons_;
  LowerTiers& lower_;
  const bool read_only_;
  std::optional<int64_t> lifetime_;  // Of a cached row, in nanoseconds.

  std::atomic<uint64_t> hits_{0};
  std::atomic<uint64_t> misses_{0};
  std::atomic<uint64_t> rows_read_{0};
  std::atomic<uint64_t> rows_written_{0};
  std::atomic<uint64_t> evictions_{0};
  std::atomic<uint64_t> errors_{0};
  std::atomic<uint64_t> share_{0};
  std::atomic<uint64_t> filled_{0};

  // Lock order: being Alone, flushing_, the outbox, the table. Nobody holds locks of two classes.
  GpuMoves moves_;
  gpu::HashTier tier_;
  uint32_t last_write_ = uint32_t{1} << 31;  // A tick. Guarded by the table's lock.
  std::mutex flushing_;                      // Guards the staging memory, and the tier's capacity.
  uint32_t staging_rows_ = 0;
  gpu::Memory device_staging_;
  gpu::Memory pinned_staging_;
  GpuOutbox outbox_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_CLASS_H_
