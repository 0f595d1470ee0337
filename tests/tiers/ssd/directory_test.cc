// What both engines do: conformance, commits, and the rules of the directory.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/ssd/ssd.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

HomeKind Kind(const std::string& name, SsdEngine engine, bool direct, bool io_uring) {
  return {name, [=]() -> HomePlace {
            auto place = std::make_shared<SsdPlace>(engine);
            place->config.direct_io = direct;
            return [=](const StoreSpec& spec) -> absl::StatusOr<std::unique_ptr<Home>> {
              const uint64_t segment_bytes = spec.row_bytes < 1000 ? SsdPlace::kSegmentBytes : 0;
              return ssd::OpenEngine(place->config, spec, {segment_bytes, io_uring});
            };
          }};
}

INSTANTIATE_TEST_SUITE_P(Ssd, StoreConformance,
                         Homes({Kind("Log", SsdEngine::kLog, false, true),
                                Kind("LogDirect", SsdEngine::kLog, true, true),
                                Kind("LogPread", SsdEngine::kLog, false, false),
                                Kind("RocksDb", SsdEngine::kRocksDb, false, true)}),
                         HomeName);

class SsdCommitTest : public EngineTest {};
INSTANTIATE_FORMATS(SsdCommitTest);

TEST_P(SsdCommitTest, OpensAtTheNewestCommit) {
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
  ASSERT_OK(home->Commit({.step = 5, .rows = 300, .notes = "five"}, ""));
  ASSERT_OK(WriteVersion(*home, KeysFrom(200, 300), 2));
  ASSERT_OK(home->Erase(KeysFrom(0, 50)));
  ASSERT_OK(home->Settle());
  ASSERT_OK(home->Close());
  home.reset();
  home = OpenHome();
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(KeysFrom(0, 300), 1));
  EXPECT_EQ(Value(home->State()).notes, "five");
}

TEST_P(SsdCommitTest, KeepsTheNewestCommitsAndRollsBackToEach) {
  config.keep_commits = 3;
  auto home = OpenHome();
  const std::string odd_tag("a\n\0/..", 6);
  for (int64_t step = 1; step <= 5; ++step) {
    ASSERT_OK(home->Clear());
    ASSERT_OK(WriteVersion(*home, KeysFrom(step * 10, 200), step));
    ASSERT_OK(home->Commit({step, 200, std::to_string(step)}, step == 4 ? odd_tag : ""));
  }
  home.reset();
  home = OpenHome();
  EXPECT_EQ(home->Commits(), (std::vector<CommitInfo>{{3, 3, ""}, {4, 4, odd_tag}, {5, 5, ""}}));
  EXPECT_TRUE(Fails(home->Rollback(2), Code::kNotFound, "keeps 3, 4, 5"));
  for (int64_t step = 5; step >= 3; --step) {
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 600), 9));
    ASSERT_OK(home->Rollback(step));
    EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(KeysFrom(step * 10, 200), step));
    EXPECT_EQ(Value(home->State()).notes, std::to_string(step));
    EXPECT_EQ(home->Commits().back().step, step);
  }
  home.reset();
  home = OpenHome();
  EXPECT_EQ(Value(home->State()).step, 3);
  EXPECT_EQ(Value(home->Commit({}, "")), 6);
}

TEST_P(SsdCommitTest, ScansOutliveClearsAndCommits) {
  const auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
  const auto all = Value(home->Scan());
  const auto some = Value(home->ScanOnly(KeyList(KeysFrom(250, 100))));
  for (uint64_t version = 2; version < 6; ++version) {
    ASSERT_OK(home->Clear());
    ASSERT_OK(WriteVersion(*home, KeysFrom(100, 900), version));
    ASSERT_OK(home->Commit({}, ""));
  }
  EXPECT_EQ(Value(ScanVersions(*all)), AtVersion(KeysFrom(0, 300), 1));
  EXPECT_EQ(Value(ScanVersions(*some)), AtVersion(KeysFrom(250, 50), 1));
}

TEST_P(SsdCommitTest, ReaderKeepsItsCommitWhileWritersMoveOn) {
  config.keep_commits = 1;
  const std::vector<Key> keys = KeysFrom(0, 1000);
  auto home = OpenHome();
  EXPECT_EQ(Value(ScanVersions(*Value(TryOpenReader()))), Versions());
  ASSERT_OK(WriteVersion(*home, keys, 1));
  ASSERT_OK(home->Commit({}, ""));
  ASSERT_OK(WriteVersion(*home, keys, 2));
  const auto reader = Value(TryOpenReader());
  for (uint64_t version = 3; version < 8; ++version) {
    ASSERT_OK(WriteVersion(*home, keys, version));
    ASSERT_OK(home->Commit({}, ""));
    if (version != 5) continue;
    home.reset();
    home = OpenHome();
  }
  EXPECT_EQ(Value(ReadVersions(*reader, keys)), AtVersion(keys, 1));
  EXPECT_EQ(Value(ScanVersions(*Value(TryOpenReader()))), AtVersion(keys, 7));
  EXPECT_TRUE(Fails(WriteVersion(*reader, keys, 9), Code::kFailedPrecondition, "read-only"));
  EXPECT_TRUE(Fails(reader->Commit({}, ""), Code::kFailedPrecondition, "read-only"));
}

class SsdDirectoryTest : public EngineTest {
 protected:
  void ExpectRefusal(Code code, const std::string& text) {
    EXPECT_TRUE(Fails(ProbeSsd(config, spec), code, text));
    EXPECT_TRUE(Fails(TryOpen(), code, text));
  }
};
INSTANTIATE_ENGINES(SsdDirectoryTest);

TEST_P(SsdDirectoryTest, RemembersItsEngine) {
  ASSERT_OK(OpenHome()->Commit({.step = 7}, ""));
  const Footprint::Tier footprint = SsdFootprint(config, 48);
  config.engine = GetParam().engine == SsdEngine::kLog ? SsdEngine::kRocksDb : SsdEngine::kLog;
  ExpectRefusal(Code::kFailedPrecondition, NameOf(GetParam().engine));
  config.engine.reset();
  EXPECT_TRUE(StatsOf(*OpenHome()).detail.starts_with(NameOf(GetParam().engine)));
  EXPECT_NE(Value(ProbeSsd(config, spec)).find("at step 7"), std::string::npos);
  EXPECT_EQ(SsdFootprint(config, 48).host_bytes, footprint.host_bytes);
}

TEST_P(SsdDirectoryTest, ThreeShardsDoNotOpenAsTwo) {
  for (int rank = 0; rank < 3; ++rank) {
    spec.shard = {rank, 3};
    const auto home = OpenHome();
    EXPECT_EQ(Value(ScanVersions(*home)), Versions());
    ASSERT_OK(WriteVersion(*home, {rank}, 1));
    ASSERT_OK(home->Commit({}, ""));
  }
  spec.shard = {0, 2};
  ExpectRefusal(Code::kFailedPrecondition,
                "by 3 shards and cannot be opened as 2; save a snapshot");
  EXPECT_EQ(Value(ListDirectory(config.path)).size(), 3);

  fs::remove_all(config.path / "shard-0-of-3");
  fs::rename(config.path / "shard-1-of-3", config.path / "shard-0-of-3");
  spec.shard = {0, 3};
  ExpectRefusal(Code::kFailedPrecondition, "holds shard 1 of 3");
}

TEST_P(SsdDirectoryTest, ProbeAndReaderMakeNothing) {
  EXPECT_OK(ProbeSsd(config, spec));
  spec.read_only = true;
  ExpectRefusal(Code::kNotFound, "holds no table");
  EXPECT_FALSE(fs::exists(config.path));
}

TEST_P(SsdDirectoryTest, RefusesAPathThroughAFile) {
  WriteText(folder / "file", "");
  config.path = folder / "file" / "table";
  ExpectRefusal(Code::kFailedPrecondition, config.path);
}

TEST_P(SsdDirectoryTest, RefusesANewerOrDamagedOrMissingManifest) {
  ASSERT_OK(OpenHome()->Commit({}, ""));
  const fs::path manifest = shard() / "MANIFEST";
  std::string bytes = ReadText(manifest);
  FlipBit(manifest, bytes.size() - 20);
  ExpectRefusal(Code::kDataLoss, manifest);
  bytes[bytes.find('\n') - 1] = '4';
  WriteText(manifest, bytes);
  ExpectRefusal(Code::kFailedPrecondition, "format version 4");
  fs::remove(manifest);
  ExpectRefusal(Code::kDataLoss, "no MANIFEST");
}

TEST_P(SsdDirectoryTest, AMissingCommitIsAnError) {
  ASSERT_OK(OpenHome()->Commit({}, ""));
  fs::remove_all(shard() / "commit-1");
  EXPECT_TRUE(Fails(TryOpen(), Code::kDataLoss, "commit-1"));
}

TEST_P(SsdDirectoryTest, RefusesASecondWriterInThisProcessOrAnother) {
  const auto home = OpenHome();
  ExpectRefusal(Code::kFailedPrecondition, "another writer");
  EXPECT_EQ(InChild([&] { return absl::IsFailedPrecondition(TryOpen().status()) ? 0 : 1; }), 0);
  ExpectRefusal(Code::kFailedPrecondition, "another writer");
}

TEST_P(SsdDirectoryTest, AWriterDoesNotCommitIntoTheDirectoryThatReplacedItsOwn) {
  auto old = OpenHome();
  ASSERT_OK(WriteVersion(*old, KeysFrom(0, 300), 1));
  ASSERT_OK(old->Commit({}, ""));
  const SsdPlace other(GetParam());
  auto home = other.OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 2));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  fs::remove_all(config.path);
  fs::rename(other.config.path, config.path);
  EXPECT_TRUE(Fails(old->Commit({}, ""), Code::kFailedPrecondition, "was replaced"));
  EXPECT_TRUE(Fails(old->Rollback(1), Code::kFailedPrecondition, "was replaced"));
  old.reset();

  home = OpenHome();
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(KeysFrom(0, 300), 2));
  fs::remove(shard() / "LOCK");  // That alone stops nothing.
  EXPECT_OK(home->Commit({}, ""));
}

// A writer and its readers may be different releases. And the kernel searches a file's locks one by
// one, so their number must not grow with the table.
TEST_P(SsdDirectoryTest, TheWriterAndAReaderLockOneByteEach) {
  const auto home = OpenHome();
  for (uint64_t version = 1; version <= 2; ++version) {
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 1000), version));
    ASSERT_OK(home->Commit({}, ""));
  }
  const auto reader = Value(TryOpenReader());
  const File locks = Value(File::Open(shard() / "LOCK", File::Mode::kRead));
  std::vector<off_t> locked;
  for (off_t byte = 0; byte < 100; ++byte) {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    ASSERT_EQ(fcntl(locks.fd(), F_OFD_GETLK, &range), 0);
    if (range.l_type != F_UNLCK) locked.push_back(byte);
  }
  EXPECT_EQ(locked, (std::vector<off_t>{0, 3}));
}

TEST_P(SsdDirectoryTest, CapacityLeavesRoomForCompaction) {
  config.capacity = 128000;
  EXPECT_EQ(OpenHome()->capacity_rows(), 1000);
  EXPECT_EQ(SsdFootprint(config, spec.row_bytes).rows, 1000);
}

TEST(SsdLockTest, AForkedChildDoesNotKeepItsDeadParentsLock) {
  const SsdPlace place;
  int stay[2];  // The orphan lives until this is closed.
  int running[2];
  ASSERT_EQ(pipe(stay), 0);
  ASSERT_EQ(pipe(running), 0);
  char byte = 0;
  EXPECT_EQ(InChild([&] {
              const auto home = place.OpenHome();
              if (fork() == 0) {
                close(stay[1]);
                _exit(write(running[1], &byte, 1) == 1 && read(stay[0], &byte, 1) == 0 ? 0 : 1);
              }
              _exit(read(running[0], &byte, 1) == 1 ? 0 : 1);
              return 1;
            }),
            0);
  EXPECT_OK(place.TryOpen());
  for (const int fd : {stay[0], stay[1], running[0], running[1]}) close(fd);
}

}  // namespace
}  // namespace embertier::test
