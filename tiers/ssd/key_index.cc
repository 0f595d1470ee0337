#include "tiers/ssd/key_index.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "base/guarded.h"
#include "base/status.h"
#include "kernels/hash.h"
#include "kernels/prefetch.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

// In slots for each 100 keys: a part grows below kFewest, and shrinks above kMost (22.8 bytes a
// key).
constexpr uint64_t kFewest = 125;
constexpr uint64_t kAfterShrinking = 150;
constexpr uint64_t kAfterGrowing = 175;
constexpr uint64_t kMost = 190;
constexpr uint64_t kSpareSlots = 2;  // One is always empty.
// Smaller parts come from the heap: a process may have only so many mappings, of whole pages.
constexpr size_t kLargePartBytes = size_t{256} << 10;

std::atomic<uint64_t> total_probes{0};

}  // namespace

inline size_t KeyIndex::Part::Start(uint64_t tag) const {
  return static_cast<size_t>((static_cast<__uint128_t>(tag) * capacity) >> 64);
}

inline size_t KeyIndex::Part::Probe(uint64_t tag, uint64_t& probes) const {
  size_t index = Start(tag);
  for (++probes; slots[index].tag() != tag && !slots[index].empty(); ++probes) {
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
    const Slot slot = slots[next];
    if (slot.empty()) break;
    if (distance(Start(slot.tag()), next) < distance(index, next)) continue;
    slots[index] = slot;
    index = next;
  }
  slots[index] = {};
  --size;
}

// Slots are in the order of their tags, so this reads and writes memory in sequence.
absl::Status KeyIndex::Part::Resize(uint64_t least_slots) {
  static_assert(sizeof(Slot) == 12 && kLocationBits == 32 + kPartBits);
  Part next;
  next.capacity = least_slots + kSpareSlots;
  if (next.capacity * sizeof(Slot) < kLargePartBytes) {
    next.small = std::make_unique<Slot[]>(next.capacity);
    next.slots = next.small.get();
  } else {
    ASSIGN_OR_RETURN(next.large, Pages::Map(next.capacity * sizeof(Slot)));
    next.slots = reinterpret_cast<Slot*>(next.large.data());
  }
  next.size = size;
  uint64_t probes = 0;
  for (const Slot& slot : std::span(slots, size == 0 ? 0 : capacity)) {
    if (!slot.empty()) next.slots[next.Probe(slot.tag(), probes)] = slot;
  }
  total_probes.fetch_add(probes, std::memory_order_relaxed);
  *this = std::move(next);
  return absl::OkStatus();
}

uint64_t KeyIndex::TotalProbes() { return total_probes.load(std::memory_order_relaxed); }

KeyIndex::KeyIndex() : salt_(Mix64(std::chrono::steady_clock::now().time_since_epoch().count())) {}

KeyIndex::Parts& KeyIndex::MakePartsOf(TableId table) {
  if (table >= tables_.size()) tables_.resize(table + 1);
  if (!tables_[table]) tables_[table] = std::make_unique<Parts>();
  return *tables_[table];
}

template <typename Visit>
void KeyIndex::ProbeEach(KeySpan keys, Visit visit) const {
  constexpr size_t kAhead = 16;
  std::array<std::pair<Part*, uint64_t>, kAhead> ahead = {};
  uint64_t probes = 0;
  for (size_t i = 0; i < keys.size() + kAhead; ++i) {
    auto& [part, tag] = ahead[i % kAhead];
    if (i >= kAhead) visit(i - kAhead, part, tag, probes);
    if (i >= keys.size()) continue;
    const uint64_t hash = Hash(keys[i]);
    Parts* const parts = PartsOf(keys.table(i));
    part = parts != nullptr ? &(*parts)[hash >> (64 - kPartBits)] : nullptr;
    tag = hash << kPartBits;
    if (part == nullptr) continue;
    const auto start = reinterpret_cast<uintptr_t>(part->slots + part->Start(tag));
    PrefetchLine(reinterpret_cast<const void*>(start));
    PrefetchLine(reinterpret_cast<const void*>(start + 64));
  }
  total_probes.fetch_add(probes, std::memory_order_relaxed);
}

uint64_t KeyIndex::size(TableId table) const {
  uint64_t total = 0;
  if (const Parts* parts = PartsOf(table)) {
    for (const Part& part : *parts) total += part.size;
  }
  return total;
}

uint64_t KeyIndex::bytes() const {
  uint64_t total = tables_.capacity() * sizeof(tables_[0]);
  for (const auto& parts : tables_) {
    if (!parts) continue;
    for (const Part& part : *parts) total += sizeof(part) + part.capacity * sizeof(Slot);
  }
  return total;
}

void KeyIndex::Find(KeySpan keys, Location* locations) const {
  ProbeEach(keys, [&](size_t i, const Part* part, uint64_t tag, uint64_t& probes) {
    locations[i] = part == nullptr || part->size == 0
                       ? kNowhere
                       : part->slots[part->Probe(tag, probes)].location();
  });
}

absl::Status KeyIndex::MakeRoom(KeySpan keys) {
  std::vector<Part*> touched;
  touched.reserve(kParts);
  const absl::Cleanup reset = [&] {
    for (Part* part : touched) part->coming = 0;
  };
  for (size_t i = 0; i < keys.size(); ++i) {
    Parts* parts = PartsOf(keys.table(i));
    if (parts == nullptr) parts = &MakePartsOf(keys.table(i));
    Part& part = (*parts)[Hash(keys[i]) >> (64 - kPartBits)];
    if (part.coming == 0) touched.push_back(&part);
    ++part.coming;
  }
  // Each key is taken to be new, unless that would make a small table too large.
  const auto needed = [](const Part* part) { return (part->size + part->coming) * kFewest; };
  if (std::ranges::any_of(touched, [&](const Part* part) {
        return part->size != 0 &&
               needed(part) > std::max(part->capacity * 100, part->size * kAfterGrowing);
      })) {
    ProbeEach(keys, [](size_t, Part* part, uint64_t tag, uint64_t& probes) {
      if (part->size != 0 && !part->slots[part->Probe(tag, probes)].empty()) --part->coming;
    });
  }
  for (Part* part : touched) {
    if (needed(part) <= part->capacity * 100) continue;
    RETURN_IF_ERROR(part->Resize(std::max(part->size * kAfterGrowing, needed(part)) / 100));
  }
  return absl::OkStatus();
}

absl::Status KeyIndex::Exchange(KeySpan keys, Location* locations) {
  RETURN_IF_ERROR(MakeRoom(keys));  // So that nothing can fail half-way.
  uint64_t added = 0;
  ProbeEach(keys, [&](size_t i, Part* part, uint64_t tag, uint64_t& probes) {
    Slot& slot = part->slots[part->Probe(tag, probes)];
    const Location old = slot.location();
    const size_t is_new = slot.empty() ? 1 : 0;
    part->size += is_new;
    added += is_new;
    slot = Slot::Of(tag, locations[i]);
    locations[i] = old;
  });
  size_ += added;
  return absl::OkStatus();
}

void KeyIndex::Erase(KeySpan keys, Location* locations) {
  uint64_t erased = 0;
  ProbeEach(keys, [&](size_t i, Part* part, uint64_t tag, uint64_t& probes) {
    locations[i] = kNowhere;
    if (part == nullptr || part->size == 0) return;
    const size_t index = part->Probe(tag, probes);
    locations[i] = part->slots[index].location();
    if (locations[i] == kNowhere) return;
    part->Vacate(index, probes);
    ++erased;
  });
  size_ -= erased;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (locations[i] == kNowhere) continue;
    Part& part = (*tables_[keys.table(i)])[Hash(keys[i]) >> (64 - kPartBits)];
    if (part.capacity <= part.size * kMost / 100 + 2 * kSpareSlots) continue;
    // Without memory for the smaller part, the larger one serves.
    if (!Guarded([&] { return part.Resize(part.size * kAfterShrinking / 100); }).ok()) return;
  }
}

void KeyIndex::ForEach(TableId table, absl::FunctionRef<void(Key, Location)> visit) const {
  const Parts* const parts = PartsOf(table);
  for (uint64_t number = 0; parts != nullptr && number < kParts; ++number) {
    const Part& part = (*parts)[number];
    for (const Slot& slot : std::span(part.slots, part.capacity)) {
      if (slot.empty()) continue;
      const uint64_t hash = number << (64 - kPartBits) | slot.tag() >> kPartBits;
      visit(static_cast<Key>(Unmix64(hash) ^ salt_), slot.location());
    }
  }
}

void KeyIndex::Clear(TableId table) {
  size_ -= size(table);
  if (table < tables_.size()) tables_[table].reset();
}

void KeyIndex::Clear() {
  tables_.clear();
  size_ = 0;
}

absl::Status KeyIndex::Reserve(TableId table, uint64_t keys) {
  const uint64_t slots = keys / kParts * kAfterShrinking / 100;
  for (Part& part : MakePartsOf(table)) {
    if (slots > part.capacity) RETURN_IF_ERROR(part.Resize(slots));
  }
  return absl::OkStatus();
}

}  // namespace embertier::ssd
