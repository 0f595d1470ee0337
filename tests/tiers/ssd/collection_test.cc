// What many tables in one directory cost, and what only they can get wrong. The other tests of this
// folder also run on mixed tables.
#include <malloc.h>

#include <csignal>
#include <numeric>
#include <random>

#include "tests/support/faulty_files.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/ssd/key_index.h"
#include "tiers/ssd/ssd.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
using ssd::KeyIndex;
using ssd::Location;

std::vector<TableId> Ids(size_t count) {
  std::vector<TableId> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

TEST(KeyIndexTest, ManyTablesStayWithin24BytesAKeyAsTheyGrowAreRewrittenAndShrink) {
  constexpr Key kKeys = 20000;
  const std::vector<TableId> ids = Ids(SlowTestsWanted() ? 200 : 40);
  KeyIndex index;
  const auto within_bound = [&] {
    return index.bytes() <= index.size() * 24 + ids.size() * KeyIndex::kBytesPerTable;
  };
  const auto place_all = [&](const KeyList& keys) {
    std::vector<Location> places(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) places[i] = keys.keys[i] * 256 + keys.tables[i];
    EXPECT_OK(index.Exchange(keys, places.data()));
  };
  for (Key first = 0; first < kKeys; first += 100) {
    place_all(InTables(ids, KeysFrom(first, 100)));
    ASSERT_TRUE(within_bound()) << index.bytes() << " bytes for " << index.size();
  }
  for (const TableId id : ids) place_all(InTables({id}, KeysFrom(0, kKeys)));
  ASSERT_EQ(index.size(), ids.size() * kKeys);
  ASSERT_TRUE(within_bound()) << index.bytes() << " bytes for " << index.size();
  Key wrong = kKeys;
  index.ForEach(7, [&](Key key, Location place) { wrong -= Location(key * 256 + 7) == place; });
  EXPECT_EQ(wrong, 0);
  for (Key first = 0; first < kKeys; first += 1000) {
    const KeyList keys = InTables(ids, KeysFrom(first, 1000));
    std::vector<Location> places(keys.size());
    index.Erase(keys, places.data());
    ASSERT_EQ(places.back(), keys.keys.back() * 256 + keys.tables.back());
    ASSERT_TRUE(within_bound()) << index.bytes() << " bytes for " << index.size();
  }
  EXPECT_EQ(index.size(), 0);
}

struct CollectionPlace : SsdPlace {
  explicit CollectionPlace(SsdEngine engine = SsdEngine::kLog) : SsdPlace(engine) {
    spec = TestCollectionSpec(kStoreRowBytes);
  }

  std::unique_ptr<ssd::Engine> OpenTables(const std::vector<TableId>& ids) const {
    auto home = OpenHome();
    std::vector<StoredTable> tables;
    tables.reserve(ids.size());
    for (const TableId id : ids) tables.push_back({id, kStoreRowBytes, kStoreRowBytes});
    EXPECT_OK(home->SetTables(tables));
    return home;
  }
};

// Counts what is done to files while it lives.
struct FileWork {
  uint64_t reads = 0;
  uint64_t changes = 0;
  uint64_t written_bytes = 0;
  const FaultyFiles watch{[this](const FileEvent& event) {
    ++(event.op == FileOp::kRead ? reads : changes);
    if (event.op == FileOp::kWrite) written_bytes += event.size;
    return 0;
  }};
};

class SsdCollectionTest : public testing::TestWithParam<SsdKind>, public CollectionPlace {
 protected:
  SsdCollectionTest() : CollectionPlace(GetParam().engine) {}
};
INSTANTIATE_ENGINES(SsdCollectionTest);

TEST_P(SsdCollectionTest, ManyTablesUseTheDescriptorsAndFilesOfOne) {
  const auto use_of = [&](size_t tables) {
    const CollectionPlace place(GetParam().engine);
    const auto home = place.OpenTables(Ids(tables));
    const KeyList keys = InTables(Ids(tables), KeysFrom(0, 10000 / tables));
    EXPECT_OK(WriteTables(*home, keys, 1, kStoreRowBytes));
    EXPECT_OK(home->Commit({}, ""));
    EXPECT_EQ(Value(ReadTables(*home, keys, kStoreRowBytes)).size(), 10000);
    return std::pair(Value(ListDirectory("/proc/self/fd")).size(),
                     std::distance(fs::recursive_directory_iterator(place.shard()), {}));
  };
  EXPECT_EQ(use_of(200), use_of(1));
}

TEST_P(SsdCollectionTest, RefusesCallsThatDoNotFitItsTablesAndChangesNothing) {
  const auto home = OpenHome();
  const KeyList keys = InTables({1}, {5});
  EXPECT_TRUE(Fails(WriteTables(*home, keys, 1, 48), Code::kInvalidArgument, "table number 1"));
  ASSERT_OK(home->SetTables(std::vector<StoredTable>{{1, 48, 48}, {2, 56, 56}, {3, 56, 48}}));
  ASSERT_OK(WriteTables(*home, keys, 1, 48));
  const uint64_t commit = Value(home->Commit({}, ""));
  for (const std::vector<StoredTable>& wrong : std::vector<std::vector<StoredTable>>{
           {{1, 48, 48}, {1, 48, 48}}, {{1, 48, 56}}, {{1, 48, 0}}}) {
    EXPECT_TRUE(Fails(home->SetTables(wrong), Code::kInvalidArgument, "table number 1"));
  }
  for (const TableId other : {2, 3, 4}) {
    EXPECT_TRUE(
        Fails(WriteTables(*home, InTables({1, other}, {5}), 2, 56), Code::kInvalidArgument));
  }
  EXPECT_TRUE(Fails(ReadTables(*home, InTables({1, 2}, {5}), 56), Code::kInvalidArgument));
  EXPECT_TRUE(Fails(home->Erase(InTables({1, 4}, {5})), Code::kInvalidArgument));
  EXPECT_TRUE(Fails(home->Scan({1, 2}), Code::kInvalidArgument));
  EXPECT_EQ(Value(ReadTables(*home, keys, 48)), TablesAt(keys, 1));
  ASSERT_OK(home->Rollback(commit));
  EXPECT_TRUE(Fails(ReadTables(*home, keys, 48), Code::kInvalidArgument, "table number 1"));
}

TEST_P(SsdCollectionTest, IsFormat2AndWeighsRowsByTheirCost) {
  config.capacity = 1000 * 2 * (kStoreRowBytes + 20);
  const auto home = OpenHome();
  EXPECT_TRUE(ReadText(shard() / "MANIFEST").starts_with("embertier ssd format 2\n"));
  EXPECT_EQ(home->capacity_rows(), 1000);
  EXPECT_EQ(2 * home->capacity_rows() * home->CostOfRow(kStoreRowBytes), config.capacity);
  EXPECT_EQ(SsdFootprint(config, kStoreRowBytes, std::vector<size_t>{32, 48}).rows, 1000);
}

class LogCollectionTest : public testing::Test, public CollectionPlace {};

TEST_F(LogCollectionTest, ManyTablesAreReadAndCommittedLikeOne) {
  const auto work_of = [&](size_t tables) {
    const CollectionPlace place;
    const auto home = place.OpenTables(Ids(tables));
    const KeyList keys = InTables(Ids(tables), KeysFrom(0, 10000 / tables));
    const FileWork work;
    EXPECT_OK(WriteTables(*home, keys, 1, kStoreRowBytes));
    EXPECT_OK(home->Commit({}, ""));
    const uint64_t reads = work.reads;
    EXPECT_EQ(Value(ReadTables(*home, keys, kStoreRowBytes)).size(), 10000);
    EXPECT_EQ(work.reads - reads, 1);  // A batch counts once.
    return std::pair(work.changes, work.written_bytes);
  };
  EXPECT_EQ(work_of(200), work_of(1));
}

TEST_F(LogCollectionTest, AScanOfASmallTableReadsOnlyItsRows) {
  const auto home = OpenTables({0, 1});
  for (Key first = 0; first < 100; ++first) {
    ASSERT_OK(WriteTables(*home, InTables({0}, KeysFrom(first * 100, 100)), 1, kStoreRowBytes));
    ASSERT_OK(WriteTables(*home, InTables({1}, {first}), 1, kStoreRowBytes));
  }
  const auto scan = Value(home->Scan({1}));
  ASSERT_OK(home->ClearTables(Ids(2)));
  ASSERT_OK(WriteTables(*home, InTables({0}, KeysFrom(0, 10000)), 2, kStoreRowBytes));
  const FileWork work;
  EXPECT_EQ(Value(ScanTables(*scan, kStoreRowBytes, 100)),
            TablesAt(InTables({1}, KeysFrom(0, 100)), 1));
  EXPECT_EQ(work.reads, 1);
}

TEST_F(LogCollectionTest, ErasingASmallTableInTheOrderOfItsScanIsLinear) {
  constexpr size_t kRows = 20000;
  tuning.segment_bytes = 0;
  const auto home = OpenTables({0, 1});
  ASSERT_OK(WriteTables(*home, InTables({0}, KeysFrom(0, 16 * kRows)), 1, kStoreRowBytes));
  ASSERT_OK(WriteTables(*home, InTables({1}, KeysFrom(0, kRows)), 1, kStoreRowBytes));
  const uint64_t before = KeyIndex::TotalProbes();
  const auto scan = Value(home->Scan({1}));
  std::vector<Key> keys(50);
  std::vector<std::byte> rows(keys.size() * kStoreRowBytes);
  while (Value(scan->Next(keys, rows.data())) != 0) ASSERT_OK(home->Erase(InTables({1}, keys)));
  EXPECT_EQ(StatsOf(*home).rows, 16 * kRows);
  EXPECT_LT(KeyIndex::TotalProbes() - before, 25 * kRows);
}

TEST_F(LogCollectionTest, ThousandsOfTablesWithARowEachStayWithinTheFootprint) {
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::vector<TableId> ids = Ids(4096);
  const size_t before = heap();
  const auto home = OpenTables(ids);
  EXPECT_LT(heap(), before + ids.size() * 64);
  ASSERT_OK(WriteTables(*home, InTables(ids, {7}), 1, kStoreRowBytes));
  const std::vector<size_t> sizes(ids.size(), kStoreRowBytes);
  EXPECT_LT(heap(), before + SsdFootprint(config, kStoreRowBytes, sizes).host_bytes -
                        SsdFootprint(config, kStoreRowBytes).host_bytes);
}

TEST_F(LogCollectionTest, RefusesRowsThatDoNotFitItsSegmentsOrItsRows) {
  auto home = OpenTables({1});
  ASSERT_OK(WriteTables(*home, InTables({1}, {5}), 1, kStoreRowBytes));
  constexpr size_t kWidest = kSegmentBytes - 32;
  EXPECT_TRUE(Fails(home->SetTables(std::vector<StoredTable>{{1, 56, 56}}),
                    Code::kFailedPrecondition, "rows of 48 bytes"));
  EXPECT_TRUE(Fails(home->SetTables(std::vector<StoredTable>{{2, kWidest + 8, kWidest + 8}}),
                    Code::kFailedPrecondition, "new directory"));
  ASSERT_OK(home->SetTables(std::vector<StoredTable>{{1, 48, 48}, {2, kWidest, kWidest}}));
  const KeyList wide = InTables({2}, KeysFrom(0, 20));
  for (uint64_t version = 1; version <= 3; ++version) {
    ASSERT_OK(WriteTables(*home, wide, version, kWidest));
  }
  EXPECT_EQ(Value(ScanTables(*home, {2}, kWidest)), TablesAt(wide, 3));
  home.reset();
  EXPECT_TRUE(Fails(ProbeSsd(config, TestCollectionSpec(kWidest + 8)), Code::kFailedPrecondition,
                    "new directory"));
}

TEST_F(LogCollectionTest, StaysUnderTwiceItsRowsWhileTrafficMovesBetweenSizes) {
  constexpr size_t kRows = 1500;
  std::vector<StoredTable> tables;
  uint64_t bound = 4 * kSegmentBytes;
  for (TableId id = 0; id < 6; ++id) {
    const size_t row_bytes = 48 + 40 * id;
    tables.push_back({id, row_bytes, row_bytes});
    bound += 2 * kRows * row_bytes + 4 * kSegmentBytes;
  }
  for (const bool background : {false, true}) {
    tuning.background = background;
    const auto home = OpenHome();
    ASSERT_OK(home->SetTables(tables));
    std::vector<TableVersions> models(tables.size());
    const auto write = [&](const StoredTable& table, const std::vector<Key>& keys, uint64_t turn) {
      EXPECT_OK(WriteTables(*home, InTables({table.id}, keys), turn, table.row_bytes));
      for (const Key key : keys) models[table.id][{table.id, key}] = turn;
    };
    for (const StoredTable& table : tables) write(table, KeysFrom(0, kRows), 0);
    for (uint64_t turn = 1; turn <= 600; ++turn) {
      write(tables[turn % 5 == 0 ? turn / 5 % 6 : turn / 101], SomeKeys(150, kRows, turn), turn);
      ASSERT_LE(fs::file_size(shard() / "data"), bound);
    }
    for (const StoredTable& table : tables) {
      EXPECT_EQ(Value(ScanTables(*home, {table.id}, table.row_bytes)), models[table.id]);
    }
    EXPECT_GT(StatsOf(*home).compactions, 0);
  }
}

// Step n writes version n of some keys, and every third clears a table first.
void Step(ssd::Engine* home, Versions& model, int64_t step) {
  const std::vector<Key> keys = SomeKeys(400, 1500, step);
  if (step % 3 == 0) {
    const TableId table = MixedTableOf(step);
    std::erase_if(model, [&](const auto& row) { return MixedTableOf(row.first) == table; });
    if (home != nullptr && !home->ClearTables({&table, 1}).ok()) std::abort();
  }
  for (const Key key : keys) model[key] = step;
  if (home != nullptr && !WriteVersion(*home, keys, step).ok()) std::abort();
}

TEST(LogCollectionCrashTest, AllTablesComeBackAtOneCommit) {
  constexpr int64_t kStepsInACommit = 4;
  const SsdPlace place(SsdKind{.mixed = true});
  Versions model;
  int64_t step = 0;
  for (uint64_t round = 0; round < (SlowTestsWanted() ? 1000 : 60); ++round) {
    const int outcome = InChild([&] {
      std::mt19937_64 random(round);
      uint64_t countdown = random() % 400;
      ForgetfulFiles files([&](const FileEvent& event) {
        if (event.op == FileOp::kRead || countdown-- != 0) return 0;
        if (round % 3 != 0) files.CutPower(random());
        return raise(SIGKILL);
      });
      const auto home = place.OpenHome();
      for (;;) {
        Step(home.get(), model, ++step);
        if (step % kStepsInACommit == 0 && !home->Commit({.step = step}, "").ok()) return 1;
      }
    });
    ASSERT_EQ(outcome, 128 + SIGKILL) << "round " << round;
    const auto home = place.OpenHome();
    const int64_t committed = Value(home->State()).step;
    ASSERT_GE(committed, step);
    while (step < committed) Step(nullptr, model, ++step);
    ASSERT_EQ(Value(ScanVersions(*home)), model) << "round " << round;
  }
  EXPECT_GT(step, 10 * kStepsInACommit);
}

}  // namespace
}  // namespace embertier::test
