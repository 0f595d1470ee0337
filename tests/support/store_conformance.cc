#include "tests/support/store_conformance.h"

#include <algorithm>
#include <limits>
#include <random>
#include <thread>

#include "tests/support/checks.h"

namespace embertier::test {

decltype(testing::ValuesIn(std::vector<HomeKind>())) Homes(const std::vector<HomeKind>& kinds) {
  return testing::ValuesIn(kinds);
}

std::string HomeName(const testing::TestParamInfo<HomeKind>& info) { return info.param.name; }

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
  TableVersions seen;
  for (Key turn = 0; const size_t count = Value(scan->Next(keys, rows.data())); ++turn) {
    for (size_t i = 0; i < count; ++i) {
      ASSERT_OK(AddVersion(0, keys[i], &rows[i * kStoreRowBytes], kStoreRowBytes, seen));
    }
    if (turn >= 15) continue;
    ASSERT_OK(WriteVersion(*home, KeysFrom(500, 500), 2 + turn));
    ASSERT_OK(WriteVersion(*home, KeysFrom(1000 + turn * 200, 200), 1));
    ASSERT_OK(home->Erase(KeysFrom(1000 + turn * 200, 100)));
  }
  for (const Key key : KeysFrom(0, 1000)) ASSERT_TRUE(seen.contains({0, key})) << key;
  if (home->versioned()) {
    EXPECT_EQ(seen, TablesAt(KeysFrom(0, 1000), 1));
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

// Collections.

constexpr size_t kNarrow = 32;
constexpr size_t kMiddle = 48;
constexpr size_t kWide = 208;

// The ids of each row size.
using Classes = std::map<size_t, std::vector<TableId>>;

// Sparse, with ids that differ in one byte only.
Classes MixedClasses() {
  return {{kNarrow, {0, 7, 256, 263}}, {kMiddle, {1, 32767}}, {kWide, {42, 5000}}};
}

// A place with a collection open.
struct OpenedCollection {
  explicit OpenedCollection(const HomeKind& kind, Classes first = MixedClasses())
      : place(kind.make_place()), classes(std::move(first)) {
    Open();
  }

  Home* operator->() const { return home.get(); }
  Home& operator*() const { return *home; }

  void SetTables() const {
    std::vector<StoredTable> tables;
    for (const auto& [bytes, ids] : classes) {
      for (const TableId id : ids) tables.push_back({id, bytes, bytes});
    }
    EXPECT_OK(home->SetTables(tables));
  }
  void Open() {
    home = Value(place(TestCollectionSpec(classes.rbegin()->first)));
    SetTables();
  }
  void Close() {
    EXPECT_OK(home->Close());
    home.reset();
  }
  uint64_t Commit() const { return Value(home->Commit({.rows = model.size()}, "")); }
  void Reopen() {
    Commit();
    Close();
    Open();
  }

  // These change the home and the model alike.
  void Write(const KeyList& keys, uint64_t version, size_t row_bytes) {
    EXPECT_OK(WriteTables(*home, keys, version, row_bytes));
    for (size_t i = 0; i < keys.size(); ++i) model[{keys.tables[i], keys.keys[i]}] = version;
  }
  void WriteToAll(const std::vector<Key>& keys, uint64_t version) {
    for (const auto& [bytes, ids] : classes) Write(InTables(ids, keys), version, bytes);
  }
  void Erase(const KeyList& keys) {
    EXPECT_OK(home->Erase(keys));
    for (size_t i = 0; i < keys.size(); ++i) model.erase({keys.tables[i], keys.keys[i]});
  }
  void ClearTables(const std::vector<TableId>& tables) {
    EXPECT_OK(home->ClearTables(tables));
    for (const auto& [row, version] : Expected(tables)) model.erase(row);
  }

  TableVersions Expected(const std::vector<TableId>& tables) const {
    TableVersions some = model;
    std::erase_if(some, [&](const auto& row) {
      return !std::ranges::binary_search(tables, row.first.first);
    });
    return some;
  }
  // `keys` has all that were ever written.
  testing::AssertionResult Agrees(const std::vector<Key>& keys) const {
    for (const auto& [bytes, ids] : classes) {
      const TableVersions expected = Expected(ids);
      if (Value(ReadTables(*home, InTables(ids, keys), bytes)) != expected) {
        return testing::AssertionFailure() << "a read of the rows of " << bytes << " bytes differs";
      }
      if (Value(ScanTables(*home, ids, bytes)) != expected) {
        return testing::AssertionFailure() << "a scan of the rows of " << bytes << " bytes differs";
      }
    }
    return testing::AssertionSuccess();
  }

  HomePlace place;
  Classes classes;
  TableVersions model;
  std::unique_ptr<Home> home;
};

TEST_P(StoreConformance, CollectionKeepsTheSameKeyApartInEachTable) {
  using Limits = std::numeric_limits<Key>;
  const std::vector<Key> keys = {0, 1, 7, -1, -2, Key{7} << 48, Limits::min(), Limits::max()};
  OpenedCollection home(GetParam());
  EXPECT_OK(home->Write({}, nullptr));
  EXPECT_OK(home->Read({}, nullptr, nullptr));
  EXPECT_OK(home->Erase({}));
  EXPECT_TRUE(home.Agrees(keys));
  home.WriteToAll(keys, 1);
  home.Write(InTables({263, 0}, keys), 2, kNarrow);
  home.Erase(InTables({7}, {0, -1}));
  home.Erase(InTables({5000, 42}, {Limits::max()}));
  EXPECT_TRUE(home.Agrees(keys));
  home.Reopen();
  EXPECT_TRUE(home.Agrees(keys));
  EXPECT_EQ(Value(home->State()).rows, 8 * keys.size() - 4);
  EXPECT_LT(home->CostOfRow(kNarrow), home->CostOfRow(kWide));

  ASSERT_OK(home->Clear());
  home.model.clear();
  home.WriteToAll({1}, 3);
  EXPECT_TRUE(home.Agrees(keys));
}

TEST_P(StoreConformance, CollectionScansSomeTablesOrChosenKeys) {
  OpenedCollection home(GetParam());
  home.WriteToAll(KeysFrom(0, 150), 1);
  home.Erase(InTables({256}, KeysFrom(0, 150)));
  for (const std::vector<TableId>& tables :
       std::vector<std::vector<TableId>>{{0}, {263}, {256}, {7, 256, 263}}) {
    for (const size_t batch : {1, 7, 1000}) {
      EXPECT_EQ(Value(ScanTables(*Value(home->Scan(tables)), kNarrow, batch)),
                home.Expected(tables));
    }
  }
  const auto chosen = Value(home->ScanOnly(InTables({263, 256, 7}, KeysFrom(-20, 50))));
  EXPECT_EQ(Value(ScanTables(*chosen, kNarrow, 7)),
            TablesAt(InTables({7, 263}, KeysFrom(0, 30)), 1));
  EXPECT_EQ(Value(ScanTables(*Value(home->ScanOnly({})), kNarrow)), TableVersions());

  // The tables need not be asked for.
  const auto scan = Value(home->Scan({5000}));
  TableVersions seen;
  std::vector<std::byte> row(kWide);
  for (Key key = 0; Value(scan->Next({&key, 1}, row.data())) != 0;) {
    ASSERT_OK(AddVersion(5000, key, row.data(), kWide, seen));
  }
  EXPECT_EQ(seen, home.Expected({5000}));
}

TEST_P(StoreConformance, CollectionScanOutlastsChangesToOtherTables) {
  OpenedCollection home(GetParam());
  home.WriteToAll(KeysFrom(0, 300), 1);
  const auto narrow = Value(home->Scan({7, 263}));
  const auto wide = Value(home->Scan({42}));
  TableVersions seen;
  std::vector<std::byte> row(kNarrow);
  Key key = 0;
  TableId table = 0;
  ASSERT_EQ(Value(narrow->Next({&key, 1}, row.data(), &table)), 1);
  ASSERT_OK(AddVersion(table, key, row.data(), kNarrow, seen));
  home.ClearTables({0, 5000});
  home.Write(InTables({256}, KeysFrom(0, 900)), 2, kNarrow);

  TableVersions rest = Value(ScanTables(*narrow, kNarrow));
  EXPECT_EQ(rest.size(), 599);
  seen.merge(rest);
  EXPECT_EQ(seen, home.Expected({7, 263}));
  EXPECT_EQ(Value(ScanTables(*wide, kWide)), home.Expected({42}));
}

TEST_P(StoreConformance, CollectionClearsSomeTablesAndGivesTheirIdsToOthers) {
  const std::vector<Key> keys = KeysFrom(0, 200);
  OpenedCollection home(GetParam());
  home.WriteToAll(keys, 1);
  home.Commit();
  home.ClearTables({});
  home.ClearTables({1, 7, 42});
  home.ClearTables({7});
  EXPECT_TRUE(home.Agrees(keys));
  home.Write(InTables({7}, {3}), 2, kNarrow);
  home.Reopen();
  EXPECT_TRUE(home.Agrees(keys));
  home.Close();

  // Table 1 is gone, 9 is new, and 42 is now wider than any before.
  home.classes = {{kNarrow, {0, 7, 9, 256, 263}}, {kMiddle, {32767}}, {kWide, {5000}}, {400, {42}}};
  home.Open();
  EXPECT_TRUE(home.Agrees(keys));
  home.WriteToAll(KeysFrom(100, 50), 3);
  home.Reopen();
  EXPECT_TRUE(home.Agrees(keys));
}

TEST_P(StoreConformance, CollectionTakesThousandsOfTablesBesideTheWidestRows) {
  constexpr size_t kWidest = 16 + 65536 * 4 * 3;
  Classes classes = {{kWidest, {2}}};
  for (TableId i = 0; i < 4096; ++i) classes[kNarrow + i % 2 * 16].push_back(i * 8 + 1);
  OpenedCollection home(GetParam(), classes);
  home.WriteToAll({-1, 5}, 1);
  home.Reopen();
  EXPECT_TRUE(home.Agrees({-1, 0, 5}));
  home.ClearTables(classes[kNarrow]);
  EXPECT_TRUE(home.Agrees({-1, 0, 5}));
}

TEST_P(StoreConformance, CollectionReaderGetsTheStartsOfRowsOfSeveralSizes) {
  const std::vector<Key> keys = KeysFrom(0, 100);
  OpenedCollection home(GetParam());
  home.WriteToAll(keys, 1);
  home.Commit();

  StoreSpec spec = TestCollectionSpec(kNarrow);
  spec.read_only = true;
  const auto reader = Value(home.place(spec));
  std::vector<StoredTable> tables = {{32768, kNarrow, kNarrow}, {40959, kNarrow, kNarrow}};
  for (const auto& [bytes, ids] : home.classes) {
    for (const TableId id : ids) tables.push_back({id, bytes, kNarrow});
  }
  ASSERT_OK(reader->SetTables(tables));
  const KeyList asked = InTables({42, 32768, 0, 32767, 40959}, KeysFrom(-5, 110));
  const TableVersions expected = home.Expected({0, 42, 32767});
  EXPECT_EQ(Value(ReadTables(*reader, asked, kNarrow)), expected);
  EXPECT_EQ(Value(ScanTables(*Value(reader->ScanOnly(asked)), kNarrow)), expected);
  EXPECT_EQ(Value(ScanTables(*reader, {0, 42, 32767, 32768}, kNarrow)), expected);
  EXPECT_EQ(Value(ScanTables(*reader, {40959}, kNarrow)), TableVersions());
  EXPECT_EQ(Value(reader->State()).rows, home.model.size());
}

TEST_P(StoreConformance, CollectionAndPlainTableRefuseEachOthersPlace) {
  OpenedCollection collection(GetParam());
  collection.WriteToAll({1}, 1);
  collection.Commit();
  collection.Close();
  Opened plain(GetParam());
  ASSERT_OK(WriteVersion(*plain, {1}, 1));
  plain.CommitAndClose({.rows = 1});

  for (auto [place, spec] : {std::pair(collection.place, TestStoreSpec()),
                             std::pair(plain.place, TestCollectionSpec(kStoreRowBytes))}) {
    for (const bool read_only : {false, true}) {
      spec.read_only = read_only;
      const absl::Status refusal = place(spec).status();
      EXPECT_TRUE(Fails(refusal, Code::kFailedPrecondition, "collection"));
      EXPECT_TRUE(Fails(refusal, Code::kFailedPrecondition, plain.spec.weights_layout));
    }
  }
  collection.Open();
  EXPECT_TRUE(collection.Agrees({1}));
  EXPECT_EQ(Value(ScanVersions(*Value(plain.place(plain.spec)))), AtVersion({1}, 1));
}

TEST_P(StoreConformance, CollectionRollsBackToTheTablesThatItHad) {
  const std::vector<Key> keys = KeysFrom(0, 200);
  OpenedCollection home(GetParam());
  home.WriteToAll(keys, 1);
  const uint64_t first = home.Commit();
  if (!home->versioned()) {
    EXPECT_EQ(first, 0);
    return;
  }
  const TableVersions before = home.model;
  home.ClearTables({42});
  home.Close();
  home.model = before;
  home.Open();
  EXPECT_TRUE(home.Agrees(keys));

  // Tables 7 and 42 trade their sizes, and 9 is new.
  home.ClearTables({7, 42});
  home.Commit();
  home.Close();
  home.classes = {{kNarrow, {0, 9, 42, 256, 263}}, {kMiddle, {1, 32767}}, {kWide, {7, 5000}}};
  home.Open();
  home.WriteToAll(KeysFrom(50, 100), 2);
  EXPECT_TRUE(home.Agrees(keys));

  ASSERT_OK(home->Rollback(first));
  home.classes = MixedClasses();
  home.classes[kWide] = {9, 42, 5000};
  home.model = before;
  home.SetTables();
  EXPECT_TRUE(home.Agrees(keys));
  home.WriteToAll(KeysFrom(0, 20), 3);
  home.Reopen();
  EXPECT_TRUE(home.Agrees(keys));
}

TEST_P(StoreConformance, CollectionAgreesWithAMapOverRandomCalls) {
  OpenedCollection home(GetParam());
  std::mt19937_64 random(11);
  std::pair<uint64_t, TableVersions> committed = {home.Commit(), {}};
  for (uint64_t turn = 1; turn <= 300; ++turn) {
    const auto [bytes, ids] = *std::next(home.classes.begin(), static_cast<int>(random() % 3));
    KeyList keys;
    for (const Key key : KeysFrom(static_cast<Key>(random() % 200), random() % 60)) {
      for (size_t i = 0, first = random() % ids.size(); i < ids.size(); ++i) {
        if (random() % 3 != 0) keys.push_back(key, ids[(first + i) % ids.size()]);
      }
    }
    if (turn % 70 == 0) {
      home.Reopen();
      committed = {home.Commit(), home.model};
    } else if (turn % 95 == 0 && home->versioned()) {
      ASSERT_OK(home->Rollback(committed.first));
      home.SetTables();
      home.model = committed.second;
    } else if (turn == 160) {
      ASSERT_OK(home->Clear());
      home.model.clear();
    } else if (random() % 20 == 0) {
      home.ClearTables({ids[random() % ids.size()]});
    } else if (random() % 4 == 0) {
      home.Erase(keys);
    } else {
      home.Write(keys, turn, bytes);
    }
    if (turn % 20 != 0) continue;
    ASSERT_TRUE(home.Agrees(KeysFrom(0, 260))) << turn;
  }
}

TEST_P(StoreConformance, CollectionThreadsReadBackTheirOwnTables) {
  const OpenedCollection home(GetParam());
  std::vector<std::jthread> threads;
  for (const auto& [bytes, ids] : home.classes) {
    threads.emplace_back([&home, row_bytes = bytes, keys = InTables(ids, KeysFrom(0, 50))] {
      for (uint64_t version = 1; version <= 30; ++version) {
        ASSERT_OK(WriteTables(*home, keys, version, row_bytes));
        const auto read = ReadTables(*home, keys, row_bytes);
        ASSERT_OK(read);
        ASSERT_EQ(*read, TablesAt(keys, version));
      }
    });
  }
}

}  // namespace
}  // namespace embertier::test
