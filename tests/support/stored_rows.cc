#include "tests/support/stored_rows.h"

#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/hash.h"

namespace embertier::test {
namespace {

// The version comes first, so that a shortened row still tells it. `row_bytes` is a multiple of 8.
void MakeRow(TableId table, Key key, uint64_t version, std::byte* row, size_t row_bytes) {
  const uint64_t seed = Mix64(Mix64(key) + Mix64(table) + version);
  for (size_t at = 0; at < row_bytes; at += 8) {
    const uint64_t word = at == 0 ? version : seed * (at + 1);
    std::memcpy(row + at, &word, 8);
  }
}

std::vector<std::byte> MakeRows(KeySpan keys, uint64_t version, size_t row_bytes) {
  std::vector<std::byte> rows(keys.size() * row_bytes);
  for (size_t i = 0; i < keys.size(); ++i) {
    MakeRow(keys.table(i), keys[i], version, &rows[i * row_bytes], row_bytes);
  }
  return rows;
}

absl::StatusOr<Versions> OfPlainTable(const absl::StatusOr<TableVersions>& all) {
  RETURN_IF_ERROR(all.status());
  Versions versions;
  for (const auto& [place, version] : *all) {
    if (place.first != 0) return absl::InternalError("a plain table gave a row of another");
    versions.emplace_hint(versions.end(), place.second, version);
  }
  return versions;
}

}  // namespace

StoreSpec TestStoreSpec(size_t row_bytes) {
  return {.name = "items",
          .layout = "dim 4, float32, optimizer adagrad (accumulator)",
          .weights_layout = "dim 4, float32",
          .row_bytes = row_bytes};
}

std::vector<Key> KeysFrom(Key first, size_t count) {
  std::vector<Key> keys(count);
  std::iota(keys.begin(), keys.end(), first);
  return keys;
}

Versions AtVersion(const std::vector<Key>& keys, uint64_t version) {
  Versions versions;
  for (const Key key : keys) versions[key] = version;
  return versions;
}

std::vector<std::byte> VersionedRows(const std::vector<Key>& keys, uint64_t version,
                                     size_t row_bytes) {
  return MakeRows(keys, version, row_bytes);
}

absl::Status WriteVersion(Store& store, const std::vector<Key>& keys, uint64_t version,
                          size_t row_bytes) {
  return WriteTables(store, keys, version, row_bytes);
}

absl::StatusOr<Versions> ReadVersions(Store& store, const std::vector<Key>& keys,
                                      size_t row_bytes) {
  return OfPlainTable(ReadTables(store, keys, row_bytes));
}

absl::StatusOr<Versions> ScanVersions(RowScan& scan, size_t row_bytes, size_t batch) {
  return OfPlainTable(ScanTables(scan, row_bytes, batch));
}

absl::StatusOr<Versions> ScanVersions(Home& home, size_t row_bytes) {
  return OfPlainTable(ScanTables(home, {0}, row_bytes));
}

StoreSpec TestCollectionSpec(size_t widest_row) {
  return {.name = "items",
          .layout = kCollectionLayout,
          .weights_layout = kCollectionLayout,
          .row_bytes = widest_row,
          .collection = true};
}

KeyList InTables(const std::vector<TableId>& tables, const std::vector<Key>& keys) {
  KeyList list;
  for (const Key key : keys) {
    for (const TableId table : tables) list.push_back(key, table);
  }
  return list;
}

TableVersions TablesAt(KeySpan keys, uint64_t version) {
  TableVersions versions;
  for (size_t i = 0; i < keys.size(); ++i) versions[{keys.table(i), keys[i]}] = version;
  return versions;
}

absl::Status WriteTables(Store& store, KeySpan keys, uint64_t version, size_t row_bytes) {
  return store.Write(keys, MakeRows(keys, version, row_bytes).data());
}

absl::StatusOr<TableVersions> ReadTables(Store& store, KeySpan keys, size_t row_bytes) {
  std::vector<std::byte> buffer(keys.size() * row_bytes + 1);
  std::byte* rows = buffer.data() + 1;  // Stores are promised no alignment.
  std::vector<uint8_t> found(keys.size(), 0xee);
  RETURN_IF_ERROR(store.Read(keys, rows, found.data()));
  TableVersions versions;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] > 1) return absl::InternalError("`found` was not set");
    if (found[i] == 0) continue;
    RETURN_IF_ERROR(AddVersion(keys.table(i), keys[i], rows + i * row_bytes, row_bytes, versions));
  }
  return versions;
}

absl::StatusOr<TableVersions> ScanTables(RowScan& scan, size_t row_bytes, size_t batch) {
  std::vector<Key> keys(batch);
  std::vector<std::byte> rows(batch * row_bytes);
  TableVersions versions;
  for (;;) {
    std::vector<TableId> tables(batch, 0xeeee);
    ASSIGN_OR_RETURN(const size_t count, scan.Next(keys, rows.data(), tables.data()));
    if (count == 0) return versions;
    for (size_t i = 0; i < count; ++i) {
      RETURN_IF_ERROR(AddVersion(tables[i], keys[i], &rows[i * row_bytes], row_bytes, versions));
    }
  }
}

absl::StatusOr<TableVersions> ScanTables(Home& home, std::vector<TableId> tables,
                                         size_t row_bytes) {
  ASSIGN_OR_RETURN(const auto scan, home.Scan(std::move(tables)));
  return ScanTables(*scan, row_bytes);
}

absl::Status AddVersion(TableId table, Key key, const std::byte* row, size_t row_bytes,
                        TableVersions& versions) {
  uint64_t version = 0;
  std::memcpy(&version, row, 8);
  std::vector<std::byte> expected(row_bytes);
  MakeRow(table, key, version, expected.data(), row_bytes);
  const auto fault = [&](const char* what) {
    return absl::InternalError(absl::StrCat("key ", key, " of table ", table, what));
  };
  if (std::memcmp(row, expected.data(), row_bytes) != 0) return fault(" has a wrong row");
  if (!versions.emplace(std::pair(table, key), version).second) return fault(" came twice");
  return absl::OkStatus();
}

}  // namespace embertier::test
