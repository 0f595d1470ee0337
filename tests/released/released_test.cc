// Opens what release f8c7d6e stored. tests/fixtures/released/make.sh describes the files.
#include "embertier/collection.h"
#include "tests/released/history.h"
#include "tests/support/layouts.h"
#include "tests/support/process.h"
#include "tests/support/redis_server.h"
#include "tests/support/warnings.h"

namespace embertier::released {
namespace {

namespace fs = std::filesystem;
using test::Open;
using test::Value;

fs::path Fixture(const fs::path& name) {
  return test::SourcePath("tests/fixtures/released") / name;
}

std::string Expected(DType dtype, const std::string& stage) {
  const char* name = dtype == DType::kFloat32 ? "float32" : "bfloat16";
  return test::ReadText(Fixture("listings") / name / (stage + ".txt"));
}

class ReleasedHomeTest : public test::LayoutTest {
 protected:
  ReleasedHomeTest() {
    const Config tiers = MakeConfig(kDim, /*cache_rows=*/8);
    config_.gpu = tiers.gpu;
    config_.host = tiers.host;
    config_.redis = tiers.redis;
    if (has("ssd")) {
      config_.ssd = SsdConfig{.path = folder() / "home", .keep_commits = 3};
      const test::Outcome tar = test::RunProgram(
          {"tar", "-xzf", fixture_ / "home.tar.gz", "--no-same-owner", "-C", folder().path()});
      EXPECT_EQ(tar.exit_code, 0) << tar.err;
    } else {
      redis().Replay(fixture_ / "home.txt");
    }
  }

  const fs::path fixture_ = Fixture(has("rocksdb") ? "rocksdb" : has("ssd") ? "log" : "redis");
  const DType dtype_ = has("rocksdb") ? DType::kFloat32 : DType::kBFloat16;
  Config config_ = ItemsConfig(dtype_);
};
INSTANTIATE_LAYOUTS(ReleasedHomeTest, test::Layouts({"host_ssd", "host_rocksdb", "host_redis",
                                                     "gpu_host_redis_ssd"}));

TEST_P(ReleasedHomeTest, OpensWholeAndTrainsOnAsTheReleaseWould) {
  const test::Warnings warnings;
  auto table = Open(config_);
  EXPECT_EQ(Listing(*table), Expected(dtype_, "last"));
  EXPECT_EQ(Value(table->Size()), test::ContentsOf(*table).rows.size());
  UpToTrained(*table);
  ASSERT_OK(table->Close());
  EXPECT_EQ(Listing(*Open(config_)), Expected(dtype_, "trained"));
  EXPECT_EQ(warnings.text(), "");
}

TEST_P(ReleasedHomeTest, ServesAReader) {
  const std::vector<Key> keys = test::Range(-10, 20);
  config_.read_only = true;
  const std::vector<float> served = test::Rows(*Open(config_), keys);
  config_.read_only = false;
  const auto table = Open(config_);
  ASSERT_EQ(Listing(*table), Expected(dtype_, "last"));
  EXPECT_EQ(served, test::Rows(*table, keys));
}

TEST_P(ReleasedHomeTest, SavesTheDeltaThatWasPending) {
  ASSERT_OK(Open(config_)->Save(folder() / "delta", {.delta = true}));
  const auto follower = Open(ItemsConfig(dtype_));
  ASSERT_OK(follower->Load(fixture_ / "parent"));
  EXPECT_EQ(Listing(*follower), Expected(dtype_, "saved"));
  ASSERT_OK(follower->Load(folder() / "delta"));
  EXPECT_EQ(Listing(*follower), Expected(dtype_, "last"));
}

class ReleasedSsdTest : public ReleasedHomeTest {};
INSTANTIATE_LAYOUTS(ReleasedSsdTest, test::Layouts({"host_ssd", "host_rocksdb"}));

TEST_P(ReleasedSsdTest, RollsBackToEachCommit) {
  const auto table = Open(config_);
  const std::vector<CommitInfo> commits = Value(table->Commits());
  ASSERT_EQ(commits, (std::vector<CommitInfo>{{1, 3, "first"}, {2, 6, "saved"}, {3, 8, ""}}));
  for (const CommitInfo& commit : {commits[1], commits[0]}) {
    ASSERT_OK(table->Rollback(commit.id));
    EXPECT_EQ(Listing(*table), Expected(dtype_, commit.tag));
  }
  UpToSaved(*table);
  EXPECT_EQ(Listing(*table), Expected(dtype_, "saved"));
}

class ReleasedSnapshotTest : public testing::TestWithParam<std::string> {
 protected:
  const fs::path fixture_ = Fixture("snapshots") / GetParam();
  const DType dtype_ = GetParam() == "bfloat16" ? DType::kBFloat16 : DType::kFloat32;
};
INSTANTIATE_TEST_SUITE_P(, ReleasedSnapshotTest, testing::Values("float32", "bfloat16", "sharded"),
                         [](const auto& name) { return name.param; });

TEST_P(ReleasedSnapshotTest, LoadsWithItsDeltaAndTrainsOnAsTheReleaseWould) {
  const auto table = Open(ItemsConfig(dtype_));
  ASSERT_OK(table->Load(fixture_ / "full"));
  EXPECT_EQ(Listing(*table), Expected(dtype_, "saved"));
  ASSERT_OK(table->Load(fixture_ / "delta"));
  EXPECT_EQ(Listing(*table), Expected(dtype_, "last"));
  UpToTrained(*table);
  EXPECT_EQ(Listing(*table), Expected(dtype_, "trained"));
}

TEST_P(ReleasedSnapshotTest, LoadsIntoATableOfACollection) {
  test::Tiers tiers("host_ssd");
  const Config items = ItemsConfig(dtype_);
  Config config = tiers.MakeConfig(kDim, /*cache_rows=*/8);
  config.seed.reset();
  config.tables = {{.name = "users", .dim = 16},
                   {.name = items.name,
                    .dtype = dtype_,
                    .initializer = items.initializer,
                    .optimizer = items.optimizer}};
  const auto group = Value(Collection::Open(config));
  Table& table = group->table(1);

  // As the folder of a model whose tables were saved one by one.
  for (const char* part : {"full", "delta"}) {
    fs::create_directory(tiers.folder() / part);
    fs::copy(fixture_ / part, tiers.folder() / part / items.name);
    ASSERT_OK(group->Load(tiers.folder() / part));
  }
  EXPECT_EQ(Listing(table), Expected(dtype_, "last"));
  UpToTrained(table);
  EXPECT_EQ(Listing(table), Expected(dtype_, "trained"));

  ASSERT_OK(group->table(0).Upsert(test::Range(0, 1), test::RandomFloats(16, 1)));
  ASSERT_OK(table.Load(fixture_ / "full"));
  EXPECT_EQ(Listing(table), Expected(dtype_, "saved"));
  EXPECT_EQ(Value(group->table(0).Size()), 1);
  EXPECT_OK(group->Close());
}

}  // namespace
}  // namespace embertier::released
