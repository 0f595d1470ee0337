// Whole rows, from one dtype to another.
#ifndef EMBERTIER_KERNELS_CONVERT_ROWS_H_
#define EMBERTIER_KERNELS_CONVERT_ROWS_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "kernels/row_layout.h"

namespace embertier {

// The InvalidArgument for a row that would not be finite as `dtype`.
absl::Status Unstorable(Key key, DType dtype);

// Refuses the first of `rows` that a table of `layout` cannot store. Only int8 has such rows.
absl::Status CheckStorable(const RowLayout& layout, std::span<const Key> keys,
                           std::span<const float> rows);

// Copies each row's metadata and weights; `to` has the same dim, and no state. Weights of the same
// dtype keep their bytes, and others round to nearest. A row that rounding leaves with a NaN or an
// infinity is refused.
absl::Status ConvertRows(std::span<const Key> keys, const RowLayout& from, const std::byte* rows,
                         const RowLayout& to, std::byte* converted);

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_CONVERT_ROWS_H_
