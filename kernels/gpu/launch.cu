#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/gpu/launch.h"

namespace embertier::gpu {

inline constexpr uint32_t kBlockThreads = 256;

// Blocks that a multiprocessor must hold at once. Left to itself, ptxas spills to fit one more.
template <typename Body>
inline constexpr int kResidentBlocks = 0;
template <typename Features>
inline constexpr int kResidentBlocks<Optimize<Features>> = 3;
template <>
inline constexpr int kResidentBlocks<Install<ManyFeatures>> = 5;
template <typename Features>
inline constexpr int kResidentBlocks<SumRuns<Features>> = 3;
template <typename Features>
inline constexpr int kResidentBlocks<Pool<Features>> = 5;

template <typename Body>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<Body>)
    Run(const __grid_constant__ Body body, uint32_t items, uint32_t lane_bits) {
  const uint64_t item = (uint64_t{blockIdx.x} * kBlockThreads + threadIdx.x) >> lane_bits;
  const uint32_t lanes = 1U << lane_bits;
  if (item < items) body(Tile{threadIdx.x & (lanes - 1), lanes}, static_cast<uint32_t>(item));
}

int LaunchOnCuda(const Kernel& kernel, uint32_t items, uint32_t lanes, void* stream) {
  const auto blocks =
      static_cast<uint32_t>(DivideRoundingUp<uint64_t>(uint64_t{items} * lanes, kBlockThreads));
  uint32_t lane_bits = std::countr_zero(lanes);
  return std::visit(
      [&]<typename Body>(Body body) {
        void* arguments[] = {&body, &items, &lane_bits};
        return cudaLaunchKernel(Run<Body>, dim3(blocks), dim3(kBlockThreads), arguments, 0,
                                static_cast<cudaStream_t>(stream));
      },
      kernel);
}

int SortOnCuda(const SortJob& job, void* scratch, size_t& scratch_bytes, void* stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, job.keys, job.sorted_keys,
                                         job.values, job.sorted_values, job.size, 0, job.bits,
                                         static_cast<cudaStream_t>(stream));
}

}  // namespace embertier::gpu
