#include "api/cli/key_counts.h"

namespace embertier::cli {

bool KeyCounts::Add(Key key, uint32_t batch) {
  Count& count = counts_[key];
  const bool first = count.uses++ == 0;
  if (first || count.last_batch != batch) ++count.batches;
  count.last_batch = batch;
  for (size_t i = 0; i < kMinCounts.size(); ++i) {
    trained_ids_[i] += count.batches >= kMinCounts[i] ? 1 : 0;
  }
  return first;
}

std::vector<KeyCounts::Kept> KeyCounts::KeptByEachMinCount() const {
  std::vector<Kept> all(kMinCounts.size());
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = {.min_count = kMinCounts[i], .trained_ids = trained_ids_[i]};
  }
  for (const auto& [key, count] : counts_) {
    for (Kept& kept : all) {
      if (count.batches < kept.min_count) break;
      ++kept.rows;
      kept.ids += count.uses;
    }
  }
  return all;
}

}  // namespace embertier::cli
