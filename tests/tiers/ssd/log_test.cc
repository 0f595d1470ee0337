// What only the log engine has: its index, its bound on space, its checks and its fallbacks.
#include "embertier/log.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "kernels/hash.h"
#include "tests/support/faulty_files.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/ssd/key_index.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
using ssd::KeyIndex;
using ssd::Location;

constexpr uint64_t kRecordBytes = kStoreRowBytes + 8;

TEST(KeyIndexTest, StaysWithin24BytesAKeyAsItGrowsAndShrinks) {
  constexpr size_t kBatch = 10000;
  constexpr Key kKeys = 1500000;
  const auto place_of = [](Key key) { return Location{0xf00000000} - key * 40000; };
  KeyIndex index;
  std::vector<Location> places(kBatch);
  const auto within_bound = [&] {
    // One of the 16 parts exists twice while it is resized.
    return index.bytes() * 17 / 16 <= index.size() * 24 + KeyIndex::kFixedBytes;
  };
  for (Key first = 0; first < kKeys; first += kBatch) {
    for (size_t i = 0; i < kBatch; ++i) places[i] = place_of(first + i);
    ASSERT_OK(index.Exchange(KeysFrom(first, kBatch), places.data()));
    ASSERT_EQ(places.back(), ssd::kNowhere);
    ASSERT_TRUE(within_bound()) << index.bytes() << " bytes for " << index.size();
  }
  for (Key first = 0; first < kKeys; first += kBatch) {
    index.Erase(KeysFrom(first, kBatch), places.data());
    size_t wrong = 0;
    for (size_t i = 0; i < kBatch; ++i) wrong += places[i] != place_of(first + i) ? 1 : 0;
    ASSERT_EQ(wrong, 0);
    ASSERT_TRUE(within_bound()) << index.bytes() << " bytes for " << index.size();
    index.Find(KeysFrom(first, 1), places.data());
    ASSERT_EQ(places[0], ssd::kNowhere);
  }
  EXPECT_EQ(index.size(), 0);
}

TEST(KeyIndexTest, KeysInTheHostTiersOrderCostNoMoreThanOthers) {
  constexpr size_t kBatch = 1000;
  std::vector<Key> keys = KeysFrom(0, 300 * kBatch);
  const auto probes_to_fill = [&] {
    const uint64_t before = KeyIndex::TotalProbes();
    KeyIndex index;
    for (size_t first = 0; first < keys.size(); first += kBatch) {
      std::vector<Location> places(kBatch);
      EXPECT_OK(index.Exchange(std::span(keys).subspan(first, kBatch), places.data()));
    }
    return KeyIndex::TotalProbes() - before;
  };
  const uint64_t usual = probes_to_fill();
  EXPECT_GT(usual, keys.size());
  std::ranges::sort(keys, {}, [](Key key) { return IndexHash(key); });
  EXPECT_LT(probes_to_fill(), usual * 3 / 2);
}

class LogTest : public testing::Test, public SsdPlace {
 protected:
  fs::path data() const { return shard() / "data"; }
  static uint64_t Bound(uint64_t rows) { return 2 * rows * kStoreRowBytes + 8 * kSegmentBytes; }
};

TEST_F(LogTest, StaysUnderTwiceItsRowsWithOrWithoutTheBackground) {
  constexpr size_t kRows = 10000;
  for (const bool background : {false, true}) {
    tuning.background = background;
    const auto home = OpenHome();
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, kRows), 0));
    Versions model = AtVersion(KeysFrom(0, kRows), 0);
    for (uint64_t turn = 1; turn <= 120; ++turn) {
      const std::vector<Key> keys = SomeKeys(500, kRows, turn);
      ASSERT_OK(WriteVersion(*home, keys, turn));
      for (const Key key : keys) model[key] = turn;
      ASSERT_LE(fs::file_size(data()), Bound(kRows));
    }
    EXPECT_EQ(Value(ScanVersions(*home)), model);
    const TierStats stats = StatsOf(*home);
    EXPECT_EQ(stats.rows, kRows);
    EXPECT_GT(stats.compactions, 0);
    // Write amplification is under 2.
    EXPECT_LT(stats.compaction_bytes, 120 * 500 * kRecordBytes);
  }
}

TEST_F(LogTest, CompactsInTheBackground) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> seen = false;
  const FaultyFiles watch([&](const FileEvent& event) {
    if (event.path == "log.compacted" && std::this_thread::get_id() != caller) seen = true;
    return 0;
  });
  tuning.background = true;
  const auto home = OpenHome();
  uint64_t turn = 0;
  EXPECT_TRUE(Eventually([&] {
    EXPECT_OK(WriteVersion(*home, SomeKeys(500, 3000, ++turn), 1));
    return seen.load();
  }));
}

TEST_F(LogTest, ErasingGivesSpaceBackOnceNoCommitHoldsIt) {
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 20000), 1));
  ASSERT_OK(home->Commit({}, ""));
  std::vector<Key> doomed = KeysFrom(0, 20000);
  std::erase_if(doomed, [](Key key) { return key % 20 == 0; });
  ASSERT_OK(home->Erase(doomed));
  ASSERT_OK(home->Commit({}, ""));
  ASSERT_OK(home->Commit({}, ""));
  // The kept commits hold what the table does.
  EXPECT_LE(StatsOf(*home).bytes, 2 * Bound(1000));
  struct stat info = {};
  ASSERT_EQ(stat(data().c_str(), &info), 0);
  const File probe = Value(File::Open(folder / "probe", File::Mode::kCreate));
  if (fallocate(probe.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) == 0) {
    EXPECT_LE(info.st_blocks * 512, 3 * Bound(1000));  // Some file systems allocate ahead.
  }
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())).size(), 1000);
}

TEST_F(LogTest, ACommitWritesLittleAfterFewChanges) {
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 30000), 0));
  ASSERT_OK(home->Commit({}, ""));
  Versions model = AtVersion(KeysFrom(0, 30000), 0);
  uint64_t commit_bytes = 0;
  const FaultyFiles watch([&](const FileEvent& event) {
    if (event.op == FileOp::kWrite && !event.path.ends_with("data")) commit_bytes += event.size;
    return 0;
  });
  constexpr uint64_t kCommits = 70;
  for (uint64_t turn = 1; turn <= kCommits; ++turn) {
    const std::vector<Key> keys = SomeKeys(2, 30000, turn);
    ASSERT_OK(WriteVersion(*home, {keys[0]}, turn));
    ASSERT_OK(home->Erase(std::span(&keys[1], 1)));
    model[keys[0]] = turn;
    model.erase(keys[1]);
    ASSERT_OK(home->Commit({}, ""));
  }
  EXPECT_LT(commit_bytes / kCommits, 1000);  // The whole list of segments is over 11,000.
  EXPECT_LT(Value(ListDirectory(shard())).size(), 20);
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), model);
}

TEST_F(LogTest, OpeningReadsOnlyKeyLists) {
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 1270), 1));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  const FaultyFiles no_rows([&](const FileEvent& event) {
    const bool rows = event.path.ends_with("data") && event.offset % kSegmentBytes == 0;
    return event.op == FileOp::kRead && rows ? EIO : 0;
  });
  EXPECT_EQ(StatsOf(*OpenHome()).rows, 1270);
}

TEST_F(LogTest, ADamagedRecordNamesItsFileEvenAfterCompaction) {
  const auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 3000), 1));
  FlipBit(data(), 5 * kRecordBytes + 20);
  EXPECT_TRUE(Fails(ReadVersions(*home, {4, 5}), Code::kDataLoss, data()));
  EXPECT_TRUE(Fails(ScanVersions(*home), Code::kDataLoss, data()));
  EXPECT_TRUE(Fails(ScanVersions(*Value(home->ScanOnly(KeyList(KeysFrom(5, 1))))), Code::kDataLoss,
                    data()));

  std::vector<Key> doomed = KeysFrom(6, 2994);
  std::erase_if(doomed, [](Key key) { return key > 127 && key % 10 == 0; });
  ASSERT_OK(home->Erase(doomed));
  const absl::Status moved = ReadVersions(*home, {5}).status();
  EXPECT_TRUE(Fails(moved, Code::kDataLoss, "key 5"));
  EXPECT_FALSE(Fails(moved, Code::kDataLoss, "at byte 280 "));
  EXPECT_EQ(Value(ReadVersions(*home, {4})), AtVersion({4}, 1));
  ASSERT_OK(WriteVersion(*home, {5}, 2));
  EXPECT_OK(ScanVersions(*home));
}

TEST_F(LogTest, ARecordFromASegmentsEarlierUseIsNoRow) {
  const auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 10), 1));
  const std::string before = ReadText(data());
  ASSERT_OK(home->Clear());
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 10), 2));
  ASSERT_EQ(fs::file_size(data()), before.size());
  WriteText(data(), before);  // As if the disk had lost the write.
  EXPECT_TRUE(Fails(ReadVersions(*home, {3}), Code::kDataLoss, data()));
}

TEST_F(LogTest, DamageToWhatOpeningNeedsNamesTheFile) {
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 100), 1));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  for (const auto& [path, offset] :
       {std::pair(data(), 100 * kRecordBytes + 3), std::pair(shard() / "commit-1", uint64_t{58})}) {
    FlipBit(path, offset);
    EXPECT_TRUE(Fails(TryOpen(), Code::kDataLoss, path));
    FlipBit(path, offset);
  }
  home = OpenHome();
  fs::resize_file(data(), 4096);
  EXPECT_TRUE(Fails(ReadVersions(*home, {99}), Code::kDataLoss, data()));
  home.reset();
  EXPECT_TRUE(Fails(TryOpen(), Code::kDataLoss, data()));
  fs::remove(data());
  EXPECT_TRUE(Fails(TryOpen(), Code::kDataLoss, data()));
}

// Runs `interruption` just before the first file event that `matches`.
FileRule Once(const std::function<bool(const FileEvent&)>& matches,
              const std::function<void()>& interruption, bool& happened) {
  return [=, &happened](const FileEvent& event) {
    if (matches(event) && !std::exchange(happened, true)) interruption();
    return 0;
  };
}

TEST_F(LogTest, AReadFollowsARowWhoseSegmentIsReused) {
  const auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 127), 1));
  bool happened = false;
  const FaultyFiles race(Once([](const FileEvent& event) { return event.op == FileOp::kRead; },
                              [&] {
                                EXPECT_OK(WriteVersion(*home, KeysFrom(0, 127), 2));
                                EXPECT_OK(home->Erase(KeysFrom(1, 1)));
                                EXPECT_OK(WriteVersion(*home, KeysFrom(500, 127), 2));
                              },
                              happened));
  EXPECT_EQ(Value(ReadVersions(*home, {0, 1, 2})), AtVersion({0, 2}, 2));
}

TEST_F(LogTest, WritesGoOnDuringTheSyncBeforeACommit) {
  const auto home = OpenHome();
  bool happened = false;
  const FaultyFiles race(Once([](const FileEvent& event) { return event.op == FileOp::kSync; },
                              [&] { EXPECT_OK(WriteVersion(*home, {1}, 1)); }, happened));
  ASSERT_OK(home->Sync());
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion({1}, 1));
}

TEST_F(LogTest, AReaderOpensAWholeCommitIfItsOwnIsDroppedMeanwhile) {
  config.keep_commits = 1;
  const auto home = OpenHome();
  uint64_t version = 0;
  const auto commit = [&] {
    EXPECT_OK(WriteVersion(*home, KeysFrom(0, 300), ++version));
    EXPECT_OK(home->Commit({}, ""));
  };
  commit();
  // Before it holds commit 1 it moves on to 3. Once it holds that, it stays.
  for (const char* file : {"MANIFEST", "commit-3"}) {
    bool happened = false;
    const FaultyFiles race(Once(
        [&](const FileEvent& event) {
          return event.op == FileOp::kRead && event.path.ends_with(file);
        },
        [&] {
          for (int turn = 0; turn < 2; ++turn) commit();
        },
        happened));
    EXPECT_EQ(Value(ScanVersions(*Value(TryOpenReader()))), AtVersion(KeysFrom(0, 300), 3));
    EXPECT_TRUE(happened);
  }
}

TEST_F(LogTest, AReadersCommitIsFreedAfterItCloses) {
  config.keep_commits = 1;
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 10000), 1));
  ASSERT_OK(home->Commit({}, ""));
  auto reader = Value(TryOpenReader());
  ASSERT_OK(home->Clear());
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  home = OpenHome();
  EXPECT_EQ(Value(ScanVersions(*reader)), AtVersion(KeysFrom(0, 10000), 1));
  reader.reset();
  ASSERT_OK(home->Commit({}, ""));
  EXPECT_LE(StatsOf(*home).bytes, Bound(0));
  EXPECT_FALSE(fs::exists(shard() / "commit-1"));
}

TEST(LogConcurrencyTest, RowsNeverGoBackUnderCompaction) {
  constexpr size_t kRows = 1000;
  SsdPlace place;
  place.tuning.background = true;
  const auto home = place.OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, kRows), 0));
  Versions model = AtVersion(KeysFrom(0, kRows), 0);
  {
    const std::jthread reader([&, newest = model](const std::stop_token& stop) mutable {
      for (uint64_t turn = 0; !stop.stop_requested(); ++turn) {
        const auto seen =
            turn % 8 == 0 ? ScanVersions(*home) : ReadVersions(*home, KeysFrom(0, kRows));
        ASSERT_OK(seen);
        ASSERT_EQ(seen->size(), kRows);
        for (const auto& [key, version] : *seen) {
          ASSERT_GE(version, std::exchange(newest[key], version));
        }
      }
    });
    for (uint64_t turn = 1; turn <= 400; ++turn) {
      const std::vector<Key> keys = SomeKeys(60, kRows, turn);
      ASSERT_OK(WriteVersion(*home, keys, turn));
      for (const Key key : keys) model[key] = turn;
      if (turn % 100 == 0) {
        ASSERT_OK(home->Commit({}, ""));
      }
    }
  }
  EXPECT_EQ(Value(ScanVersions(*home)), model);
  EXPECT_GT(StatsOf(*home).compactions, 0);
}

// Makes this process's kernel refuse io_uring, as a container does, and perhaps O_DIRECT.
bool Restrict(bool refuse_direct) {
  constexpr uint32_t kArguments = offsetof(seccomp_data, args);
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fcntl, 0, 5),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kArguments + 8),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, F_SETFL, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kArguments + 16),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, refuse_direct ? O_DIRECT : 0U, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program = {std::size(filter), filter};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_F(LogTest, FallsBackAndSaysSoOnceWhereIoUringOrDirectIoIsRefused) {
  constexpr int kCannotRestrict = 77;
  config.direct_io = true;
  const bool has_direct = StatsOf(*OpenHome()).detail.ends_with("direct");
  for (const bool refuse_direct : {false, true}) {
    const bool direct = has_direct && !refuse_direct;
    const int outcome = InChild([&] {
      if (!Restrict(refuse_direct)) return kCannotRestrict;
      size_t warnings = 0;
      SetLogSink([&](LogLevel, std::string_view) { ++warnings; });
      for (uint64_t version = 1; version <= 2; ++version) {
        const auto home = OpenHome();
        const std::vector<Key> keys = KeysFrom(0, 300);
        if (StatsOf(*home).detail != (direct ? "log, pread, direct" : "log, pread, buffered")) {
          return 1;
        }
        if (!WriteVersion(*home, keys, version).ok() || !home->Commit({}, "").ok()) return 2;
        // Rows that the page cache lacks take another path.
        posix_fadvise(Value(File::Open(data(), File::Mode::kRead)).fd(), 0, 0, POSIX_FADV_DONTNEED);
        if (Value(ReadVersions(*home, keys)) != AtVersion(keys, version)) return 3;
      }
      return warnings == (direct ? 1U : 2U) ? 0 : 4;
    });
    if (outcome == kCannotRestrict) GTEST_SKIP() << "this kernel has no seccomp filters";
    EXPECT_EQ(outcome, 0);
  }
}

TEST_F(LogTest, UsesFourDescriptorsAtAnySize) {
  const auto descriptors = [] { return Value(ListDirectory("/proc/self/fd")).size(); };
  const size_t before = descriptors();
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 10000), 1));
  ASSERT_OK(home->Commit({}, ""));
  ASSERT_OK(ReadVersions(*home, KeysFrom(0, 10000)));
  EXPECT_LE(descriptors(), before + 4);
  home.reset();
  EXPECT_EQ(descriptors(), before);
}

TEST_F(LogTest, ReachesOffsetsPast4GiB) {
  if (!SlowTestsWanted()) GTEST_SKIP() << "writes over 4 GiB; set EMBERTIER_SLOW_TESTS=1";
  constexpr Key kRows = 66000;
  spec.row_bytes = 65536;
  tuning = {};
  auto home = OpenHome();
  std::vector<std::byte> zeros(100 * spec.row_bytes);
  for (Key first = 0; first < kRows; first += 100) {
    ASSERT_OK(home->Write(KeysFrom(first, 100), zeros.data()));
  }
  ASSERT_OK(WriteVersion(*home, {kRows}, 1, spec.row_bytes));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  home = OpenHome();
  EXPECT_GT(fs::file_size(data()), uint64_t{1} << 32);
  EXPECT_EQ(StatsOf(*home).rows, kRows + 1);
  EXPECT_EQ(Value(ReadVersions(*home, {kRows}, spec.row_bytes)), AtVersion({kRows}, 1));
}

}  // namespace
}  // namespace embertier::test
