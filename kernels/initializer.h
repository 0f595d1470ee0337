// The initial row: a pure function of (seed, key, column). Stored data depends on it, so it uses no
// libm call, only IEEE add, multiply, divide and square root.
#ifndef EMBERTIER_KERNELS_INITIALIZER_H_
#define EMBERTIER_KERNELS_INITIALIZER_H_

#include <cstdint>

#include "kernels/hash.h"
#include "kernels/portable.h"

namespace embertier {

struct Initializer {
  enum class Shape : uint32_t { kConstant, kUniform, kNormal, kTruncatedNormal };

  Shape shape = Shape::kConstant;
  float offset = 0;  // The constant, the low end or the mean.
  float scale = 0;   // The width or the standard deviation.
  uint64_t seed = 0;
};

// The natural logarithm of a positive normal number, to about 1e-7.
EMBERTIER_HD float PortableLog(float x) {
  const uint32_t shifted = BitCast<uint32_t>(x) + (0x3f800000U - 0x3f3504f3U);
  const auto exponent = static_cast<float>(static_cast<int32_t>(shifted >> 23) - 127);
  const auto m = BitCast<float>((shifted & 0x7fffffU) + 0x3f3504f3U);  // In [1/sqrt 2, sqrt 2).
  const float s = (m - 1.0F) / (m + 1.0F);
  const float s2 = s * s;
  const float series = 1.0F + s2 * (1.0F / 3 + s2 * (1.0F / 5 + s2 * (1.0F / 7 + s2 * (1.0F / 9))));
  return 2.0F * s * series + exponent * 0.693147182F;
}

// sin(x) for |x| <= pi / 2, by its Taylor series.
EMBERTIER_HD float PortableSin(float x) {
  const float x2 = x * x;
  const float tail = 1.0F / 5040 - x2 * (1.0F / 362880 - x2 * (1.0F / 39916800));
  return x * (1.0F - x2 * (1.0F / 6 - x2 * (1.0F / 120 - x2 * tail)));
}

// In [0, 1).
EMBERTIER_HD float UnitFloat(uint32_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits >> 8)) * 0x1p-24F;
}

// Box-Muller.
EMBERTIER_HD float StandardNormal(uint64_t bits) {
  const float radius = sqrtf(-2.0F * PortableLog(1.0F - UnitFloat(static_cast<uint32_t>(bits))));
  return radius * PortableSin((UnitFloat(static_cast<uint32_t>(bits >> 32)) - 0.5F) * 3.14159274F);
}

// Computed once for a row.
EMBERTIER_HD uint64_t RowSeed(const Initializer& init, int64_t key) {
  return Mix64(Mix64(init.seed + kGoldenRatio) ^ static_cast<uint64_t>(key));
}

// As float32; a table of another dtype rounds it to nearest, also for a key that it does not store.
EMBERTIER_HD float InitialWeight(const Initializer& init, uint64_t row_seed, uint32_t column) {
  if (init.shape == Initializer::Shape::kConstant) return init.offset;
  uint64_t bits = Mix64(row_seed + (column + uint64_t{1}) * kGoldenRatio);
  if (init.shape == Initializer::Shape::kUniform) {
    return init.offset + init.scale * UnitFloat(static_cast<uint32_t>(bits >> 32));
  }
  float normal = StandardNormal(bits);
  while (init.shape == Initializer::Shape::kTruncatedNormal && (normal < -2.0F || normal > 2.0F)) {
    bits = Mix64(bits + kGoldenRatio);
    normal = StandardNormal(bits);
  }
  return init.offset + init.scale * normal;
}

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_INITIALIZER_H_
