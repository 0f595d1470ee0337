#include "api/cli/workload.h"

#include <algorithm>
#include <cmath>

namespace embertier {

KeySampler::KeySampler(uint64_t count, double exponent, uint64_t seed)
    : count_(count),
      exponent_(exponent),
      state_(Mix64(seed)),
      first_area_(Integral(1.5) - 1),
      last_area_(Integral(static_cast<double>(count) + 0.5)) {}

double KeySampler::Integral(double x) const {
  const double power = 1 - exponent_;
  return power == 0 ? std::log(x) : std::expm1(power * std::log(x)) / power;
}

double KeySampler::InverseIntegral(double area) const {
  const double power = 1 - exponent_;
  return std::exp(power == 0 ? area : std::log1p(power * area) / power);
}

// Rejection-inversion (Hoermann and Derflinger), which is exact and needs no table.
uint64_t KeySampler::NextRank() {
  while (true) {
    const uint64_t bits = Mix64(state_ += kGoldenRatio);
    if (exponent_ == 0) return bits % count_;
    const double unit = static_cast<double>(bits >> 11) * 0x1p-53;
    const double area = first_area_ + unit * (last_area_ - first_area_);
    const double x = InverseIntegral(area);
    const double rank = std::clamp(std::round(x), 1.0, static_cast<double>(count_));
    if (x >= rank || area >= Integral(rank + 0.5) - std::pow(rank, -exponent_)) {
      return static_cast<uint64_t>(rank) - 1;
    }
  }
}

}  // namespace embertier
