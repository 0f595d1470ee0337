// The hash table in device memory, and the steps that a batch takes through it.
#ifndef EMBERTIER_TIERS_GPU_HASH_TIER_H_
#define EMBERTIER_TIERS_GPU_HASH_TIER_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "kernels/row_spec.h"
#include "tiers/gpu/workspace.h"

namespace embertier::gpu {

// How a capacity is spent.
struct Budget {
  static absl::StatusOr<Budget> For(const GpuConfig& config, size_t row_bytes);

  uint32_t rows = 0;
  uint32_t staging_rows = 0;  // The most that one write-down carries.
  uint64_t device_bytes = 0;
  uint64_t pinned_bytes = 0;
};

class HashTier {
 public:
  // The sole use of the table. It lasts until the workspace's kernels have run, so kernels that
  // change keys never overlap kernels that use slots, whatever streams they are on.
  class TableLock {
   public:
    TableLock(HashTier& tier, Workspace& work) : lock_(tier.mutex_), tier_(tier), work_(work) {}
    ~TableLock() { work_.Finish().IgnoreError(); }  // The workspace keeps the failure.

    const TableView& table() const { return tier_.table_; }
    // Starts a tick, which unpins every slot.
    void Tick() { ++tier_.table_.now; }
    // Empties the table.
    void Clear();

   private:
    const std::lock_guard<std::mutex> lock_;
    HashTier& tier_;
    Workspace& work_;
  };

  // `device` outlives the tier. With `expiring`, the table is read-only.
  static absl::StatusOr<std::unique_ptr<HashTier>> Open(Device& device, uint32_t rows,
                                                        const RowSpec& spec, EvictionPolicy policy,
                                                        bool expiring);

  WorkspacePool& pool() { return pool_; }
  uint32_t capacity() const { return table_.capacity; }
  const RowLayout& layout() const { return table_.layout; }
  size_t row_bytes() const { return table_.row_bytes; }
  // The tile that copies a whole row.
  uint32_t row_lanes() const;

  // These two lock the table themselves, and change nothing. Their arrays are in host memory.

  // Appends the keys of the rows that are dirty, or on their way down.
  absl::Status ListUnwritten(Workspace& work, std::vector<Key>& keys);
  // Replaces the row of each key that has one here, and sets its `found`.
  absl::Status Overlay(Workspace& work, std::span<const Key> keys, std::byte* rows, uint8_t* found);

 private:
  friend class Batch;

  explicit HashTier(Device& device) : pool_(device) {}

  std::vector<Memory> memory_;
  WorkspacePool pool_;
  std::mutex mutex_;
  TableView table_{};
  Initializer initializer_;
  const float* initial_state_ = nullptr;
};

// How tiles walk a row's columns.
struct Columns {
  // `arrays` are those of the caller that the kernel reads or writes by column.
  static Columns For(const RowLayout& layout, std::initializer_list<const void*> arrays);

  bool wide;
  uint32_t lanes;
};

// One call's keys. The methods queue kernels; only those that give a status wait.
class Batch {
 public:
  enum class Leader { kFirst, kLast, kFirstMissing };

  // `keys` and `found`, which may be null, are in device memory.
  Batch(HashTier& tier, Workspace& work, const Key* keys, size_t size, uint8_t* found = nullptr);

  // Picks the position that stands for each key. Fills `positions`, if given, with 0, 1, 2...
  void Dedup(Leader leader, uint32_t* positions = nullptr);
  // Resets the counters. Unless `touch` is kNone, it pins the hits until the table is unlocked.
  void Find(HashTier::TableLock& locked, Touch touch);
  // After Find: lists the distinct keys that it missed, in `misses.keys` and `miss_count`.
  absl::Status ListMisses();
  // Takes what the tiers below hold for those keys. A null `rows` uploads none, and a null
  // `present` says that they have none.
  void Stage(const std::byte* rows, const uint8_t* present);
  // After a Find that pinned, under the same lock: gives every position a place. Rows that have any
  // of `keep_marks` stay where they are.
  void Install(Touch touch, uint32_t keep_marks, int64_t read_at = 0);

  HashTier& tier;
  Workspace& work;
  BatchView view{};
  MissView misses{};
  TableView table{};  // As of the last Find, with this call's scratch.
  uint32_t miss_count = 0;
  int64_t stale_until = 0;  // In an expiring table, rows read until then count as missing.

 private:
  bool has_leaders_ = false;
  Entry* scratch_entries_ = nullptr;
  std::byte* scratch_rows_ = nullptr;
};

// Groups a batch's terms by key, and sums the runs of keys that have many. It dedups the batch.
// `scales` and `bag_of` are null unless the terms are pooled.
Terms GroupTerms(Batch& batch, const float* values, const float* scales, const uint32_t* bag_of);

}  // namespace embertier::gpu

#endif  // EMBERTIER_TIERS_GPU_HASH_TIER_H_
