// Full snapshots through Table.
#include <malloc.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <fstream>
#include <thread>

#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

class SaveLoad : public LayoutTest {
 protected:
  Config Adam(const std::string& name = "test") {
    Config config = MakeConfig(5, 32, name);
    config.optimizer.kind = OptimizerKind::kAdam;
    return config;
  }

  const fs::path snap_ = folder() / "snap";
};
INSTANTIATE_LAYOUTS(SaveLoad, AllLayouts());

TEST_P(SaveLoad, EdgeKeysSurvive) {
  const std::vector<Key> keys = {0, -1, -2, -3, -4, Key{1} << 32, INT64_MIN, INT64_MAX};
  const std::vector<float> rows = RandomFloats(keys.size() * 5, 1);
  const auto saver = Open(Adam());
  ASSERT_OK(saver->Upsert(keys, rows));
  std::vector<float> others(200 * 5);
  ASSERT_OK(saver->Lookup(Range(10, 200), others));
  ASSERT_OK(saver->Save(snap_));
  const auto loader = Open(Adam("other"));
  ASSERT_OK(loader->Load(snap_));
  EXPECT_EQ(Value(loader->Size()), 8);
  EXPECT_EQ(Rows(*loader, keys), rows);
}

TEST_P(SaveLoad, TrainingResumesBitForBit) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    Config first = Adam(dtype == DType::kFloat32 ? "a" : "b");
    Config second = Adam(first.name + "2");
    first.dtype = second.dtype = dtype;
    const auto train = [](Table& table) {
      for (int i = 0; i < 10; ++i) TrainStep(table);
      ASSERT_OK(table.Accumulate(Range(0, 50), RandomFloats(50 * 5, 2)));
    };
    const auto straight = Open(InMemory(first));
    train(*straight);
    train(*straight);

    const auto saver = Open(first);
    train(*saver);
    ASSERT_OK(saver->Save(snap_));
    const auto loader = Open(second);
    ASSERT_OK(loader->Load(snap_));
    train(*loader);
    EXPECT_TRUE(Same(ContentsOf(*loader), ContentsOf(*straight)));
  }
}

TEST_P(SaveLoad, LoadReplacesRowsAndState) {
  const auto table = Open(Adam());
  ASSERT_OK(table->Save(folder() / "empty"));
  TrainStep(*table);
  const Contents saved = ContentsOf(*table);
  ASSERT_OK(table->Save(snap_));
  TrainStep(*table);
  ASSERT_OK(table->Load(snap_));
  EXPECT_TRUE(Same(ContentsOf(*table), saved));
  ASSERT_OK(table->Load(folder() / "empty"));
  EXPECT_TRUE(Same(ContentsOf(*table), {}));
}

TEST_P(SaveLoad, DamageIsNamedAndChangesNothing) {
  const auto full = Open(Adam());
  const auto empty = Open(Adam("empty"));
  TrainStep(*full);
  // Several blocks, so that a table which loads as it checks has rows to take back.
  const auto source = Open(InMemory(Adam()));
  ASSERT_OK(Put(*source, Range(0, GetParam() == "host" ? 60'000 : 100), 1));
  ASSERT_OK(source->Save(snap_));
  const fs::path part = LastPart(snap_);
  const auto expect_refused = [&](Code code) {
    for (Table* table : {full.get(), empty.get()}) {
      const Contents before = ContentsOf(*table);
      EXPECT_TRUE(Fails(table->Load(snap_), code, part));
      EXPECT_TRUE(Same(ContentsOf(*table), before));
    }
  };
  FlipLastBit(part);
  expect_refused(Code::kDataLoss);
  fs::resize_file(part, fs::file_size(part) - 4);
  expect_refused(Code::kDataLoss);
  fs::remove(part);
  expect_refused(Code::kNotFound);
  EXPECT_OK(empty->Save(snap_));
}

class SaveWhileTraining : public LayoutTest {};
INSTANTIATE_LAYOUTS(SaveWhileTraining, (Layouts{"host", "gpu_host", "host_ssd", "gpu_host_ssd"}));

TEST_P(SaveWhileTraining, ConcurrentSavesEachShowOneStep) {
  Config config = MakeConfig(4);
  config.optimizer.kind = OptimizerKind::kAdagrad;
  const auto table = Open(config);
  std::vector<fs::path> folders;
  {
    const std::jthread trainer([&](const std::stop_token& stop) {
      for (int i = 0; i < 300 && !stop.stop_requested(); ++i) TrainStep(*table);
    });
    for (int i = 0; i < 4; ++i) {
      ASSERT_TRUE(Eventually([&] { return table->step() > i; }));
      folders.push_back(folder() / std::to_string(i));
      ASSERT_OK(table->Save(folders.back(), {.delta = i > 0}));
    }
  }
  const auto replay = Open(InMemory(config));
  const auto loader = Open(InMemory(config));
  for (const fs::path& each : folders) {
    ASSERT_OK(loader->Load(each));
    while (replay->step() < loader->step()) TrainStep(*replay);
    EXPECT_TRUE(Same(ContentsOf(*loader), ContentsOf(*replay)));
  }
}

class SaveFromSsd : public LayoutTest {};
INSTANTIATE_LAYOUTS(SaveFromSsd, (Layouts{"host_ssd", "host_rocksdb", "gpu_host_ssd"}));

TEST_P(SaveFromSsd, TrainingGoesOnMeanwhile) {
  Config config = MakeConfig(4);
  config.optimizer.kind = OptimizerKind::kAdagrad;
  std::unique_ptr<Table> table;
  std::function<void()> meanwhile;
  config.interrupted = [&] {
    if (meanwhile) std::thread(std::exchange(meanwhile, {})).join();
    return false;
  };
  table = Open(config);
  TrainStep(*table);
  const Contents at_save = ContentsOf(*table);
  meanwhile = [&] {
    for (int i = 0; i < 5; ++i) TrainStep(*table);
    EXPECT_OK(table->Erase(std::vector{at_save.rows.begin()->first}));
    EXPECT_OK(table->Flush());
  };
  ASSERT_OK(table->Save(folder() / "full"));
  EXPECT_EQ(table->step(), 6);
  EXPECT_TRUE(Same(Loaded(config, {folder() / "full"}), at_save));
  ASSERT_OK(table->Save(folder() / "delta", {.delta = true}));
  EXPECT_TRUE(Same(Loaded(config, {folder() / "full", folder() / "delta"}), ContentsOf(*table)));
}

class AdamSnapshot : public testing::Test {
 protected:
  AdamSnapshot() {
    EXPECT_OK(source_->ApplyGradients(keys_, RandomFloats(keys_.size() * 3, 1)));
    EXPECT_OK(source_->Save(dir_.path()));
  }

  const TempDir dir_;
  const std::vector<Key> keys_ = Range(0, 100);
  const std::unique_ptr<Table> source_ = Open(HostOnly(3, OptimizerKind::kAdam));
};

TEST_F(AdamSnapshot, TablesWithoutStateTakeTheWeights) {
  Config serving = HostOnly(3, OptimizerKind::kAdam);
  serving.read_only = true;
  for (const Config& config : {HostOnly(3), serving}) {
    const Warnings warnings;
    const auto table = Open(config);
    ASSERT_OK(table->Load(dir_.path()));
    EXPECT_EQ(Rows(*table, keys_), Rows(*source_, keys_));
    EXPECT_EQ(table->state_dim(), 0);
    EXPECT_EQ(warnings.text(), "");
  }
}

TEST_F(AdamSnapshot, SlotsAreMatchedByName) {
  Config config = HostOnly(3, OptimizerKind::kExternal);
  config.optimizer.slots = {std::string("v"), std::string("m")};
  std::vector<uint32_t> state = Loaded(config, {dir_.path()}).rows.at(7).state;
  std::rotate(state.begin(), state.begin() + 3, state.end());
  EXPECT_EQ(state, ContentsOf(*source_).rows.at(7).state);
}

TEST_F(AdamSnapshot, WeightsAloneStartTheStateAfresh) {
  const auto plain = Open(HostOnly(3));
  ASSERT_OK(plain->Load(dir_.path()));
  ASSERT_OK(plain->Save(dir_.path()));
  const Warnings warnings;
  ASSERT_OK(source_->Load(dir_.path()));
  EXPECT_EQ(ContentsOf(*source_).rows.at(7).state, std::vector<uint32_t>(6));
  EXPECT_TRUE(warnings.Has("no optimizer state"));

  Config adagrad = HostOnly(3, OptimizerKind::kAdagrad);
  adagrad.optimizer.initial_accumulator = 0.5;
  EXPECT_EQ(Loaded(adagrad, {dir_.path()}).rows.at(7).state,
            std::vector(3, std::bit_cast<uint32_t>(0.5F)));
}

TEST_F(AdamSnapshot, AnotherDtypeIsRoundedLikeAnUpsert) {
  Config config = HostOnly(3);
  config.dtype = DType::kBFloat16;
  const auto loaded = Open(config);
  const auto upserted = Open(config);
  const Warnings warnings;
  ASSERT_OK(loaded->Load(dir_.path()));
  ASSERT_OK(upserted->Upsert(keys_, Rows(*source_, keys_)));
  EXPECT_EQ(Rows(*loaded, keys_), Rows(*upserted, keys_));
  EXPECT_TRUE(warnings.Has("rounded to bfloat16"));
}

TEST_F(AdamSnapshot, AnotherSeedOrInitializerWarns) {
  Config config = HostOnly(3);
  const Warnings warnings;
  config.seed = 2;
  EXPECT_OK(Open(config)->Load(dir_.path()));
  EXPECT_TRUE(warnings.Has("has seed 1 and the table 2"));
  config.initializer.kind = InitializerKind::kUniform;
  EXPECT_OK(Open(config)->Load(dir_.path()));
  EXPECT_TRUE(warnings.Has("another initializer"));
}

TEST_F(AdamSnapshot, TablesThatItDoesNotFitAreLeftAlone) {
  const auto expect_refused = [&](const Config& config, Code code, const std::string& words) {
    const auto table = Open(config);
    EXPECT_TRUE(Fails(table->Load(dir_.path()), code, words));
    ASSERT_OK(Put(*table, {1000}, 1));
    EXPECT_TRUE(Fails(table->Load(dir_.path()), code, words));
    EXPECT_EQ(Value(table->Size()), 1);
    EXPECT_OK(table->Close({.commit = false}));
  };
  expect_refused(HostOnly(4), Code::kFailedPrecondition, "dim 3, and the table has dim 4");
  expect_refused(HostOnly(3, OptimizerKind::kAdagrad), Code::kFailedPrecondition, "adam");
  Config small = HostOnly(3);
  small.host = {.rows = 50};
  expect_refused(small, Code::kResourceExhausted, "100 rows");
  EXPECT_TRUE(Fails(source_->Load(dir_ / "nowhere"), Code::kNotFound, "no snapshot at"));
}

TEST_F(AdamSnapshot, ReadErrorsAreNeverASuccess) {
  const Contents expected = ContentsOf(*source_);
  int failing = 0;
  for (;; ++failing) {
    const auto table = Open(source_->config());
    ASSERT_OK(Put(*table, {1000}, 1));
    std::atomic<int> operations = 0;
    const FaultyFiles files([&](const FileEvent&) { return operations++ == failing ? EIO : 0; });
    const absl::Status status = table->Load(dir_.path());
    ASSERT_EQ(status.ok(), operations <= failing) << status;
    if (status.ok()) break;
    ASSERT_OK(table->Load(dir_.path()));
    ASSERT_TRUE(Same(ContentsOf(*table), expected));
  }
  EXPECT_GE(failing, 4);  // The manifest and the part are each opened and read.
}

TEST_F(AdamSnapshot, InterruptedSaveKeepsTheEarlierOne) {
  Config config = source_->config();
  config.interrupted = [] { return true; };
  const auto table = Open(config);
  EXPECT_TRUE(Fails(table->Load(dir_.path()), Code::kCancelled));
  EXPECT_TRUE(Fails(table->Save(dir_.path()), Code::kCancelled));
  EXPECT_TRUE(Same(Loaded(source_->config(), {dir_.path()}), ContentsOf(*source_)));
}

// A line of /proc/self/status; sizes are in KiB.
int64_t ProcessFigure(const std::string& name) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != name + ":") {
  }
  int64_t figure = -1;
  status >> figure;
  EXPECT_GT(figure, 0) << name;
  return figure;
}

TEST(SnapshotResources, StayFlatOverFiftyLoads) {
  Tiers tiers("host_ssd");
  const auto source = Open(HostOnly(64));
  ASSERT_OK(Put(*source, Range(0, 4000), 1));
  ASSERT_OK(source->Save(tiers.folder() / "snap"));
  const Warnings other_seed;
  const auto cycle = [&](int times) {
    for (int i = 0; i < times; ++i) {
      const auto table = Open(tiers.MakeConfig(64, 2000));
      ASSERT_OK(table->Load(tiers.folder() / "snap"));
      ASSERT_OK(table->Close());
    }
    malloc_trim(0);
  };
  const size_t descriptors = CountFiles("/proc/self/fd");
  cycle(5);
  const int64_t threads = ProcessFigure("Threads");
  const int64_t memory = ProcessFigure("VmRSS");
  cycle(50);
  EXPECT_TRUE(Eventually([&] { return CountFiles("/proc/self/fd") <= descriptors; }));
  // The pool may have met a busier moment, but not one in every cycle.
  EXPECT_TRUE(Eventually([&] { return ProcessFigure("Threads") <= threads + 8; }));
  EXPECT_LT(ProcessFigure("VmRSS") - memory, 24 << 10);
}

TEST(SnapshotResources, LargeTableStreamsInBoundedMemory) {
  if (!SlowTestsWanted()) GTEST_SKIP() << "writes 4 GiB; set EMBERTIER_SLOW_TESTS";
  constexpr size_t kRows = size_t{1} << 20;
  constexpr size_t kBatch = 4096;
  Tiers tiers("host_ssd");
  Config config = tiers.MakeConfig(256);
  config.host = {.capacity = uint64_t{64} << 20};
  const auto table = Open(config);
  for (size_t first = 0; first < kRows; first += kBatch) {
    ASSERT_OK(Put(*table, Range(first, kBatch), 1));
  }
  WriteText("/proc/self/clear_refs", "5");  // Resets the peak.
  const int64_t before = ProcessFigure("VmRSS");
  ASSERT_OK(table->Save(tiers.folder() / "snap"));
  ASSERT_OK(table->Load(tiers.folder() / "snap"));
  const auto exporter = Value(table->Export());
  size_t exported = 0;
  for (ExportBatch batch; Value(exporter->Next(batch));) exported += batch.keys.size();
  EXPECT_EQ(exported, kRows);
  EXPECT_LT(ProcessFigure("VmHWM") - before, 128 << 10);
}

}  // namespace
}  // namespace embertier::test
