#include "eviction/policy.h"

#include <algorithm>

namespace embertier {
namespace {

uint16_t Fingerprint(uint64_t hash) { return static_cast<uint16_t>(hash >> 32) | 1; }

}  // namespace

Policy::Policy(EvictionPolicy kind, uint32_t capacity, std::byte* ranks, size_t stride)
    : kind_(kind), capacity_(capacity), ranks_(ranks), stride_(stride), queue_memory_(capacity) {
  if (kind == EvictionPolicy::kAdaptive) ghosts_.reserve(capacity);
}

void Policy::Insert(uint32_t slot, uint64_t hash) {
  Restart(slot);
  if (kind_ != EvictionPolicy::kAdaptive) return main_.Push(slot);
  if (ghosts_.empty() || ghosts_[GhostOf(hash)] != Fingerprint(hash)) {
    return small_.Push(slot);
  }
  Spare(slot);
}

void Policy::Restart(uint32_t slot) {
  if (kind_ == EvictionPolicy::kScore) return;
  SetRank(slot, 0);
  if (kind_ != EvictionPolicy::kAdaptive) Touch(slot);
}

void Policy::Spare(uint32_t slot) {
  if (kind_ == EvictionPolicy::kAdaptive) SetRank(slot, kInMain);
  main_.Push(slot);
}

void Policy::Evicted(uint32_t slot, uint64_t hash) {
  if (kind_ != EvictionPolicy::kAdaptive || (Rank(slot) & kInMain) != 0) return;
  if (ghosts_.empty()) ghosts_.resize(capacity_);
  ghosts_[GhostOf(hash)] = Fingerprint(hash);
}

void Policy::Resize(uint32_t slots) {
  capacity_ = slots;
  // Resizing the ghosts loses them, so they follow only roughly.
  if (ghosts_.size() > slots + slots / 2 || ghosts_.size() < slots - slots / 3) ghosts_.clear();
}

void Policy::Renumber(absl::FunctionRef<uint32_t(uint32_t)> new_slot) {
  small_.Renumber(new_slot);
  main_.Renumber(new_slot);
}

void Policy::Clear() {
  small_.Clear();
  main_.Clear();
  ghosts_.clear();
}

uint32_t Policy::Pop(SlotQueue& queue) {
  constexpr uint32_t kAhead = 16;
  if (queue.size() > kAhead) PrefetchLine(ranks_ + queue.Peek(kAhead) * stride_);
  return queue.Pop();
}

std::optional<uint32_t> Policy::Victim(absl::FunctionRef<bool(uint32_t)> busy) {
  if (kind_ != EvictionPolicy::kAdaptive) return FromSample(busy);
  // A busy row at the head means that the small queue is shorter than the caller's pipeline, so the
  // main queue gives up a slot instead.
  if (auto slot = FromSmall(busy, capacity_ / 10, 1)) return slot;
  if (auto slot = FromMain(busy)) return slot;
  if (auto slot = FromSmall(busy, 0, small_.size())) return slot;
  return FromMain(busy);
}

std::optional<uint32_t> Policy::FromSmall(absl::FunctionRef<bool(uint32_t)> busy, size_t keep,
                                          size_t patience) {
  while (small_.size() > keep && patience > 0) {
    const uint32_t slot = Pop(small_);
    if ((Rank(slot) & kUses) != 0) {
      Spare(slot);
    } else if (busy(slot)) {
      small_.Push(slot);
      --patience;
    } else {
      return slot;
    }
  }
  return std::nullopt;
}

std::optional<uint32_t> Policy::FromMain(absl::FunctionRef<bool(uint32_t)> busy) {
  for (size_t left = main_.size() * (kUses + 1); left > 0; --left) {
    const uint32_t slot = Pop(main_);
    if ((Rank(slot) & kUses) != 0) {
      SetRank(slot, Rank(slot) - 1);
    } else if (!busy(slot)) {
      return slot;
    }
    main_.Push(slot);
  }
  return std::nullopt;
}

std::optional<uint32_t> Policy::FromSample(absl::FunctionRef<bool(uint32_t)> busy) {
  constexpr int kSample = 16;
  // Measured back from the clock, so that its wrapping does no harm.
  const uint32_t origin = kind_ == EvictionPolicy::kLru ? clock_ + 1 : 0;
  uint32_t lowest = 0;
  int sampled = 0;
  for (size_t left = main_.size(); left > 0 && sampled < kSample; --left) {
    uint32_t slot = Pop(main_);
    if (!busy(slot)) {
      if (sampled++ == 0) {
        lowest = slot;
        continue;
      }
      if (Rank(slot) - origin < Rank(lowest) - origin) std::swap(slot, lowest);
    }
    main_.Push(slot);
  }
  return sampled > 0 ? std::optional(lowest) : std::nullopt;
}

}  // namespace embertier
