// The update formulas, one element at a time, for the CPU and CUDA.
//
// The gradient of a key is the sum of its terms in batch order: each run of kSumRun terms is summed
// from its first term on, and then the runs' sums likewise. A term is the key's row of the
// gradients or, when pooled, its bag's row times TermScale (kernels/pooling.h).
#ifndef EMBERTIER_KERNELS_OPTIMIZER_H_
#define EMBERTIER_KERNELS_OPTIMIZER_H_

#include <cstdint>

#include "kernels/portable.h"

namespace embertier {

inline constexpr uint32_t kSumRun = 128;

// Row-wise Adagrad sums g * g in this many lanes, column c into lane c % kReduceLanes, from 0.
// Then lane i += lane i + half, for half = 16, 8, 4, 2, 1.
inline constexpr uint32_t kReduceLanes = 32;

enum class Rule : uint32_t {
  kAdd,  // Accumulate.
  kSgd,
  kMomentum,
  kAdagrad,
  kAdagradEpsInside,
  kRowwiseAdagrad,
  kAdam,
  kAdamW,
  kFtrl
};

// How many slots of `dim` floats a rule updates.
EMBERTIER_HD constexpr int ElementSlots(Rule rule) {
  if (rule == Rule::kAdd || rule == Rule::kSgd || rule == Rule::kRowwiseAdagrad) return 0;
  return rule == Rule::kAdam || rule == Rule::kAdamW || rule == Rule::kFtrl ? 2 : 1;
}

// All that one call's update needs. What takes a power is computed on the host.
struct UpdateParams {
  Rule rule = Rule::kAdd;
  float lr = 0;  // Adam: with its bias corrections.
  float eps = 0;
  float weight_decay = 0;  // AdamW: the factor 1 - lr * weight_decay.
  float momentum = 0;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float root_correction2 = 1;  // AdamW: sqrt(1 - beta2^step).
  float l1 = 0;
  float l2 = 0;  // FTRL: 2 * l2 + beta / lr.
  int64_t step = 0;
  uint64_t noise = 0;  // For RoundingNoise.
};

// The marks of many values may be joined with `|`: an exponent of all ones carries into the top
// bit.
EMBERTIER_HD uint32_t NonFiniteMark(float g) {
  return (BitCast<uint32_t>(g) & 0x7f800000U) + 0x00800000U;
}
EMBERTIER_HD constexpr bool HasNonFiniteMark(uint32_t marks) { return (marks >> 31) != 0; }

// Updates a row's accumulator, and gives the rate that UpdateElement takes as `s0`.
EMBERTIER_HD float RowwiseRate(const UpdateParams& p, float sum_of_squares, uint32_t dim,
                               float& accumulator) {
  accumulator += sum_of_squares / static_cast<float>(dim);
  return p.lr / (sqrtf(accumulator) + p.eps);
}

// Gives the new weight. `s0` and `s1` are the column's elements of the first two slots.
template <Rule kRule>
EMBERTIER_HD float UpdateElement(const UpdateParams& p, float w, float g, float& s0, float& s1) {
  if constexpr (kRule == Rule::kAdd) {
    return w + g;
  } else if constexpr (kRule == Rule::kSgd) {
    return w - p.lr * (p.weight_decay != 0 ? g + p.weight_decay * w : g);
  } else if constexpr (kRule == Rule::kMomentum) {
    s0 = p.momentum * s0 + (p.weight_decay != 0 ? g + p.weight_decay * w : g);
    return w - p.lr * s0;
  } else if constexpr (kRule == Rule::kAdagrad) {
    s0 += g * g;
    return w - p.lr * (g / (sqrtf(s0) + p.eps));
  } else if constexpr (kRule == Rule::kAdagradEpsInside) {
    s0 += g * g;
    return w - p.lr * (g / sqrtf(s0 + p.eps));
  } else if constexpr (kRule == Rule::kRowwiseAdagrad) {
    return w - s0 * g;
  } else if constexpr (kRule == Rule::kFtrl) {
    const float root = sqrtf(s0 + g * g);
    s1 += g - (root - sqrtf(s0)) / p.lr * w;
    s0 += g * g;
    const float clipped = s1 > p.l1 ? p.l1 : (s1 < -p.l1 ? -p.l1 : s1);
    return (clipped - s1) / (root / p.lr + p.l2);
  } else {
    s0 += (g - s0) * p.one_minus_beta1;
    s1 += (g * g - s1) * p.one_minus_beta2;
    if constexpr (kRule == Rule::kAdam) return w - p.lr * (s0 / (sqrtf(s1) + p.eps));
    return w * p.weight_decay - p.lr * (s0 / (sqrtf(s1) / p.root_correction2 + p.eps));
  }
}

// Calls visit.template operator()<rule>().
template <typename Visitor>
EMBERTIER_HD void VisitRule(Rule rule, Visitor&& visit) {
  switch (rule) {
    case Rule::kAdd:
      return visit.template operator()<Rule::kAdd>();
    case Rule::kSgd:
      return visit.template operator()<Rule::kSgd>();
    case Rule::kMomentum:
      return visit.template operator()<Rule::kMomentum>();
    case Rule::kAdagrad:
      return visit.template operator()<Rule::kAdagrad>();
    case Rule::kAdagradEpsInside:
      return visit.template operator()<Rule::kAdagradEpsInside>();
    case Rule::kRowwiseAdagrad:
      return visit.template operator()<Rule::kRowwiseAdagrad>();
    case Rule::kAdam:
      return visit.template operator()<Rule::kAdam>();
    case Rule::kAdamW:
      return visit.template operator()<Rule::kAdamW>();
    case Rule::kFtrl:
      return visit.template operator()<Rule::kFtrl>();
  }
}

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_OPTIMIZER_H_
