// Seeded synthetic keys, for benchmarks and tests.
#ifndef EMBERTIER_API_CLI_WORKLOAD_H_
#define EMBERTIER_API_CLI_WORKLOAD_H_

#include <cstdint>
#include <span>

#include "embertier/types.h"
#include "kernels/hash.h"

namespace embertier {

// Spreads ranks over all 64 bits, as hashed feature ids are. Distinct ranks give distinct keys.
inline Key KeyOfRank(uint64_t rank) {
  return static_cast<Key>(Mix64(rank ^ 0x2545f4914f6cdd1dULL));
}

// Draws rank r of [0, count) in proportion to 1 / (r + 1)^exponent. Exponent 0 is uniform.
class KeySampler {
 public:
  KeySampler(uint64_t count, double exponent, uint64_t seed);

  uint64_t NextRank();
  void Fill(std::span<Key> keys) {
    for (Key& key : keys) key = KeyOfRank(NextRank());
  }

 private:
  double Integral(double x) const;
  double InverseIntegral(double area) const;

  uint64_t count_;
  double exponent_;
  uint64_t state_;
  double first_area_;
  double last_area_;
};

}  // namespace embertier

#endif  // EMBERTIER_API_CLI_WORKLOAD_H_
