// Stores are tested with rows that follow from a key, its table and a version.
#ifndef EMBERTIER_TESTS_SUPPORT_STORED_ROWS_H_
#define EMBERTIER_TESTS_SUPPORT_STORED_ROWS_H_

#include <map>
#include <utility>
#include <vector>

#include "tiers/store.h"

namespace embertier::test {

inline constexpr size_t kStoreRowBytes = 48;
using Versions = std::map<Key, uint64_t>;

StoreSpec TestStoreSpec(size_t row_bytes = kStoreRowBytes);
std::vector<Key> KeysFrom(Key first, size_t count);
Versions AtVersion(const std::vector<Key>& keys, uint64_t version);
std::vector<std::byte> VersionedRows(const std::vector<Key>& keys, uint64_t version,
                                     size_t row_bytes = kStoreRowBytes);
absl::Status WriteVersion(Store& store, const std::vector<Key>& keys, uint64_t version,
                          size_t row_bytes = kStoreRowBytes);
// Both give Internal for a row that is no version of its key; a scan also for a key seen twice.
absl::StatusOr<Versions> ReadVersions(Store& store, const std::vector<Key>& keys,
                                      size_t row_bytes = kStoreRowBytes);
absl::StatusOr<Versions> ScanVersions(RowScan& scan, size_t row_bytes = kStoreRowBytes,
                                      size_t batch = 97);
absl::StatusOr<Versions> ScanVersions(Home& home, size_t row_bytes = kStoreRowBytes);

// The same for a collection.

using TableVersions = std::map<std::pair<TableId, Key>, uint64_t>;

StoreSpec TestCollectionSpec(size_t widest_row);
// Each of `keys` in each of `tables`, which take turns.
KeyList InTables(const std::vector<TableId>& tables, const std::vector<Key>& keys);
TableVersions TablesAt(KeySpan keys, uint64_t version);
absl::Status WriteTables(Store& store, KeySpan keys, uint64_t version, size_t row_bytes);
absl::StatusOr<TableVersions> ReadTables(Store& store, KeySpan keys, size_t row_bytes);
absl::StatusOr<TableVersions> ScanTables(RowScan& scan, size_t row_bytes, size_t batch = 97);
absl::StatusOr<TableVersions> ScanTables(Home& home, std::vector<TableId> tables, size_t row_bytes);

// Adds a row that a store gave, with the checks above.
absl::Status AddVersion(TableId table, Key key, const std::byte* row, size_t row_bytes,
                        TableVersions& versions);

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_STORED_ROWS_H_
