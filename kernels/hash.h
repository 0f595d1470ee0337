// Key hashes. Each level mixes with its own constant, so that the keys of one worker still spread
// over all of its shards and buckets.
#ifndef EMBERTIER_KERNELS_HASH_H_
#define EMBERTIER_KERNELS_HASH_H_

#include <cstdint>

#include "kernels/portable.h"

namespace embertier {

// The SplitMix64 finalizer, a bijection. Stored data depends on it.
EMBERTIER_HD constexpr uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15ULL;

// Maps uniform bits to [0, n) without a division.
EMBERTIER_HD constexpr uint32_t ScaleTo(uint32_t bits, uint32_t n) {
  return static_cast<uint32_t>((uint64_t{bits} * n) >> 32);
}

// Which worker owns a key. Stored data depends on it.
EMBERTIER_HD constexpr uint32_t WorkerOf(int64_t key, uint32_t workers) {
  return ScaleTo(static_cast<uint32_t>(Mix64(static_cast<uint64_t>(key) + kGoldenRatio) >> 32),
                 workers);
}

// For tables in memory; nothing stored depends on it.
EMBERTIER_HD constexpr uint64_t IndexHash(int64_t key, uint64_t table = 0) {
  // No well-known multiplier: ids that were hashed with it would collide across the tables.
  constexpr uint64_t kTableStep = 0xb7f3a9c15e24d86bULL;
  return Mix64((static_cast<uint64_t>(key) + table * kTableStep) ^ 0x5851f42d4c957f2dULL);
}

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_HASH_H_
