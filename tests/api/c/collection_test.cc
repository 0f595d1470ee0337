#include "embertier/collection.h"

#include <gtest/gtest.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "embertier/c.h"
#include "tests/api/c/results.h"
#include "tests/support/checks.h"
#include "tests/support/files.h"

namespace embertier::test {
namespace {

using Floats = std::vector<float>;
using Group = std::unique_ptr<embertier_collection, decltype(&embertier_collection_release)>;

constexpr char kShop[] = R"(
name = "shop"
optimizer = {kind = "sgd", lr = 1}
host.rows = 1000
tables.user.dim = 1
tables.item.dim = 2
)";

// Two keys of "item", and one of "user".
constexpr int64_t kKeys[] = {7, -1, 7};
constexpr int64_t kTables[] = {1, 0};
constexpr int64_t kCounts[] = {2, 1};
constexpr embertier_features kFeatures{sizeof(kFeatures), kKeys, 3, kTables, 2, kCounts, 2};
constexpr float kGrads[] = {1, 2, 3, 4, 5};

Group Open(const std::string& toml) {
  embertier_collection* group = nullptr;
  const absl::Status status = Take(embertier_collection_open_toml(toml.c_str(), nullptr, &group));
  if (!status.ok()) throw std::runtime_error(status.ToString());
  return {group, embertier_collection_release};
}

embertier_table* TableAt(const Group& group, size_t index) {
  embertier_table* table = nullptr;
  EXPECT_OK(Take(embertier_collection_table(group.get(), index, nullptr, &table)));
  return table;
}

embertier_error* Train(const Group& group, const embertier_gradient_options* options = nullptr) {
  return embertier_collection_apply_gradients(group.get(), &kFeatures, kGrads, 5, options);
}

Floats Get(const Group& group) {
  Floats rows(5);
  EXPECT_OK(Take(embertier_collection_lookup(group.get(), &kFeatures, rows.data(), 5, nullptr)));
  return rows;
}

TEST(CCollectionTest, AnAddedTableHasItsOwnSettings) {
  const Group group = Open(kShop);
  embertier_table* const user = TableAt(group, 0);
  size_t index = 0;
  ASSERT_OK(Take(
      embertier_collection_add(group.get(), "ad", "dim = 30\n[optimizer]\nkind = 'adam'", &index)));
  EXPECT_EQ(index, 2);
  EXPECT_EQ(embertier_collection_table_count(group.get()), 3);
  EXPECT_EQ(embertier_state_dim(TableAt(group, 2)), 60);
  EXPECT_EQ(TableAt(group, 0), user);
  const auto add = [&](const char* name, const char* toml) {
    return Take(embertier_collection_add(group.get(), name, toml, nullptr));
  };
  EXPECT_TRUE(Fails(add("x", nullptr), Code::kInvalidArgument, "dim is required"));
  EXPECT_TRUE(Fails(add("x", "dim = 1\nhost.rows = 5"), Code::kInvalidArgument, "\"x\": config:2"));
  EXPECT_TRUE(Fails(add(nullptr, "dim = 1"), Code::kInvalidArgument, "name"));
}

TEST(CCollectionTest, EachFeatureReachesItsTableWithItsSchedule) {
  const Group group = Open(kShop);
  const double lr = 2;
  const double user_lr = 10;
  const int64_t item_step = 40;
  const embertier_table_schedule by_table[] = {
      {.struct_size = sizeof(by_table[0]), .table = 0, .lr = &user_lr},
      {.struct_size = sizeof(by_table[0]), .table = 1, .step = &item_step}};
  const embertier_gradient_options options{
      .struct_size = sizeof(options), .lr = &lr, .by_table = by_table, .by_table_count = 2};
  ASSERT_OK(Take(Train(group, &options)));
  EXPECT_EQ(Get(group), (Floats{-2, -4, -6, -8, -50}));
  EXPECT_EQ(embertier_step(TableAt(group, 0)), 1);
  EXPECT_EQ(embertier_step(TableAt(group, 1)), 40);
}

TEST(CCollectionTest, PooledFeaturesLieSideBySide) {
  const Group group = Open(kShop);
  const int64_t offsets[] = {0, 1, 2, 2, 3};
  const embertier_bags bags{sizeof(bags), kKeys, 3, offsets, 5};
  const float grads[] = {1, 2, 3, 4, 5, 6};
  ASSERT_OK(Take(embertier_collection_apply_pooled_gradients(group.get(), kTables, 2, &bags, grads,
                                                             6, nullptr)));
  EXPECT_EQ(Get(group), (Floats{-1, -2, -4, -5, -6}));
  Floats pooled(6);
  ASSERT_OK(Take(embertier_collection_lookup_pooled(group.get(), nullptr, 0, &bags, pooled.data(),
                                                    6, nullptr)));
  EXPECT_EQ(pooled, (Floats{-6, 0, 0, 0, -1, -2}));
}

TEST(CCollectionTest, DescribesItself) {
  const Group group = Open(kShop);
  ASSERT_OK(Take(Train(group)));
  EXPECT_EQ(embertier_collection_table_count(group.get()), 2);
  size_t index = 0;
  const char* name = nullptr;
  ASSERT_OK(Take(embertier_collection_index_of(group.get(), "item", &index)));
  ASSERT_OK(Take(embertier_collection_table(group.get(), index, &name, nullptr)));
  EXPECT_STREQ(name, "item");

  char* text = nullptr;
  ASSERT_OK(Take(embertier_collection_config_toml(group.get(), &text)));
  EXPECT_EQ(Value(ParseConfig(TakeText(text))).tables[1].dim, 2);
  ASSERT_OK(Take(embertier_collection_stats_json(group.get(), &text)));
  EXPECT_TRUE(absl::StrContains(TakeText(text), R"("item":{"rows":2,"step":1,)"));
  embertier_collection* const twice[] = {group.get(), group.get()};
  ASSERT_OK(Take(embertier_collection_stats_prometheus(twice, 2, &text)));
  EXPECT_TRUE(absl::StrContains(
      TakeText(text), R"(_table_rows{collection="shop",table="item",shard="0",duplicate="1"} 2)"));
  ASSERT_OK(Take(embertier_footprint_json(kShop, &text)));
  EXPECT_TRUE(absl::StrContains(TakeText(text), R"({"row_bytes":32,)"));
}

TEST(CCollectionTest, WhateverHoldsOnToATableKeepsTheCollection) {
  Group group = Open(kShop);
  ASSERT_OK(Take(Train(group)));
  embertier_pending_prefetch* pending = nullptr;
  ASSERT_OK(Take(embertier_collection_prefetch(group.get(), &kFeatures, &pending)));
  embertier_table* user = TableAt(group, 0);
  embertier_retain(user);
  group.reset();

  EXPECT_FALSE(Take(embertier_close(user, true)).ok());
  embertier_exporter* exporter = nullptr;
  ASSERT_OK(Take(embertier_export(user, nullptr, &exporter)));
  embertier_release(user);
  EXPECT_OK(Take(embertier_pending_prefetch_wait(pending)));
  embertier_pending_prefetch_free(pending);

  embertier_export_batch batch{.struct_size = sizeof(batch)};
  ASSERT_OK(Take(embertier_exporter_next(exporter, &batch)));
  EXPECT_EQ(Floats(batch.weights, batch.weights + batch.n), Floats{-5});
  embertier_exporter_free(exporter);
}

TEST(CCollectionTest, CommitsRollBackAndATableCanBeDropped) {
  const TempDir folder;
  const std::string config = std::string(kShop) + "ssd.path = 'ssd'\n";
  const auto open = [&](const std::string& toml) {
    WriteText(folder / "shop.toml", toml);
    embertier_collection* group = nullptr;
    EXPECT_OK(
        Take(embertier_collection_open_file((folder / "shop.toml").c_str(), nullptr, &group)));
    return Group(group, embertier_collection_release);
  };
  Group group = open(config + "tables.old.dim = 3");
  uint64_t id = 0;
  ASSERT_OK(Take(Train(group)));
  ASSERT_OK(Take(embertier_collection_commit(group.get(), "one", &id)));
  ASSERT_OK(Take(Train(group)));
  ASSERT_OK(Take(embertier_collection_flush(group.get())));
  ASSERT_OK(Take(embertier_collection_rollback(group.get(), id)));
  embertier_commit_list* list = nullptr;
  ASSERT_OK(Take(embertier_collection_commits(group.get(), &list)));
  EXPECT_EQ(embertier_commit_list_count(list), 1);
  embertier_commit_list_free(list);
  ASSERT_OK(Take(embertier_collection_close(group.get(), true)));

  group = open(config);
  EXPECT_EQ(Get(group), (Floats{-1, -2, -3, -4, -5}));
  EXPECT_OK(Take(embertier_collection_drop(group.get(), "old")));
  EXPECT_FALSE(Take(embertier_collection_drop(group.get(), "old")).ok());
  EXPECT_OK(Take(embertier_collection_close(group.get(), true)));
}

TEST(CCollectionTest, WeightsLoadUnderAnotherOptimizer) {
  const TempDir folder;
  const std::string snapshot = folder / "snapshot";
  const Group source = Open(std::string(kShop) + "tables.item.optimizer.kind = 'adam'");
  ASSERT_OK(Take(Train(source)));
  ASSERT_OK(Take(embertier_collection_save(source.get(), snapshot.c_str(), nullptr)));

  const Group target = Open(std::string(kShop) + "tables.item.optimizer.kind = 'adagrad'");
  const embertier_load_options weights{.struct_size = sizeof(weights), .without_state = 1};
  EXPECT_FALSE(Take(embertier_collection_load(target.get(), snapshot.c_str(), nullptr)).ok());
  ASSERT_OK(Take(embertier_collection_load(target.get(), snapshot.c_str(), &weights)));
  EXPECT_EQ(Get(target), Get(source));

  ASSERT_OK(Take(Train(target)));
  const std::string item = snapshot + "/item";
  ASSERT_OK(Take(embertier_load_with_options(TableAt(target, 1), item.c_str(), &weights)));
  Floats expected = Get(source);
  expected.back() = -10;
  EXPECT_EQ(Get(target), expected);
}

TEST(CCollectionTest, BadArgumentsAreNamedAndChangeNothing) {
  const Group group = Open(kShop);
  const auto train = [&](const int64_t* tables, const int64_t* counts, size_t counts_count) {
    const embertier_features features{sizeof(features), kKeys, 3, tables, 2, counts, counts_count};
    return embertier_collection_apply_gradients(group.get(), &features, kGrads, 5, nullptr);
  };
  const int64_t negative[] = {4, -1};
  const int64_t beyond[] = {1, 2};
  EXPECT_TRUE(Refused(train(kTables, negative, 2), "counts has -1"));
  EXPECT_TRUE(Refused(train(kTables, kCounts, 1), "counts has 1"));
  EXPECT_TRUE(Refused(train(nullptr, kCounts, 2), "tables is NULL"));
  EXPECT_TRUE(Refused(train(beyond, kCounts, 2), "table"));
  EXPECT_TRUE(Refused(embertier_collection_prefetch(group.get(), nullptr, nullptr), "features"));
  EXPECT_TRUE(Refused(embertier_collection_flush(nullptr), "collection is NULL"));
  EXPECT_TRUE(Refused(embertier_collection_table(group.get(), 2, nullptr, nullptr), "index 2"));
  const embertier_table_schedule unsized[] = {{.struct_size = sizeof(unsized[0])}, {.table = 1}};
  const embertier_gradient_options options{
      .struct_size = sizeof(options), .by_table = unsized, .by_table_count = 2};
  EXPECT_TRUE(Refused(Train(group, &options), "by_table[1]"));
  EXPECT_EQ(Get(group), Floats(5));
  EXPECT_EQ(embertier_step(TableAt(group, 1)), 0);
}

TEST(CCollectionTest, TheSchedulesOfANewerProgramWork) {
  struct Newer {
    embertier_table_schedule known;
    int64_t later;
  };
  const Group group = Open(kShop);
  const int64_t step = 9;
  Newer by_table[] = {{{sizeof(Newer), 0}}, {{sizeof(Newer), 1, nullptr, &step}}};
  const embertier_gradient_options options{
      .struct_size = sizeof(options), .by_table = &by_table[0].known, .by_table_count = 2};
  ASSERT_OK(Take(Train(group, &options)));
  EXPECT_EQ(embertier_step(TableAt(group, 1)), 9);
  by_table[1].later = 1;
  EXPECT_TRUE(Fails(Take(Train(group, &options)), Code::kUnimplemented, "by_table"));
}

}  // namespace
}  // namespace embertier::test
