// The hash table of one size class, in device memory.
#ifndef EMBERTIER_TIERS_GPU_HASH_TIER_H_
#define EMBERTIER_TIERS_GPU_HASH_TIER_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "kernels/keys.h"
#include "tiers/gpu/workspace.h"

namespace embertier::gpu {

struct SlotShape {
  size_t owner_bytes() const { return has_owner ? sizeof(TableId) : 0; }
  size_t bytes() const { return sizeof(Entry) + owner_bytes() + row_bytes; }

  size_t row_bytes = 0;
  bool has_owner = false;  // False if there is only table 0.
};

// How a capacity is spent.
struct Budget {
  static absl::StatusOr<Budget> For(const GpuConfig& config, SlotShape shape);
  // The most rows that fit, which may be none.
  static Budget Within(uint64_t bytes, SlotShape shape);

  uint32_t rows = 0;
  uint32_t staging_rows = 0;  // The most that a flush carries down at once.
  uint64_t device_bytes = 0;
  uint64_t pinned_bytes = 0;
};

// The tile for that many pieces of work.
uint32_t LanesFor(size_t pieces);

class HashTier {
 public:
  // The sole use of the table. It lasts until the workspace's kernels have run, so kernels that
  // change keys never overlap kernels that use slots, whatever streams they are on.
  class TableLock {
   public:
    TableLock(HashTier& tier, Workspace& work) : lock_(tier.mutex_), tier_(tier), work_(work) {}
    ~TableLock() { work_.Finish().IgnoreError(); }  // The workspace keeps the failure.

    const TableView& table() const { return tier_.table_; }
    bool hidden() const { return tier_.hidden_; }
    // Starts a tick, which unpins every slot.
    void Tick() { tier_.table_.now = ++tier_.clock_; }
    // The places that the last lookup found. Any of them may be wrong by now.
    std::span<const uint32_t> hints() const { return tier_.hints_; }
    // Room for the next ones, or none if memory is short.
    std::span<uint32_t> NewHints(size_t size);
    // Empties the table.
    void Clear();

   private:
    const std::lock_guard<std::mutex> lock_;
    HashTier& tier_;
    Workspace& work_;
  };

  // It has no slots yet. `pool` outlives it. With `expiring`, the table is read-only.
  HashTier(WorkspacePool& pool, SlotShape shape, EvictionPolicy policy, bool expiring);

  // Frees the slots, rows and all, and then takes `rows` empty ones. After an error it has none.
  absl::Status Allocate(uint32_t rows);
  // While the table is hidden, batches find nothing in it, and so leave it alone.
  void SetHidden(bool hidden);

  WorkspacePool& pool() const { return pool_; }
  // Not during Allocate, except under a TableLock.
  uint32_t capacity() const { return table_.capacity; }
  uint32_t clock() const { return clock_; }
  SlotShape shape() const { return shape_; }
  size_t row_bytes() const { return shape_.row_bytes; }
  // The tile that copies a whole row.
  uint32_t row_lanes() const { return LanesFor(row_bytes() / 16); }

  // These two lock the table themselves, and change nothing. Their arrays are in host memory.

  // Appends the keys of the rows that are dirty.
  absl::Status ListUnwritten(Workspace& work, KeyList& keys);
  // Replaces the row of each key that has one here, and sets its `found`.
  absl::Status Overlay(Workspace& work, KeySpan keys, std::byte* rows, uint8_t* found);

 private:
  WorkspacePool& pool_;
  const SlotShape shape_;
  const TableView no_slots_;

  std::mutex mutex_;
  std::vector<Memory> memory_;
  TableView table_;
  bool hidden_ = false;
  std::atomic<uint32_t> clock_{0};
  Arena hint_memory_{pool_.device(), Space::kDevice};
  std::span<uint32_t> hints_;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_TIERS_GPU_HASH_TIER_H_
