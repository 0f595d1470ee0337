// What goes on beside a commit, and what the stats say of commits, saves and gradients.
#include <atomic>
#include <cmath>
#include <thread>

#include "absl/strings/match.h"
#include "tests/support/faulty_files.h"
#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

using Floats = std::vector<float>;

class CommitOrderingTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(CommitOrderingTest, (Layouts{"host_ssd", "host_rocksdb", "gpu_host_ssd"}));

TEST_P(CommitOrderingTest, ACommitNeitherWaitsForASaveNorLosesItsChanges) {
  Config config = MakeConfig(1);
  std::function<void()> meanwhile;
  config.interrupted = [&] {
    if (meanwhile) std::thread(std::exchange(meanwhile, {})).join();
    return false;
  };
  auto table = Open(config);
  ASSERT_OK(table->Upsert(Range(0, 100), Floats(100, 1)));
  ASSERT_OK(table->Save(folder() / "first"));
  ASSERT_OK(table->Erase(Range(0, 2)));
  meanwhile = [&] {
    EXPECT_OK(table->Erase(Range(2, 2)));
    EXPECT_OK(table->Upsert(Range(1, 1), Floats{5}));
    EXPECT_OK(table->Commit("beside"));
    EXPECT_EQ(Value(table->Commits()).back().tag, "beside");
  };
  ASSERT_OK(table->Save(folder() / "second"));
  const Contents expected = ContentsOf(*table);

  // That commit knows only the first save, and a close adds one that knows the second.
  for (const char* parent : {"second", "first"}) {
    ASSERT_OK(table->Close());
    table = Open(config);
    if (parent == std::string("first")) {
      ASSERT_OK(table->Rollback(1));
    }
    ASSERT_OK(table->Save(folder() / "delta" / parent, {.delta = true}));
    const auto replica = Open(InMemory(config));
    ASSERT_OK(replica->Load(folder() / parent));
    ASSERT_OK(replica->Load(folder() / "delta" / parent));
    EXPECT_TRUE(Same(ContentsOf(*replica), expected));
    ASSERT_OK(table->Rollback(Value(table->Commits()).back().id));
  }
}

TEST(CommitPauseOrderingTest, WritersGoOnWhileACommitWritesAndSyncsTheDirtyRows) {
  for (const FileOp slow : {FileOp::kWrite, FileOp::kSync}) {
    Tiers tiers("host_ssd");
    const Config config = tiers.MakeConfig(1, 1000);
    auto table = Open(config);
    ASSERT_OK(table->Upsert(Range(0, 100), Floats(100, 1)));
    {
      std::atomic<bool> armed = true;
      const FaultyFiles disk([&](const FileEvent& event) {
        if (event.op != slow || !event.path.ends_with("/data") || !armed.exchange(false)) return 0;
        std::thread([&] { EXPECT_OK(table->Upsert(Range(7, 1), Floats{2})); }).join();
        return 0;
      });
      ASSERT_OK(table->Commit());
    }
    ASSERT_OK(table->Close({.commit = false}));
    EXPECT_EQ(Rows(*Open(config), {6, 7}), (Floats{1, 2}));
  }
}

class CheckpointStatsTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(CheckpointStatsTest, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(CheckpointStatsTest, GiveTheStepAndAgeOfWhatSucceeded) {
  const Config config = MakeConfig(1);
  auto table = Open(config);
  Stats stats = Value(table->GetStats());
  EXPECT_FALSE(stats.last_commit || stats.last_save);
  EXPECT_TRUE(absl::StrContains(ToJson(stats), R"("last_commit":null,"last_save":null)"));
  EXPECT_FALSE(absl::StrContains(ToPrometheus({&stats, 1}), "\nembertier_last_"));

  ASSERT_OK(table->SetStep(3));
  ASSERT_OK(table->Save(folder() / "saved"));
  ASSERT_OK(table->SetStep(5));
  ASSERT_OK(table->Commit());
  ASSERT_OK(table->SetStep(9));
  WriteText(folder() / "file", "");
  ASSERT_FALSE(table->Save(folder() / "file" / "saved").ok());
  stats = Value(table->GetStats());
  const CheckpointStats commit = stats.last_commit.value_or(CheckpointStats{});
  EXPECT_EQ(commit.step, 5);
  EXPECT_GT(stats.last_save.value_or(CheckpointStats{}).age_seconds, 0);
  const std::string text = ToPrometheus({&stats, 1});
  EXPECT_TRUE(
      absl::StrContains(text, "\nembertier_last_save_step{table=\"test\",shard=\"0\"} 3\n"));
  EXPECT_TRUE(absl::StrContains(text, "\nembertier_last_commit_age_seconds{"));

  ASSERT_OK(table->Close({.commit = false}));
  const CheckpointStats reopened =
      Value(Open(config)->GetStats()).last_commit.value_or(CheckpointStats{});
  EXPECT_EQ(reopened.step, 5);
  EXPECT_GE(reopened.age_seconds, commit.age_seconds);
}

TEST(PrometheusTest, TablesOfOneNameGiveDistinctSeries) {
  const std::vector<Stats> tables = {{.rows = 1}, {.rows = 2}, {.shard = 1, .rows = 3}};
  EXPECT_TRUE(absl::StrContains(ToPrometheus(tables),
                                "\nembertier_rows{table=\"\",shard=\"0\"} 1\n"
                                "embertier_rows{table=\"\",shard=\"0\",duplicate=\"1\"} 2\n"
                                "embertier_rows{table=\"\",shard=\"1\"} 3\n"));
}

class NonFiniteIdentityTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(NonFiniteIdentityTest, (Layouts{"host", "host_ssd", "gpu_host", "cuda_host"}));

TEST_P(NonFiniteIdentityTest, EachRowWithABadGradientCountsOnceACall) {
  for (const size_t dim : {1, 20, 64}) {
    Config config = MakeConfig(dim, 32, std::to_string(dim));
    config.optimizer.kind = OptimizerKind::kAdagrad;
    const auto table = Open(config);
    const auto counted = [&] { return Value(table->GetStats()).nonfinite_gradients; };
    std::vector<Key> keys = Range(0, 100);
    keys.insert(keys.end(), {5, 6});
    Floats grads(keys.size() * dim, 1e38F);
    ASSERT_OK(table->ApplyGradients(keys, grads));
    EXPECT_EQ(counted(), 0U);

    std::fill_n(&grads[5 * dim], dim, NAN);
    grads[100 * dim] = INFINITY;
    grads[100 * dim - 1] = -INFINITY;
    grads[6 * dim] = 3e38F;  // With its duplicate, the sum overflows.
    ASSERT_OK(table->ApplyGradients(keys, grads));
    EXPECT_EQ(counted(), 3U);
    for (int hits = 0; hits < 2; ++hits)
      ASSERT_OK(table->ApplyGradients(Range(5, 1), Floats(dim, NAN)));
    EXPECT_EQ(counted(), 5U);
    EXPECT_OK(table->Close());
  }
}

}  // namespace
}  // namespace embertier::test
