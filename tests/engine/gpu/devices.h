// Runs a test on the emulated device and, where there is one, on a GPU.
#ifndef EMBERTIER_TESTS_ENGINE_GPU_DEVICES_H_
#define EMBERTIER_TESTS_ENGINE_GPU_DEVICES_H_

#include <bit>
#include <span>
#include <vector>

#include "tests/support/layouts.h"

#define INSTANTIATE_DEVICES(suite) \
  INSTANTIATE_LAYOUTS(suite, (::embertier::test::Layouts{"gpu_host", "cuda_host"}))

namespace embertier::test {

inline testing::AssertionResult SameBits(std::span<const float> actual,
                                         std::span<const float> expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual[i]) != std::bit_cast<uint32_t>(expected[i])) {
      return testing::AssertionFailure()
             << "[" << i << "] is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_ENGINE_GPU_DEVICES_H_
