// What a kernel body may use: a tile of lanes, atomics and wide loads. Under CUDA these are
// intrinsics; on the emulated device they are loops.
#ifndef EMBERTIER_KERNELS_GPU_TILE_H_
#define EMBERTIER_KERNELS_GPU_TILE_H_

#include <cstdint>
#include <cstring>

#include "kernels/optimizer.h"

#ifdef __CUDACC__
#define EMBERTIER_DEVICE __device__ __forceinline__
#define EMBERTIER_UNROLL _Pragma("unroll")
#else
#define EMBERTIER_DEVICE inline
#define EMBERTIER_UNROLL
#endif

namespace embertier::gpu {

inline constexpr uint32_t kWarpLanes = 32;
static_assert(kWarpLanes == kReduceLanes);

// N values that move in one instruction.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

#ifdef __CUDACC__

// The lanes that work on one item: a power of two of them, within one warp.
struct Tile {
  // Deals [0, count) out to the lanes. Index 0 goes to the lane that runs Once.
  template <typename Body>
  EMBERTIER_DEVICE void ForEach(uint32_t count, Body body) const {
    for (uint32_t i = lane; i < count; i += lanes) body(i);
  }
  template <typename Body>
  EMBERTIER_DEVICE void Once(Body body) const {
    if (lane == 0) body();
  }
  // For a whole warp: the sum of term(lane) in the order of kReduceLanes, in every lane. Memory
  // accesses before it are ordered before those after it.
  template <typename Term>
  EMBERTIER_DEVICE float SumLanes(Term term) const {
    float sum = term(lane);
    __syncwarp();
    for (uint32_t half = kWarpLanes / 2; half > 0; half /= 2) {
      sum += __shfl_xor_sync(0xffffffffU, sum, half);
    }
    return sum;
  }

  uint32_t lane;
  uint32_t lanes;
};

EMBERTIER_DEVICE uint32_t AtomicLoad(const uint32_t& word) {
  return *static_cast<const volatile uint32_t*>(&word);
}
EMBERTIER_DEVICE uint32_t AtomicAdd(uint32_t& word, uint32_t value) {
  return atomicAdd(&word, value);
}
EMBERTIER_DEVICE uint32_t AtomicExchange(uint32_t& word, uint32_t value) {
  return atomicExch(&word, value);
}
EMBERTIER_DEVICE uint32_t AtomicCas(uint32_t& word, uint32_t expected, uint32_t value) {
  return atomicCAS(&word, expected, value);
}
EMBERTIER_DEVICE void AtomicMin(uint32_t& word, uint32_t value) { atomicMin(&word, value); }
EMBERTIER_DEVICE uint32_t LowestBit(uint32_t bits) { return __ffs(bits) - 1; }

template <int N, typename T>
EMBERTIER_DEVICE Pack<T, N> LoadPack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}
template <int N, typename T>
EMBERTIER_DEVICE void StorePack(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}
// nvcc may split a plain store of four floats that it computed one by one.
EMBERTIER_DEVICE void StorePack(float* to, const Pack<float, 4>& pack) {
  __stwb(reinterpret_cast<float4*>(to),
         make_float4(pack.at[0], pack.at[1], pack.at[2], pack.at[3]));
}

#else

struct Tile {
  template <typename Body>
  void ForEach(uint32_t count, Body body) const {
    for (uint32_t i = count; i > 0; --i) body(i - 1);  // Backwards: no body may rely on an order.
  }
  template <typename Body>
  void Once(Body body) const {
    body();
  }
  template <typename Term>
  float SumLanes(Term term) const {
    float sums[kWarpLanes];
    for (uint32_t lane = 0; lane < kWarpLanes; ++lane) sums[lane] = term(lane);
    for (uint32_t half = kWarpLanes / 2; half > 0; half /= 2) {
      for (uint32_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    }
    return sums[0];
  }
};

// The emulated device sets this, to run other tiles in the middle of one. Races then show on any
// machine, however few its cores.
inline thread_local void (*preempt_tile)() = nullptr;

inline uint32_t AtomicLoad(const uint32_t& word) {
  const uint32_t value = __atomic_load_n(&word, __ATOMIC_RELAXED);
  if (preempt_tile != nullptr) preempt_tile();
  return value;
}
inline uint32_t AtomicAdd(uint32_t& word, uint32_t value) {
  return __atomic_fetch_add(&word, value, __ATOMIC_RELAXED);
}
inline uint32_t AtomicExchange(uint32_t& word, uint32_t value) {
  return __atomic_exchange_n(&word, value, __ATOMIC_RELAXED);
}
inline uint32_t AtomicCas(uint32_t& word, uint32_t expected, uint32_t value) {
  __atomic_compare_exchange_n(&word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
inline void AtomicMin(uint32_t& word, uint32_t value) {
  for (uint32_t seen = AtomicLoad(word); value < seen;) seen = AtomicCas(word, seen, value);
}
inline uint32_t LowestBit(uint32_t bits) { return __builtin_ctz(bits); }

// A GPU faults on a misaligned pack. The hint makes UBSan do the same.
template <int N, typename T>
Pack<T, N> LoadPack(const T* from) {
  Pack<T, N> pack;
  memcpy(&pack, __builtin_assume_aligned(from, sizeof(pack)), sizeof(pack));
  return pack;
}
template <int N, typename T>
void StorePack(T* to, const Pack<T, N>& pack) {
  memcpy(__builtin_assume_aligned(to, sizeof(pack)), &pack, sizeof(pack));
}

#endif

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_TILE_H_
