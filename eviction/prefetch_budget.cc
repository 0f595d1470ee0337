#include "eviction/prefetch_budget.h"

#include <algorithm>

namespace embertier {
namespace {

constexpr int kMostUnknownLookups = 64;

}  // namespace

PrefetchBudget::Grant PrefetchBudget::Announce(uint64_t keys, Key witness, uint64_t capacity) {
  const std::lock_guard lock(mutex_);
  in_use_ = true;
  if (announced_.size() == kMostAnnounced) announced_.erase(announced_.begin());
  // At its turn each earlier batch needs all its rows, beside those granted to the later ones.
  uint64_t later = 0;
  uint64_t taken = 0;
  for (auto batch = announced_.rbegin(); batch != announced_.rend(); ++batch) {
    taken = std::max(taken, batch->keys + later);
    later += batch->granted;
  }
  taken = std::max(taken, awaiting_update_ + later);
  const uint64_t granted = std::min(keys, capacity - std::min(capacity, taken));
  announced_.push_back({keys, granted, witness});
  return {
      granted, taken + granted > capacity / 4,
      // One more, for a batch whose lookup or update has been noted but is still running.
      static_cast<uint8_t>(announced_.size() + lookups_since_update_ % kMostLookupsInAStep + 1)};
}

PrefetchBudget::Outlook PrefetchBudget::NoteLookup(std::span<const Key> keys) {
  if (!in_use_.load(std::memory_order_relaxed)) return {};
  const std::lock_guard lock(mutex_);
  if (announced_.empty()) return {};
  const bool training = lookups_since_update_ < kMostLookupsInAStep;
  lookups_since_update_ += training ? 1 : 0;
  const auto batch = std::ranges::find_if(announced_, [&](const Announced& each) {
    return std::find(keys.rbegin(), keys.rend(), each.witness) != keys.rend();
  });
  const bool known = batch != announced_.end();
  awaiting_update_ = training ? awaiting_update_ + (known ? batch->keys : keys.size()) : 0;
  // Batches that are never looked up must not cost each later lookup a search.
  unknown_lookups_ = known ? 0 : unknown_lookups_ + 1;
  if (known) announced_.erase(announced_.begin(), batch + 1);
  if (unknown_lookups_ >= kMostUnknownLookups) announced_.clear();
  return {static_cast<uint8_t>(announced_.size()), training};
}

void PrefetchBudget::NoteUpdate() {
  if (!in_use_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  awaiting_update_ = 0;
  lookups_since_update_ = 0;
}

}  // namespace embertier
