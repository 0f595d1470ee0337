#include "tests/support/store_conformance.h"

#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <thread>

#include "base/status.h"
#include "kernels/hash.h"
#include "tests/support/checks.h"

namespace embertier::test {
namespace {

// The version comes first, so that a shortened row still tells it. `row_bytes` is a multiple of 8.
void MakeRow(Key key, uint64_t version, std::byte* row, size_t row_bytes) {
  const uint64_t seed = Mix64(Mix64(key) + version);
  for (size_t at = 0; at < row_bytes; at += 8) {
    const uint64_t word = at == 0 ? version : seed * (at + 1);
    std::memcpy(row + at, &word, 8);
  }
}

absl::Status AddVersion(Key key, const std::byte* row, size_t row_bytes, Versions& versions) {
  uint64_t version = 0;
  std::memcpy(&version, row, 8);
  std::string expected(row_bytes, '\0');
  MakeRow(key, version, reinterpret_cast<std::byte*>(expected.data()), row_bytes);
  if (std::memcmp(row, expected.data(), row_bytes) != 0) {
    return absl::InternalError(absl::StrCat("a wrong row for key ", key));
  }
  if (!versions.emplace(key, version).second) {
    return absl::InternalError(absl::StrCat("key ", key, " came twice"));
  }
  return absl::OkStatus();
}

}  // namespace

decltype(testing::ValuesIn(std::vector<HomeKind>())) Homes(const std::vector<HomeKind>& kinds) {
  return testing::ValuesIn(kinds);
}

std::string HomeName(const testing::TestParamInfo<HomeKind>& info) { return info.param.name; }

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
  std::vector<std::byte> rows(keys.size() * row_bytes);
  for (size_t i = 0; i < keys.size(); ++i) {
    MakeRow(keys[i], version, &rows[i * row_bytes], row_bytes);
  }
  return rows;
}

absl::Status WriteVersion(Store& store, const std::vector<Key>& keys, uint64_t version,
                          size_t row_bytes) {
  return store.Write(keys, VersionedRows(keys, version, row_bytes).data());
}

absl::StatusOr<Versions> ReadVersions(Store& store, const std::vector<Key>& keys,
                                      size_t row_bytes) {
  std::vector<std::byte> buffer(keys.size() * row_bytes + 1);
  std::byte* rows = buffer.data() + 1;  // Stores are promised no alignment.
  std::vector<uint8_t> found(keys.size(), 0xee);
  RETURN_IF_ERROR(store.Read(keys, rows, found.data()));
  Versions versions;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] > 1) return absl::InternalError("`found` was not set");
    if (found[i]) RETURN_IF_ERROR(AddVersion(keys[i], rows + i * row_bytes, row_bytes, versions));
  }
  return versions;
}

absl::StatusOr<Versions> ScanVersions(RowScan& scan, size_t row_bytes, size_t batch) {
  std::vector<Key> keys(batch);
  std::vector<std::byte> rows(batch * row_bytes);
  Versions versions;
  for (;;) {
    ASSIGN_OR_RETURN(const size_t count, scan.Next(keys, rows.data()));
    if (count == 0) return versions;
    for (size_t i = 0; i < count; ++i) {
      RETURN_IF_ERROR(AddVersion(keys[i], &rows[i * row_bytes], row_bytes, versions));
    }
  }
}

absl::StatusOr<Versions> ScanVersions(Home& home, size_t row_bytes) {
  ASSIGN_OR_RETURN(const auto scan, home.Scan());
  return ScanVersions(*scan, row_bytes);
}

namespace {

// A place with its home open.
struct Opened {
  explicit Opened(const HomeKind& kind, size_t row_bytes = kStoreRowBytes)
      : place(kind.make_place()), spec(TestStoreSpec(row_bytes)), home(Value(place(spec))) {}

  Home* operator->() const { return home.get(); }
  Home& operator*() const { return *home; }

  void CommitAndClose(const HomeState& state) {
    EXPECT_OK(home->Commit(state, ""));
    EXPECT_OK(home->Close());
    home.reset();
  }
  void Reopen(const HomeState& state) {
    CommitAndClose(state);
    home = Value(place(spec));
  }

  HomePlace place;
  StoreSpec spec;
  std::unique_ptr<Home> home;
};

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(StoreConformance);

TEST_P(StoreConformance, StartsEmptyAndTakesEmptyBatches) {
  const Opened home(GetParam());
  EXPECT_OK(home->Write({}, nullptr));
  EXPECT_OK(home->Read({}, nullptr, nullptr));
  EXPECT_OK(home->Erase({}));
  EXPECT_OK(home->Erase(KeysFrom(0, 3)));
  EXPECT_EQ(Value(ReadVersions(*home, KeysFrom(-2, 5))), Versions());
  EXPECT_EQ(Value(ScanVersions(*home)), Versions());
  const HomeState state = Value(home->State());
  EXPECT_EQ(state.step, 0);
  EXPECT_EQ(state.rows, 0);
  EXPECT_EQ(state.notes, "");
  EXPECT_EQ(home->capacity_rows(), 0);
}

TEST_P(StoreConformance, EveryKeyIsLegal) {
  using Limits = std::numeric_limits<Key>;
  const std::vector<Key> keys = {0, -1, -2, -3, -4, Key{1} << 32, Limits::min(), Limits::max()};
  Opened home(GetParam());
  ASSERT_OK(WriteVersion(*home, keys, 1));
  home.Reopen({.rows = keys.size()});
  EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(keys, 1));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys, 1));
  ASSERT_OK(home->Clear());
  EXPECT_EQ(Value(ReadVersions(*home, keys)), Versions());
}

TEST_P(StoreConformance, TakesLargeBatches) {
  const Opened home(GetParam());
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 10000), 1));
  EXPECT_EQ(Value(ReadVersions(*home, KeysFrom(-500, 11000))), AtVersion(KeysFrom(0, 10000), 1));
}

TEST_P(StoreConformance, TakesTheWidestRows) {
  constexpr size_t kRowBytes = 16 + 65536 * 4 * 3;
  const std::vector<Key> keys = KeysFrom(0, 20);
  Opened home(GetParam(), kRowBytes);
  ASSERT_OK(WriteVersion(*home, keys, 1, kRowBytes));
  home.Reopen({.rows = keys.size()});
  EXPECT_EQ(Value(ReadVersions(*home, keys, kRowBytes)), AtVersion(keys, 1));
  EXPECT_EQ(Value(ScanVersions(*Value(home->Scan()), kRowBytes, 3)), AtVersion(keys, 1));
}

TEST_P(StoreConformance, RandomCallsAgreeWithAMap) {
  Opened home(GetParam());
  Versions model;
  std::mt19937_64 random(7);
  for (uint64_t turn = 1; turn <= 300; ++turn) {
    std::vector<Key> keys = KeysFrom(static_cast<Key>(random() % 1000), random() % 200);
    std::erase_if(keys, [&](Key) { return random() % 3 == 0; });
    if (turn % 70 == 0) {
      home.Reopen({.rows = model.size()});
    } else if (turn == 160) {
      ASSERT_OK(home->Clear());
      model.clear();
    } else if (random() % 4 == 0) {
      ASSERT_OK(home->Erase(keys));
      for (const Key key : keys) model.erase(key);
    } else {
      ASSERT_OK(WriteVersion(*home, keys, turn));
      for (const Key key : keys) model[key] = turn;
    }
    if (turn % 20 != 0) continue;
    ASSERT_EQ(Value(ReadVersions(*home, KeysFrom(0, 1200))), model) << turn;
    ASSERT_EQ(Value(ScanVersions(*home)), model) << turn;
  }
}

TEST_P(StoreConformance, ScansChosenKeysInBatchesOfAnySize) {
  const Opened home(GetParam());
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
  for (const size_t batch : {1, 7, 1000}) {
    EXPECT_EQ(Value(ScanVersions(*Value(home->Scan()), kStoreRowBytes, batch)),
              AtVersion(KeysFrom(0, 300), 1));
    EXPECT_EQ(Value(ScanVersions(*Value(home->ScanOnly(KeyList(KeysFrom(-50, 80)))), kStoreRowBytes,
                                 batch)),
              AtVersion(KeysFrom(0, 30), 1));
  }
  EXPECT_EQ(Value(ScanVersions(*Value(home->ScanOnly(KeyList(std::vector<Key>()))))), Versions());
}

TEST_P(StoreConformance, ScanYieldsEachSteadyKeyOnceAmidWrites) {
  const Opened home(GetParam());
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 1000), 1));
  const auto scan = Value(home->Scan());
  std::vector<Key> keys(50);
  std::vector<std::byte> rows(keys.size() * kStoreRowBytes);
  Versions seen;
  for (Key turn = 0; const size_t count = Value(scan->Next(keys, rows.data())); ++turn) {
    for (size_t i = 0; i < count; ++i) {
      ASSERT_OK(AddVersion(keys[i], &rows[i * kStoreRowBytes], kStoreRowBytes, seen));
    }
    if (turn >= 15) continue;
    ASSERT_OK(WriteVersion(*home, KeysFrom(500, 500), 2 + turn));
    ASSERT_OK(WriteVersion(*home, KeysFrom(1000 + turn * 200, 200), 1));
    ASSERT_OK(home->Erase(KeysFrom(1000 + turn * 200, 100)));
  }
  for (const Key key : KeysFrom(0, 1000)) ASSERT_TRUE(seen.contains(key)) << key;
  if (home->versioned()) {
    EXPECT_EQ(seen, AtVersion(KeysFrom(0, 1000), 1));
  }
}

TEST_P(StoreConformance, KeepsItsState) {
  Opened home(GetParam());
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 5), 1));
  const std::string notes = std::string("a\0\r\n\xff", 5) + std::string(2 << 20, 'n');
  home.Reopen({.step = int64_t{1} << 40, .rows = 5, .notes = notes});
  const HomeState state = Value(home->State());
  EXPECT_EQ(state.step, int64_t{1} << 40);
  EXPECT_EQ(state.rows, 5);
  EXPECT_TRUE(state.notes == notes);
  EXPECT_TRUE(state.clean);
}

TEST_P(StoreConformance, RefusesAnotherLayoutNamingBoth) {
  Opened home(GetParam());
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 5), 1));
  home.CommitAndClose({.rows = 5});
  StoreSpec other = home.spec;
  other.layout = "dim 4, float32, optimizer sgd (momentum)";
  const absl::Status refusal = home.place(other).status();
  EXPECT_TRUE(Fails(refusal, Code::kFailedPrecondition, home.spec.layout));
  EXPECT_TRUE(Fails(refusal, Code::kFailedPrecondition, other.layout));
  EXPECT_EQ(Value(ScanVersions(*Value(home.place(home.spec)))), AtVersion(KeysFrom(0, 5), 1));
}

TEST_P(StoreConformance, RefusesASecondWriter) {
  const Opened home(GetParam());
  EXPECT_FALSE(home.place(home.spec).ok());
  EXPECT_OK(WriteVersion(*home, KeysFrom(0, 5), 1));
}

TEST_P(StoreConformance, ReaderBesideTheWriterGetsRowsWithoutState) {
  const Opened home(GetParam());
  const std::vector<Key> keys = KeysFrom(0, 200);
  ASSERT_OK(WriteVersion(*home, keys, 1));
  ASSERT_OK(home->Commit({.step = 3, .rows = keys.size()}, ""));
  StoreSpec spec = TestStoreSpec(32);
  spec.layout = "dim 4, float32, optimizer none";
  spec.read_only = true;
  const auto reader = Value(home.place(spec));
  EXPECT_EQ(Value(ReadVersions(*reader, keys, 32)), AtVersion(keys, 1));
  EXPECT_EQ(Value(ScanVersions(*reader, 32)), AtVersion(keys, 1));
  EXPECT_EQ(Value(reader->State()).step, 3);

  spec.weights_layout = "dim 4, bfloat16";
  spec.layout = "dim 4, bfloat16, optimizer none";
  EXPECT_TRUE(Fails(home.place(spec), Code::kFailedPrecondition, "bfloat16"));
}

TEST_P(StoreConformance, ThreadsReadBackTheirOwnWrites) {
  const Opened home(GetParam());
  std::vector<std::jthread> threads(3);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&home, keys = KeysFrom(static_cast<Key>(i) * 1000, 200)] {
      for (uint64_t version = 1; version <= 30; ++version) {
        ASSERT_OK(WriteVersion(*home, keys, version));
        const auto read = ReadVersions(*home, keys);
        ASSERT_OK(read);
        ASSERT_EQ(*read, AtVersion(keys, version));
      }
    });
  }
}

}  // namespace
}  // namespace embertier::test
