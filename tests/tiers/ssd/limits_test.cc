// A home that runs out of disk, memory or threads, or finds itself in a forked child.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/guarded.h"
#include "base/status.h"
#include "tests/support/allocations.h"
#include "tests/support/faulty_files.h"
#include "tests/support/process.h"
#include "tests/tiers/ssd/ssd_place.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

// A disk under `folder` that, once filled, has only the space that is given back to it.
class SmallDisk {
 public:
  explicit SmallDisk(fs::path folder) : folder_(std::move(folder)) {}

  void Fill() { capacity_ = Used(); }

  uint64_t Used() const {
    std::map<ino_t, uint64_t> files;
    std::error_code changed;
    for (fs::recursive_directory_iterator entry(folder_, changed), end; !changed && entry != end;
         entry.increment(changed)) {
      if (struct stat info = {}; stat(entry->path().c_str(), &info) == 0 && S_ISREG(info.st_mode)) {
        files[info.st_ino] =
            std::min<uint64_t>(info.st_blocks * 512, Blocks(info.st_size) * kBlock);
      }
    }
    uint64_t used = 0;
    for (const auto& [inode, bytes] : files) used += bytes;
    return used;
  }

 private:
  static constexpr uint64_t kBlock = 4096;
  static uint64_t Blocks(uint64_t bytes) { return (bytes + kBlock - 1) / kBlock; }

  static uint64_t NewBytes(const FileEvent& write) {
    const int fd = open(std::string(write.path).c_str(), O_RDONLY | O_CLOEXEC);
    const off_t size = lseek(fd, 0, SEEK_END);
    uint64_t bytes = 0;
    for (uint64_t block = write.offset / kBlock; block < Blocks(write.offset + write.size);
         ++block) {
      const auto at = static_cast<off_t>(block * kBlock);
      // Space that was only taken, and never written, looks like a hole.
      const bool has = write.path.ends_with("RESERVE") ? at < size : lseek(fd, at, SEEK_DATA) == at;
      bytes += has ? 0 : kBlock;
    }
    close(fd);
    return bytes;
  }

  const fs::path folder_;
  std::atomic<uint64_t> capacity_ = 0;
  const FaultyFiles files_{[this](const FileEvent& event) {
    const uint64_t bytes = event.op == FileOp::kWrite && capacity_ != 0 ? NewBytes(event) : 0;
    return bytes != 0 && Used() + bytes > capacity_ ? ENOSPC : 0;
  }};
};

class SsdFullDiskTest : public EngineTest {
 protected:
  SsdFullDiskTest() {
    for (uint64_t version = 1; version <= 2; ++version) {
      EXPECT_OK(WriteVersion(*home, keys, version));
      EXPECT_OK(home->Commit({}, ""));
    }
    disk.Fill();
  }

  // More than the reserve could hold.
  void WriteUntilItFails() {
    absl::Status status = WriteVersion(*home, KeysFrom(100000, 80000), 3);
    if (status.ok()) status = home->Commit({}, "").status();
    EXPECT_TRUE(Fails(status, Code::kResourceExhausted, "free some space"));
  }

  const std::vector<Key> keys = KeysFrom(0, 10000);
  SmallDisk disk{folder.path()};
  std::unique_ptr<ssd::Engine> home = OpenHome();
};
INSTANTIATE_FORMATS(SsdFullDiskTest);

TEST_P(SsdFullDiskTest, OpensRollsBackAndCommitsErases) {
  WriteUntilItFails();
  ASSERT_OK(home->Rollback(1));
  disk.Fill();
  home.reset();
  home = OpenHome();
  disk.Fill();
  ASSERT_OK(home->Erase(KeysFrom(100, 9900)));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(KeysFrom(0, 100), 1));
}

TEST_P(SsdFullDiskTest, EraseAndClearWorkAndGiveSpaceBack) {
  WriteUntilItFails();
  ASSERT_OK(home->Erase(KeysFrom(100000, 80000)));
  ASSERT_OK(home->Erase(KeysFrom(100, 9900)));
  EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(KeysFrom(0, 100), 2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(KeysFrom(0, 100), 2));
  ASSERT_OK(home->Clear());
  EXPECT_EQ(Value(ScanVersions(*home)), Versions());
  for (int turn = 0; turn < config.keep_commits; ++turn) ASSERT_OK(home->Commit({}, ""));
  ASSERT_OK(WriteVersion(*home, keys, 4));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(keys, 4));
}

class SsdLimitTest : public EngineTest {};
INSTANTIATE_FORMATS(SsdLimitTest);

TEST_P(SsdLimitTest, ErasesMadeWithNoSpaceAtAllAreCommittedOnceThereIsSome) {
  std::atomic<bool> full = false;
  const FaultyFiles disk(
      [&](const FileEvent& event) { return full && event.op == FileOp::kWrite ? ENOSPC : 0; });
  auto home = OpenHome();
  for (const bool clear : {false, true}) {
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
    const auto earlier = Value(home->Scan());
    full = true;
    ASSERT_TRUE(Fails(home->Commit({}, ""), Code::kResourceExhausted));
    const std::vector<std::string> files = Value(ListDirectory(shard()));
    ASSERT_OK(clear ? home->Clear() : home->Erase(KeysFrom(0, 300)));
    EXPECT_EQ(Value(ScanVersions(*Value(home->ScanOnly(KeyList(KeysFrom(0, 9)))))), Versions());
    ASSERT_TRUE(Fails(home->Commit({}, ""), Code::kResourceExhausted));
    EXPECT_EQ(Value(ListDirectory(shard())), files);
    full = false;
    ASSERT_OK(WriteVersion(*home, {7}, 2));
    ASSERT_OK(home->Commit({}, ""));
    EXPECT_EQ(Value(ScanVersions(*Value(TryOpenReader()))), AtVersion({7}, 2));
    EXPECT_EQ(Value(ScanVersions(*earlier)), AtVersion(KeysFrom(0, 300), 1));
  }
}

class CollectionLimitTest : public EngineTest {};
INSTANTIATE_ENGINES(CollectionLimitTest);

TEST_P(CollectionLimitTest, TablesAreClearedWithNoSpaceAtAll) {
  const SsdPlace place({GetParam().engine, /*mixed=*/true});
  std::atomic<bool> full = false;
  const FaultyFiles disk(
      [&](const FileEvent& event) { return full && event.op == FileOp::kWrite ? ENOSPC : 0; });
  const auto home = place.OpenHome();
  const std::vector<Key> keys = KeysFrom(0, 300);
  ASSERT_OK(WriteVersion(*home, keys, 1));
  full = true;
  ASSERT_TRUE(Fails(home->Commit({}, ""), Code::kResourceExhausted));
  ASSERT_OK(home->ClearTables(std::array<TableId, 2>{3, 300}));
  ASSERT_OK(home->Erase(KeysFrom(0, 10)));
  Versions model = AtVersion(KeysFrom(10, 290), 1);
  std::erase_if(model, [](const auto& row) {
    return MixedTableOf(row.first) == 3 || MixedTableOf(row.first) == 300;
  });
  EXPECT_EQ(Value(ReadVersions(*home, keys)), model);
  EXPECT_EQ(Value(ScanVersions(*home)), model);
  EXPECT_EQ(Value(ScanVersions(*Value(home->ScanOnly(KeyList(keys))))), model);
  full = false;
  ASSERT_OK(WriteVersion(*home, {11}, 2));
  model[11] = 2;
  ASSERT_OK(home->Commit({}, ""));
  EXPECT_EQ(Value(ScanVersions(*Value(place.TryOpenReader()))), model);
}

class LogLimitTest : public EngineTest {};
INSTANTIATE_TEST_SUITE_P(, LogLimitTest, testing::Values(SsdKind(), SsdKind{.mixed = true}),
                         testing::PrintToStringParamName());

TEST_P(LogLimitTest, ScatteredErasesGiveSpaceBackOnAFullDisk) {
  SmallDisk disk(folder.path());
  const auto home = OpenHome();
  std::vector<Key> doomed = KeysFrom(0, 127 * 100);
  ASSERT_OK(WriteVersion(*home, doomed, 1));
  ASSERT_OK(home->Commit({}, ""));
  disk.Fill();
  const uint64_t full = disk.Used();
  std::erase_if(doomed, [](Key key) { return key % 20 == 0; });
  ASSERT_OK(home->Erase(doomed));
  for (int turn = 0; turn < 3 * config.keep_commits; ++turn) ASSERT_OK(home->Commit({}, ""));
  EXPECT_LT(disk.Used(), full / 2);
  EXPECT_EQ(Value(ScanVersions(*home)).size(), 127 * 5);
}

TEST_P(LogLimitTest, ACallThatRunsOutOfMemoryAnywhereCanBeRepeated) {
  auto home = OpenHome();
  const std::vector<Key> keys = KeysFrom(0, 1500);
  ASSERT_OK(WriteVersion(*home, keys, 1));
  Versions model = AtVersion(keys, 1);
  const auto repeat = [](const std::function<absl::Status()>& call) {
    for (uint64_t grace = 0;; ++grace) {
      const FailingAllocation failing(grace);
      absl::Status status = Guarded(call);
      if (!failing.happened()) return status;
    }
  };
  std::vector<std::byte> read(keys.size() * kStoreRowBytes);
  std::vector<uint8_t> found(keys.size());
  for (uint64_t turn = 2; turn < 5; ++turn) {
    const std::vector<Key> some = SomeKeys(700, keys.size(), turn);
    const std::vector<std::byte> rows = VersionedRows(some, turn);
    ASSERT_OK(repeat([&] { return home->Write(some, rows.data()); }));
    ASSERT_OK(repeat([&] { return home->Erase(std::span(some).first(300)); }));
    for (const Key key : some) model[key] = turn;
    for (const Key key : std::span(some).first(300)) model.erase(key);
    ASSERT_OK(repeat([&] { return home->Read(keys, read.data(), found.data()); }));
    ASSERT_OK(repeat([&] { return home->Scan().status(); }));
    ASSERT_EQ(Value(ScanVersions(*home)), model);
  }
  ASSERT_OK(repeat([&] { return home->Commit({}, "").status(); }));
  const uint64_t id = home->Commits().back().id;
  ASSERT_OK(repeat([&] {
    absl::Status status = Guarded([&] { return home->Rollback(id); });
    const Key key = model.begin()->first;
    EXPECT_TRUE(status.ok() || !home->Read(std::span(&key, 1), read.data(), found.data()).ok() ||
                found[0] == 1);
    return status;
  }));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), model);
}

TEST_P(LogLimitTest, BackgroundCompactionOutlivesALackOfMemory) {
  tuning.background = true;
  std::atomic<int> failures = 0;
  const FaultyFiles starved([&, caller = std::this_thread::get_id()](const FileEvent& event) {
    if (event.op != FileOp::kWrite || std::this_thread::get_id() == caller) return 0;
    ++failures;
    throw std::bad_alloc();
  });
  const auto home = OpenHome();
  Versions model;
  uint64_t turn = 0;
  EXPECT_TRUE(Eventually([&] {
    const std::vector<Key> keys = SomeKeys(100, 3000, ++turn);
    EXPECT_OK(WriteVersion(*home, keys, turn));
    for (const Key key : keys) model[key] = turn;
    return failures >= 2;
  }));
  EXPECT_EQ(Value(ScanVersions(*home)), model);
}

TEST_P(SsdLimitTest, AForkedChildWorksOrIsToldToBeSpawned) {
  const auto home = OpenHome();
  const SsdPlace own(GetParam());
  const FaultyFiles watched([](const FileEvent&) { return 0; });
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_OK(TryOpenReader());
  });
  for (int turn = 0; turn < 10; ++turn) {
    EXPECT_EQ(InChild([&] {
                alarm(60);
                const absl::Status status = own.TryOpen().status();
                const bool log = GetParam().engine == SsdEngine::kLog;
                return (log ? IsOk(status) : Fails(status, Code::kFailedPrecondition, "spawn")) ? 0
                                                                                                : 1;
              }),
              0);
  }
}

// Each limit is tried in a new process, since RocksDB keeps its threads.
TEST(RocksDbLimitTest, AnAddressSpaceLimitIsAnError) {
  if (const char* headroom = std::getenv("HEADROOM_MIB")) {
    const SsdPlace place(SsdEngine::kRocksDb);
    const std::vector<std::byte> rows(1000 * size_t{16384});
    StoreSpec spec = TestStoreSpec(16384);
    uint64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit = {pages * getpagesize() + (std::stoull(headroom) << 20), RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
    const absl::Status status = Guarded([&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto home, ssd::OpenEngine(place.config, spec));
      for (Key first = 0; first < 4000; first += 1000) {
        RETURN_IF_ERROR(home->Write(KeysFrom(first, 1000), rows.data()));
      }
      return home->Commit({}, "").status();
    });
    EXPECT_TRUE(status.ok() || absl::IsResourceExhausted(status)) << status;
    EXPECT_TRUE(!status.ok() || std::stoull(headroom) > 100);
    return;
  }
  for (const int headroom : {10, 30, 70, 150, 220, 300}) {
    const Outcome outcome = RunProgram(
        {"env", absl::StrCat("HEADROOM_MIB=", headroom), fs::read_symlink("/proc/self/exe"),
         "--gtest_filter=RocksDbLimitTest.AnAddressSpaceLimitIsAnError"});
    EXPECT_EQ(outcome.exit_code, 0) << headroom << outcome.out << outcome.err;
    EXPECT_NE(outcome.out.find("[  PASSED  ] 1 test"), std::string::npos) << outcome.out;
  }
}

}  // namespace
}  // namespace embertier::test
