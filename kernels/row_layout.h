// A row as every tier holds it: [RowMeta][weights, padded to 4 bytes][state][zeros to 16 bytes].
#ifndef EMBERTIER_KERNELS_ROW_LAYOUT_H_
#define EMBERTIER_KERNELS_ROW_LAYOUT_H_

#include <cstddef>
#include <cstdint>

#include "embertier/types.h"
#include "kernels/int8.h"
#include "kernels/portable.h"

namespace embertier {

struct RowMeta {
  int64_t step;    // Of the last write.
  uint32_t epoch;  // Between which two snapshots the row reached the home; set on the way there.
  float score;     // The caller's, for the "score" policy. Upserts without one keep it.
};
static_assert(sizeof(RowMeta) == 16);

struct RowLayout {
  uint32_t dim = 0;
  uint32_t state_dim = 0;
  DType dtype = DType::kFloat32;

  EMBERTIER_HD constexpr size_t weight_bytes() const {
    if (dtype == DType::kInt8) return dim + sizeof(Int8Scale);
    return size_t{dim} * (dtype == DType::kFloat32 ? 4 : 2);
  }
  EMBERTIER_HD constexpr size_t state_offset() const {
    return sizeof(RowMeta) + RoundUp<size_t>(weight_bytes(), 4);
  }
  EMBERTIER_HD constexpr size_t used_bytes() const {
    return state_offset() + size_t{state_dim} * sizeof(float);
  }
  EMBERTIER_HD constexpr size_t row_bytes() const { return RoundUp<size_t>(used_bytes(), 16); }

  // `row` is aligned to 8 bytes or more. Byte is std::byte, const or not.
  EMBERTIER_HD static RowMeta& Meta(std::byte* row) { return *reinterpret_cast<RowMeta*>(row); }
  EMBERTIER_HD static const RowMeta& Meta(const std::byte* row) {
    return *reinterpret_cast<const RowMeta*>(row);
  }
  template <typename Byte>
  EMBERTIER_HD static Byte* Weights(Byte* row) {
    return row + sizeof(RowMeta);
  }
  EMBERTIER_HD float* State(std::byte* row) const {
    return reinterpret_cast<float*>(row + state_offset());
  }
  EMBERTIER_HD const float* State(const std::byte* row) const {
    return reinterpret_cast<const float*>(row + state_offset());
  }
};

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_ROW_LAYOUT_H_
