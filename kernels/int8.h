// int8 weights: a code for each column, then a float32 scale and offset, with no padding between.
// The bytes are those of PyTorch's embedding_bag_byte_prepack, and stored data depends on them.
#ifndef EMBERTIER_KERNELS_INT8_H_
#define EMBERTIER_KERNELS_INT8_H_

#include <cstdint>

#include "kernels/portable.h"

namespace embertier {

struct Int8Scale {
  EMBERTIER_HD float Value(uint8_t code) const { return scale * static_cast<float>(code) + offset; }

  float scale;
  float offset;
};

// Takes all values of a row, in any order.
class Int8Range {
 public:
  EMBERTIER_HD void Add(float value) {
    const int32_t rank = Flip(BitCast<int32_t>(value));
    low_ = rank < low_ ? rank : low_;
    high_ = rank > high_ ? rank : high_;
  }
  EMBERTIER_HD float low() const { return BitCast<float>(Flip(low_)); }
  EMBERTIER_HD float width() const { return BitCast<float>(Flip(high_)) - low(); }

 private:
  // Between a float's bits and an integer of the same order, which puts each NaN at one end.
  EMBERTIER_HD static int32_t Flip(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

  int32_t low_ = INT32_MAX;
  int32_t high_ = INT32_MIN;
};

class Int8Coder {
 public:
  EMBERTIER_HD explicit Int8Coder(Int8Range range)
      : scale_{range.width() / 255.0F, range.low()}, inverse_(255.0F / (range.width() + 1e-8F)) {}

  EMBERTIER_HD Int8Scale scale() const { return scale_; }
  // False for a row with a NaN or an infinity, or whose range is beyond float32.
  EMBERTIER_HD bool fits() const {
    return (BitCast<uint32_t>(scale_.Value(255)) & 0x7f800000U) != 0x7f800000U;
  }
  // The addition rounds to the nearest integer, ties to even, and leaves that in the low bits.
  EMBERTIER_HD uint8_t Code(float value) const {
    return static_cast<uint8_t>(BitCast<uint32_t>((value - scale_.offset) * inverse_ + 0x1p23F));
  }

 private:
  Int8Scale scale_;
  float inverse_;
};

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_INT8_H_
