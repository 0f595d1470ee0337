// A collection with Redis as its home, as its user sees it.
#include "embertier/collection.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "engine/config/tables.h"
#include "tests/support/layouts.h"
#include "tests/support/warnings.h"
#include "tests/tiers/redis/helpers.h"
#include "tiers/redis/servers.h"

namespace embertier::test {
namespace {

using Names = std::vector<std::string>;

// "user" and "shop" have rows of one size. A reader's "item" has that size too.
Config WithTables(Config config, const Names& names) {
  const OptimizerConfig sgd{.kind = OptimizerKind::kSgd};
  const OptimizerConfig adam{.kind = OptimizerKind::kAdam};
  const std::map<std::string, TableConfig> known = {
      {"user", {.dim = 4, .optimizer = sgd}},
      {"shop", {.dim = 8, .dtype = DType::kBFloat16, .optimizer = sgd}},
      {"item", {.dim = 4, .optimizer = adam}},
      {"late {*}", {.dim = 24, .optimizer = adam}}};
  config.seed.reset();
  config.tables.clear();
  for (const std::string& name : names) config.tables.emplace_back(known.at(name)).name = name;
  return config;
}

std::unique_ptr<Collection> OpenAll(const Config& config) {
  return Value(Collection::Open(config));
}

Table& In(Collection& group, const std::string& name) {
  return group.table(Value(group.IndexOf(name)));
}

// The same tables, each alone in memory.
class Alone {
 public:
  Table& operator[](const Config& table) {
    std::unique_ptr<Table>& opened = tables_[table.name];
    if (!opened) opened = Open(InMemory(table));
    return *opened;
  }
  void Forget(const std::string& name) { tables_.erase(name); }

  void TrainBeside(Collection& group, int steps) {
    for (int step = 0; step < steps; ++step) {
      for (const Config& table : ConfigsOfTables(group.config())) {
        TrainStep(In(group, table.name));
        TrainStep((*this)[table]);
      }
    }
  }

  testing::AssertionResult SameAs(Collection& group) {
    for (const Config& table : ConfigsOfTables(group.config())) {
      auto same = Same(ContentsOf(In(group, table.name)), ContentsOf((*this)[table]));
      if (!same) return same << " in " << table.name;
    }
    return testing::AssertionSuccess();
  }

 private:
  std::map<std::string, std::unique_ptr<Table>> tables_;
};

class RedisCollectionTest : public LayoutTest {
 protected:
  Config With(const Names& names) { return WithTables(MakeConfig(/*dim=*/4), names); }

  Config ReaderWith(const Names& names) {
    Config config = With(names);
    config.read_only = true;
    config.max_staleness = std::chrono::milliseconds(1);
    return config;
  }

  size_t RowsInServer() {
    size_t rows = 0;
    for (const std::string& hash : redis().List({"KEYS", "*:rows:*"})) {
      if (redis().Command({"TYPE", hash}) == "hash")
        rows += std::stoul(redis().Command({"HLEN", hash})) - 1;
    }
    return rows;
  }

  // Trains in a process that is then killed. The caches are small, so most rows reach Redis.
  static void TrainAndDie(const Config& config) {
    const pid_t child = fork();
    if (child == 0) {
      try {
        const auto group = OpenAll(config);
        Alone().TrainBeside(*group, 3);
        raise(SIGKILL);
      } catch (const std::exception&) {
        _exit(1);
      }
    }
    int result = 0;
    ASSERT_EQ(waitpid(child, &result, 0), child);
    ASSERT_TRUE(WIFSIGNALED(result) && WTERMSIG(result) == SIGKILL);
  }

  Alone alone_;
  const std::vector<Key> keys_ = Range(0, 200);
};
INSTANTIATE_LAYOUTS(RedisCollectionTest, Layouts({"host_redis", "gpu_host_redis"}));

TEST_P(RedisCollectionTest, TablesComeAndGoWithoutLosingTheOthers) {
  const Warnings warnings;
  auto group = OpenAll(With({"user", "shop", "item"}));
  alone_.TrainBeside(*group, 3);
  ASSERT_OK(group->Close());

  group = OpenAll(With({"late {*}", "item", "user"}));
  EXPECT_TRUE(warnings.Has("shop"));
  alone_.TrainBeside(*group, 2);
  EXPECT_TRUE(alone_.SameAs(*group));
  ASSERT_OK(group->Close());

  group = OpenAll(With({"shop", "late {*}"}));
  EXPECT_TRUE(alone_.SameAs(*group));
  ASSERT_OK(group->Drop("user"));
  ASSERT_OK(group->Drop("item"));
  EXPECT_EQ(RowsInServer(), Value(group->GetStats()).rows);
  ASSERT_OK(group->Close());

  // A name that was dropped may come back with another shape.
  Config config = With({"user", "shop", "item", "late {*}"});
  config.tables[0].dim = 12;
  alone_.Forget("user");
  alone_.Forget("item");
  group = OpenAll(config);
  alone_.TrainBeside(*group, 2);
  EXPECT_TRUE(alone_.SameAs(*group));
  EXPECT_FALSE(warnings.Has("without closing")) << warnings.text();
}

TEST_P(RedisCollectionTest, RefusesAChangedTableByNameAndAPlainConfig) {
  Config config = With({"user", "item"});
  ASSERT_OK(OpenAll(config)->Close());
  config.tables[1].dim = 12;
  for (const char* text : {"item", "dim 4", "dim 12"}) {
    EXPECT_TRUE(Fails(Collection::Open(config), Code::kFailedPrecondition, text));
  }
  EXPECT_TRUE(Fails(Table::Open(MakeConfig(4)), Code::kFailedPrecondition, "collection"));
  EXPECT_OK(Collection::Open(With({"user", "item"})));
}

TEST_P(RedisCollectionTest, AfterAKillEachTableHasItsOwnRowsAndTheirCount) {
  // The first writer never flushed, and the second added a table and never flushed that.
  TrainAndDie(With({"user", "item"}));
  TrainAndDie(With({"shop", "item"}));

  const Warnings warnings;
  const auto group = OpenAll(With({"late {*}", "item", "shop", "user"}));
  EXPECT_TRUE(warnings.Has("stopped without closing"));
  EXPECT_EQ(Value(In(*group, "late {*}").Size()), 0);
  size_t rows = 0;
  for (const char* name : {"item", "shop", "user"}) {
    const size_t own = ContentsOf(In(*group, name)).rows.size();
    EXPECT_GT(own, 50) << name;
    rows += own;
  }
  EXPECT_EQ(rows, RowsInServer());
  EXPECT_EQ(Value(group->GetStats()).rows, rows);
}

TEST_P(RedisCollectionTest, ATableThatTheConfigLacksIsRecountedAfterAKillToo) {
  TrainAndDie(With({"user", "item"}));
  ASSERT_OK(OpenAll(With({"item"}))->Close());
  EXPECT_GT(ContentsOf(OpenAll(With({"user"}))->table(0)).rows.size(), 50);
}

TEST_P(RedisCollectionTest, ADeltaSpansACloseButNotAKill) {
  const Config config = With({"user", "shop", "item"});
  auto group = OpenAll(config);
  alone_.TrainBeside(*group, 2);
  ASSERT_OK(group->Save(folder() / "full"));
  alone_.TrainBeside(*group, 1);
  ASSERT_OK(group->Close());
  group = OpenAll(config);
  ASSERT_OK(group->Save(folder() / "delta", {.delta = true}));
  ASSERT_OK(group->Close());

  TrainAndDie(config);
  group = OpenAll(config);
  EXPECT_TRUE(Fails(group->Save(folder() / "next", {.delta = true}), Code::kFailedPrecondition));
  ASSERT_OK(group->Load(folder() / "full"));
  ASSERT_OK(group->Load(folder() / "delta"));
  EXPECT_TRUE(alone_.SameAs(*group));
}

TEST_P(RedisCollectionTest, AReaderFollowsTheWriterTableByTable) {
  const auto writer = OpenAll(With({"shop", "user", "item"}));
  alone_.TrainBeside(*writer, 2);
  ASSERT_OK(writer->Flush());
  const auto reader = OpenAll(ReaderWith({"item", "late {*}", "user"}));
  const auto agree = [&] {
    return std::ranges::all_of(Names{"item", "user"}, [&](const std::string& name) {
      Table& read = In(*reader, name);
      Table& written = In(*writer, name);
      return Rows(read, keys_) == Rows(written, keys_) &&
             Value(read.Size()) == Value(written.Size());
    });
  };
  EXPECT_TRUE(agree());
  EXPECT_EQ(In(*reader, "item").state_dim(), 0);
  EXPECT_EQ(Value(In(*reader, "late {*}").Size()), 0);
  EXPECT_EQ(Rows(In(*reader, "late {*}"), keys_),
            Rows(alone_[ConfigsOfTables(With({"late {*}"}))[0]], keys_));

  TrainStep(In(*writer, "item"), 5000);
  ASSERT_OK(In(*writer, "user").Clear());
  ASSERT_OK(writer->Flush());
  EXPECT_TRUE(Eventually(agree));

  // One call, with rows of two stored sizes.
  const std::vector<Key> keys = {0, 1, 0, 1};
  std::vector<float> rows(keys.size() * 4);
  ASSERT_OK(reader->Lookup({{{0, 2}, {2, 2}}}, keys, rows));
  std::vector<float> expected = Rows(In(*writer, "item"), {0, 1});
  for (const float weight : Rows(In(*writer, "user"), {0, 1})) expected.push_back(weight);
  EXPECT_EQ(rows, expected);
}

TEST_P(RedisCollectionTest, AReaderCountsEachTableWhileTheWriterHasNotFlushed) {
  const auto writer = OpenAll(With({"user", "item"}));
  alone_.TrainBeside(*writer, 2);
  const auto reader = OpenAll(ReaderWith({"user", "item"}));
  for (const char* name : {"user", "item"}) {
    EXPECT_LE(Value(In(*reader, name).Size()), Value(In(*writer, name).Size())) << name;
  }
  ASSERT_OK(writer->Flush());
  for (const char* name : {"user", "item"}) {
    EXPECT_TRUE(Eventually(
        [&] { return Value(In(*reader, name).Size()) == Value(In(*writer, name).Size()); }));
  }
}

TEST_P(RedisCollectionTest, AReaderOfADroppedTableNeverMeetsItsSuccessor) {
  auto writer = OpenAll(With({"item", "user"}));
  alone_.TrainBeside(*writer, 1);
  ASSERT_OK(writer->Close());
  const auto reader = OpenAll(ReaderWith({"item", "user"}));
  writer = OpenAll(With({"item"}));
  ASSERT_OK(writer->Drop("user"));
  ASSERT_OK(writer->Close());
  writer = OpenAll(With({"item", "shop"}));
  alone_.TrainBeside(*writer, 1);
  ASSERT_OK(writer->Flush());

  alone_.Forget("user");
  EXPECT_EQ(Rows(In(*reader, "user"), keys_),
            Rows(alone_[ConfigsOfTables(With({"user"}))[0]], keys_));
  EXPECT_EQ(Rows(In(*reader, "item"), keys_), Rows(In(*writer, "item"), keys_));
}

TEST_P(RedisCollectionTest, TablesShareTheCapacityByTheCostOfTheirRows) {
  constexpr size_t kNarrow = 32;
  constexpr size_t kWide = 304;
  Config config = With({"user", "late {*}"});
  config.redis->rows = 100;
  const uint64_t room = 60 * redis::ServerBytesPerRow(kWide);
  const size_t narrow_rows = room / redis::ServerBytesPerRow(kNarrow);
  const auto upsert = [](Table& table, const std::vector<Key>& keys) {
    return table.Upsert(keys, RandomFloats(keys.size() * table.dim(), 1));
  };
  auto group = OpenAll(config);
  ASSERT_OK(upsert(group->table(1), Range(0, 40)));
  ASSERT_OK(upsert(group->table(0), Range(0, narrow_rows)));
  ASSERT_OK(group->Close());

  group = OpenAll(config);
  EXPECT_EQ(Value(group->GetStats()).tier("redis")->bytes,
            40 * redis::ServerBytesPerRow(kWide) + narrow_rows * redis::ServerBytesPerRow(kNarrow));
  EXPECT_TRUE(Fails(upsert(group->table(1), {-1}), Code::kResourceExhausted, "redis"));
  ASSERT_OK(group->table(0).Clear());
  EXPECT_OK(upsert(group->table(1), Range(40, 60)));
}

TEST(RedisClusterTest, ACollectionTrainsOverAFailoverAndReopens) {
  RedisCluster cluster(/*replica=*/true);
  Config config = WithTables({.name = "ctr", .dim = 4}, {"user", "shop", "item"});
  config.host.rows = 32;
  config.redis = Patient(cluster.url() + ",127.0.0.1:" + std::to_string(cluster.node(1).port()));
  Alone alone;
  auto group = OpenAll(config);
  alone.TrainBeside(*group, 2);
  ASSERT_OK(group->Flush());
  cluster.FailOver();
  alone.TrainBeside(*group, 2);
  ASSERT_OK(group->Close());

  group = OpenAll(WithTables(config, {"item", "user"}));
  ASSERT_OK(group->Drop("shop"));
  EXPECT_TRUE(alone.SameAs(*group));
}

}  // namespace
}  // namespace embertier::test
