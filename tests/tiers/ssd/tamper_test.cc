// What people and their tools do to a directory: copy, link, clean, cut and restore.
#include "tests/support/warnings.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/ssd/ssd.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

const std::vector<Key>& Keys() {
  static const auto* const keys = new std::vector(KeysFrom(0, 500));
  return *keys;
}

absl::Status CommitVersion(Home& home, uint64_t version) {
  const absl::Status written = WriteVersion(home, Keys(), version);
  return written.ok() ? home.Commit({}, "").status() : written;
}

void ReplaceWithACopy(const fs::path& path) {
  fs::copy_file(path, path.native() + "~");
  fs::rename(path.native() + "~", path);
}

class SsdTamperTest : public EngineTest {};
INSTANTIATE_ENGINES(SsdTamperTest);

TEST_P(SsdTamperTest, ACopyMadeOfLinksAndItsOriginalGoTheirOwnWays) {
  const Warnings warnings;
  ASSERT_OK(CommitVersion(*OpenHome(), 1));
  const auto train = [](const SsdPlace& place, uint64_t first) {
    const auto home = place.OpenHome();
    for (uint64_t version = first; version < first + 4; ++version) {
      ASSERT_OK(CommitVersion(*home, version));
    }
  };
  SsdPlace hard(GetParam());
  WriteText(shard() / "MANIFEST.tmp", "left by a crash");
  fs::copy(config.path, hard.config.path,
           fs::copy_options::recursive | fs::copy_options::create_hard_links);
  train(*this, 2);
  EXPECT_EQ(Value(ScanVersions(*hard.OpenHome())), AtVersion(Keys(), 1));
  train(hard, 10);

  SsdPlace soft(GetParam());
  for (const auto& entry : fs::recursive_directory_iterator(config.path)) {
    const fs::path link = soft.config.path / entry.path().lexically_relative(config.path);
    fs::create_directories(link.parent_path());
    if (entry.is_regular_file()) fs::create_symlink(entry.path(), link);
  }
  train(soft, 20);
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(Keys(), 5));
  EXPECT_EQ(Value(ScanVersions(*hard.OpenHome())), AtVersion(Keys(), 13));
  EXPECT_EQ(Value(ScanVersions(*soft.OpenHome())), AtVersion(Keys(), 23));
}

TEST_P(SsdTamperTest, TheWriterAndItsReadersStaySafeWithoutTheLockFile) {
  config.keep_commits = 1;
  const auto home = OpenHome();
  ASSERT_OK(CommitVersion(*home, 1));
  fs::remove(shard() / "LOCK");
  const auto reader = Value(TryOpenReader());
  EXPECT_TRUE(Fails(TryOpen(), Code::kFailedPrecondition, "another writer"));
  EXPECT_TRUE(Fails(ProbeSsd(config, spec), Code::kFailedPrecondition, "another writer"));
  for (uint64_t version = 2; version < 6; ++version) ASSERT_OK(CommitVersion(*home, version));
  EXPECT_EQ(Value(ScanVersions(*reader)), AtVersion(Keys(), 1));
}

TEST_P(SsdTamperTest, AnOlderManifestIsRefusedBeforeTheNewerCommitsAreRemoved) {
  config.keep_commits = 3;
  const fs::path manifest = shard() / "MANIFEST";
  ASSERT_OK(CommitVersion(*OpenHome(), 1));
  const std::string older = ReadText(manifest);
  ASSERT_OK(CommitVersion(*OpenHome(), 2));
  const std::string newer = ReadText(manifest);
  WriteText(manifest, older);
  EXPECT_TRUE(Fails(TryOpen(), Code::kFailedPrecondition, "reached commit 2"));
  EXPECT_TRUE(Fails(ProbeSsd(config, spec), Code::kFailedPrecondition, manifest));
  WriteText(manifest, newer);
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(Keys(), 2));
  WriteText(manifest, older);
  fs::remove(shard() / "LOCK");
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(Keys(), 1));
}

TEST_P(SsdTamperTest, TheProbeFailsJustWhenAMissingOrCutFileStopsAnOpen) {
  {
    const auto home = OpenHome();
    for (const uint64_t version : {1, 2}) ASSERT_OK(CommitVersion(*home, version));
  }
  int refusals = 0;
  for (const auto& entry : fs::recursive_directory_iterator(config.path)) {
    if (!entry.is_regular_file() || entry.path().parent_path().filename() == "work") continue;
    for (const bool cut : {false, true}) {
      const SsdPlace copy(GetParam());
      fs::copy(config.path, copy.config.path, fs::copy_options::recursive);
      const fs::path path = copy.config.path / entry.path().lexically_relative(config.path);
      fs::resize_file(path, entry.file_size() / 2);
      if (!cut) fs::remove(path);
      const absl::Status probed = ProbeSsd(copy.config, spec).status();
      EXPECT_EQ(probed, copy.TryOpen().status()) << path;
      refusals += probed.ok() ? 0 : 1;
    }
  }
  EXPECT_GE(refusals, 8);
}

TEST_P(SsdTamperTest, NoCommitRestsOnRowsThatWereCutOff) {
  const auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, Keys(), 1));
  ASSERT_OK(home->Sync());
  for (const auto& entry : fs::recursive_directory_iterator(shard())) {
    if (entry.path().filename() == "data" || entry.path().extension() == ".sst") {
      fs::resize_file(entry.path(), 4096);
    }
  }
  WriteVersion(*home, KeysFrom(1000, 500), 1).IgnoreError();
  EXPECT_TRUE(Fails(home->Commit({}, ""), Code::kDataLoss, "bytes"));
  EXPECT_TRUE(home->Commits().empty());
}

class LogTamperTest : public testing::Test, public SsdPlace {
 protected:
  LogTamperTest() { EXPECT_OK(CommitVersion(*home, 1)); }

  const fs::path data = shard() / "data";
  std::unique_ptr<ssd::Engine> home = OpenHome();
};

TEST_F(LogTamperTest, NoCommitFollowsTheReplacementOfTheDataFile) {
  ReplaceWithACopy(data);
  EXPECT_TRUE(Fails(CommitVersion(*home, 2), Code::kFailedPrecondition, "data was replaced"));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(Keys(), 2));
  EXPECT_TRUE(Fails(home->Rollback(1), Code::kFailedPrecondition, "data was replaced"));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(Keys(), 1));
}

TEST_F(LogTamperTest, CommitsWaitUntilANewLinkToTheDataIsGone) {
  fs::create_hard_link(data, folder / "backup");
  EXPECT_TRUE(Fails(CommitVersion(*home, 2), Code::kFailedPrecondition, "hard-linked"));
  fs::remove(folder / "backup");
  EXPECT_OK(home->Commit({}, ""));
}

TEST_F(LogTamperTest, TheDataMayLieOnAnotherDisk) {
  home.reset();
  fs::rename(data, folder / "elsewhere");
  fs::create_symlink(folder / "elsewhere", data);
  ASSERT_OK(CommitVersion(*OpenHome(), 2));
  EXPECT_TRUE(fs::is_symlink(data));
}

TEST_F(LogTamperTest, ACommitDoesNotRestOnAFileThatWasRemoved) {
  fs::remove(shard() / "commit-1");
  for (int turn = 0; turn < 2; ++turn) ASSERT_OK(home->Commit({}, ""));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(Keys(), 1));
}

}  // namespace
}  // namespace embertier::test
