// Moves a cache's budget to the size classes where a byte saves the most misses.
#ifndef EMBERTIER_EVICTION_BALANCE_H_
#define EMBERTIER_EVICTION_BALANCE_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/hash.h"

namespace embertier {

// Every size class has a shadow of this part of the budget.
inline constexpr uint64_t kShadowsInBudget = 8;

// Counts the misses that `slots` more would have saved: those of keys that left only just now. It
// keeps a sample of them, so it is small however large the cache. Not thread-safe.
class Shadow {
 public:
  explicit Shadow(uint64_t slots)
      : slots_(std::min<uint64_t>(slots, UINT32_MAX)),
        marks_(std::min<uint64_t>(slots, kMostMarks)) {}

  // Whether a shadow of that many slots heeds a key.
  static bool Samples(uint64_t hash, uint64_t slots) {
    return ScaleTo(hash, std::min<uint64_t>(slots, UINT32_MAX)) < kMostMarks;
  }
  void Evicted(uint64_t hash) {
    if (const uint32_t at = ScaleTo(hash, slots_); at < marks_.size()) marks_[at] = Mark(hash);
  }
  void Missed(uint64_t hash) {
    const uint32_t at = ScaleTo(hash, slots_);
    if (at < marks_.size() && marks_[at] == Mark(hash)) ++hits_;
  }
  // Since the last call.
  double TakeSaved() {
    const auto hits = static_cast<double>(std::exchange(hits_, 0));
    return hits == 0 ? 0 : hits * slots_ / static_cast<double>(marks_.size());
  }

 private:
  static constexpr uint64_t kMostMarks = 4096;
  static uint16_t Mark(uint64_t hash) { return static_cast<uint16_t>(hash >> 32) | 1; }

  uint32_t slots_;
  std::vector<uint16_t> marks_;
  uint64_t hits_ = 0;
};

// Not thread-safe.
class Balance {
 public:
  struct Share {
    uint64_t bytes = 0;
    uint64_t least_bytes = 0;
    double saved = 0;    // By its shadow, since the last plan.
    bool roomy = false;  // It has no use for the bytes above `least_bytes`.
  };
  struct Plan {
    size_t taker = 0;
    std::vector<uint64_t> given;  // Bytes, by size class.
  };

  Balance(uint64_t budget, size_t classes) : step_(budget / 64 + 1), saved_(classes) {}

  // Plan again once the classes have evicted this many bytes.
  uint64_t step() const { return step_; }
  // Nothing while no class is clearly in more need than another.
  std::optional<Plan> Next(std::span<const Share> shares);

 private:
  uint64_t step_;
  std::vector<double> saved_;  // With the earlier ones fading.
};

}  // namespace embertier

#endif  // EMBERTIER_EVICTION_BALANCE_H_
