// A collection's commits and snapshots, and a model whose tables change.
#include "engine/checkpoint/catalog.h"
#include "tests/support/collections.h"
#include "tests/support/warnings.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

Config Without(Config config, const std::string& name) {
  std::erase_if(config.tables, [&](const TableConfig& table) { return table.name == name; });
  return config;
}

Contents Of(Collection& group, const std::string& name) {
  return ContentsOf(group.table(Value(group.IndexOf(name))));
}

class CollectionSnapshotTest : public LayoutTest {
 protected:
  void SetUp() override {
    LayoutTest::SetUp();
    if (IsSkipped()) return;
    config_ = WithMixedTables(MakeConfig(1));
    group_ = OpenCollection(config_);
    alone_ = std::make_unique<Alone>(config_);
    ASSERT_TRUE(TrainBoth(*group_, *alone_, 0, 15));
  }
  void Reopen(const Config& config) {
    ASSERT_OK(group_->Close());
    group_ = OpenCollection(config);
  }

  Config config_;
  std::unique_ptr<Collection> group_;
  std::unique_ptr<Alone> alone_;
};
INSTANTIATE_LAYOUTS(CollectionSnapshotTest, AllLayouts());

TEST_P(CollectionSnapshotTest, ASnapshotAndItsDeltasResumeEveryTable) {
  ASSERT_OK(group_->Save(folder() / "full"));
  const std::vector<Contents> saved = ContentsOfAll(*alone_);
  for (int delta = 0; delta < 2; ++delta) {
    ASSERT_TRUE(TrainBoth(*group_, *alone_, 100 + 10 * delta, 3));
    const RandomBatch batch(group_->config(), delta);
    ASSERT_OK(group_->table(delta).Erase(batch.keys));
    ASSERT_OK(alone_->table(delta).Erase(batch.keys));
    ASSERT_OK(group_->Save(folder() / std::to_string(delta), {.delta = true}));
  }
  ASSERT_OK(group_->Load(folder() / "full"));
  EXPECT_TRUE(Same(ContentsOfAll(*group_), saved));
  EXPECT_TRUE(
      Fails(group_->Load(folder() / "1"), Code::kFailedPrecondition, "each delta in order"));
  ASSERT_OK(group_->Load(folder() / "0"));
  ASSERT_OK(group_->Load(folder() / "1"));
  ASSERT_TRUE(TrainBoth(*group_, *alone_, 200, 5));
  EXPECT_TRUE(Same(*group_, *alone_));
}

TEST_P(CollectionSnapshotTest, EachFolderIsTheSnapshotOfATableAndTheOtherWayRound) {
  const std::vector<std::string> folders = {"user",         "item", "shop", "hour",
                                            "query%2Fword", "city", "brand"};
  ASSERT_OK(group_->Save(folder() / "together"));
  Alone loaded(config_);
  for (size_t i = 0; i < folders.size(); ++i) {
    ASSERT_OK(loaded.table(i).Load(folder() / "together" / folders[i]));
    TrainStep(loaded.table(i));
    TrainStep(alone_->table(i));
    ASSERT_OK(loaded.table(i).Save(folder() / "apart" / folders[i]));
  }
  ASSERT_OK(group_->Load(folder() / "apart"));
  EXPECT_TRUE(Same(*group_, *alone_));

  // One table goes back, and the others stay.
  ASSERT_OK(group_->table(2).Load(folder() / "together" / "shop"));
  ASSERT_OK(alone_->table(2).Load(folder() / "together" / "shop"));
  EXPECT_TRUE(Same(*group_, *alone_));
}

TEST_P(CollectionSnapshotTest, ALoadChecksAllTablesBeforeItChangesAny) {
  ASSERT_OK(group_->Save(folder() / "old"));
  ASSERT_TRUE(TrainBoth(*group_, *alone_, 100, 5));
  ASSERT_OK(group_->Save(folder() / "new"));
  ASSERT_TRUE(TrainBoth(*group_, *alone_, 200, 5));
  EXPECT_TRUE(
      Fails(group_->Load(folder() / "old" / "user"), Code::kFailedPrecondition, "one table"));
  EXPECT_TRUE(Fails(group_->table(0).Load(folder() / "old"), Code::kNotFound, "\"brand\""));

  fs::remove_all(folder() / "new" / "brand");
  fs::copy(folder() / "old" / "brand", folder() / "new" / "brand");
  EXPECT_TRUE(Fails(group_->Load(folder() / "new"), Code::kFailedPrecondition, "different saves"));

  for (const fs::path& file : fs::directory_iterator(folder() / "old" / "brand")) {
    if (file.extension() != ".safetensors") continue;
    std::string bytes = ReadText(file);
    bytes[bytes.size() - 9] ^= 1;
    WriteText(file, bytes);
  }
  EXPECT_TRUE(Fails(group_->Load(folder() / "old"), Code::kDataLoss, "brand"));
  EXPECT_TRUE(Same(*group_, *alone_));
}

TEST_P(CollectionSnapshotTest, AnotherModelTakesTheTablesAndWeightsThatItKnows) {
  ASSERT_OK(group_->Save(folder() / "full"));
  Config changed = Without(WithMixedTables(MakeConfig(1, 32, "changed")), "shop");
  changed.tables[1].optimizer = {.kind = OptimizerKind::kAdagrad};
  changed.tables.push_back({.name = "new", .dim = 2, .optimizer = changed.tables[1].optimizer});
  const auto next = OpenCollection(changed);
  TrainStep(next->table(6));
  EXPECT_TRUE(Fails(next->Load(folder() / "full"), Code::kFailedPrecondition, "state = false"));
  const Warnings warnings;
  ASSERT_OK(next->Load(folder() / "full", {.state = false}));
  EXPECT_TRUE(warnings.Has("also has \"shop\"") && warnings.Has("lacks \"new\""))
      << warnings.text();
  EXPECT_TRUE(Same(Of(*next, "new"), {}));
  const Contents item = Of(*next, "item");
  ASSERT_EQ(item.rows.size(), Value(alone_->table(1).Size()));
  for (const auto& [key, row] : ContentsOf(alone_->table(1)).rows) {
    ASSERT_EQ(item.rows.at(key).weights, row.weights);
    ASSERT_EQ(item.rows.at(key).state, item.rows.begin()->second.state);
  }
  EXPECT_TRUE(Fails(next->table(1).Save(folder() / "delta", {.delta = true}),
                    Code::kFailedPrecondition, "without the optimizer's state"));
  ASSERT_OK(next->Close());
}

class CollectionCommitTest : public CollectionSnapshotTest {};
INSTANTIATE_LAYOUTS(CollectionCommitTest, SsdLayouts());

TEST_P(CollectionCommitTest, ARollbackTakesEveryTableBack) {
  const uint64_t commit = Value(group_->Commit());
  for (uint64_t seed = 100; seed < 110; ++seed) ASSERT_OK(Apply(*group_, {group_->config(), seed}));
  ASSERT_OK(group_->table(1).Clear());
  ASSERT_OK(group_->Commit());
  EXPECT_TRUE(Fails(group_->table(0).Commit(), Code::kFailedPrecondition, "collection"));
  EXPECT_TRUE(Fails(group_->table(0).Rollback(commit), Code::kFailedPrecondition, "collection"));
  ASSERT_OK(group_->Rollback(commit));
  ASSERT_TRUE(TrainBoth(*group_, *alone_, 100, 10));
  EXPECT_TRUE(Same(*group_, *alone_));
}

TEST_P(CollectionCommitTest, ATableThatTheConfigLacksStaysUntilItIsDropped) {
  const Contents shop = Of(*group_, "shop");
  Config other = Without(config_, "shop");
  std::ranges::reverse(other.tables);
  other.tables.push_back({.name = "new", .dim = 40, .optimizer = {{.kind = OptimizerKind::kSgd}}});
  {
    const Warnings warnings;
    Reopen(other);
    EXPECT_TRUE(warnings.Has("also stores \"shop\"") && warnings.Has("not stored \"new\""))
        << warnings.text();
  }
  TrainStep(group_->table(6));
  const Contents added = Of(*group_, "new");
  EXPECT_TRUE(Fails(group_->Drop("user"), Code::kFailedPrecondition, "is in the config"));
  EXPECT_TRUE(Fails(group_->Drop("nobody"), Code::kNotFound, "nobody"));
  Reopen(config_);
  EXPECT_TRUE(Same(*group_, *alone_));

  Reopen(other);
  const uint64_t before = Value(group_->Commit());
  ASSERT_OK(group_->Drop("shop"));
  EXPECT_TRUE(Same(Of(*group_, "new"), added));
  Reopen(config_);
  EXPECT_TRUE(Same(Of(*group_, "shop"), {}));
  ASSERT_OK(group_->Close({.commit = false}));
  group_ = OpenCollection(config_);
  ASSERT_OK(group_->Rollback(before));
  EXPECT_TRUE(Same(Of(*group_, "shop"), shop));
  EXPECT_TRUE(Same(*group_, *alone_));
}

TEST_P(CollectionCommitTest, AChangedTableIsRefusedByName) {
  ASSERT_OK(group_->Close());
  Config changed = config_;
  changed.tables[3].dim = 2;
  EXPECT_TRUE(Fails(Collection::Open(changed), Code::kFailedPrecondition, "\"hour\""));
  EXPECT_TRUE(Fails(Table::Open(MakeConfig(1)), Code::kFailedPrecondition, "collection"));
  group_ = OpenCollection(config_);
  EXPECT_TRUE(Same(*group_, *alone_));
}

TEST(CatalogTest, ComesBackWholeAndRefusesEveryShorterText) {
  const Catalog catalog{{{"a", 3, "dim=1", "w", 24, {.step = 5, .rows = 2, .notes = "notes"}},
                         {"", 0, "", "", 8, {}}},
                        4};
  const std::string bytes = WriteCatalog(catalog);
  const Catalog read = Value(ReadCatalog(bytes));
  EXPECT_EQ(WriteCatalog(read), bytes);
  EXPECT_EQ(read.tables.at(0).state.notes, "notes");
  for (size_t size = 1; size < bytes.size(); ++size)
    EXPECT_TRUE(Fails(ReadCatalog(bytes.substr(0, size)), Code::kDataLoss));
  EXPECT_TRUE(Fails(ReadCatalog('\2' + bytes.substr(1)), Code::kFailedPrecondition, "upgrade"));
}

}  // namespace
}  // namespace embertier::test
