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
  // `keys` and `found`, which may be null, are in device memory.
  Batch(HashTier& tier, Workspace& work, const Feature& feature, const Key* keys, size_t size,
        uint8_t* found = nullptr);
  // Collects the `size` keys of `features` out of `keys`. Each feature has `samples` bags.
  // `offsets` is as in CollectKeys.
  Batch(HashTier& tier, Workspace& work, std::vector<Feature> features, const Key* keys,
        size_t size, size_t samples, const int64_t* offsets);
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

  // Resets the counters, and lists the distinct misses. Unless `touch` is kNone, it pins the hits.
  void Find(HashTier::TableLock& locked, Touch touch);

  // The way of the misses, after a Find whose counters were read.

  // Takes their memory, with `staged_rows` and `staged_present` for what the tiers below hold.
  void Expect(uint32_t count);
  // Under Find's lock: gives each a slot, or a row of scratch. Dirty rows make way into `leaving`.
  void Claim(Touch touch, Victims victims, const RowList& leaving);
  // Under any later lock, one of these two must follow.
  void Install(HashTier::TableLock& locked, int64_t read_at, bool weights_follow);
  void Abandon(HashTier::TableLock& locked);
  // After Install, under the same lock: resets the counters, and gives every position a place.
  void Locate(HashTier::TableLock& locked, Touch touch);

  // These need every position's place.

  // For Assign.
  void ElectWriters();
  // Takes the memory for SumTerms. `scales` and `bag_of` are null unless the terms are pooled.
  Terms MakeTerms(const float* values, const float* scales, const uint32_t* bag_of);
  // Groups them by key, and sums the runs of keys that have many.
  void SumTerms(const Terms& terms);

  absl::StatusOr<Counters> ReadCounters();
  // For a batch that creates keys: a table's, as of the last ReadCounters.
  const Tally& tally(TableId of) const { return many() != nullptr ? tallies_[of] : total_; }

  HashTier& tier;
  Workspace& work;
  BatchView view{};
  MissView misses{};
  TableView table{};  // As of the last lock, with this call's scratch.
  uint32_t miss_count = 0;
  std::byte* staged_rows = nullptr;
  uint8_t* staged_present = nullptr;
  int64_t stale_until = 0;  // In an expiring table, rows read until then count as missing.
  uint32_t asked_at = 0;    // The tier's clock when a prefetch was asked for.

 private:
  void Adopt(const HashTier::TableLock& locked);
  void ClearCounters();
  void ClearCells();
  void LeaveHints(HashTier::TableLock& locked);

  std::variant<OneFeature, ManyFeatures> for_kernels_;
  std::vector<Feature> many_features_;
  Tally total_{};
  std::span<Tally> tallies_;  // Pinned.
  Entry* scratch_entries_ = nullptr;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_TIERS_GPU_BATCH_H_
