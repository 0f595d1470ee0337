#include "kernels/convert_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cpu_rows.h"
#include "kernels/float_mode.h"

namespace embertier {

absl::Status Unstorable(Key key, DType dtype) {
  return absl::InvalidArgumentError(absl::StrCat(
      "the row of key ", key, " has a NaN, an infinity or a value too large for ",
      dtype == DType::kInt8 ? "int8" : "16 bits", "; correct or erase it, or use float32"));
}

absl::Status CheckStorable(const RowLayout& layout, std::span<const Key> keys,
                           std::span<const float> rows) {
  for (size_t i = 0; layout.dtype == DType::kInt8 && i < rows.size() / layout.dim; ++i) {
    if (!FitsInt8(rows.subspan(i * layout.dim, layout.dim)))
      return Unstorable(keys[i], layout.dtype);
  }
  return absl::OkStatus();
}

absl::Status ConvertRows(std::span<const Key> keys, const RowLayout& from, const std::byte* rows,
                         const RowLayout& to, std::byte* converted) {
  const DefaultFloatMode float_mode;
  const size_t used = sizeof(RowMeta) + to.weight_bytes();
  std::vector<float> wide(to.dim);
  const auto finite = [&](const std::byte* weights) {
    if (to.dtype == DType::kFloat32) return true;
    if (to.dtype == DType::kInt8) return FitsInt8(wide);
    DecodeWeights(to, weights, wide.data());
    return std::ranges::all_of(wide, [](float value) { return std::isfinite(value); });
  };
  for (const Key key : keys) {
    std::memcpy(converted, rows, from.dtype == to.dtype ? used : sizeof(RowMeta));
    std::memset(converted + used, 0, to.row_bytes() - used);
    if (from.dtype != to.dtype) {
      DecodeWeights(from, RowLayout::Weights(rows), wide.data());
      EncodeWeights(to, wide.data(), RowLayout::Weights(converted));
      if (!finite(RowLayout::Weights(converted))) return Unstorable(key, to.dtype);
    }
    rows += from.row_bytes();
    converted += to.row_bytes();
  }
  return absl::OkStatus();
}

}  // namespace embertier
