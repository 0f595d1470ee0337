#include "eviction/balance.h"

#include <cmath>
#include <numeric>

namespace embertier {

std::optional<Balance::Plan> Balance::Next(std::span<const Share> shares) {
  constexpr double kMemory = 0.875;
  for (size_t i = 0; i < shares.size(); ++i) saved_[i] = saved_[i] * kMemory + shares[i].saved;
  std::vector<size_t> by_need(shares.size());
  std::iota(by_need.begin(), by_need.end(), 0);
  std::ranges::sort(by_need, {}, [&](size_t i) { return saved_[i]; });

  Plan plan{.taker = by_need.back(), .given = std::vector<uint64_t>(shares.size())};
  // A move that costs evictions takes a lead that chance would not give.
  const double most = saved_[plan.taker];
  const double clearly_less = 0.75 * most - 2 * std::sqrt(most);
  uint64_t wanted = step_;
  for (const size_t i : by_need) {
    if (saved_[i] >= (shares[i].roomy ? most : clearly_less)) continue;
    // A class whose rows all fit shows no need until it has lost some, so it gives a little at a
    // time.
    const uint64_t spare = shares[i].bytes - std::min(shares[i].bytes, shares[i].least_bytes);
    plan.given[i] = std::min({wanted, spare, shares[i].bytes / 8});
    wanted -= plan.given[i];
  }
  if (wanted == step_) return std::nullopt;
  return plan;
}

}  // namespace embertier
