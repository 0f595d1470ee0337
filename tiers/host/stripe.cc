#include "tiers/host/stripe.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "eviction/prefetch_budget.h"

namespace embertier {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr int kCollapseToHugePage = 25;  // MADV_COLLAPSE, from Linux 6.1; harmless before.
constexpr uint32_t kAhead = 8;

// Scores are never negative, so their bits order as they do.
size_t RankOffset(std::optional<EvictionPolicy> policy) {
  return policy == EvictionPolicy::kScore ? sizeof(SlotHeader) + offsetof(RowMeta, score)
                                          : offsetof(SlotHeader, rank);
}

}  // namespace

Stripe::Stripe(const Options& options, Pages slots, SlotIndex::Bucket* buckets)
    : slots_(std::move(slots)),
      stride_(sizeof(SlotHeader) + options.row_bytes),
      capacity_(options.capacity),
      reserve_(options.reserve),
      index_(buckets, capacity_),
      has_policy_(options.policy.has_value()),
      policy_(options.policy.value_or(EvictionPolicy::kLru), has_policy_ ? capacity_ : 0,
              slots_.data() + RankOffset(options.policy), stride_),
      unused_(capacity_),
      ready_(policy_.queue_memory()),
      to_write_(policy_.queue_memory()) {
  dirty_bits_.reserve(capacity_ / 64 + 1);
  // A nearly empty table must not cost a huge page for each stripe.
  madvise(slots_.data(), std::min(kHugePage, slots_.size()), MADV_NOHUGEPAGE);
}

void Stripe::GrowIndex() {
  index_.Reset(high_water_);
  constexpr uint32_t kFar = 32;
  for (uint32_t at = 0; at < high_water_; ++at) {
    if (at + kFar < high_water_) {
      PrefetchLine(&slot(at + kFar));
      index().Prefetch(IndexHash(slot(at + kFar / 2).key));
    }
    if (slot(at).state != SlotState::kFree) index_.Insert(IndexHash(slot(at).key), at);
  }
}

uint32_t Stripe::TakeUnused() {
  --unused_;
  if (first_free_ != kNoSlot) {
    return std::exchange(first_free_, static_cast<uint32_t>(slot(first_free_).key));
  }
  if (index_.Crowded(high_water_ + 1)) GrowIndex();
  if (high_water_ % 64 == 0) dirty_bits_.push_back(0);
  if (high_water_ == kHugePage / stride_ && slots_.size() > kHugePage) {
    madvise(slots_.data(), kHugePage, MADV_HUGEPAGE);
    madvise(slots_.data(), kHugePage, kCollapseToHugePage);
  }
  return high_water_++;
}

uint32_t Stripe::Allocate(Key key, uint64_t hash, bool for_prefetch) {
  const uint32_t at = unused_ > 0    ? TakeUnused()
                      : reserve_ > 0 ? EvictClean(for_prefetch)
                                     : kNoSlot;
  if (at == kNoSlot) return kNoSlot;
  SlotHeader& header = slot(at);
  header.key = key;
  const bool queued = header.has(SlotHeader::kQueued);
  SetState(header, SlotState::kUnknown);
  header.flags = 0;
  header.pin = 0;
  header.meta().score = 0;
  index_.Insert(hash, at);
  if (has_policy_) queued ? policy_.Restart(at) : policy_.Insert(at, hash);
  return at;
}

void Stripe::Free(uint32_t at) {
  SlotHeader& header = slot(at);
  index_.Remove(IndexHash(header.key), at);
  MarkClean(at);
  SetState(header, SlotState::kFree);
  header.flags = SlotHeader::kQueued;
  header.key = std::exchange(first_free_, at);
  ++unused_;
}

Key Stripe::DropVictim() {
  const uint32_t at = policy_.Victim([](uint32_t) { return false; }).value_or(0);
  const Key key = slot(at).key;
  policy_.Evicted(at, IndexHash(key));
  Free(at);
  slot(at).clear(SlotHeader::kQueued);
  ++evictions_;
  return key;
}

void Stripe::BeginPrefetch() {
  current_pin_ = current_pin_ == UINT8_MAX ? 1 : current_pin_ + 1;
  live_pins_ = std::min<uint8_t>(live_pins_ + 1, PrefetchBudget::kMostAnnounced);
}

bool Stripe::Busy(const SlotHeader& header) const {
  return header.state == SlotState::kFilling || PinnedByLast(header, live_pins_);
}

bool Stripe::ChooseVictim() {
  const std::optional<uint32_t> victim =
      policy_.Victim([&](uint32_t at) { return Busy(slot(at)); });
  if (!victim) return false;
  SlotHeader& header = slot(*victim);
  header.flags |= SlotHeader::kCold;
  (header.has(SlotHeader::kDirty) ? to_write_ : ready_).Push(*victim);
  return true;
}

bool Stripe::Spared(uint32_t at) {
  SlotHeader& header = slot(at);
  if (!header.has(SlotHeader::kWanted) && !Busy(header)) return false;
  header.clear(SlotHeader::kCold | SlotHeader::kWanted);
  policy_.Spare(at);
  return true;
}

uint32_t Stripe::EvictClean(bool for_prefetch) {
  while (true) {
    if (ready_.empty()) {
      if (to_write_.size() >= reserve_) return kNoSlot;
      if (ChooseVictim()) continue;
      if (for_prefetch || live_pins_ == 0 || !to_write_.empty()) return kNoSlot;
      live_pins_ = 0;
      continue;
    }
    if (ready_.size() > 2 * kAhead) {
      PrefetchLine(&slot(ready_.Peek(2 * kAhead)));
      const uint64_t later = IndexHash(slot(ready_.Peek(kAhead)).key);
      index().Prefetch(later);
      policy_.Expect(later);
    }
    const uint32_t at = ready_.Pop();
    if (Spared(at)) continue;
    if (slot(at).has(SlotHeader::kDirty | SlotHeader::kWriting)) {
      to_write_.Push(at);
      continue;
    }
    const uint64_t hash = IndexHash(slot(at).key);
    index_.Remove(hash, at);
    policy_.Evicted(at, hash);
    evictions_ += slot(at).state == SlotState::kLive ? 1 : 0;
    return at;
  }
}

void Stripe::MarkClean(uint32_t at) {
  if (!slot(at).has(SlotHeader::kDirty)) return;
  slot(at).clear(SlotHeader::kDirty);
  dirty_bits_[at / 64] &= ~(uint64_t{1} << (at % 64));
  --dirty_;
}

void Stripe::MarkAbsent(uint32_t at) {
  slot(at).meta().score = 0;
  policy_.Restart(at);
  SetState(slot(at), SlotState::kAbsent);
}

uint32_t Stripe::NextDirty(uint32_t from) const {
  uint64_t mask = ~uint64_t{0} << (from % 64);
  for (size_t word = from / 64; dirty_ > 0 && word < dirty_bits_.size(); ++word) {
    const uint64_t bits = dirty_bits_[word] & std::exchange(mask, ~uint64_t{0});
    if (bits != 0) return word * 64 + std::countr_zero(bits);
  }
  return kNoSlot;
}

// A write while the copy is on its way makes the row dirty again, and kWriting keeps it in its slot
// until the stores have it.
void Stripe::CopyOut(uint32_t number, uint32_t at, Outgoing& batch) {
  SlotHeader& header = slot(at);
  MarkClean(at);
  header.flags |= SlotHeader::kWriting;
  batch.sources.push_back({number, at});
  if (header.state != SlotState::kLive) return batch.erased.push_back(header.key);
  const size_t row_bytes = stride_ - sizeof(SlotHeader);
  std::memcpy(batch.rows + batch.keys.size() * row_bytes, header.row(), row_bytes);
  batch.keys.push_back(header.key);
}

bool Stripe::TakeCold(uint32_t number, Outgoing& batch) {
  bool moved = false;
  while (dirty_ > 0 && unused_ + ready_.size() + to_write_.size() < reserve_ && ChooseVictim()) {
    moved = true;
  }
  while (!to_write_.empty() && !batch.full()) {
    if (to_write_.size() > kAhead) PrefetchRange(&slot(to_write_.Peek(kAhead)), stride_);
    const uint32_t at = to_write_.Pop();
    moved = true;
    if (Spared(at)) continue;
    if (slot(at).has(SlotHeader::kDirty)) CopyOut(number, at, batch);
    ready_.Push(at);
  }
  return moved;
}

bool Stripe::TakeDirty(uint32_t number, uint32_t& cursor, Outgoing& batch) {
  for (cursor = NextDirty(cursor); cursor != kNoSlot; cursor = NextDirty(cursor + 1)) {
    if (batch.full()) return false;
    CopyOut(number, cursor, batch);
  }
  return true;
}

void Stripe::Clear() {
  slots_.Zero();
  index_.Reset(0);
  if (has_policy_) policy_.Clear();
  high_water_ = live_ = dirty_ = 0;
  unused_ = capacity_;
  first_free_ = kNoSlot;
  dirty_bits_.clear();
  ready_.Clear();
  to_write_.Clear();
}

void Stripe::AddTo(TierStats& stats) const {
  stats.hits += hits_;
  stats.misses += misses_;
  stats.rows += live_;
  stats.bytes += high_water_ * stride_;
  stats.dirty_rows += reserve_ > 0 ? dirty_ : 0;
  stats.evictions += evictions_;
}

}  // namespace embertier
