// Errors, full disks and power cuts, at each file operation of a short life.
#include <array>
#include <atomic>
#include <cerrno>
#include <optional>

#include "base/status.h"
#include "tests/support/faulty_files.h"
#include "tests/tiers/ssd/ssd_place.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

TEST(FileTest, ErrorsNameThePathAndHaveUsefulCodes) {
  const TempDir folder;
  const fs::path path = folder / "a" / "b" / "file";
  EXPECT_TRUE(Fails(ReadWholeFile(path, 10), Code::kNotFound, path));
  ASSERT_OK(MakeDirectories(path.parent_path() / ""));
  ASSERT_OK(WriteFileAtomically(path, "hello"));
  EXPECT_TRUE(Fails(ReadWholeFile(path, 4), Code::kOutOfRange, path));
  EXPECT_TRUE(Fails(ReadWholeFile(folder.path(), 4), Code::kFailedPrecondition, "regular"));
  std::array<std::byte, 6> bytes = {};
  EXPECT_TRUE(
      Fails(Value(File::Open(path, File::Mode::kRead)).ReadAt(0, bytes), Code::kDataLoss, path));
  const FaultyFiles full(
      [](const FileEvent& event) { return event.op == FileOp::kWrite ? ENOSPC : 0; });
  EXPECT_TRUE(Fails(WriteFileAtomically(path, "bye"), Code::kResourceExhausted, path));
  EXPECT_EQ(Value(ReadWholeFile(path, 5)), "hello");
  EXPECT_EQ(Value(ListDirectory(path.parent_path())), std::vector<std::string>{"file"});
}

TEST(FileTest, APowerCutForgetsWhatWasNotSynced) {
  const TempDir folder;
  const auto bytes = [](std::string_view text) { return std::as_bytes(std::span(text)); };
  ForgetfulFiles files;
  ASSERT_OK(WriteFileAtomically(folder / "kept", "old"));
  ASSERT_OK(Value(File::Open(folder / "kept", File::Mode::kUpdate)).WriteAt(0, bytes("longer")));
  const File unnamed = Value(File::Open(folder / "unnamed", File::Mode::kCreate));
  ASSERT_OK(unnamed.WriteAt(0, bytes("synced")));
  ASSERT_OK(unnamed.Sync());
  files.CutPower(0);
  EXPECT_EQ(ReadText(folder / "kept"), "old");
  EXPECT_FALSE(fs::exists(folder / "unnamed"));
}

// Makes a directory, then writes, erases, compacts, reads, scans, commits, rolls back and reopens,
// up to the first error. Each answer on the way is checked against a map.
class Life {
 public:
  explicit Life(SsdKind kind) : place_(kind) {}

  absl::Status Run() {
    RETURN_IF_ERROR(Reopen());
    RETURN_IF_ERROR(Write(KeysFrom(0, kKeys)));
    ASSIGN_OR_RETURN(const uint64_t first, Commit());
    const Versions at_first = rows_;
    for (uint64_t turn = 0; turn < 9; ++turn) RETURN_IF_ERROR(Write(SomeKeys(100, kKeys, turn)));
    RETURN_IF_ERROR(home_->Settle());
    RETURN_IF_ERROR(Compare());
    RETURN_IF_ERROR(Commit().status());
    uncertain_ = at_first;
    RETURN_IF_ERROR(home_->Rollback(first));
    committed_ = rows_ = at_first;
    uncertain_.reset();
    RETURN_IF_ERROR(home_->Erase(KeysFrom(0, 20)));
    for (const Key key : KeysFrom(0, 20)) rows_.erase(key);
    if (place_.mixed) {
      RETURN_IF_ERROR(home_->ClearTables(std::array<TableId, 1>{300}));
      std::erase_if(rows_, [](const auto& row) { return MixedTableOf(row.first) == 300; });
    }
    RETURN_IF_ERROR(Write(SomeKeys(200, kKeys, 99)));
    RETURN_IF_ERROR(Commit().status());
    RETURN_IF_ERROR(Reopen());
    return Compare();
  }

  void Stop() { home_.reset(); }

  // Gives the last commit, or the one that was under way.
  testing::AssertionResult Recovers() {
    const Versions found = Value(ScanVersions(*place_.OpenHome()));
    if (found == committed_ || found == uncertain_) return testing::AssertionSuccess();
    return testing::AssertionFailure() << found.size() << " rows that are no commit's";
  }

 private:
  static constexpr size_t kKeys = 300;

  absl::Status Reopen() {
    home_.reset();
    ASSIGN_OR_RETURN(home_, place_.TryOpen());
    return absl::OkStatus();
  }

  absl::Status Write(const std::vector<Key>& keys) {
    ++version_;
    for (const Key key : keys) rows_[key] = version_;
    return WriteVersion(*home_, keys, version_);
  }

  absl::StatusOr<uint64_t> Commit() {
    uncertain_ = rows_;
    ASSIGN_OR_RETURN(const uint64_t id, home_->Commit({}, ""));
    committed_ = rows_;
    uncertain_.reset();
    return id;
  }

  absl::Status Compare() {
    ASSIGN_OR_RETURN(const Versions read, ReadVersions(*home_, KeysFrom(0, kKeys)));
    EXPECT_EQ(read, rows_);
    ASSIGN_OR_RETURN(const Versions scanned, ScanVersions(*home_));
    EXPECT_EQ(scanned, rows_);
    return absl::OkStatus();
  }

  SsdPlace place_;
  std::unique_ptr<ssd::Engine> home_;
  uint64_t version_ = 0;
  Versions rows_;
  Versions committed_;
  std::optional<Versions> uncertain_;
};

class SsdFaultTest : public EngineTest {
 protected:
  // RocksDB is slow to open, and has many more operations.
  static int Stride() {
    if (GetParam().engine == SsdEngine::kLog || SlowTestsWanted()) return 1;
    return GetParam().mixed ? 23 : 11;
  }
};
INSTANTIATE_FORMATS(SsdFaultTest);

TEST_P(SsdFaultTest, AnErrorAnywhereIsNeverAWrongAnswer) {
  int failures = 0;
  for (int target = 0;; target += Stride()) {
    Life life(GetParam());
    int seen = 0;
    std::optional<FileOp> failed;
    absl::Status status;
    {
      ForgetfulFiles files([&](const FileEvent& event) {
        if (event.op == FileOp::kCrashPoint || seen++ != target) return 0;
        failed = event.op;
        return EIO;
      });
      status = life.Run();
      life.Stop();
      files.CutPower(0);
    }
    ASSERT_TRUE(life.Recovers()) << "operation " << target << ": " << status;
    if (!failed) {
      ASSERT_OK(status);
      break;
    }
    failures += status.ok() ? 0 : 1;
    ASSERT_FALSE(absl::IsInternal(status) || absl::IsNotFound(status)) << status;
    // Only tidying may fail unreported. RocksDB also has files that no row depends on.
    if (GetParam().engine == SsdEngine::kLog && failed != FileOp::kRemove &&
        failed != FileOp::kOpen) {
      ASSERT_TRUE(Fails(status, Code::kUnavailable, "Input/output error")) << target;
    }
  }
  EXPECT_GT(failures, 5);
}

TEST_P(SsdFaultTest, APowerCutAnywhereLeavesTheLastCommit) {
  int target = 0;
  for (;; target += Stride()) {
    Life life(GetParam());
    int seen = 0;
    {
      ForgetfulFiles files([&](const FileEvent& event) {
        // Nothing on the disk differs before and after a read.
        if (event.op == FileOp::kRead || event.op == FileOp::kOpen) return 0;
        if (seen++ == target) files.CutPower(2 * target + 1);
        return 0;
      });
      life.Run().IgnoreError();
      life.Stop();
    }
    ASSERT_TRUE(life.Recovers()) << "operation " << target;
    if (seen <= target) break;
  }
  EXPECT_GT(target, 30);  // Three commits alone write, sync and rename that often.
}

TEST_P(SsdFaultTest, AFullDiskIsAnErrorUntilSpaceIsFreed) {
  const bool log = GetParam().engine == SsdEngine::kLog;
  const std::vector<Key> keys = KeysFrom(0, 600);
  for (const std::string_view full_file : {log ? "data" : ".sst", "commit-", "MANIFEST.tmp"}) {
    std::atomic<bool> full = false;
    const FaultyFiles disk([&](const FileEvent& event) {
      const bool hit = event.path.substr(std::min(event.path.size(), folder.path().native().size()))
                           .find(full_file) != std::string_view::npos;
      return full && event.op == FileOp::kWrite && hit ? ENOSPC : 0;
    });
    auto home = OpenHome();
    const uint64_t version = full_file.size();
    ASSERT_OK(WriteVersion(*home, keys, version));
    full = true;
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_TRUE(Fails(home->Commit({}, ""), Code::kResourceExhausted, "No space")) << full_file;
    }
    if (full_file.size() == 4) {
      EXPECT_TRUE(Fails(WriteVersion(*home, {1}, version), Code::kResourceExhausted));
    }
    EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(keys, version));
    full = false;
    ASSERT_OK(WriteVersion(*home, {1}, version));
    ASSERT_OK(home->Commit({}, ""));
    home.reset();
    EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(keys, version));
  }
}

TEST_P(SsdFaultTest, AFailedSyncIsNotRetriedAsASuccess) {
  bool fail = false;
  Versions expected;
  {
    ForgetfulFiles files([&](const FileEvent& event) {
      return event.op == FileOp::kSync && std::exchange(fail, false) ? EIO : 0;
    });
    const auto home = OpenHome();
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
    const uint64_t first = Value(home->Commit({}, ""));
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 2));
    fail = true;
    EXPECT_TRUE(Fails(home->Commit({}, ""), Code::kUnavailable));
    EXPECT_TRUE(Fails(home->Commit({}, ""), Code::kUnavailable));
    EXPECT_EQ(Value(ReadVersions(*home, {7})), AtVersion({7}, 2));
    ASSERT_OK(home->Rollback(first));
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 100), 3));
    ASSERT_OK(home->Commit({}, ""));
    expected = Value(ScanVersions(*home));
    files.CutPower(0);
  }
  EXPECT_EQ(expected.at(100), 1);
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), expected);
}

TEST_P(SsdFaultTest, ACommitThatMayHaveLandedKeepsItsRows) {
  config.keep_commits = 1;
  const std::vector<Key> keys = KeysFrom(0, 500);
  std::atomic<bool> renamed = false;
  auto home = OpenHome();
  ASSERT_OK(WriteVersion(*home, keys, 1));
  {
    const FaultyFiles files([&](const FileEvent& event) {
      if (event.to.ends_with("MANIFEST")) renamed = true;
      return renamed && event.op == FileOp::kSyncDirectory ? EIO : 0;
    });
    EXPECT_TRUE(Fails(home->Commit({}, ""), Code::kUnavailable));
  }
  for (uint64_t version = 2; version < 6; ++version) ASSERT_OK(WriteVersion(*home, keys, version));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), AtVersion(keys, 1));
}

TEST_P(SsdFaultTest, AFailedRollbackAnswersNothingUntilOneSucceeds) {
  const auto home = OpenHome();
  for (uint64_t version = 1; version <= 2; ++version) {
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), version));
    ASSERT_OK(home->Commit({}, ""));
  }
  {
    const FaultyFiles files([](const FileEvent& event) { return event.to.empty() ? 0 : EIO; });
    EXPECT_TRUE(Fails(home->Rollback(1), Code::kUnavailable));
  }
  EXPECT_TRUE(Fails(ReadVersions(*home, {1}), Code::kUnavailable, "roll back"));
  EXPECT_TRUE(Fails(home->Commit({}, ""), Code::kUnavailable, "roll back"));
  ASSERT_OK(home->Rollback(2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(KeysFrom(0, 300), 2));
}

TEST_P(SsdFaultTest, DamageToAnyFileIsNeverAWrongAnswer) {
  Versions model = AtVersion(KeysFrom(0, 200), 1);
  {
    const auto home = OpenHome();
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 200), 1));
    ASSERT_OK(home->Commit({}, ""));
    ASSERT_OK(WriteVersion(*home, KeysFrom(50, 20), 2));
    ASSERT_OK(home->Erase(KeysFrom(100, 20)));
    ASSERT_OK(home->Commit({}, ""));
  }
  for (const Key key : KeysFrom(50, 20)) model[key] = 2;
  for (const Key key : KeysFrom(100, 20)) model.erase(key);
  const auto right_or_refused = [&]() -> testing::AssertionResult {
    const auto reader = TryOpenReader();
    if (!reader.ok()) return testing::AssertionResult(!absl::IsNotFound(reader.status()));
    for (const auto& found : {ReadVersions(**reader, KeysFrom(0, 200)), ScanVersions(**reader)}) {
      if (found.ok() ? *found == model : absl::IsDataLoss(found.status())) continue;
      return testing::AssertionFailure() << "wrong rows: " << found.status();
    }
    return testing::AssertionSuccess();
  };
  std::vector<fs::path> paths;
  for (const auto& entry : fs::recursive_directory_iterator(shard())) {
    const bool unread = entry.path().parent_path() != shard() &&
                        entry.path().parent_path().filename() != "commit-2";
    if (entry.is_regular_file() && !unread && entry.path().filename() != "RESERVE")
      paths.push_back(entry.path());
  }
  for (const fs::path& path : paths) {
    const std::string sound = ReadText(path);
    const size_t stride = SlowTestsWanted() ? 1 : sound.size() / 30 | 1;
    for (size_t offset = 0; offset < sound.size(); offset += stride) {
      FlipBit(path, offset);
      ASSERT_TRUE(right_or_refused()) << path << " changed at " << offset;
      fs::resize_file(path, offset);
      ASSERT_TRUE(right_or_refused()) << path << " cut at " << offset;
      WriteText(path, sound);
    }
    fs::remove(path);
    ASSERT_TRUE(right_or_refused()) << path << " removed";
    WriteText(path, sound);
  }
  EXPECT_EQ(Value(ScanVersions(*OpenHome())), model);
}

TEST(LogFaultTest, ADiskThatFillsDuringCompactionLosesNothing) {
  const SsdPlace place;
  auto home = place.OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 3000), 1));
  std::vector<Key> doomed = KeysFrom(0, 3000);
  Versions model = AtVersion(doomed, 1);
  std::erase_if(doomed, [](Key key) { return key % 4 == 0; });
  for (const Key key : doomed) model.erase(key);
  {
    int room = 3;
    const FaultyFiles disk([&](const FileEvent& event) {
      return event.op == FileOp::kWrite && --room < 0 ? ENOSPC : 0;
    });
    ASSERT_OK(home->Erase(doomed));
    EXPECT_TRUE(Fails(home->Settle(), Code::kResourceExhausted, "data"));
    EXPECT_EQ(Value(ScanVersions(*home)), model);
  }
  ASSERT_OK(home->Settle());
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*place.OpenHome())), model);
}

TEST(RocksDbFaultTest, AWriteAtTheMomentTheDiskFillsDoesNotStopItForGood) {
  const SsdPlace place(SsdEngine::kRocksDb);
  std::atomic<bool> full = false;
  std::atomic<Store*> racer = nullptr;
  const FaultyFiles disk([&](const FileEvent& event) {
    Store* const store = event.path == "rocksdb.stopping" ? racer.exchange(nullptr) : nullptr;
    if (store != nullptr) {
      EXPECT_OK(WriteVersion(*store, {0}, 1));
    }
    return full && event.op == FileOp::kWrite ? ENOSPC : 0;
  });
  auto home = place.OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
  racer = home.get();
  full = true;
  EXPECT_TRUE(Fails(home->Settle(), Code::kResourceExhausted));
  ASSERT_EQ(racer.load(), nullptr);
  full = false;
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  EXPECT_EQ(Value(ScanVersions(*place.OpenHome())), AtVersion(KeysFrom(0, 300), 1));
}

TEST(RocksDbFaultTest, ACutOrMissingFileIsNamed) {
  const SsdPlace place(SsdEngine::kRocksDb);
  auto home = place.OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  for (const std::string& name : Value(ListDirectory(place.shard() / "commit-1"))) {
    if (name.starts_with("OPTIONS") || name.ends_with(".log")) continue;
    const fs::path path = place.shard() / "commit-1" / name;
    const std::string sound = ReadText(path);
    fs::resize_file(path, sound.size() - 4);
    EXPECT_TRUE(Fails(place.TryOpen(), Code::kDataLoss, path));
    fs::remove(path);
    EXPECT_TRUE(Fails(place.TryOpen(), Code::kDataLoss, path));
    WriteText(path, sound);
  }
}

TEST(RocksDbFaultTest, ADamagedBlockNamesItsFile) {
  const SsdPlace place(SsdEngine::kRocksDb);
  auto home = place.OpenHome();
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, 300), 1));
  ASSERT_OK(home->Commit({}, ""));
  home.reset();
  std::string table;
  for (const std::string& name : Value(ListDirectory(place.shard() / "commit-1"))) {
    if (name.ends_with(".sst")) table = name;
  }
  FlipBit(place.shard() / "commit-1" / table, 100);
  home = place.OpenHome();
  EXPECT_TRUE(Fails(ReadVersions(*home, {0}), Code::kDataLoss, table));
  EXPECT_TRUE(Fails(ScanVersions(*home), Code::kDataLoss, table));
}

}  // namespace
}  // namespace embertier::test
