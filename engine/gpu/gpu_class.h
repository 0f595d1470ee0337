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
#include "engine/gpu/gpu_pipeline.h"
#include "engine/gpu/gpu_writer.h"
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
  absl::Status Upsert(TableState& table, std::span<const Key> keys, std::span<const float> rows,
                      const UpsertOptions& options, int64_t step) override;
  absl::Status Erase(TableState& table, std::span<const Key> keys, Placement placement) override;

  absl::Status Prefetch(KeySpan keys) override;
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
  // What the tiers below hold for a batch's misses, in pinned memory.
  struct Fetched {
    KeySpan span() const { return {keys, tables}; }

    std::span<Key> keys;
    TableId* tables = nullptr;
    std::byte* rows = nullptr;
    uint8_t* present = nullptr;
  };

  GpuClass(const Config& config, const Options& options, GpuCommons& commons, LowerTiers& lower);

  absl::Status Allocate(uint64_t share);
  absl::StatusOr<gpu::WorkspacePool::Lease> Borrow(const Batch& request);
  std::unique_lock<std::mutex> PauseWriter();
  std::unique_lock<std::mutex> LockMoves();
  absl::StatusOr<size_t> Vacate(gpu::Batch& batch, Key* vacated);
  absl::StatusOr<gpu::Counters> TakeCensus(uint64_t& capacities);

  absl::Status Run(GpuCall& call, absl::FunctionRef<void()> apply);
  absl::StatusOr<bool> RunHits(GpuCall& call, absl::FunctionRef<void()> apply);
  absl::Status RunMisses(GpuCall& call, absl::FunctionRef<void()> apply);
  absl::Status WriteThrough(const Fetched& out, size_t size);
  absl::Status FindMisses(gpu::Batch& batch, Fetched& below);
  absl::Status Fetch(gpu::Batch& batch, Fetched& below);
  absl::Status WarmHost(gpu::Batch& batch);

  const Options options_;
  GpuCommons& commons_;
  LowerTiers& lower_;
  const bool has_stores_;
  std::optional<int64_t> lifetime_;  // Of a cached row, in nanoseconds.

  std::atomic<uint64_t> hits_{0};
  std::atomic<uint64_t> misses_{0};
  std::atomic<uint64_t> rows_read_{0};
  std::atomic<uint64_t> rows_written_{0};
  std::atomic<uint64_t> evictions_{0};
  std::atomic<uint64_t> errors_{0};
  // These two change under moving_.
  std::atomic<uint64_t> share_{0};
  std::atomic<uint64_t> filled_{0};

  std::mutex moving_;
  GpuBacklog backlog_;  // Guarded by moving_.
  gpu::HashTier tier_;
  std::unique_ptr<GpuWriter> writer_;  // Null if read-only.
};

// OpenGpu on a device that is open already, with errors as the device gives them.
absl::StatusOr<std::unique_ptr<GpuBudget>> OpenGpuOn(std::unique_ptr<gpu::Device> device,
                                                     const Config& config, Tables tables,
                                                     std::span<LowerTiers* const> lower,
                                                     Stalls& stalls);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_CLASS_H_
