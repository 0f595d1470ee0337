#include "api/cli/simulator.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "eviction/policy.h"
#include "kernels/hash.h"

namespace embertier {

uint64_t CountMisses(EvictionPolicy policy, uint64_t capacity_rows, std::span<const Key> keys,
                     size_t warm_up) {
  const auto capacity =
      static_cast<uint32_t>(std::min<uint64_t>({capacity_rows, keys.size(), UINT32_MAX}));
  std::vector<uint32_t> ranks(capacity);
  Policy victims(policy, capacity, reinterpret_cast<std::byte*>(ranks.data()), sizeof(uint32_t));
  absl::flat_hash_map<Key, uint32_t> slots;
  std::vector<Key> owners;
  uint64_t misses = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (const auto found = slots.find(keys[i]); found != slots.end()) {
      victims.Touch(found->second);
      continue;
    }
    misses += i >= warm_up ? 1 : 0;
    auto slot = static_cast<uint32_t>(owners.size());
    if (slot < capacity) {
      owners.push_back(keys[i]);
    } else {
      slot = victims.Victim([](uint32_t) { return false; }).value_or(0);
      victims.Evicted(slot, IndexHash(owners[slot]));
      slots.erase(owners[slot]);
      owners[slot] = keys[i];
    }
    slots[keys[i]] = slot;
    victims.Insert(slot, IndexHash(keys[i]));
  }
  return misses;
}

}  // namespace embertier
