#include "tiers/host/stripe.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace embertier {
namespace {

constexpr int kCollapseToHugePage = 25;  // MADV_COLLAPSE, from Linux 6.1; harmless before.
constexpr uint32_t kAhead = 8;

// The part-filled huge pages of all size classes must stay within a sixteenth of the budget.
size_t SmallPageBytes(const Stripe::Options& options, size_t bytes) {
  return (options.elastic && bytes < 16 * options.size_classes * kHugePage ? 16 : 1) * kHugePage;
}

// Scores are never negative, so their bits order as they do.
size_t RankOffset(std::optional<EvictionPolicy> policy) {
  return policy == EvictionPolicy::kScore ? sizeof(SlotHeader) + offsetof(RowMeta, score)
                                          : offsetof(SlotHeader, rank);
}

}  // namespace

Stripe::Stripe(const Options& options, Pages slots, SlotIndex::Bucket* buckets)
    : options_(options),
      slots_(std::move(slots)),
      stride_(sizeof(SlotHeader) + options.row_bytes),
      small_page_bytes_(std::min(slots_.size(), SmallPageBytes(options, slots_.size()))),
      index_(buckets, options.capacity, options.elastic, options.row_bytes),
      has_policy_(options.policy.has_value()),
      policy_(options.policy.value_or(EvictionPolicy::kLru), has_policy_ ? options.capacity : 0,
              slots_.data() + RankOffset(options.policy), stride_),
      ready_(policy_.queue_memory()),
      to_write_(policy_.queue_memory()),
      shadow_(options.shadow_slots) {
  dirty_bits_.reserve(options.capacity / 64 + 1);
  SetLimit(options.spare != nullptr ? options.first_limit : options.capacity);
  // A nearly empty table must not cost a huge page for each stripe.
  madvise(slots_.data(), small_page_bytes_, MADV_NOHUGEPAGE);
}

void Stripe::SetLimit(uint32_t limit) {
  unused_ += limit - limit_.exchange(limit, std::memory_order_relaxed);
  policy_.Resize(limit);
  if (options_.reserve == 0) return;
  reserve_ = std::clamp(limit / 8, 1U, std::max(options_.reserve, limit / 256));
}

void Stripe::Grow(uint32_t slots) {
  const uint32_t taken = std::min(slots, options_.capacity - limit());
  SetLimit(limit() + taken);
  if (taken < slots) *options_.spare += (slots - taken) * options_.slot_cost;
}

// A little at a time, so that the stripes get even shares.
void Stripe::TakeFromSpare() {
  const uint64_t wanted = std::min(limit() / 16 + 1, options_.capacity - limit());
  uint64_t bytes = options_.spare->load(std::memory_order_relaxed);
  uint64_t slots = 0;
  do {
    slots = std::min(wanted, bytes / options_.slot_cost);
    if (slots == 0) return;
  } while (!options_.spare->compare_exchange_weak(bytes, bytes - slots * options_.slot_cost));
  Grow(slots);
}

uint32_t Stripe::Shrink(uint32_t slots) {
  while (unused_ < slots) {
    const uint32_t at = EvictClean(/*for_prefetch=*/true);
    if (at == kNoSlot) break;
    PushFree(at);
  }
  slots = std::min(slots, unused_);
  SetLimit(limit() - slots);
  return slots;
}

void Stripe::Move(uint32_t from, uint32_t to) {
  SlotHeader& old = slot(from);
  const bool dirty = old.has(SlotHeader::kDirty);
  MarkClean(from);
  std::memcpy(&slot(to), &old, stride_);
  if (dirty) MarkDirty(to, slot(to));
  index_.Remove(old.hash(), from);
  index_.Insert(old.hash(), to);
  old.key = to;
}

void Stripe::Compact() {
  if (first_free_ == kNoSlot) return;
  const uint32_t end = limit() - unused_;
  for (uint32_t last = high_water_; first_free_ != kNoSlot;) {
    const uint32_t hole = std::exchange(first_free_, static_cast<uint32_t>(slot(first_free_).key));
    if (hole >= end) continue;
    while (slot(--last).state == SlotState::kFree) continue;
    Move(last, hole);
  }
  const auto new_slot = [&](uint32_t at) {
    return at < end ? at : static_cast<uint32_t>(slot(at).key);
  };
  policy_.Renumber(new_slot);
  ready_.Renumber(new_slot);
  to_write_.Renumber(new_slot);
  ++compactions_;
  high_water_ = end;
  dirty_bits_.resize(DivideRoundingUp<size_t>(end, 64));
  slots_.Zero(end * stride_);
  if (const size_t full = end * stride_ / kHugePage * kHugePage; full < small_page_bytes_) {
    madvise(slots_.data() + full, small_page_bytes_ - full, MADV_NOHUGEPAGE);
  }
  if (index_.Oversized(end)) RebuildIndex();
}

void Stripe::RebuildIndex() {
  index_.Reset(high_water_);
  constexpr uint32_t kFar = 32;
  for (uint32_t at = 0; at < high_water_; ++at) {
    if (at + kFar < high_water_) {
      PrefetchLine(&slot(at + kFar));
      index().Prefetch(slot(at + kFar / 2).hash());
    }
    if (slot(at).state != SlotState::kFree) index_.Insert(slot(at).hash(), at);
  }
}

uint32_t Stripe::TakeUnused() {
  --unused_;
  if (first_free_ != kNoSlot) {
    return std::exchange(first_free_, static_cast<uint32_t>(slot(first_free_).key));
  }
  if (index_.Crowded(high_water_ + 1)) RebuildIndex();
  if (high_water_ % 64 == 0) dirty_bits_.push_back(0);
  const size_t full = (high_water_ + 1) * stride_ / kHugePage * kHugePage;
  if (full > high_water_ * stride_ && full <= small_page_bytes_) {
    madvise(slots_.data() + full - kHugePage, kHugePage, MADV_HUGEPAGE);
    madvise(slots_.data() + full - kHugePage, kHugePage, kCollapseToHugePage);
  }
  return high_water_++;
}

uint32_t Stripe::Allocate(Key key, TableId table, uint64_t hash, bool for_prefetch) {
  if (unused_ == 0 && options_.spare != nullptr) TakeFromSpare();
  const uint32_t at = unused_ > 0    ? TakeUnused()
                      : reserve_ > 0 ? EvictClean(for_prefetch)
                                     : kNoSlot;
  if (at == kNoSlot) return kNoSlot;
  SlotHeader& header = slot(at);
  header.key = key;
  header.table = table;
  const bool queued = header.has(SlotHeader::kQueued);
  SetState(header, SlotState::kUnknown);
  header.flags = 0;
  header.pin = 0;
  header.meta().score = 0;
  index_.Insert(hash, at);
  shadow_.Missed(hash);
  if (has_policy_) queued ? policy_.Restart(at) : policy_.Insert(at, hash);
  return at;
}

void Stripe::PushFree(uint32_t at) {
  SlotHeader& header = slot(at);
  SetState(header, SlotState::kFree);
  header.flags = 0;
  header.key = std::exchange(first_free_, at);
  ++unused_;
}

void Stripe::Free(uint32_t at) {
  index_.Remove(slot(at).hash(), at);
  MarkClean(at);
  PushFree(at);
  slot(at).flags = SlotHeader::kQueued;
}

std::pair<Key, TableId> Stripe::DropVictim() {
  const uint32_t at = policy_.Victim([](uint32_t) { return false; }).value_or(0);
  const SlotHeader victim = slot(at);
  policy_.Evicted(at, victim.hash());
  Free(at);
  slot(at).clear(SlotHeader::kQueued);
  ++evictions_;
  return {victim.key, TableId{victim.table}};
}

void Stripe::BeginPrefetch(uint8_t under_way) {
  current_pin_ = current_pin_ == UINT8_MAX ? 1 : current_pin_ + 1;
  live_pins_ = std::min<uint8_t>(live_pins_ + 1, under_way);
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
      const uint64_t later = slot(ready_.Peek(kAhead)).hash();
      index().Prefetch(later);
      policy_.Expect(later);
    }
    const uint32_t at = ready_.Pop();
    if (Spared(at)) continue;
    if (slot(at).has(SlotHeader::kDirty | SlotHeader::kWriting)) {
      to_write_.Push(at);
      continue;
    }
    const uint64_t hash = slot(at).hash();
    index_.Remove(hash, at);
    policy_.Evicted(at, hash);
    shadow_.Evicted(hash);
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
  if (header.state != SlotState::kLive) return batch.erased.push_back(header.key, header.table);
  const size_t row_bytes = stride_ - sizeof(SlotHeader);
  std::memcpy(batch.rows + batch.keys.size() * row_bytes, header.row(), row_bytes);
  batch.keys.push_back(header.key, header.table);
}

bool Stripe::TakeCold(uint32_t number, Outgoing& batch) {
  bool moved = false;
  const bool grows = HasSpare();
  while (!grows && dirty_ > 0 && unused_ + ready_.size() + to_write_.size() < reserve_ &&
         ChooseVictim()) {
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
  unused_ = limit();
  first_free_ = kNoSlot;
  dirty_bits_.clear();
  ready_.Clear();
  to_write_.Clear();
}

void Stripe::Drop(std::span<const TableId> tables) {
  for (uint32_t at = 0; at < high_water_; ++at) {
    SlotHeader& header = slot(at);
    if (header.state == SlotState::kFree ||
        !std::ranges::binary_search(tables, TableId{header.table}))
      continue;
    if (options_.reserve == 0) {
      Free(at);
      continue;
    }
    // The slot keeps its place in the queues, and is reused in its turn.
    MarkClean(at);
    MarkAbsent(at);
    SetState(header, SlotState::kUnknown);
    header.pin = 0;
  }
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
