// After damage or on a full disk, doing what the error says gets every intact row back.
#include <atomic>
#include <cerrno>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "base/status.h"
#include "embertier/collection.h"
#include "tests/api/cli/advice.h"
#include "tests/api/cli/run.h"
#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

bool NeedsRoom(const FileEvent& event) {
  return event.op == FileOp::kWrite || event.op == FileOp::kCreate ||
         event.op == FileOp::kMakeDirectory;
}

class WayOut : public LayoutTest {
 protected:
  static constexpr Key kMarkedKey = 0x1122334455667788;
  static constexpr float kMarkedWeight = 12345.678F;

  void Configure(size_t dim, uint64_t cache_rows) {
    config_ = MakeConfig(dim, cache_rows);
    config_.optimizer.kind = OptimizerKind::kAdagrad;
    config_.eviction.threads = 0;  // Writes from another thread are then the engine's own.
    WriteText(file_, FormatConfig(config_));
  }

  // A new directory with two commits.
  Contents Build() {
    fs::remove_all(config_.ssd->path);
    const auto table = Open(config_);
    EXPECT_OK(Put(*table, {kMarkedKey}, kMarkedWeight));
    for (const char* tag : {"one", "two"}) {
      TrainStep(*table);
      EXPECT_OK(table->Commit(tag));
    }
    Contents contents = ContentsOf(*table);
    EXPECT_OK(table->Close());
    return contents;
  }

  // The rows that the advice of `error` brings back; takes those that it lists from `expected`.
  Contents Rescue(const absl::Status& error, Contents& expected) {
    fs::remove_all(snap_);
    const nlohmann::json report =
        FollowAdvice(std::string(error.message()), {{"CONFIG", file_}, {"SNAPSHOT", snap_}});
    for (const nlohmann::json& damage : report["damaged"]) {
      for (const Key key : damage["keys"]) expected.rows.erase(key);
    }
    return Loaded(config_, {snap_});
  }

  const std::string file_ = folder() / "table.toml";
  const std::string snap_ = folder() / "snap";
  Config config_;
};
INSTANTIATE_LAYOUTS(WayOut, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(WayOut, FromOneFlippedBitInAnyFileOfADirectory) {
  Configure(/*dim=*/4, /*cache_rows=*/32);
  Build();
  std::vector<std::pair<fs::path, size_t>> bits;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(config_.ssd->path)) {
    if (!entry.is_regular_file() || entry.file_size() == 0) continue;
    const size_t row = OffsetOf(kMarkedWeight, entry);
    const size_t key = OffsetOf(kMarkedKey, entry);
    bits.emplace_back(entry, row != std::string::npos ? row : entry.file_size() / 2);
    if (key != std::string::npos) bits.emplace_back(entry, key);
  }

  size_t rescues = 0;
  for (const auto& [file, offset] : bits) {
    SCOPED_TRACE(file.native() + " at " + std::to_string(offset));
    Contents expected = Build();
    const size_t rows = expected.rows.size();
    FlipBitAt(file, offset);
    const int verdict = RunCommand({"verify", file_}).exit_code;
    const absl::Status status = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto table, Table::Open(config_));
      fs::remove_all(snap_);
      absl::Status saved = table->Save(snap_);
      EXPECT_OK(table->Close({.commit = false}));
      return saved;
    }();
    if (status.ok()) {  // No row depends on that bit.
      EXPECT_TRUE(Same(Loaded(config_, {snap_}), expected));
      continue;
    }
    ++rescues;
    EXPECT_EQ(verdict, 1);
    const Contents rescued = Rescue(status, expected);
    EXPECT_TRUE(Same(rescued, expected));
    EXPECT_GE(rescued.rows.size() + 1, rows);
    EXPECT_EQ(ManifestOf(snap_).incomplete, rescued.rows.size() < rows);
  }
  EXPECT_GE(rescues, 5);
}

TEST_P(WayOut, FromRowsThatAreBeyondMending) {
  Configure(/*dim=*/64, /*cache_rows=*/32);
  const Contents all = Build();
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(config_.ssd->path)) {
    const size_t row = entry.is_regular_file() ? OffsetOf(kMarkedWeight, entry) : std::string::npos;
    for (size_t i = 0; row != std::string::npos && i < 4; ++i) FlipBitAt(entry, row + i);
  }
  EXPECT_TRUE(Gives({"verify", file_}, 1, {"rows lost", "--skip-damaged"}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"rows lost", "--skip-damaged"}));
  EXPECT_EQ(CountFiles(snap_), 0);
  const auto report =
      FollowAdvice(RunCommand({"verify", file_}).out, {{"CONFIG", file_}, {"SNAPSHOT", snap_}});
  size_t lost = 0;
  for (const nlohmann::json& damage : report["damaged"]) lost += damage["lost_rows"].get<size_t>();
  const Contents rescued = Loaded(config_, {snap_});
  EXPECT_EQ(rescued.rows.size() + lost, all.rows.size());
  EXPECT_LE(lost, all.rows.size() / 4);
  EXPECT_FALSE(rescued.rows.contains(kMarkedKey));
  for (const auto& [key, row] : rescued.rows) EXPECT_TRUE(row == all.rows.at(key)) << key;
}

// A disk that fills at the first write that `fills` picks, and stays full until it is freed.
class FillingDisk {
 public:
  FillingDisk(const fs::path& folder, const std::function<bool(const FileEvent&)>& fills)
      : files_([this, folder, fills](const FileEvent& event) {
          if (!NeedsRoom(event) || !event.path.starts_with(folder.native())) return 0;
          const std::lock_guard lock(mutex_);
          filled_ = filled_ || fills(event);
          return filled_ && !freed_ ? ENOSPC : 0;
        }) {}

  bool filled() const { return filled_; }
  void Free() { freed_ = true; }

 private:
  std::mutex mutex_;
  std::atomic<bool> filled_ = false;
  std::atomic<bool> freed_ = false;
  FaultyFiles files_;
};

class FullDisk : public WayOut {
 protected:
  // Runs `call` until the disk fills, which `fills` decides. The error's advice must give the last
  // commit while the disk is full, and once there is room the same call must work.
  void Overcome(const std::function<bool(const FileEvent&)>& fills,
                const std::function<absl::Status()>& call) {
    FillingDisk disk(config_.ssd->path, fills);
    absl::Status status = call();
    for (int turn = 0; turn < 200 && status.ok(); ++turn) status = call();
    ASSERT_TRUE(disk.filled());
    ASSERT_TRUE(Fails(status, Code::kResourceExhausted, "free some space"));
    Contents expected = committed_;
    EXPECT_TRUE(Same(Rescue(status, expected), committed_));
    disk.Free();
    EXPECT_TRUE(Eventually([&] { return call().ok(); }));
  }

  static bool AtOnce(const FileEvent&) { return true; }

  void ExpectToReopenWithAllRows(std::unique_ptr<Table> table) {
    const Contents all = ContentsOf(*table);
    ASSERT_OK(table->Close());
    EXPECT_TRUE(Same(ContentsOf(*Open(config_)), all));
  }

  Contents committed_;
};
INSTANTIATE_LAYOUTS(FullDisk, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(FullDisk, AtOpen) {
  Configure(/*dim=*/4, /*cache_rows=*/32);
  {
    const FillingDisk disk(config_.ssd->path, AtOnce);
    EXPECT_TRUE(Fails(Table::Open(config_), Code::kResourceExhausted, "free some space"));
  }
  ASSERT_OK(Open(config_)->Close());
  committed_ = Build();
  FillingDisk disk(config_.ssd->path, AtOnce);
  const auto table = Table::Open(config_);
  // Only RocksDB has to write in order to open.
  EXPECT_TRUE(
      Same(table.ok() ? ContentsOf(**table) : Rescue(table.status(), committed_), committed_));
}

TEST_P(FullDisk, AtWriteBack) {
  Configure(/*dim=*/1024, /*cache_rows=*/32);
  committed_ = Build();
  auto table = Open(config_);
  Overcome(AtOnce, [&] { return Put(*table, Range(0, 200), 3); });
  EXPECT_EQ(Rows(*table, Range(0, 200)), std::vector<float>(size_t{200} * 1024, 3));
  ExpectToReopenWithAllRows(std::move(table));
}

TEST_P(FullDisk, AtCommit) {
  Configure(/*dim=*/4, /*cache_rows=*/1000);
  // The rows, the commit's own files, and the manifest.
  for (const char* name : {"", "commit-", "MANIFEST.tmp"}) {
    SCOPED_TRACE(name);
    committed_ = Build();
    auto table = Open(config_);
    TrainStep(*table);
    const Contents trained = ContentsOf(*table);
    Overcome([&](const FileEvent& event) { return event.path.find(name) != std::string::npos; },
             [&] { return table->Commit().status(); });
    ASSERT_OK(table->Close({.commit = false}));
    EXPECT_TRUE(Same(ContentsOf(*Open(config_)), trained));
  }
}

TEST_P(FullDisk, AtRollback) {
  Configure(/*dim=*/4, /*cache_rows=*/32);
  const Contents wanted = Build();
  auto table = Open(config_);
  TrainStep(*table);
  const uint64_t newest = Value(table->Commit());
  committed_ = ContentsOf(*table);
  Overcome(AtOnce, [&] { return table->Rollback(newest - 1); });
  EXPECT_TRUE(Same(ContentsOf(*table), wanted));
  ExpectToReopenWithAllRows(std::move(table));
}

TEST_P(FullDisk, AtCompaction) {
  Configure(/*dim=*/1024, /*cache_rows=*/32);
  committed_ = Build();
  auto table = Open(config_);
  const bool log = !has("rocksdb");
  // The log's callers write rows themselves. RocksDB writes one file for a commit's rows, and any
  // other in a compaction.
  const std::thread::id caller = std::this_thread::get_id();
  std::set<std::string> table_files;
  std::atomic<size_t> turns = 0;
  const auto compacts = [&](const FileEvent& event) {
    if (log) return std::this_thread::get_id() != caller;
    if (event.path.ends_with(".sst")) table_files.emplace(event.path);
    return table_files.size() > turns;
  };
  Overcome(compacts, [&]() -> absl::Status {
    // The one new key keeps each old segment alive.
    std::vector<Key> keys = Range(0, log ? 200 : 20);
    keys.push_back(1000 + ++turns);
    RETURN_IF_ERROR(Put(*table, keys, static_cast<float>(turns)));
    if (log) return absl::OkStatus();
    RETURN_IF_ERROR(table->Commit().status());
    committed_ = ContentsOf(*table);
    return absl::OkStatus();
  });
  ExpectToReopenWithAllRows(std::move(table));
}

class FullOutput : public WayOut {
 protected:
  // Fills the disk at each write of `run` in turn. Each time it must fail with advice, and leave no
  // file. The last run has room.
  void ExpectEachWriteToFailCleanly(const std::function<absl::Status()>& run) {
    for (int room = 0;; ++room) {
      fs::remove_all(out_);
      int writes = 0;
      const FillingDisk disk(out_, [&](const FileEvent&) { return writes++ == room; });
      const absl::Status status = run();
      if (!disk.filled()) {
        ASSERT_OK(status);
        ASSERT_GT(room, 0);
        return;
      }
      ASSERT_TRUE(Fails(status, Code::kResourceExhausted, "on another disk")) << room;
      if (fs::exists(out_)) {
        ASSERT_EQ(CountFiles(out_), 0) << room;
      }
    }
  }

  void ExpectEachWriteToFailCleanly(const cli::Command& command, const Places& arguments) {
    SCOPED_TRACE(command.name);
    ExpectEachWriteToFailCleanly([&] { return RunHere(command, arguments).status(); });
  }

  const std::string out_ = folder() / "out";
};
INSTANTIATE_LAYOUTS(FullOutput, Layouts{"host_ssd"});

TEST_P(FullOutput, OfASave) {
  Configure(/*dim=*/4, /*cache_rows=*/32);
  const Contents all = Build();
  const auto table = Open(config_);
  ExpectEachWriteToFailCleanly([&] { return table->Save(out_); });
  EXPECT_TRUE(Same(Loaded(config_, {out_}), all));

  Config sharded = config_;
  sharded.ssd->path += "-sharded";
  WriteText(file_, FormatConfig(sharded));
  for (const int rank : {0, 1}) {
    sharded.shard = {rank, 2};
    const auto shard = Open(sharded);
    ASSERT_OK(shard->Load(out_));
    ASSERT_OK(shard->Close());
  }
  ExpectEachWriteToFailCleanly(cli::SaveCommand(), {{"CONFIG", file_}, {"SNAPSHOT", out_}});
  fs::rename(out_, snap_);
  ExpectEachWriteToFailCleanly(cli::SaveCommand(), {{"CONFIG", snap_}, {"SNAPSHOT", out_}});
  EXPECT_TRUE(Same(Loaded(config_, {out_}), all));
}

TEST_P(FullOutput, OfASaveOrImportOfACollection) {
  Config config = MakeConfig(/*dim=*/4);
  config.seed.reset();
  config.tables = {{.name = "a"}, {.name = "b", .dim = 9}};
  WriteText(file_, FormatConfig(config));
  for (const int rank : {0, 1}) {
    config.shard = {rank, 2};
    const auto shard = Value(Collection::Open(config));
    std::vector<Key> keys = Range(0, 10);
    std::erase_if(keys, [&](Key key) { return ShardOf(key, 2) != rank; });
    for (const size_t table : {0, 1}) ASSERT_OK(Put(shard->table(table), keys, 1));
    ASSERT_OK(shard->Close());
  }
  ExpectEachWriteToFailCleanly(cli::SaveCommand(), {{"CONFIG", file_}, {"SNAPSHOT", out_}});
  fs::rename(out_, snap_);
  ExpectEachWriteToFailCleanly(cli::SaveCommand(), {{"CONFIG", snap_}, {"SNAPSHOT", out_}});
  EXPECT_TRUE(Gives({"diff", snap_, out_}, 0, {"2 tables, 20 rows"}));

  const std::string tfra = folder() / "tfra";
  ASSERT_TRUE(Gives({"export", "--to", "tfra", snap_, tfra}, 0));
  ExpectEachWriteToFailCleanly(
      cli::ImportCommand(),
      {{"--from", "tfra"}, {"--all", "true"}, {"SOURCE", tfra}, {"SNAPSHOT", out_}});
}

TEST_P(FullOutput, OfAnImportOrExport) {
  const std::string adam = SourcePath("tests/fixtures/tfra/adam");
  const Warnings quiet;
  ExpectEachWriteToFailCleanly(cli::ImportCommand(),
                               {{"--from", "tfra"}, {"SOURCE", adam}, {"SNAPSHOT", out_}});
  fs::rename(out_, snap_);
  for (const std::string format : {"csv", "hkv", "tfra"}) {
    const std::string to = format == "csv" ? out_ + "/rows.csv" : out_;
    ExpectEachWriteToFailCleanly(cli::ExportCommand(),
                                 {{"--to", format}, {"SNAPSHOT", snap_}, {"DEST", to}});
  }
  ASSERT_TRUE(Gives({"import", "--from", "tfra", out_, folder() / "back"}, 0, {"20 rows"}));
  EXPECT_TRUE(Gives({"diff", snap_, folder() / "back"}, 0));
}

TEST_P(FullOutput, OfALoad) {
  Configure(/*dim=*/4, /*cache_rows=*/32);
  const auto source = Open(InMemory(config_));
  ASSERT_OK(Put(*source, Range(0, 100), 1));
  ASSERT_OK(source->Save(out_));
  Contents before = Build();
  const auto load = [&] {
    return RunHere(cli::LoadCommand(), {{"CONFIG", file_}, {"SNAPSHOT", out_}});
  };
  FillingDisk disk(config_.ssd->path, [](const FileEvent&) { return true; });
  const absl::Status status = load().status();
  ASSERT_TRUE(Fails(status, Code::kResourceExhausted, "free some space"));
  EXPECT_TRUE(Same(Rescue(status, before), before));
  disk.Free();
  ASSERT_OK(load());
  EXPECT_TRUE(Same(ContentsOf(*Open(config_)), ContentsOf(*source)));
}

// The fixture's two shards saved one part each, and a delta rests on it.
class DamagedSnapshot : public testing::Test {
 protected:
  DamagedSnapshot() { fs::copy(full_, snap_); }

  // Gives the report of the command that the error of a load advises.
  nlohmann::json Rescue() {
    fs::remove_all(rescued_);
    const absl::Status status = Open(config_)->Load(snap_);
    EXPECT_TRUE(Gives({"verify", snap_}, 1, {"--skip-damaged"}));
    return FollowAdvice(std::string(status.message()),
                        {{"SNAPSHOT", snap_}, {"NEW_FOLDER", rescued_}});
  }

  const TempDir dir_;
  const std::string snap_ = dir_ / "snap";
  const std::string rescued_ = dir_ / "rescued";
  const fs::path full_ = SourcePath("tests/fixtures/snapshot_v1/full");
  const fs::path delta_ = SourcePath("tests/fixtures/snapshot_v1/delta");
  const Config config_ = HostOnly(3, OptimizerKind::kAdam);
};

TEST_F(DamagedSnapshot, OneBitOfTheManifestOrOfAHeaderLosesNothing) {
  for (const fs::path& file : {fs::path(snap_) / "manifest.json", LastPart(snap_)}) {
    FlipBitAt(file, 100);
    EXPECT_EQ(Rescue()["incomplete"], false);
    EXPECT_TRUE(Same(Loaded(config_, {rescued_, delta_}), Loaded(config_, {full_, delta_})));
    FlipBitAt(file, 100);
  }
  WriteText(snap_ + "/manifest.json", "{");
  EXPECT_TRUE(Gives({"save", snap_, dir_ / "none", "--skip-damaged"}, 1, {"safetensors reader"}));
}

TEST_F(DamagedSnapshot, OneBitOfARowLosesItsPartUnlessThatIsKeptUnchecked) {
  const Contents all = Loaded(config_, {full_});
  FlipLastBit(LastPart(snap_));
  EXPECT_TRUE(Gives({"save", snap_, rescued_}, 1, {"checksum", "--skip-damaged"}));
  EXPECT_EQ(CountFiles(rescued_), 0);
  const nlohmann::json report = Rescue();
  Contents expected = all;
  const size_t lost =
      std::erase_if(expected.rows, [](const auto& row) { return ShardOf(row.first, 2) == 1; });
  EXPECT_EQ(report["damaged"][0]["lost_rows"], lost);
  EXPECT_TRUE(Same(Loaded(config_, {rescued_}), expected));
  EXPECT_TRUE(Gives({"export", "--to", "csv", rescued_, dir_ / "a.csv"}, 0, {"saved past damage"}));

  EXPECT_NE(report.dump().find("--keep-unchecked"), std::string::npos);
  ASSERT_TRUE(Gives({"save", snap_, dir_ / "kept", "--keep-unchecked"}, 0, {"marked incomplete"}));
  const Contents kept = Loaded(config_, {dir_ / "kept"});
  const auto differs = [&](const auto& row) { return kept.rows.at(row.first) != row.second; };
  EXPECT_EQ(std::ranges::count_if(all.rows, differs), 1);
}

TEST_F(DamagedSnapshot, ADeltaKeepsItsErasuresAndItsPlaceInTheChain) {
  fs::remove_all(snap_);
  fs::copy(delta_, snap_);
  FlipBitAt(snap_ + "/manifest.json", 100);
  Rescue();
  EXPECT_TRUE(Same(Loaded(config_, {full_, rescued_}), Loaded(config_, {full_, delta_})));
}

}  // namespace
}  // namespace embertier::test
