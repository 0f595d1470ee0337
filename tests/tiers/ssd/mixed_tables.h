// A collection that passes for one table, so that the tests of a table also run on format 2.
#ifndef EMBERTIER_TESTS_TIERS_SSD_MIXED_TABLES_H_
#define EMBERTIER_TESTS_TIERS_SSD_MIXED_TABLES_H_

#include <array>
#include <memory>

#include "tiers/ssd/engine.h"

namespace embertier::test {

inline constexpr std::array<StoredTable, 5> kMixedTables = {
    {{0, 48, 48}, {3, 56, 56}, {300, 48, 48}, {301, 104, 104}, {65535, 56, 56}}};

// The tables take turns at the keys, and each numbers its own from 0.
TableId MixedTableOf(Key key);
Key MixedKey(Key own, TableId table);

// Takes rows of kStoreRowBytes, and repeats each to fill its table's.
absl::StatusOr<std::unique_ptr<ssd::Engine>> MixTables(std::unique_ptr<ssd::Engine> collection);
// The same for the rows of a rescue. `rows` has the number that each of kMixedTables should have.
std::unique_ptr<RowScan> ScanMixed(StoredCommit& commit, std::span<const uint64_t> rows);

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_TIERS_SSD_MIXED_TABLES_H_
