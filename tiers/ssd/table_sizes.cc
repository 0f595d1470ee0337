#include "tiers/ssd/table_sizes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace embertier::ssd {

TableSizes::TableSizes(const Manifest& manifest, size_t row_bytes)
    : collection_(manifest.collection) {
  if (collection_) return;
  sizes_.push_back({static_cast<uint32_t>(manifest.row_bytes), static_cast<uint32_t>(row_bytes)});
}

absl::Status TableSizes::CheckCollection() const {
  if (collection_) return absl::OkStatus();
  return absl::FailedPreconditionError("the SSD tier holds one table, not a collection");
}

absl::Status TableSizes::Set(std::span<const StoredTable> tables) {
  RETURN_IF_ERROR(CheckCollection());
  std::vector<Sizes> sizes;
  for (const StoredTable& table : tables) {
    if (table.id >= sizes.size()) sizes.resize(table.id + 1);
    if (table.row_bytes == 0 || table.row_bytes > table.stored_bytes ||
        table.stored_bytes > kMaxRowBytes || sizes[table.id].row_bytes != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("table number ", table.id, " is listed twice, or cannot have rows of ",
                       table.row_bytes, " bytes that are stored in ", table.stored_bytes));
    }
    sizes[table.id] = {static_cast<uint32_t>(table.stored_bytes),
                       static_cast<uint32_t>(table.row_bytes)};
  }
  sizes_ = std::move(sizes);
  all_whole_ = std::ranges::all_of(
      tables, [](const StoredTable& table) { return table.row_bytes == table.stored_bytes; });
  return absl::OkStatus();
}

void TableSizes::Forget() {
  if (collection_) sizes_.clear();
}

absl::StatusOr<size_t> TableSizes::RowBytesOf(std::span<const TableId> tables) const {
  size_t row_bytes = 0;
  for (const TableId table : tables) {
    const size_t own = table < sizes_.size() ? sizes_[table].row_bytes : 0;
    if (own == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the SSD tier was not told of table number ", table));
    }
    if (row_bytes != 0 && own != row_bytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("one call to the SSD tier has rows of ", row_bytes, " and ", own, " bytes"));
    }
    row_bytes = own;
  }
  return row_bytes;
}

absl::StatusOr<size_t> TableSizes::RowBytesOf(KeySpan keys) const {
  static constexpr TableId kPlain = 0;
  if (keys.empty()) return 0;
  return RowBytesOf(keys.tables != nullptr ? std::span(keys.tables, keys.size())
                                           : std::span(&kPlain, 1));
}

absl::StatusOr<size_t> TableSizes::WholeRowBytesOf(KeySpan keys) const {
  ASSIGN_OR_RETURN(const size_t row_bytes, RowBytesOf(keys));
  for (size_t i = 0; !all_whole_ && i < keys.size(); ++i) {
    if (stored_bytes(keys.table(i)) == row_bytes) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the rows of table number ", keys.table(i), " can only be written whole"));
  }
  return row_bytes;
}

}  // namespace embertier::ssd
