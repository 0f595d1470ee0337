// Damage in each kind of file: what an open table can still do, and what a rescue gets out.
#include <algorithm>
#include <array>
#include <cerrno>
#include <set>

#include "base/status.h"
#include "tests/support/faulty_files.h"
#include "tests/support/warnings.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/scans.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/ssd.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

constexpr char kWayOut[] = "`embertier save CONFIG SNAPSHOT --skip-damaged`";
constexpr uint64_t kRecordBytes = kStoreRowBytes + 8;

void Scramble(const fs::path& path, uint64_t offset, size_t size) {
  std::string bytes = ReadText(path);
  for (size_t i = offset; i < offset + size; ++i) bytes.at(i) ^= 0x5a;
  WriteText(path, bytes);
}

struct Rescued {
  HomeState state;
  Versions rows;
  std::set<std::string> files;
  std::set<Key> lost;
  uint64_t unnamed = 0;
};

// Two commits, of which the second replaces and erases some rows of the first, and clears one
// of mixed tables.
class DamagePlace : public SsdPlace {
 public:
  static constexpr size_t kKeys = 400;

  explicit DamagePlace(SsdKind kind = {}, const std::string& notes = "notes") : SsdPlace(kind) {
    const auto home = OpenHome();
    EXPECT_OK(WriteVersion(*home, KeysFrom(0, kKeys), 1));
    EXPECT_OK(home->Commit({.step = 1, .rows = kKeys}, "first"));
    if (mixed) {
      EXPECT_OK(home->ClearTables(std::array<TableId, 1>{3}));
      std::erase_if(model, [](const auto& row) { return MixedTableOf(row.first) == 3; });
    }
    for (const Key key : KeysFrom(50, 200)) model[key] = 2;
    for (const Key key : KeysFrom(100, 20)) model.erase(key);
    EXPECT_OK(WriteVersion(*home, KeysFrom(50, 200), 2));
    EXPECT_OK(home->Erase(KeysFrom(100, 20)));
    EXPECT_OK(home->Commit({.step = 2, .rows = model.size(), .notes = notes}, "second"));
  }

  // The log's data, or RocksDB's oldest or newest table file.
  fs::path RowFile(bool newest = false) const {
    if (config.engine == SsdEngine::kLog) return shard() / "data";
    std::vector<std::string> names = Value(ListDirectory(shard() / "commit-2"));
    std::erase_if(names, [](const std::string& name) { return !name.ends_with(".sst"); });
    return shard() / "commit-2" / (newest ? names.back() : names.front());
  }

  absl::StatusOr<Rescued> Rescue(uint64_t id = 2) const {
    Rescued got;
    ASSIGN_OR_RETURN(const auto commit,
                     ReadStoredCommit(config, spec, id, [&](const Damage& damage) {
                       got.files.insert(damage.file);
                       for (const Key key : damage.keys) {
                         got.lost.insert(mixed ? MixedKey(key, damage.table.value_or(1)) : key);
                       }
                       got.unnamed += damage.unnamed_rows;
                     }));
    got.state = commit->state();
    std::unique_ptr<RowScan> scan;
    if (mixed) {
      std::array<uint64_t, kMixedTables.size()> rows = {};
      for (const auto& [key, version] : model) ++rows[key % rows.size()];
      scan = ScanMixed(*commit, rows);
    } else {
      ASSIGN_OR_RETURN(scan, commit->Scan(spec.row_bytes, {{0, got.state.rows}}));
    }
    ASSIGN_OR_RETURN(got.rows, ScanVersions(*scan));
    return got;
  }

  // Each row is right, or accounted for.
  testing::AssertionResult Accounts(const Rescued& got) const {
    if (!std::ranges::includes(model, got.rows)) return testing::AssertionFailure() << "wrong rows";
    if (got.rows.size() + got.lost.size() + got.unnamed == model.size() &&
        std::ranges::none_of(got.lost, [&](Key key) { return got.rows.contains(key); })) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << got.rows.size() << " rows, " << got.lost.size()
                                       << " named and " << got.unnamed << " unnamed";
  }

  // Reads every key, checks the sound ones, and gives the others.
  std::vector<Key> DamagedKeys(Store& store) const {
    const std::vector<Key> keys = KeysFrom(0, kKeys);
    std::vector<std::byte> rows(kKeys * kStoreRowBytes);
    std::vector<uint8_t> found(kKeys);
    const absl::Status status = store.Read(keys, rows.data(), found.data());
    std::vector<Key> damaged;
    for (const Key key : keys) {
      if (found[key] == kDamagedRow) {
        damaged.push_back(key);
      } else if (found[key] != 0 || model.contains(key)) {
        EXPECT_TRUE(std::ranges::equal(VersionedRows({key}, model.at(key)),
                                       std::span(&rows[key * kStoreRowBytes], kStoreRowBytes)));
      }
    }
    EXPECT_TRUE(damaged.empty() ? IsOk(status) : Fails(status, Code::kDataLoss, kWayOut));
    return damaged;
  }

  // Rewrites keys 100 and up, commit after commit, so that compaction has to run.
  void Churn(ssd::Engine& home, uint64_t turns) {
    for (uint64_t turn = 3; turn < 3 + turns; ++turn) {
      std::vector<Key> keys = SomeKeys(120, kKeys, turn);
      std::erase_if(keys, [](Key key) { return key < 100; });
      ASSERT_OK(WriteVersion(home, keys, turn));
      for (const Key key : keys) model[key] = turn;
      ASSERT_OK(home.Commit({.rows = model.size()}, ""));
    }
    ASSERT_OK(home.Settle());
  }

  Versions model = AtVersion(KeysFrom(0, kKeys), 1);
};

class SsdDamageTest : public testing::TestWithParam<SsdKind>, public DamagePlace {
 protected:
  SsdDamageTest() : DamagePlace(GetParam()) {}
};
INSTANTIATE_FORMATS(SsdDamageTest);

TEST_P(SsdDamageTest, ARescueReadsEachCommitAndWritesNothing) {
  const FaultyFiles no_writes([](const FileEvent& event) {
    EXPECT_TRUE(event.op == FileOp::kOpen || event.op == FileOp::kRead) << event.path;
    return 0;
  });
  EXPECT_EQ(Value(StoredShardCount(config)), 1);
  EXPECT_TRUE(Fails(StoredShardCount({.path = folder / "none"}), Code::kNotFound));
  EXPECT_TRUE(Fails(StoredCommits({.path = folder / "none"}, spec, {}), Code::kNotFound));
  EXPECT_EQ(Value(StoredCommits(config, spec, {})),
            (std::vector<CommitInfo>{{1, 1, "first"}, {2, 2, "second"}}));
  EXPECT_EQ(Value(Rescue(1)).rows, AtVersion(KeysFrom(0, kKeys), 1));
  const Rescued got = Value(Rescue());
  EXPECT_EQ(got.rows, model);
  EXPECT_TRUE(got.files.empty());
  EXPECT_EQ(got.state.notes, "notes");
  EXPECT_LT(std::chrono::abs(std::chrono::system_clock::now() -
                             got.state.time.value_or(std::chrono::system_clock::time_point())),
            std::chrono::hours(1));
  EXPECT_TRUE(Fails(Rescue(3), Code::kNotFound, "keeps 1, 2"));
}

TEST_P(SsdDamageTest, OneFlippedBitAnywhereCostsARescueOneRowAtMost) {
  const bool log = GetParam().engine == SsdEngine::kLog;
  std::vector<fs::path> paths = {shard() / "MANIFEST"};
  for (const auto& entry : fs::directory_iterator(log ? shard() : shard() / "commit-2")) {
    const fs::path name = entry.path().filename();
    if (name != "MANIFEST" && name != "RESERVE" && name != "LOCK") paths.push_back(entry.path());
  }
  for (const fs::path& path : paths) {
    const std::string sound = ReadText(path);
    // A table file has its index, its properties and its footer at the end.
    const auto stride = [&](size_t left) -> size_t {
      return SlowTestsWanted() ? 1 : log ? sound.size() / 100 + 1 : left / 3 + 1;
    };
    for (size_t offset = 0; offset < sound.size(); offset += stride(sound.size() - offset)) {
      std::string bytes = sound;
      bytes[offset] = static_cast<char>(bytes[offset] ^ (1 << offset % 8));
      WriteText(path, bytes);
      SCOPED_TRACE(testing::Message() << path << " at " << offset);
      const absl::StatusOr<Rescued> got = Rescue();
      ASSERT_OK(got);
      ASSERT_TRUE(Accounts(*got));
      ASSERT_LE(got->lost.size(), path.filename() == "data" ? 1 : 0);
      ASSERT_EQ(got->unnamed, 0);
      ASSERT_EQ(got->state.notes, "notes");
      // Whatever a table stumbles over, the rescue names.
      const auto reader = TryOpenReader();
      const absl::Status met = reader.ok() ? ScanVersions(**reader).status() : reader.status();
      if (!met.ok()) {
        ASSERT_EQ(got->files, std::set{path.native()}) << met;
        ASSERT_TRUE(Fails(met, Code::kDataLoss, kWayOut));
      }
      ASSERT_EQ(ProbeSsd(config, spec).ok(), reader.ok());
    }
    WriteText(path, sound);
  }
}

TEST_P(SsdDamageTest, ARescueGoesPastWiderDamageAndYieldsNoOlderRow) {
  const uint64_t first_commit_bytes = (mixed ? 6 : 4) * kSegmentBytes;
  for (const bool newest : {false, true}) {
    const fs::path path = RowFile(newest);
    const std::string sound = ReadText(path);
    for (const size_t offset : {20, 5000, 9000}) {
      Scramble(path,
               offset + (newest && GetParam().engine == SsdEngine::kLog ? first_commit_bytes : 0),
               300);
      const Rescued got = Value(Rescue());
      EXPECT_TRUE(std::ranges::includes(model, got.rows)) << path << offset;
      EXPECT_GE(got.rows.size() + got.lost.size() + got.unnamed, model.size()) << path << offset;
      EXPECT_GT(got.rows.size(), model.size() - 160) << path << offset;
      if (offset == 20) {
        EXPECT_LT(got.rows.size(), model.size());
        EXPECT_EQ(got.files, std::set{path.native()});
      }
      WriteText(path, sound);
    }
  }
}

TEST_P(SsdDamageTest, ACommitBeyondRescuePointsToAnOlderOne) {
  const fs::path path = GetParam().engine == SsdEngine::kLog ? shard() / "commit-2" : RowFile(true);
  fs::resize_file(path, 30);
  EXPECT_TRUE(Fails(Rescue(), Code::kDataLoss, path));
  EXPECT_TRUE(Fails(Rescue(), Code::kDataLoss, "--commit"));
  EXPECT_EQ(Value(Rescue(1)).rows, AtVersion(KeysFrom(0, kKeys), 1));
}

TEST_P(SsdDamageTest, ErasingOrOverwritingTheDamagedKeysMakesTheTableWhole) {
  FlipBit(RowFile(), 100);
  auto home = OpenHome();
  const std::vector<Key> damaged = DamagedKeys(*home);
  ASSERT_FALSE(damaged.empty());
  ASSERT_LE(damaged.size(), 50);
  for (const Key key : damaged) {
    ASSERT_TRUE(Fails(ScanVersions(*home), Code::kDataLoss, kWayOut));
    model[key] = 9;
    ASSERT_OK(key % 2 == 0 ? home->Erase(std::span(&key, 1)) : WriteVersion(*home, {key}, 9));
    if (key % 2 == 0) model.erase(key);
  }
  for (int turn = 0; turn < 2; ++turn) {
    if (turn == 1) {
      home.reset();
      home = OpenHome();
    }
    EXPECT_TRUE(DamagedKeys(*home).empty());
    const auto scan = Value(home->Scan());
    if (turn == 1) {
      ASSERT_OK(WriteVersion(*home, {kKeys}, 1));
    }
    EXPECT_EQ(Value(ScanVersions(*scan)), model);
    ASSERT_OK(home->Commit({}, ""));
  }
}

TEST_P(SsdDamageTest, WritesAndCommitsGoOnBesideAWidelyDamagedBlock) {
  const Warnings warnings;
  Scramble(RowFile(), 100, 40);
  const auto home = OpenHome();
  std::vector<Key> damaged = DamagedKeys(*home);
  Churn(*home, 40);  // RocksDB would stop writes at 36 files that it has not compacted.
  std::erase_if(damaged,
                [&](Key key) { return key >= 100 && model.contains(key) && model[key] > 2; });
  ASSERT_FALSE(damaged.empty());
  EXPECT_EQ(DamagedKeys(*home), damaged);
  EXPECT_TRUE(Fails(ScanVersions(*home), Code::kDataLoss, kWayOut));
  EXPECT_EQ(warnings.Has("compaction has stopped"), GetParam().engine == SsdEngine::kRocksDb);
  const Rescued got = Value(Rescue(home->Commits().back().id));
  EXPECT_TRUE(Accounts(got));
  EXPECT_EQ(got.rows.size(), model.size() - damaged.size());
}

class CollectionDamageTest : public testing::TestWithParam<SsdKind>, public DamagePlace {
 protected:
  CollectionDamageTest() : DamagePlace({GetParam().engine, /*mixed=*/true}) {}
};
INSTANTIATE_ENGINES(CollectionDamageTest);

TEST_P(CollectionDamageTest, ClearingTheDamagedTableMakesTheRestWhole) {
  const Warnings warnings;
  Scramble(RowFile(), 20, 20);
  auto home = OpenHome();
  const std::vector<Key> damaged = DamagedKeys(*home);
  ASSERT_FALSE(damaged.empty());
  for (const Key key : damaged) ASSERT_EQ(MixedTableOf(key), 0);
  ASSERT_OK(home->ClearTables(std::array<TableId, 1>{0}));
  std::erase_if(model, [](const auto& row) { return MixedTableOf(row.first) == 0; });
  EXPECT_TRUE(DamagedKeys(*home).empty());
  ASSERT_OK(WriteVersion(*home, {5}, 3));
  model[5] = 3;
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  home = OpenHome();
  EXPECT_TRUE(DamagedKeys(*home).empty());
  EXPECT_EQ(Value(ScanVersions(*home)), model);
}

TEST(RocksDbDamageTest, CompactionMendsAFlippedBit) {
  const Warnings warnings;
  DamagePlace place({SsdEngine::kRocksDb});
  FlipBit(place.RowFile(), 100);
  const auto home = place.OpenHome();
  place.Churn(*home, 4);
  EXPECT_TRUE(warnings.Has("flipped bit"));
  const Rescued got = Value(place.Rescue(Value(home->Commit({}, ""))));
  EXPECT_EQ(got.rows, place.model);
  EXPECT_TRUE(got.files.empty());
}

TEST(RocksDbDamageTest, NoFlippedBitInTheFooterOrThePropertiesReachesRocksDb) {
  const DamagePlace place({SsdEngine::kRocksDb});
  const fs::path path = place.RowFile(/*newest=*/true);
  const std::string sound = ReadText(path);
  const size_t footer = sound.size() - 53;
  const size_t list = sound.rfind("rocksdb.properties");
  // With the top bit of the count that ends the properties, RocksDB would abort.
  const size_t properties = sound.find("rocksdb.block.based");
  ASSERT_LT(properties, list);
  for (size_t offset = properties; offset < footer + 6; offset += offset + 80 < list ? 59 : 1) {
    std::string bytes = sound;
    bytes[offset] = static_cast<char>(bytes[offset] ^ 128);
    WriteText(path, bytes);
    ASSERT_TRUE(Fails(place.TryOpenReader(), Code::kDataLoss, path)) << offset;
    if (offset % 8 == 0 || offset >= footer) {
      ASSERT_EQ(Value(place.Rescue()).rows, place.model) << offset;
    }
  }
}

TEST(RocksDbDamageTest, AKeyThatTheDamagedBlockErasedIsAbsent) {
  const DamagePlace place({SsdEngine::kRocksDb});
  FlipBit(place.RowFile(/*newest=*/true), 100);
  const auto home = place.OpenHome();
  EXPECT_TRUE(Fails(ReadVersions(*home, {99}), Code::kDataLoss));
  EXPECT_EQ(Value(ReadVersions(*home, {100})), Versions());
}

TEST(RocksDbDamageTest, RowsOutliveNotesThatAreTooLargeToMend) {
  const DamagePlace place({SsdEngine::kRocksDb}, std::string(2 * ssd::kMostBytesToTry, 'n'));
  FlipBit(place.shard() / "commit-2" / "NOTES", 1000);
  const Rescued got = Value(place.Rescue());
  EXPECT_EQ(got.rows, place.model);
  EXPECT_EQ(got.state.notes, "");
  EXPECT_EQ(got.files.size(), 1);
}

TEST(NotesDamageTest, ALogsAndACollectionsAreMendedAtAnySize) {
  const std::string notes(8 * ssd::kMostBytesToTry + 3, 'n');
  for (const SsdKind kind : SsdKinds(/*mixed_too=*/true)) {
    const bool log = kind.engine == SsdEngine::kLog;
    if (!log && !kind.mixed) continue;
    const DamagePlace place(kind, notes);
    EXPECT_EQ(Value(ScanVersions(*place.OpenHome())), place.model);
    const fs::path path = place.shard() / (log ? "commit-2" : "commit-2/NOTES");
    const uint64_t size = fs::file_size(path);
    for (const uint64_t offset :
         {uint64_t{0}, size / 2, size - 45, size - 33, size - 32, size - 1}) {
      FlipBit(path, offset);
      const Rescued got = Value(place.Rescue());
      EXPECT_EQ(got.rows, place.model);
      EXPECT_TRUE(got.state.notes == notes);
      FlipBit(path, offset);
    }
  }
}

TEST(RocksDbDamageTest, ACollectionWithoutItsNotesPointsToAnOlderCommit) {
  const DamagePlace place({SsdEngine::kRocksDb, /*mixed=*/true});
  Scramble(place.shard() / "commit-2" / "NOTES", 8, 4);
  EXPECT_TRUE(Fails(place.Rescue(), Code::kDataLoss, "--commit"));
}

TEST(LogDamageTest, TheRecordsMakeUpForALostKeyList) {
  for (const bool mixed : {false, true}) {
    const DamagePlace place({SsdEngine::kLog, mixed});
    const auto home = place.OpenHome();
    const size_t records = mixed ? 120 : 127;
    const size_t table_bytes = mixed ? sizeof(TableId) : 0;
    Scramble(place.RowFile(), records * (kRecordBytes + table_bytes),
             records * (sizeof(Key) + table_bytes));
    const Rescued got = Value(place.Rescue());
    EXPECT_EQ(got.rows, place.model);
    EXPECT_EQ(got.files.size(), 1);
    EXPECT_EQ(Value(ScanVersions(*home)), place.model);
  }
}

TEST(LogDamageTest, ARowWhoseTableIsInDoubtIsNotPassedOver) {
  const DamagePlace place({SsdEngine::kLog, /*mixed=*/true});
  const auto home = Value(ssd::OpenEngine(place.config, place.spec, place.tuning));
  ASSERT_OK(home->SetTables(kMixedTables));
  // The first record, its key and its table.
  constexpr size_t kList = 120 * (kRecordBytes + sizeof(TableId));
  for (const size_t offset : {size_t{0}, kList, kList + 120 * sizeof(Key)}) {
    Scramble(place.RowFile(), offset, 2);
  }
  const auto keys_of = [&](TableId table) -> absl::StatusOr<std::set<Key>> {
    ASSIGN_OR_RETURN(const auto scan, home->Scan({table}));
    std::set<Key> keys;
    RETURN_IF_ERROR(VisitRows(*scan, kStoreRowBytes, [&](ScannedRows some) {
      for (const Key key : some.keys) keys.insert(MixedKey(key, table));
      return absl::OkStatus();
    }));
    return keys;
  };
  EXPECT_TRUE(Fails(keys_of(0), Code::kDataLoss, place.RowFile()));
  std::set<Key> others;
  for (const auto& [key, version] : place.model) {
    if (MixedTableOf(key) == 300) others.insert(key);
  }
  EXPECT_EQ(Value(keys_of(300)), others);
  const Rescued got = Value(place.Rescue());
  EXPECT_TRUE(place.Accounts(got));
  EXPECT_EQ(got.unnamed, 1);
}

TEST(LogDamageTest, CompactionGoesRoundASegmentWhoseKeysAreInDoubt) {
  DamagePlace place;
  const auto home = place.OpenHome();
  FlipBit(place.RowFile(), 5 * kRecordBytes);
  Scramble(place.RowFile(), 127 * kRecordBytes + 5 * sizeof(Key), sizeof(Key));
  ASSERT_OK(home->Erase(KeysFrom(6, 94)));
  for (const Key key : KeysFrom(6, 94)) place.model.erase(key);
  place.Churn(*home, 40);
  EXPECT_GT(StatsOf(*home).compactions, 0);
  EXPECT_EQ(place.DamagedKeys(*home), std::vector<Key>{5});
  const Rescued got = Value(place.Rescue(home->Commits().back().id));
  EXPECT_TRUE(place.Accounts(got));
  EXPECT_EQ(got.unnamed, 1);
}

TEST(LogDamageTest, ARescueGoesPastABadSectorAndACut) {
  const DamagePlace place;
  {
    const FaultyFiles disk([](const FileEvent& event) {
      return event.op == FileOp::kRead && event.path.ends_with("data") && event.offset == 0 ? EIO
                                                                                            : 0;
    });
    const Rescued got = Value(place.Rescue());
    EXPECT_TRUE(place.Accounts(got));
    EXPECT_EQ(got.lost.size(), 50);  // The live ones of the first 4,096 bytes.
  }
  fs::resize_file(place.RowFile(), 5 * SsdPlace::kSegmentBytes);
  const Rescued got = Value(place.Rescue());
  EXPECT_TRUE(place.Accounts(got));
  EXPECT_EQ(got.unnamed, 200 - 127);
}

}  // namespace
}  // namespace embertier::test
