// The sizes of each table's rows, as SetTables gave them.
#ifndef EMBERTIER_TIERS_SSD_TABLE_SIZES_H_
#define EMBERTIER_TIERS_SSD_TABLE_SIZES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "tiers/ssd/manifest.h"
#include "tiers/store.h"

namespace embertier::ssd {

class TableSizes {
 public:
  // A plain table is table 0, with rows of `row_bytes` in its calls. A collection has none yet.
  TableSizes(const Manifest& manifest, size_t row_bytes);

  // An error changes nothing.
  absl::Status Set(std::span<const StoredTable> tables);
  // A rollback may bring back other tables under a collection's ids.
  void Forget();

  bool collection() const { return collection_; }
  absl::Status CheckCollection() const;
  // Of a table that is known.
  size_t row_bytes(TableId table) const { return sizes_[table].row_bytes; }
  size_t stored_bytes(TableId table) const { return sizes_[table].stored_bytes; }
  // The size of a call's rows, or 0 if it names no table. Fails unless all are known and agree.
  absl::StatusOr<size_t> RowBytesOf(std::span<const TableId> tables) const;
  absl::StatusOr<size_t> RowBytesOf(KeySpan keys) const;
  // The same for a write, which has whole rows.
  absl::StatusOr<size_t> WholeRowBytesOf(KeySpan keys) const;

 private:
  struct Sizes {
    uint32_t stored_bytes = 0;
    uint32_t row_bytes = 0;
  };

  bool collection_;
  bool all_whole_ = true;
  std::vector<Sizes> sizes_;  // By id.
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_TABLE_SIZES_H_
