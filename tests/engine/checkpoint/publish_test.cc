// Roots: publishing, and replicas that follow.
#include <atomic>
#include <cerrno>
#include <random>
#include <thread>

#include "engine/core.h"
#include "engine/snapshot/root.h"
#include "tests/support/collections.h"
#include "tests/support/faulty_files.h"
#include "tests/support/redis_server.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
constexpr Code kRefused = Code::kFailedPrecondition;

Contents WeightsOf(Table& table) {
  Contents contents = ContentsOf(table);
  for (auto& [key, row] : contents.rows) row.state.clear();
  return contents;
}

Config ReadOnly(Config config) {
  config.read_only = true;
  return config;
}

// What a new replica gets.
Contents Newest(const Config& config, const fs::path& root) {
  return Loaded(ReadOnly(config), {root});
}

bool IsDelta(const fs::path& root, const absl::StatusOr<uint64_t>& number) {
  return Value(snapshot::ReadVersion(root, Value(number))).is_delta();
}

class Publishing : public LayoutTest {
 protected:
  const fs::path root_ = folder() / "root";
};
INSTANTIATE_LAYOUTS(Publishing, AllLayouts());

TEST_P(Publishing, EachRootAndTheSavesHaveAChainOfTheirOwn) {
  Config config = MakeConfig(3);
  config.optimizer.kind = OptimizerKind::kAdam;
  const auto trainer = Open(config);
  const auto prompt = Open(MakeConfig(3, 32, "prompt"));
  const auto late = Open(ReadOnly(InMemory(config)));
  const auto restored = Open(InMemory(config));
  const fs::path other = folder() / "other";
  std::mt19937 random(1);
  int deltas = 0;
  for (uint64_t round = 1; round <= 12; ++round) {
    TrainStep(*trainer);
    ASSERT_OK(Erase(*trainer, Range(static_cast<Key>(random() % 480), 20)));
    ASSERT_EQ(Value(trainer->Publish(root_)), round);
    deltas += IsDelta(root_, round) ? 1 : 0;
    ASSERT_OK(prompt->Load(root_));
    ASSERT_EQ(Value(prompt->LoadedVersion()), round);
    ASSERT_TRUE(Same(ContentsOf(*prompt), WeightsOf(*trainer)));
    TrainStep(*trainer);
    if (round % 2 == 0) {
      ASSERT_OK(trainer->Publish(other, {.keep = 1}));
    }
    if (round % 6 == 0) {
      ASSERT_OK(late->Load(other));
      ASSERT_TRUE(Same(ContentsOf(*late), WeightsOf(*trainer)));
    }
    if (round % 3 == 0) {
      const fs::path saved = folder() / std::to_string(round);
      ASSERT_OK(trainer->Save(saved, {.delta = round > 3}));
      ASSERT_OK(restored->Load(saved));
      ASSERT_TRUE(Same(ContentsOf(*restored), ContentsOf(*trainer)));
    }
  }
  EXPECT_GT(deltas, 5);
  EXPECT_LT(deltas, 11);
}

// A load is stopped at each point at which it can be. `reader` sees what the loader's users would.
class StoppedCatchUp : public Publishing {
 protected:
  static constexpr size_t kKeys = 600;  // More than a gentle load writes at once.

  void Check(Table& reader, float old_value, float new_value) {
    std::vector<float> rows(kKeys);
    std::vector<uint8_t> found(kKeys);
    ASSERT_OK(reader.Lookup(Range(0, kKeys), rows, {.found = found}));
    ASSERT_EQ(std::ranges::count(found, 1), kKeys);
    for (const float row : rows) ASSERT_TRUE(row == old_value || row == new_value) << row;
    ASSERT_OK(reader.Contains(Range(-99, 1), std::span(found).first(1)));
  }
};
INSTANTIATE_LAYOUTS(StoppedCatchUp, (Layouts{"host", "gpu_host", "host_redis", "host_ssd"}));

TEST_P(StoppedCatchUp, ServesOldOrNewRowsAndIsCompletedByTheNext) {
  const auto trainer = Open(InMemory(MakeConfig(1)));
  Config config = MakeConfig(1, 256);
  std::function<bool()> at_check = [] { return false; };
  config.interrupted = [&] { return at_check(); };
  const auto replica = Open(config);
  ASSERT_OK(Put(*trainer, Range(0, 3 * kKeys), 0));
  ASSERT_OK(trainer->Publish(root_));
  ASSERT_OK(replica->Load(root_));
  Config elsewhere = ReadOnly(MakeConfig(1));
  elsewhere.max_staleness = {};
  const auto through_redis = has("redis") ? Open(elsewhere) : nullptr;
  Table& reader = through_redis ? *through_redis : *replica;

  float value = 0;
  uint64_t failures = 0;
  for (const bool full : {false, true}) {
    int left_unfinished = 0;
    for (int stop_at = 1;; stop_at += 2, value += 1) {
      const uint64_t before = Value(reader.LoadedVersion());
      // Nobody may see the version in between, which lacks half of the keys.
      ASSERT_OK(Put(*trainer, Range(0, 100), -1));
      ASSERT_OK(Erase(*trainer, Range(100, kKeys / 2)));
      ASSERT_OK(trainer->Publish(root_, {.full = full}));
      ASSERT_OK(Put(*trainer, Range(0, kKeys), value + 1));
      ASSERT_OK(Erase(*trainer, Range(kKeys + static_cast<Key>(before), 1)));
      ASSERT_OK(trainer->Publish(root_));
      int checks = 0;
      at_check = [&] {
        std::thread([&] { Check(reader, value, value + 1); }).join();
        return ++checks == stop_at;
      };
      const absl::Status status = replica->Load(root_);
      at_check = [] { return false; };
      if (!status.ok()) {
        ASSERT_TRUE(Fails(status, Code::kCancelled));
        Check(reader, value, value + 1);
        const Stats stats = Value(replica->GetStats());
        EXPECT_EQ(stats.load.failures, ++failures);
        EXPECT_EQ(stats.load.error, "interrupted");
        EXPECT_EQ(Value(reader.GetStats()).load.unfinished, stats.load.unfinished);
        EXPECT_EQ(Value(reader.LoadedVersion()), before);
        left_unfinished += stats.load.unfinished ? 1 : 0;
      }
      const uint64_t newest = Value(trainer->Publish(root_));
      ASSERT_OK(replica->Load(root_));
      ASSERT_TRUE(Same(ContentsOf(reader), ContentsOf(*trainer)));
      const Stats stats = Value(reader.GetStats());
      EXPECT_EQ(stats.version.value().number, newest);
      EXPECT_FALSE(stats.load.unfinished || !stats.load.error.empty());
      if (status.ok()) break;
    }
    value += 1;
    EXPECT_GT(left_unfinished, 0);
  }
}

class Reopened : public Publishing {};
INSTANTIATE_LAYOUTS(Reopened, (Layouts{"host_redis", "host_ssd"}));

TEST_P(Reopened, AReplicaGoesOnFromItsVersionAndATrainerStartsAfresh) {
  auto trainer = Open(MakeConfig(1));
  const Config config = MakeConfig(1, 32, "replica");
  auto replica = Open(config);
  ASSERT_OK(Put(*trainer, Range(0, 100), 1));
  ASSERT_OK(trainer->Publish(root_));
  ASSERT_OK(replica->Load(root_));
  ASSERT_OK(replica->Close());
  ASSERT_OK(Put(*trainer, {1}, 2));
  EXPECT_TRUE(IsDelta(root_, trainer->Publish(root_)));
  fs::remove(LastPart(root_ / "1"));  // So only the delta can do it.
  replica = Open(config);
  EXPECT_EQ(Value(replica->LoadedVersion()), 1);
  ASSERT_OK(replica->Load(root_));
  EXPECT_TRUE(Same(ContentsOf(*replica), ContentsOf(*trainer)));
  ASSERT_OK(trainer->Close());
  trainer = Open(MakeConfig(1));
  EXPECT_FALSE(IsDelta(root_, trainer->Publish(root_)));
  if (!has("ssd")) return;
  const uint64_t commit = Value(trainer->Commit());
  ASSERT_OK(Put(*trainer, {500}, 3));
  ASSERT_OK(trainer->Publish(root_));
  ASSERT_OK(trainer->Rollback(commit));
  ASSERT_OK(trainer->Publish(root_));
  EXPECT_TRUE(Same(Newest(config, root_), ContentsOf(*trainer)));
  EXPECT_OK(replica->Close());
}

class UncleanRedis : public Publishing {};
INSTANTIATE_LAYOUTS(UncleanRedis, (Layouts{"host_redis"}));

TEST_P(UncleanRedis, AmidADeltaIsFilledFromTheFullVersion) {
  const auto trainer = Open(InMemory(MakeConfig(1)));
  Config config = MakeConfig(1);
  std::function<bool()> at_check = [] { return false; };
  config.interrupted = [&] { return at_check(); };
  auto replica = Open(config);
  ASSERT_OK(Put(*trainer, Range(0, 100), 1));
  ASSERT_OK(trainer->Publish(root_));
  ASSERT_OK(replica->Load(root_));
  ASSERT_OK(Put(*trainer, {1}, 2));
  ASSERT_TRUE(IsDelta(root_, trainer->Publish(root_)));
  at_check = [&] {
    return Internals::CoreOf(*replica).tables()[0]->unfinished != Unfinished::kNothing;
  };
  ASSERT_TRUE(Fails(replica->Load(root_), Code::kCancelled));
  at_check = [] { return false; };
  replica->Close().IgnoreError();
  // As if the loader had died, after which nobody can tell what the server has lost.
  for (const std::string& record : redis().List({"KEYS", "*:home"}))
    redis().Command({"HSET", record, "clean", "0"});
  const Warnings warnings;
  replica = Open(config);
  const fs::path base = LastPart(root_ / "1");
  FlipLastBit(base);
  EXPECT_TRUE(Fails(replica->Load(root_), Code::kDataLoss, base));
  FlipLastBit(base);
  ASSERT_OK(replica->Load(root_));
  EXPECT_TRUE(Same(ContentsOf(*replica), ContentsOf(*trainer)));
}

class Root : public testing::Test {
 protected:
  Root() { EXPECT_OK(Put(*trainer_, Range(0, 100), 1)); }

  absl::StatusOr<uint64_t> Publish(const PublishOptions& options = {}) {
    return trainer_->Publish(root_, options);
  }
  testing::AssertionResult CatchesUp() {
    if (auto loaded = IsOk(replica_->Load(root_)); !loaded) return loaded;
    return Same(ContentsOf(*replica_), WeightsOf(*trainer_));
  }

  const TempDir dir_;
  const fs::path root_ = dir_ / "root";
  const Config config_ = HostOnly(2, OptimizerKind::kAdagrad);
  const std::unique_ptr<Table> trainer_ = Open(config_);
  std::unique_ptr<Table> replica_ = Open(ReadOnly(config_));
};

TEST_F(Root, StartsAfreshOnceTheDeltasHaveOutgrownItAndKeepsSomeChains) {
  std::string kinds;
  for (int i = 0; i < 10; ++i) {
    ASSERT_OK(Put(*trainer_, Range(0, 40), static_cast<float>(i)));
    kinds += IsDelta(root_, Publish()) ? 'd' : 'F';
  }
  EXPECT_EQ(kinds, "FdddFdddFd");
  EXPECT_EQ(Value(ListDirectory(root_)), (std::vector<std::string>{"10", "5", "6", "7", "8", "9"}));
  EXPECT_TRUE(ManifestOf(root_ / "9").schema.slots.empty());
  ASSERT_OK(replica_->Load(root_, {.version = 7}));
  EXPECT_EQ(Rows(*replica_, {0})[0], 6);
  EXPECT_TRUE(Fails(replica_->Load(root_, {.version = 4}), Code::kNotFound, "no version 4"));
  EXPECT_TRUE(CatchesUp());
  ASSERT_OK(replica_->Load(root_, {.version = 5}));
  EXPECT_EQ(Rows(*replica_, {0})[0], 4);
  ASSERT_OK(Publish({.keep = 1}));
  EXPECT_EQ(CountFiles(root_), 3);
}

TEST_F(Root, IsFullWhenADeltaWouldBeWrong) {
  ASSERT_OK(Publish());
  EXPECT_FALSE(IsDelta(root_, Publish({.dtype = DType::kFloat16})));
  EXPECT_TRUE(IsDelta(root_, Publish({.dtype = DType::kFloat16})));
  EXPECT_FALSE(IsDelta(root_, Publish()));
  EXPECT_TRUE(CatchesUp());
  ASSERT_OK(trainer_->Save(dir_ / "snap"));
  ASSERT_OK(trainer_->Clear());
  EXPECT_FALSE(IsDelta(root_, Publish()));
  EXPECT_TRUE(CatchesUp());
  ASSERT_OK(trainer_->Load(dir_ / "snap"));
  EXPECT_FALSE(IsDelta(root_, Publish()));
  EXPECT_TRUE(CatchesUp());
}

TEST_F(Root, AReplicaThatStrayedGoesTheWholeWay) {
  replica_ = Open(HostOnly(2));
  ASSERT_OK(Publish());
  EXPECT_TRUE(CatchesUp());
  ASSERT_OK(Put(*replica_, {5, 500}, 9));
  EXPECT_TRUE(CatchesUp());
  ASSERT_OK(Erase(*replica_, {6}));
  ASSERT_OK(Publish());
  EXPECT_TRUE(CatchesUp());
  // The root is made anew, and comes to the same number and to the next.
  for (const int versions : {2, 3}) {
    fs::remove_all(root_);
    ASSERT_OK(Put(*trainer_, {7}, static_cast<float>(versions)));
    for (int i = 0; i < versions; ++i) ASSERT_OK(Publish());
    EXPECT_TRUE(CatchesUp());
  }
}

TEST_F(Root, AReplicaCanPublishDeltasInTurn) {
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK(Put(*trainer_, {200 + i}, 2));
    ASSERT_OK(Erase(*trainer_, {i}));
    ASSERT_OK(Publish());
    ASSERT_TRUE(CatchesUp());
    EXPECT_EQ(IsDelta(dir_ / "relay", replica_->Publish(dir_ / "relay")), i > 0);
  }
  EXPECT_TRUE(Same(Newest(config_, dir_ / "relay"), WeightsOf(*trainer_)));
}

TEST_F(Root, AFullHomeMakesRoomBeforeItTakesNewKeys) {
  Config tight = ReadOnly(config_);
  tight.host = {.rows = 100};
  replica_ = Open(tight);
  for (const bool full : {true, true, false}) {
    const Key first = ContentsOf(*trainer_).rows.begin()->first;
    ASSERT_OK(Erase(*trainer_, Range(first, 30)));
    ASSERT_OK(Put(*trainer_, Range(first + 100, 30), 2));
    ASSERT_OK(Publish({.full = full}));
    EXPECT_TRUE(CatchesUp());
  }
  ASSERT_OK(Put(*trainer_, {-1}, 2));
  ASSERT_OK(Publish());
  EXPECT_TRUE(Fails(replica_->Load(root_), Code::kResourceExhausted, "101 rows"));
  EXPECT_FALSE(Value(replica_->GetStats()).load.unfinished);
}

TEST_F(Root, AVersionIsWholeOrAbsentWhicheverOperationFails) {
  ASSERT_OK(Publish());
  for (const bool full : {false, true}) {
    for (int failing = 0;; ++failing) {
      const Contents before = WeightsOf(*trainer_);
      ASSERT_OK(Put(*trainer_, {failing}, full ? 3 : 2));
      ASSERT_OK(Erase(*trainer_, {99 - failing}));
      std::atomic<int> operations = 0;
      const Warnings of_pruning;
      bool published = false;
      {
        const FaultyFiles files(
            [&](const FileEvent&) { return operations++ == failing ? EIO : 0; });
        published = Publish({.keep = 1, .full = full}).ok();
      }
      ASSERT_OK(replica_->Load(root_));
      const Contents now = ContentsOf(*replica_);
      ASSERT_TRUE(Same(now, WeightsOf(*trainer_)) || (!published && Same(now, before))) << failing;
      ASSERT_OK(Publish({.keep = 1}));
      ASSERT_TRUE(CatchesUp()) << failing;
      if (operations <= failing) break;
    }
    EXPECT_TRUE(Same(Newest(config_, root_), WeightsOf(*trainer_)));
  }
}

TEST_F(Root, ALoadOutrunsPruningWhereverThatStrikes) {
  for (int struck_at = 0;; ++struck_at) {
    for (const bool full : {true, false}) {
      ASSERT_OK(Put(*trainer_, Range(full ? 0 : 50, 10), static_cast<float>(struck_at)));
      ASSERT_OK(Publish({.full = full}));
    }
    std::atomic<int> operations = 0;
    const FaultyFiles files([&](const FileEvent&) {
      if (operations++ != struck_at) return 0;
      std::thread([&] { EXPECT_OK(Publish({.keep = 1, .full = true})); }).join();
      return 0;
    });
    ASSERT_TRUE(CatchesUp()) << struck_at;
    if (operations <= struck_at) break;
  }
  EXPECT_EQ(Value(replica_->GetStats()).load.failures, 0);
}

TEST_F(Root, DamageChangesNoRowAndEndsWithAFullVersion) {
  ASSERT_OK(Publish());
  ASSERT_TRUE(CatchesUp());
  for (const bool record : {false, true}) {
    const Contents before = ContentsOf(*replica_);
    ASSERT_OK(Put(*trainer_, {1}, record ? 2 : 3));
    const fs::path version = root_ / std::to_string(Value(Publish()));
    const fs::path file = record ? version / "version.json" : LastPart(version);
    FlipLastBit(file);
    EXPECT_TRUE(Fails(replica_->Load(root_), Code::kDataLoss, file));
    EXPECT_TRUE(Fails(replica_->Load(root_), Code::kDataLoss, "once a full version"));
    EXPECT_TRUE(Same(ContentsOf(*replica_), before));
    const Warnings warnings;
    EXPECT_FALSE(IsDelta(root_, Publish({.full = !record})));
    EXPECT_TRUE(CatchesUp());
  }
}

TEST_F(Root, ARecordThatIsCutOrChangedIsRefused) {
  ASSERT_OK(Publish());
  const std::string text = ReadText(root_ / "1/version.json");
  ASSERT_OK(snapshot::ParseVersion(text));
  for (size_t at = 0; at < text.size(); ++at) {
    std::string changed = text;
    changed[at] ^= 1;
    EXPECT_FALSE(snapshot::ParseVersion(changed).ok()) << at;
    EXPECT_FALSE(snapshot::ParseVersion(text.substr(0, at)).ok()) << at;
  }
  std::string later = text;
  later.replace(later.find("\"version\": 1"), 12, "\"version\": 2");
  snapshot::Seal(later);
  EXPECT_TRUE(Fails(snapshot::ParseVersion(later), kRefused, "upgrade"));
}

TEST_F(Root, LeavesAloneWhatItDidNotPublish) {
  ASSERT_OK(trainer_->Save(dir_ / "saves/1"));
  EXPECT_TRUE(Fails(trainer_->Publish(dir_ / "saves"), kRefused, "a folder of its own"));
  EXPECT_TRUE(Fails(trainer_->Publish(dir_ / "saves/1"), kRefused, "a folder of its own"));
  EXPECT_TRUE(Fails(trainer_->Publish("s3://bucket/x"), Code::kInvalidArgument, "is a URL"));
  EXPECT_TRUE(Fails(Publish({.keep = 0}), Code::kInvalidArgument, "keep"));
  ASSERT_OK(Publish());
  ASSERT_OK(Publish({.keep = 1, .full = true}));
  ASSERT_OK(trainer_->Save(root_ / "1"));
  ASSERT_OK(Publish({.keep = 1, .full = true}));
  EXPECT_EQ(Value(ListDirectory(root_)), (std::vector<std::string>{"1", "3"}));
  Config other = config_;
  other.name = "other";
  EXPECT_TRUE(Fails(Open(other)->Publish(root_), kRefused, "other tables"));
  EXPECT_TRUE(Fails(Open(HostOnly(3))->Load(root_), kRefused, "has dim 2"));
}

TEST_F(Root, SmallRowsReachAReplicaByteForByte) {
  const std::vector<Key> keys = Range(0, 1000);
  const auto trainer = Open(HostOnly(64, OptimizerKind::kAdam));
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kInt8}) {
    Config small = HostOnly(64);
    small.dtype = dtype;
    const auto rounded = Open(small);
    const auto replica = Open(ReadOnly(small));
    for (const size_t rows : {1000, 10}) {
      ASSERT_OK(trainer->Upsert(Range(0, rows), RandomFloats(rows * 64, rows)));
      const uint64_t version = Value(trainer->Publish(root_, {.dtype = dtype}));
      ASSERT_OK(replica->Load(root_));
      ASSERT_OK(rounded->Upsert(keys, Rows(*trainer, keys)));
      EXPECT_TRUE(Same(ContentsOf(*replica), ContentsOf(*rounded)));
      if (dtype != DType::kInt8 || rows != 1000) continue;
      uint64_t bytes = 0;
      for (const auto& file : fs::directory_iterator(root_ / std::to_string(version)))
        bytes += file.file_size();
      EXPECT_LE(bytes, 96 * rows);
    }
  }
  ASSERT_OK(Put(*trainer, {77}, std::numeric_limits<float>::infinity()));
  EXPECT_TRUE(
      Fails(trainer->Publish(root_, {.dtype = DType::kInt8}), Code::kInvalidArgument, "77"));
  ASSERT_OK(Put(*trainer, {77}, 1));
  EXPECT_TRUE(IsDelta(root_, trainer->Publish(root_, {.dtype = DType::kInt8})));
}

TEST_F(Root, ARowThatInt8CannotHoldBarsOnlyTheVersionsThatHaveIt) {
  Config small = ReadOnly(HostOnly(2));
  small.dtype = DType::kInt8;
  const auto replica = Open(small);
  ASSERT_OK(Put(*trainer_, {7, 8}, std::numeric_limits<float>::quiet_NaN()));
  ASSERT_OK(Publish());
  ASSERT_OK(Put(*trainer_, {7}, 2));
  ASSERT_OK(Publish());
  EXPECT_TRUE(Fails(replica->Load(root_), Code::kInvalidArgument, "key 8"));
  ASSERT_OK(Erase(*trainer_, {8}));
  EXPECT_TRUE(IsDelta(root_, Publish()));
  ASSERT_OK(replica->Load(root_));
  EXPECT_EQ(Rows(*replica, {7, 8}), (std::vector<float>{2, 2, 0, 0}));
}

TEST_F(Root, APollLeavesAloneATableThatTheReplicaAdded) {
  const auto trainer = OpenCollection(WithMixedTables(HostOnly(2)));
  const auto replica = OpenCollection(WithMixedTables(HostOnly(2)));
  ASSERT_OK(trainer->Publish(root_));
  ASSERT_OK(replica->Load(root_));
  Table& extra = replica->table(Value(replica->Add({.name = "extra", .dim = 1})));
  ASSERT_OK(Put(extra, {1}, 5));
  ASSERT_OK(replica->Load(root_));
  EXPECT_EQ(Rows(extra, {1})[0], 5);
  EXPECT_EQ(Value(replica->LoadedVersion()), 1);
}

TEST_F(Root, ItsVersionsAreMetrics) {
  ASSERT_OK(Publish());
  ASSERT_OK(Publish());
  EXPECT_FALSE(replica_->Load(dir_ / "nowhere").ok());
  ASSERT_TRUE(CatchesUp());
  const std::string text =
      ToPrometheus(std::vector{Value(replica_->GetStats()), Value(trainer_->GetStats())});
  const std::string replica = R"({table="test",shard="0"} )";
  for (const std::string& line :
       {"\nembertier_version" + replica + "2\n", "\nembertier_version_age_seconds" + replica,
        "load_failures_total" + replica + "1\n", "load_unfinished" + replica + "0\n",
        std::string(R"(published_version{table="test",shard="0",duplicate="1"} 2)")}) {
    EXPECT_NE(text.find(line), std::string::npos) << line;
  }
}

class ShardedRoot : public Root {
 protected:
  ShardedRoot() {
    for (int rank = 0; rank < 3; ++rank) shards_.push_back(OpenShard(rank, 3));
    PutAll(Range(0, 100), 1);
  }

  std::unique_ptr<Table> OpenShard(int rank, int count) const {
    Config config = config_;
    config.shard = {rank, count};
    return Open(config);
  }
  // `trainer_` has the rows of all.
  void PutAll(const std::vector<Key>& keys, float value) {
    EXPECT_OK(Put(*trainer_, keys, value));
    for (const Key key : keys) EXPECT_OK(Put(*shards_[ShardOf(key, 3)], {key}, value));
  }
  uint64_t PublishAll(std::string_view run_id = "run") {
    std::vector<uint64_t> numbers(shards_.size());
    {
      std::vector<std::jthread> threads;
      threads.reserve(shards_.size());
      for (size_t i = 0; i < shards_.size(); ++i) {
        threads.emplace_back(
            [&, i] { numbers[i] = shards_[i]->Publish(root_, {.run_id = run_id}).value_or(0); });
      }
    }
    return std::ranges::count(numbers, numbers[0]) == 3 ? numbers[0] : 0;
  }

  std::vector<std::unique_ptr<Table>> shards_;
};

TEST_F(ShardedRoot, ConcurrentShardsMakeEachVersionTogether) {
  const auto half = OpenShard(1, 2);
  for (uint64_t number = 1; number <= 12; ++number) {
    PutAll(Range(static_cast<Key>(7 * number), 30), static_cast<float>(number));
    ASSERT_EQ(PublishAll(), number);
    ASSERT_TRUE(CatchesUp());
    if (number % 3 == 0) {
      ASSERT_OK(half->Load(root_));
    }
  }
  Contents expected = ContentsOf(*trainer_);
  std::erase_if(expected.rows, [](const auto& row) { return ShardOf(row.first, 2) != 1; });
  EXPECT_TRUE(Same(ContentsOf(*half), expected));
}

TEST_F(ShardedRoot, AVersionThatOneShardMissedLosesNoChange) {
  ASSERT_EQ(PublishAll(), 1);
  PutAll(Range(0, 10), 2);
  for (const int rank : {0, 1}) ASSERT_OK(shards_[rank]->Publish(root_, {.run_id = "run"}));
  ASSERT_OK(replica_->Load(root_));
  EXPECT_EQ(Value(replica_->LoadedVersion()), 1);
  PutAll(Range(10, 10), 3);
  EXPECT_TRUE(IsDelta(root_, PublishAll("next run")));
  EXPECT_TRUE(CatchesUp());
}

TEST_F(ShardedRoot, ShardsThatDisagreeOnADeltaAreToldAndThenAgree) {
  ASSERT_EQ(PublishAll(), 1);
  ASSERT_OK(shards_[2]->Clear());
  PutAll(Range(0, 100), 2);
  for (const int rank : {0, 1}) ASSERT_OK(shards_[rank]->Publish(root_));
  EXPECT_TRUE(Fails(shards_[2]->Publish(root_), Code::kAborted, "publish again"));
  for (const auto& shard : shards_) EXPECT_EQ(Value(shard->Publish(root_)), 2);
  EXPECT_FALSE(IsDelta(root_, 2));
  EXPECT_TRUE(CatchesUp());
}

class PublishedCollection : public Publishing {};
INSTANTIATE_LAYOUTS(PublishedCollection, (Layouts{"host", "host_redis", "gpu_host_ssd"}));

TEST_P(PublishedCollection, BringsExpiryAsErasuresAndLeavesWaitingKeysBehind) {
  const auto with_rules = [&](const char* name) {
    Config config = MakeConfig(4, 256, name);
    config.admission.min_count = 2;
    config.expiry = {.after_steps = 4, .every_steps = 2};
    return WithMixedTables(config);
  };
  const auto trainer = OpenCollection(with_rules("trainer"));
  const auto replica = OpenCollection(with_rules("replica"));
  const auto one = Open(ReadOnly(InMemory(trainer->table(1).config())));
  for (uint64_t round = 1; round <= 8; ++round) {
    for (uint64_t i = 0; i < 3; ++i)
      ASSERT_OK(Apply(*trainer, RandomBatch(trainer->config(), 3 * round + i, 60)));
    ASSERT_EQ(Value(trainer->Publish(root_)), round);
    if (round % 3 == 0) continue;
    ASSERT_OK(replica->Load(root_, {.state = false}));
    ASSERT_OK(one->Load(root_));
    for (size_t i = 0; i < trainer->table_count(); ++i)
      ASSERT_TRUE(Same(WeightsOf(replica->table(i)), WeightsOf(trainer->table(i)))) << round;
    ASSERT_TRUE(Same(ContentsOf(*one), WeightsOf(trainer->table(1))));
  }
  const Stats stats = Value(trainer->GetStats());
  EXPECT_GT(stats.keys_expired, 0);
  EXPECT_GT(stats.keys_waiting, 0);
  EXPECT_EQ(Value(replica->GetStats()).keys_waiting, 0);
  EXPECT_EQ(Value(replica->LoadedVersion()), 8);
  for (const auto& file : fs::recursive_directory_iterator(root_))
    EXPECT_NE(file.path().filename(), snapshot::kWaitingFolder);
}

}  // namespace
}  // namespace embertier::test
