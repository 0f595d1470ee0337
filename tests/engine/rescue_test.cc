// The ways out of a full disk, a damaged row and a load that stopped.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>

#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

constexpr Code kRefused = Code::kFailedPrecondition;

// Every cache is full of rows that the disk will not take, and `model_` has the same contents.
class FullDiskTest : public LayoutTest {
 protected:
  void SetUp() override {
    config_ = MakeConfig(2, 64);
    config_.optimizer.kind = OptimizerKind::kAdagrad;
    table_ = Open(config_);
    model_ = Open(InMemory(config_));
    for (int step = 0; step < 6; ++step) Both([](Table& table) { TrainStep(table); });
    ASSERT_OK(table_->Save(folder() / "before"));
    ASSERT_OK(table_->Commit());
    full_ = true;
    Both([](Table& table) { EXPECT_OK(table.Erase(Range(0, 3))); });
    Both([](Table& table) { EXPECT_OK(table.SetStep(7)); });
    for (Key first = 10; FillOnce(Range(first, 5)); first += 5) ASSERT_LT(first, 1'000'000);
  }

  bool FillOnce(const std::vector<Key>& keys) {
    const absl::Status status = table_->Upsert(keys, RandomFloats(keys.size() * 2, keys[0]));
    const auto applied =
        AppliedMask(status).value_or(std::vector<uint8_t>(keys.size(), status.ok()));
    const std::vector<float> rows = RandomFloats(keys.size() * 2, keys[0]);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (applied[i] == 0) continue;
      EXPECT_OK(model_->Upsert({&keys[i], 1}, std::span(rows).subspan(i * 2, 2)));
    }
    if (status.ok()) return true;
    EXPECT_TRUE(Fails(status, Code::kResourceExhausted, "No space"));
    return false;
  }

  void Both(const std::function<void(Table&)>& call) {
    call(*table_);
    call(*model_);
  }

  void ExpectTheSameNowAndOnceThereIsSpace() {
    EXPECT_TRUE(Same(ContentsOf(*table_), ContentsOf(*model_)));
    full_ = false;
    ASSERT_OK(table_->Close());
    table_ = Open(config_);
    EXPECT_TRUE(Same(ContentsOf(*table_), ContentsOf(*model_)));
  }

  std::atomic<bool> full_ = false;
  const FaultyFiles disk_{[this](const FileEvent& event) {
    const bool ours = event.path.find("/ssd-") != std::string_view::npos;
    return full_ && ours && event.op == FileOp::kWrite ? ENOSPC : 0;
  }};
  Config config_;
  std::unique_ptr<Table> table_;
  std::unique_ptr<Table> model_;
};
INSTANTIATE_LAYOUTS(FullDiskTest, (Layouts{"host_ssd", "gpu_host_ssd", "host_redis_ssd"}));

TEST_P(FullDiskTest, ASaveElsewhereHasEveryRowAndStartsAChain) {
  EXPECT_TRUE(Fails(table_->Save(folder() / "delta", {.delta = true}), Code::kResourceExhausted,
                    "save a full snapshot"));
  ASSERT_OK(table_->Save(folder() / "full"));
  EXPECT_TRUE(Same(Loaded(config_, {folder() / "full"}), ContentsOf(*model_)));
  Both([](Table& table) { EXPECT_OK(table.Erase(Range(12, 4))); });
  ExpectTheSameNowAndOnceThereIsSpace();
  ASSERT_OK(table_->Save(folder() / "delta", {.delta = true}));
  EXPECT_TRUE(Same(Loaded(config_, {folder() / "full", folder() / "delta"}), ContentsOf(*model_)));
}

TEST_P(FullDiskTest, KeysCanBeErasedWhereverTheyAre) {
  std::vector<Key> keys = Range(0, 400);
  std::erase_if(keys, [](Key key) { return key % 3 == 0; });
  keys.push_back(keys[20]);
  Both([&](Table& table) { EXPECT_OK(table.Erase(keys)); });
  ExpectTheSameNowAndOnceThereIsSpace();
}

TEST_P(FullDiskTest, OldRowsExpire) {
  for (const int64_t step : {4, 8}) {
    const uint64_t expected = Value(model_->EraseOlderThan(step));
    EXPECT_GT(expected, 0U);
    EXPECT_EQ(Value(table_->EraseOlderThan(step)), expected);
    EXPECT_TRUE(Same(ContentsOf(*table_), ContentsOf(*model_)));
  }
  ExpectTheSameNowAndOnceThereIsSpace();
}

TEST_P(FullDiskTest, TheTableCanBeCleared) {
  Both([](Table& table) { EXPECT_OK(table.Clear()); });
  ExpectTheSameNowAndOnceThereIsSpace();
}

class DamagedRowTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(DamagedRowTest,
                    (Layouts{"host_ssd", "host_rocksdb", "gpu_host_ssd", "host_redis_ssd"}));

TEST_P(DamagedRowTest, CanBeErasedOrOverwrittenAndThenTheTableIsWhole) {
  for (const bool erase : {true, false}) {
    const Config config = MakeConfig(1, 32, erase ? "erased" : "overwritten");
    const auto model = Open(InMemory(config));
    auto table = Open(config);
    const std::vector<Key> keys = Range(0, 1000);
    std::vector<float> rows = RandomFloats(keys.size(), 1);
    rows[500] = std::bit_cast<float>(std::array{'r', 'o', 'w', '!'});
    for (Table* each : {table.get(), model.get()}) ASSERT_OK(each->Upsert(keys, rows));
    ASSERT_OK(table->Close());
    for (const auto& file :
         std::filesystem::recursive_directory_iterator(config.ssd.value_or(SsdConfig{}).path)) {
      std::string bytes = file.is_regular_file() ? ReadText(file) : "";
      const size_t at = bytes.find("row!");
      if (at == std::string::npos) continue;
      bytes[at] ^= 1;
      WriteText(file, bytes);
    }

    table = Open(config);
    EXPECT_TRUE(Fails(table->Save(folder() / "saved"), Code::kDataLoss, "embertier"));
    std::vector<Key> damaged = {2000};  // With a key that is not.
    for (const Key key : keys) {
      if (!table->Lookup({&key, 1}, std::span(rows).first(1)).ok()) damaged.push_back(key);
    }
    ASSERT_EQ(std::ranges::count(damaged, 500), 1);
    const Warnings warnings;
    for (Table* each : {table.get(), model.get()}) {
      ASSERT_OK(erase ? each->Erase(damaged) : Put(*each, damaged, 3));
    }
    EXPECT_TRUE(warnings.Has("damaged rows"));
    ASSERT_OK(table->Save(folder() / "saved"));
    EXPECT_TRUE(Same(Loaded(config, {folder() / "saved"}), ContentsOf(*model)));
    ASSERT_OK(table->Close());
    EXPECT_TRUE(Same(ContentsOf(*Open(config)), ContentsOf(*model)));
  }
}

// A load of `snapshot_`, stopped once it has begun to change rows.
class StoppedLoadTest : public LayoutTest {
 protected:
  void SetUp() override {
    config_ = MakeConfig(1);
    const auto source = Open(InMemory(config_));
    ASSERT_OK(source->Upsert(Range(0, 100), RandomFloats(100, 1)));
    ASSERT_OK(source->Save(snapshot_));
    whole_ = ContentsOf(*source);

    config_.interrupted = [this] { return --checks_left_ == 0; };
    table_ = Open(config_);
    ASSERT_OK(table_->Upsert(Range(-5, 3), RandomFloats(3, 2)));
    before_ = ContentsOf(*table_);
    if (has("ssd")) {
      ASSERT_OK(table_->Commit());
    }
    for (int checks = 1; table_->Size().ok(); ++checks) {
      checks_left_ = checks;
      ASSERT_TRUE(Fails(table_->Load(snapshot_), Code::kCancelled));
    }
  }

  const std::filesystem::path snapshot_ = folder() / "snapshot";
  Config config_;
  int checks_left_ = 0;
  std::unique_ptr<Table> table_;
  Contents before_;
  Contents whole_;
};
INSTANTIATE_LAYOUTS(StoppedLoadTest,
                    (Layouts{"host", "host_ssd", "host_rocksdb", "host_redis", "gpu_host_ssd"}));

TEST_P(StoppedLoadTest, IsNeitherServedNorStoredUntilItIsRepeated) {
  std::vector<float> row(1);
  const auto refused = [](const auto& result) {
    return Fails(result, kRefused, "stopped part-way");
  };
  EXPECT_TRUE(refused(table_->Lookup(Range(1, 1), row)));
  EXPECT_TRUE(refused(table_->Upsert(Range(1, 1), row)));
  EXPECT_TRUE(refused(table_->Export()));
  EXPECT_TRUE(refused(table_->EraseOlderThan(1)));
  EXPECT_TRUE(refused(table_->Save(folder() / "fragment")));
  if (has("ssd")) {
    EXPECT_TRUE(refused(table_->Commit()));
  }
  EXPECT_OK(table_->GetStats());
  ASSERT_OK(table_->Load(snapshot_));
  EXPECT_TRUE(Same(ContentsOf(*table_), whole_));
  EXPECT_OK(table_->Close());
}

TEST_P(StoppedLoadTest, EndsWithAClearOrARollback) {
  if (has("ssd")) {
    ASSERT_OK(table_->Rollback(Value(table_->Commits()).back().id));
    EXPECT_TRUE(Same(ContentsOf(*table_), before_));
  } else {
    ASSERT_OK(table_->Clear());
    EXPECT_EQ(Value(table_->Size()), 0U);
  }
  EXPECT_OK(table_->Save(folder() / "again"));
  EXPECT_OK(table_->Close());
}

TEST_P(StoppedLoadTest, DoesNotPassForWholeAfterAReopen) {
  const Warnings warnings;
  ASSERT_OK(table_->Close());
  table_ = Open(config_);
  if (has("ssd")) {
    EXPECT_TRUE(warnings.Has("will reopen at its last commit"));
    EXPECT_TRUE(Same(ContentsOf(*table_), before_));
  } else if (has("redis")) {
    EXPECT_TRUE(Fails(table_->Size(), kRefused, "stopped part-way"));
  } else {
    EXPECT_EQ(Value(table_->Size()), 0U);
  }
}

}  // namespace
}  // namespace embertier::test
