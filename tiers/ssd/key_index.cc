#include "tiers/ssd/key_index.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/guarded.h"
#include "base/status.h"
#include "kernels/hash.h"
#include "kernels/prefetch.h"

namespace embertier::ssd {
namespace {

// In slots for each 100 keys: a part grows below kFewest, and shrinks above kMost (22.8 bytes a
// key).
constexpr uint64_t kFewest = 125;
constexpr uint64_t kAfterShrinking = 150;
constexpr uint64_t kAfterGrowing = 175;
constexpr uint64_t kMost = 190;
constexpr size_t kSmallPartBytes = size_t{64} << 10;  // Pages come in units of this.

std::atomic<uint64_t> total_probes{0};

}  // namespace

// The tag is the hash shifted left by 4. All zeros is an empty slot.
struct __attribute__((packed, aligned(4))) KeyIndex::Slot {
  uint64_t high;  // The tag, over the top 4 bits of location + 1.
  uint32_t low;

  static Slot Of(uint64_t tag, Location location) {
    return {tag | (location + 1) >> 32, static_cast<uint32_t>(location + 1)};
  }
  bool empty() const { return (high | low) == 0; }
  uint64_t tag() const { return high & ~uint64_t{kParts - 1}; }
  Location location() const { return ((high & (kParts - 1)) << 32 | low) - 1; }
};

inline size_t KeyIndex::Part::Start(uint64_t tag) const {
  return static_cast<size_t>((static_cast<__uint128_t>(tag) * capacity) >> 64);
}

inline size_t KeyIndex::Part::Probe(uint64_t tag, uint64_t& probes) const {
  size_t index = Start(tag);
  for (++probes; slots()[index].tag() != tag && !slots()[index].empty(); ++probes) {
    if (++index == capacity) index = 0;
  }
  return index;
}

// Pulls back the slots that were pushed past this one, so that no marker is left behind.
void KeyIndex::Part::Vacate(size_t index, uint64_t& probes) {
  const auto distance = [&](size_t from, size_t to) {
    return to >= from ? to - from : to + capacity - from;
  };
  for (size_t next = index;; ++probes) {
    if (++next == capacity) next = 0;
    const Slot slot = slots()[next];
    if (slot.empty()) break;
    if (distance(Start(slot.tag()), next) < distance(index, next)) continue;
    slots()[index] = slot;
    index = next;
  }
  slots()[index] = {};
  --size;
}

// Slots are in the order of their tags, so this reads and writes memory in sequence.
absl::Status KeyIndex::Part::Resize(uint64_t least_slots) {
  static_assert(sizeof(Slot) == 12 && kLocationBits == 32 + kPartBits);
  Part next;
  ASSIGN_OR_RETURN(next.memory, Pages::Map((least_slots + 1) * sizeof(Slot)));
  next.capacity = next.memory.size() / sizeof(Slot);
  next.size = size;
  uint64_t probes = 0;
  for (const Slot& slot : std::span(slots(), size == 0 ? 0 : capacity)) {
    if (!slot.empty()) next.slots()[next.Probe(slot.tag(), probes)] = slot;
  }
  total_probes.fetch_add(probes, std::memory_order_relaxed);
  *this = std::move(next);
  return absl::OkStatus();
}

uint64_t KeyIndex::TotalProbes() { return total_probes.load(std::memory_order_relaxed); }

KeyIndex::KeyIndex() : salt_(Mix64(std::chrono::steady_clock::now().time_since_epoch().count())) {}

inline uint64_t KeyIndex::Hash(Key key) const { return Mix64(static_cast<uint64_t>(key) ^ salt_); }

template <typename Visit>
void KeyIndex::ProbeEach(std::span<const Key> keys, Visit visit) const {
  constexpr size_t kAhead = 16;
  std::array<uint64_t, kAhead> hashes = {};
  uint64_t probes = 0;
  for (size_t i = 0; i < keys.size() + kAhead; ++i) {
    uint64_t& hash = hashes[i % kAhead];
    if (i >= kAhead) visit(i - kAhead, hash >> (64 - kPartBits), hash << kPartBits, probes);
    if (i >= keys.size()) continue;
    hash = Hash(keys[i]);
    const Part& part = parts_[hash >> (64 - kPartBits)];
    const auto start = reinterpret_cast<uintptr_t>(part.slots() + part.Start(hash << kPartBits));
    PrefetchLine(reinterpret_cast<const void*>(start));
    PrefetchLine(reinterpret_cast<const void*>(start + 64));
  }
  total_probes.fetch_add(probes, std::memory_order_relaxed);
}

uint64_t KeyIndex::size() const {
  uint64_t total = 0;
  for (const Part& part : parts_) total += part.size;
  return total;
}

uint64_t KeyIndex::bytes() const {
  uint64_t total = 0;
  for (const Part& part : parts_) total += part.memory.size();
  return total;
}

void KeyIndex::Find(std::span<const Key> keys, Location* locations) const {
  ProbeEach(keys, [&](size_t i, size_t number, uint64_t tag, uint64_t& probes) {
    const Part& part = parts_[number];
    locations[i] = part.size == 0 ? kNowhere : part.slots()[part.Probe(tag, probes)].location();
  });
}

absl::Status KeyIndex::Exchange(std::span<const Key> keys, Location* locations) {
  // Room is made for each key as if it were new, so that nothing can fail half-way.
  std::array<uint64_t, kParts> coming = {};
  for (const Key key : keys) ++coming[Hash(key) >> (64 - kPartBits)];
  for (size_t number = 0; number < kParts; ++number) {
    Part& part = parts_[number];
    const uint64_t most = part.size + coming[number];
    if (most * kFewest > part.capacity * 100) {
      RETURN_IF_ERROR(part.Resize(std::max(part.size * kAfterGrowing, most * kFewest) / 100));
    }
  }
  ProbeEach(keys, [&](size_t i, size_t number, uint64_t tag, uint64_t& probes) {
    Part& part = parts_[number];
    Slot& slot = part.slots()[part.Probe(tag, probes)];
    const Location old = slot.location();
    part.size += slot.empty() ? 1 : 0;
    slot = Slot::Of(tag, locations[i]);
    locations[i] = old;
  });
  return absl::OkStatus();
}

void KeyIndex::Erase(std::span<const Key> keys, Location* locations) {
  ProbeEach(keys, [&](size_t i, size_t number, uint64_t tag, uint64_t& probes) {
    Part& part = parts_[number];
    locations[i] = kNowhere;
    if (part.size == 0) return;
    const size_t index = part.Probe(tag, probes);
    locations[i] = part.slots()[index].location();
    if (locations[i] != kNowhere) part.Vacate(index, probes);
  });
  for (Part& part : parts_) {
    if (part.memory.size() > part.size * kMost / 100 * sizeof(Slot) + kSmallPartBytes) {
      // Without memory for the smaller part, the larger one serves.
      Guarded([&] { return part.Resize(part.size * kAfterShrinking / 100); }).IgnoreError();
    }
  }
}

absl::Status KeyIndex::Reserve(uint64_t keys) {
  const uint64_t slots = keys / kParts * kAfterShrinking / 100;
  for (Part& part : parts_) {
    if (slots > part.capacity) RETURN_IF_ERROR(part.Resize(slots));
  }
  return absl::OkStatus();
}

}  // namespace embertier::ssd
