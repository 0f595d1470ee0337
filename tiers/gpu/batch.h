// The steps that a batch takes through a hash table.
#ifndef EMBERTIER_TIERS_GPU_BATCH_H_
#define EMBERTIER_TIERS_GPU_BATCH_H_

#include <cstdint>
#include <initializer_list>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/row_spec.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier::gpu {

// `initial_state` is the spec's, in device memory.
Feature FeatureOf(const RowSpec& spec, TableId table, const float* initial_state);

// How tiles walk the columns of a batch's rows.
struct Columns {
  bool wide;
  uint32_t lanes;
};

// One call's keys. The methods queue kernels; only those that give a status wait.
class Batch {
 public:
  enum class Leader { kFirst, kLast, kFirstMissing };

  // `keys` and `found`, which may be null, are in device memory.
  Batch(HashTier& tier, Workspace& work, const Feature& feature, const Key* keys, size_t size,
        uint8_t* found = nullptr);
  // Collects the `size` keys of `features` out of `keys`. Each feature has `samples` bags.
  Batch(HashTier& tier, Workspace& work, std::vector<Feature> features, const Key* keys,
        size_t size, size_t samples);
  // Keys in host memory that need no rows: they can be found, but not installed.
  Batch(HashTier& tier, Workspace& work, KeySpan keys);

  std::span<const Feature> features() const;
  // Null unless the batch collected its keys.
  const ManyFeatures* many() const { return std::get_if<ManyFeatures>(&for_kernels_); }
  // Launches make(features), for whichever of OneFeature and ManyFeatures the batch has.
  template <typename Make>
  void Launch(size_t items, uint32_t lanes, Make make) {
    std::visit([&](const auto& each) { work.Launch(make(each), items, lanes); }, for_kernels_);
  }
  // `arrays` are those of the caller that a kernel reads or writes by column.
  Columns ColumnsOf(std::initializer_list<const void*> arrays) const;

  // Picks the position that stands for each key. Fills `positions`, if given, with 0, 1, 2...
  void Dedup(Leader leader, uint32_t* positions = nullptr);
  // Groups terms by key, and sums the runs of keys that have many. It dedups the batch. `scales`
  // and `bag_of` are null unless the terms are pooled.
  Terms GroupTerms(const float* values, const float* scales, const uint32_t* bag_of);
  // Resets the counters. Unless `touch` is kNone, it pins the hits until the table is unlocked.
  void Find(HashTier::TableLock& locked, Touch touch);
  // After Find: lists the distinct keys that it missed, in `misses` and `miss_count`.
  absl::Status ListMisses();
  // Takes what the tiers below hold for those keys. A null `rows` uploads none, and a null
  // `present` says that they have none.
  void Stage(const std::byte* rows, const uint8_t* present);
  // After a Find that pinned, under the same lock: gives every position a place. Rows that have any
  // of `keep_marks` stay where they are.
  void Install(Touch touch, uint32_t keep_marks, int64_t read_at = 0);

  absl::StatusOr<Counters> ReadCounters();
  // For a batch that creates keys: by feature, as of the last ReadCounters.
  const Tally& tally(size_t feature) const {
    return many() != nullptr ? tallies_[feature] : total_;
  }

  HashTier& tier;
  Workspace& work;
  BatchView view{};
  MissView misses{};
  TableView table{};  // As of the last Find, with this call's scratch.
  uint32_t miss_count = 0;
  int64_t stale_until = 0;  // In an expiring table, rows read until then count as missing.

 private:
  void UseScratch();

  std::variant<OneFeature, ManyFeatures> for_kernels_;
  std::vector<Feature> many_features_;
  Tally total_{};
  Tally* tallies_ = nullptr;  // Pinned.
  bool has_leaders_ = false;
  Entry* scratch_entries_ = nullptr;
  std::byte* scratch_rows_ = nullptr;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_TIERS_GPU_BATCH_H_
