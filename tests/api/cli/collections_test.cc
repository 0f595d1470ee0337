// The commands on the config or the snapshot of a collection.
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "api/cli/workload.h"
#include "embertier/collection.h"
#include "tests/api/cli/run.h"
#include "tests/support/redis_server.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Words = std::vector<std::string>;

constexpr const char* kTables = R"(
[tables.user]
dim = 2
optimizer.kind = "adagrad"
[tables."item/id"]
dim = 64
)";

json JsonOf(Words words, int exit_code = 0) {
  words.emplace_back("--json");
  const Outcome outcome = RunCommand(words);
  EXPECT_EQ(outcome.exit_code, exit_code) << outcome.err;
  return json::parse(outcome.out);
}

class CollectionCommands : public testing::Test {
 protected:
  std::string File(const std::string& name, const std::string& text) {
    WriteText(dir_ / name, text);
    return dir_ / name;
  }
  std::string Toml(const std::string& settings = "", const std::string& tables = kTables) {
    return File("c.toml", "name = 'model'\n" + settings + "\n" + tables);
  }
  static std::unique_ptr<Collection> OpenFile(const std::string& config) {
    return Value(Collection::Open(Value(LoadConfig(config))));
  }
  // Every weight of users 1, 2 and 3 is 1, and of item 1 it is 2.
  std::unique_ptr<Collection> SaveModel() {
    std::unique_ptr<Collection> model = OpenFile(Toml());
    EXPECT_OK(Put(model->table(0), {1, 2, 3}, 1));
    EXPECT_OK(Put(model->table(1), {1}, 2));
    EXPECT_OK(model->Save(snap_));
    return model;
  }
  json Plan(const std::string& trace, Words flags = {}) {
    flags.insert(flags.begin(), {"plan", Toml(), File("ids", trace)});
    return JsonOf(flags);
  }

  const TempDir dir_;
  const std::string snap_ = dir_ / "snap";
  const std::string other_ = dir_ / "other";
  const std::string item_ = snap_ + "/item%2Fid";
};

TEST_F(CollectionCommands, CheckListsTheTablesAndOneBudget) {
  const std::string config = Toml("host.rows = 1000\nssd.path = 'data'");
  EXPECT_TRUE(Gives({"check", config}, 0,
                    {"collection \"model\": 2 tables", "user 2 float32 adagrad 32",
                     "item/id 64 float32 none 272", "widest rows", "host 1,000"}));
  const json result = JsonOf({"check", config});
  EXPECT_EQ(result["tables"][0]["row_bytes"], 32);
  EXPECT_EQ(result["row_bytes"], 272);
  EXPECT_FALSE(fs::exists(dir_ / "data"));
}

TEST_F(CollectionCommands, PlanReadsAColumnForEachTable) {
  const json expected = Plan("user,item/id\n,1\n1,\n1,1\n2,\n");
  EXPECT_EQ(expected["tables"], json::parse(R"([{"name": "user", "ids": 3, "distinct": 2},
                                                {"name": "item/id", "ids": 2, "distinct": 1}])"));
  EXPECT_EQ(expected["points"].back()["misses"], 3);
  EXPECT_EQ(Plan(",1\n1,\n1,1\n2,\n"), expected);
  EXPECT_EQ(Plan("\t1\r\n1\t\r\n1\t1\r\n2\t\r\n"), expected);
  EXPECT_EQ(Plan("Item ID;at;USER\n1;x;\n;x;1\n1;x;1\n;x;2\n"), expected);
  EXPECT_EQ(Plan("7,,1\n7,1,\n7,1,1\n7,2,\n", {"--column", "2"}), expected);
  EXPECT_EQ(Plan("u,i\n,1\n1,\n1,1\n2,\n", {"--column", "1"}), expected);
  EXPECT_EQ(Plan(",0\n1,0\n1,\n2,\n")["tables"], expected["tables"]);
  for (const char* text : {"user,item/id\n,a\na,\na,a\nb c,\n", ",a\na,\na,a\nb c,\n"}) {
    EXPECT_EQ(Plan(text, {"--text-ids"})["tables"], expected["tables"]) << text;
  }
  EXPECT_EQ(
      Plan("0\t\t1f\n1\t0a\t\n0\t0a\t1f\n0\tb1\t\n", {"--text-ids", "--column", "2"})["tables"],
      expected["tables"]);
}

TEST_F(CollectionCommands, PlanReadsAColumnThatStartsEmpty) {
  std::string trace;
  for (int i = 0; i < 300; ++i) trace += "5,\n";
  EXPECT_EQ(Plan(trace + "5,6\n")["tables"][1]["ids"], 1);
}

TEST_F(CollectionCommands, PlanReadsTheColumnsOfAnArray) {
  const std::string header = "{'descr': '|i1', 'fortran_order': False, 'shape': (2, 3), }\n";
  const std::string array =
      File("a.npy", std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' +
                        header + "\7\1\2\6\1\3");
  EXPECT_EQ(JsonOf({"plan", Toml(), array, "--column", "2"}), Plan("1,2\n1,3\n"));
  EXPECT_TRUE(Gives({"plan", Toml(), array}, 2, {"3 columns", "2 tables"}));
  EXPECT_TRUE(Gives({"plan", Toml(), array, "--column", "3"}, 2, {"from 1 to 2"}));
}

TEST_F(CollectionCommands, PlanNamesTheTableWhoseColumnIsAtFault) {
  const auto plan = [&](const std::string& trace) {
    return Words{"plan", Toml(), File("a", trace)};
  };
  EXPECT_TRUE(Gives(plan("user,shop\n1,2\n"), 2, {"table \"item/id\"", "user, shop"}));
  EXPECT_TRUE(Gives(plan("1,2,3\n"), 2, {"3 columns and no header", "--column"}));
  EXPECT_TRUE(
      Gives(plan("1,2\n3,x\n"), 1, {"a:2: the id of table \"item/id\" \"x\"", "--text-ids"}));
  EXPECT_TRUE(Gives({"plan", Toml("dim = 1", "[tables.a]\n[tables.b]\n[tables.c]"),
                     File("a", "NaN,2,\n1,2,3\n1,2,\n")},
                    1, {"a:1: the id of table \"a\" \"NaN\""}));
  const std::string twins = Toml("dim = 1", "[tables.a_b]\n[tables.ab]");
  EXPECT_EQ(JsonOf({"plan", twins, File("a", "ab,a_b\n1,\n")})["tables"][1]["ids"], 1);
  EXPECT_TRUE(Gives({"plan", twins, File("a", "ab,c\n1,2\n")}, 2, {"cannot tell"}));
}

TEST_F(CollectionCommands, PlanForetellsTheMissesOfRowsOfTwoSizes) {
  constexpr size_t kBatch = 500;
  const std::string config = Toml("host.capacity = '1MiB'\nssd.path = 'data'");
  const std::unique_ptr<Collection> model = OpenFile(config);
  KeySampler sampler(50'000, 0.9, 1);
  std::vector<Key> keys(2 * kBatch);
  std::vector<Key> stored(50'000);
  for (size_t rank = 0; rank < stored.size(); ++rank) stored[rank] = KeyOfRank(rank);
  for (const size_t table : {0, 1}) ASSERT_OK(Put(model->table(table), stored, 1));
  ASSERT_OK(model->Close());

  const std::unique_ptr<Collection> cold = OpenFile(config);
  const std::vector<Feature> features = {{0, kBatch}, {1, kBatch}};
  std::vector<float> rows(kBatch * 66);
  std::string trace;
  for (int batch = 0; batch < 400; ++batch) {
    sampler.Fill(keys);
    ASSERT_OK(cold->Lookup(features, keys, rows));
    for (size_t i = 0; i < kBatch; ++i)
      absl::StrAppend(&trace, keys[i], ",", keys[kBatch + i], "\n");
  }
  const auto misses = static_cast<double>(Value(cold->GetStats()).tier("ssd")->hits);

  const json points = JsonOf({"plan", config, File("ids", trace)})["points"];
  const auto host = std::ranges::find_if(points, [](const json& p) { return !p["tiers"].empty(); });
  ASSERT_NE(host, points.end());
  EXPECT_NEAR((*host)["capacity"].get<double>(), 1 << 20, 400);
  EXPECT_NEAR((*host)["misses"].get<double>(), misses, 0.1 * misses);
  EXPECT_LT(points.back()["misses"], (*host)["misses"]);
}

TEST_F(CollectionCommands, PlanAndCheckTakeThousandsOfTables) {
  std::string tables;
  std::string header;
  std::string row;
  for (int i = 0; i < 4096; ++i) {
    absl::StrAppend(&tables, "[tables.t", i, "]\n");
    absl::StrAppend(&header, "T", 4095 - i, ",");
    absl::StrAppend(&row, i == 0 ? "" : "7", ",");
  }
  const std::string config = Toml("dim = 4", tables);
  const json result = JsonOf({"plan", config, File("ids", header + "\n" + row)});
  EXPECT_EQ(result["distinct"], 4095);
  EXPECT_EQ(result["tables"][4095]["ids"], 0);
  EXPECT_TRUE(Gives({"check", config}, 0, {"4,096 tables"}));
}

TEST_F(CollectionCommands, BenchRunsAllTablesOnEachTierAndLeavesNothing) {
  const RedisServer redis;
  const std::string config = Toml(
      "gpu = {rows = 256, device = 'emulated'}\nhost.rows = 512\nssd.path = 'data'\n"
      "redis = {timeout = '60s', rows = 1000, url = '" +
      redis.url() + "'}");
  for (const std::string workload : {"train", "upsert"}) {
    const json runs = JsonOf({"bench", config, "--workload", workload, "--keys", "5k", "--zipf",
                              "0.5", "--batch-size", "127", "--batches", "20"})["runs"];
    ASSERT_EQ(runs.size(), 5);
    for (const json& run : runs) ASSERT_FALSE(run.contains("error")) << run;
    EXPECT_EQ(runs[1]["tiers"][0]["misses"], 0);
    EXPECT_GT(runs[4]["tiers"][3]["bytes_read"], 0);
    // Only "user" trains, and the host tier has room for those of its narrow rows that change.
    EXPECT_GT(runs[4]["tiers"][workload == "train" ? 1 : 3]["bytes_written"], 0);
  }
  EXPECT_EQ(redis.Command({"DBSIZE"}), "0");
  EXPECT_EQ(CountFiles(dir_.path()), 1);

  const Words replay = {"bench", Toml(), "--ids", File("ids", "1,1\n2,\n"), "--batches", "2"};
  EXPECT_EQ(JsonOf(replay)["runs"][0]["keys"], 3);
  EXPECT_TRUE(Gives(replay, 0, {"train:", "from the trace, over 2 tables"}));
}

TEST_F(CollectionCommands, InspectAndVerifyGoThroughEveryTable) {
  SaveModel();
  EXPECT_TRUE(Gives({"inspect", snap_}, 0, {"2 tables: 4 rows", "user 3 2 x float32 adagrad"}));
  EXPECT_EQ(JsonOf({"inspect", snap_})["tables"][0]["folder"], item_);
  EXPECT_TRUE(Gives({"inspect", snap_, "--key", "1"}, 2, {item_}));
  EXPECT_TRUE(Gives({"inspect", item_, "--key", "1"}, 0, {"weights 2 2 2"}));
  EXPECT_TRUE(Gives({"verify", snap_}, 0, {"intact: 4 rows"}));

  const fs::path part = LastPart(snap_ + "/user");
  FlipLastBit(part);
  EXPECT_TRUE(Gives({"export", "--to", "csv", snap_, other_}, 1, {"table \"user\"", "checksum"}));
  EXPECT_EQ(CountFiles(other_), 0);
  WriteText(item_ + "/manifest.json", "{");
  const json damaged = JsonOf({"verify", snap_}, 1)["damaged"];
  ASSERT_EQ(damaged.size(), 2);
  EXPECT_EQ(damaged[0]["file"], "item%2Fid/manifest.json");
  EXPECT_EQ(damaged[1]["file"], ("user" / part.filename()).native());
}

TEST_F(CollectionCommands, DiffPairsTablesByName) {
  ASSERT_OK(Put(SaveModel()->table(0), {9}, 0));
  EXPECT_TRUE(Gives({"diff", snap_, snap_}, 0, {"the same: 2 tables, 4 rows"}));
  const auto changed =
      OpenFile(Toml("dim = 2", "[tables.shop]\n[tables.user]\noptimizer.kind = 'adagrad'"));
  ASSERT_OK(Put(changed->table(1), {1, 2}, 1));
  ASSERT_OK(changed->Save(other_));
  EXPECT_TRUE(
      Gives({"diff", snap_, other_}, 1,
            {"\"item/id\": only in A", "\"shop\": only in B", "\"user\": keys only in A: 1 (3)"}));
  const json result = JsonOf({"diff", snap_, other_}, 1);
  EXPECT_EQ(result["tables_only_in_b"], json::array({"shop"}));
  EXPECT_EQ(result["tables"][0]["only_in_a"]["count"], 1);
  EXPECT_TRUE(Gives({"diff", item_, snap_}, 2, {"a collection's snapshot", item_}));
}

TEST_F(CollectionCommands, LoadFillsAllTablesOrOne) {
  const std::unique_ptr<Collection> model = SaveModel();
  ASSERT_OK(Put(model->table(1), {5}, 3));
  ASSERT_OK(model->Save(other_, {.delta = true}));

  const std::string wrong = Toml("dim = 3\nssd.path = 'data'", "[tables.user]");
  EXPECT_TRUE(Gives({"load", wrong, snap_}, 1, {"table \"user\"", "dim"}));
  const std::string strangers = Toml("dim = 3\nssd.path = 'data'", "[tables.shop]");
  EXPECT_TRUE(Gives({"load", strangers, snap_}, 1, {"none of the config's tables"}));
  EXPECT_TRUE(Gives({"load", Toml("dim = 2\nssd.path = 'data'", ""), snap_}, 2, {item_}));
  const std::string config = Toml("ssd.path = 'data'");
  EXPECT_TRUE(Gives({"load", config, item_}, 2, {"--table"}));
  EXPECT_TRUE(Gives({"load", config, item_, "--table", "item"}, 2, {"no table \"item\""}));
  EXPECT_FALSE(fs::exists(dir_ / "data"));

  EXPECT_TRUE(Gives({"load", config, snap_}, 0, {"2 tables has 4 rows"}));
  EXPECT_EQ(JsonOf({"load", config, other_})["tables"][1]["rows"], 2);
  EXPECT_TRUE(Gives({"load", config, item_, "--table", "item/id"}, 0, {"table has 1 rows"}));
  const std::unique_ptr<Collection> loaded = OpenFile(config);
  EXPECT_TRUE(Same(ContentsOf(loaded->table(0)), ContentsOf(model->table(0))));
  EXPECT_EQ(Value(loaded->table(1).Size()), 1);
}

TEST_F(CollectionCommands, ExportWritesEveryTableAndImportTakesThemBack) {
  const std::unique_ptr<Collection> model = SaveModel();
  EXPECT_TRUE(Gives({"export", "--to", "csv", snap_, dir_ / "csv"}, 0, {"4 rows of 2 tables"}));
  EXPECT_TRUE(ReadText(dir_ / "csv/item%2Fid.csv").ends_with(",2,2\n"));
  EXPECT_TRUE(Gives({"export", "--to", "hkv", snap_, dir_ / "hkv"}, 0));
  EXPECT_EQ(fs::file_size(dir_ / "hkv/user/keys"), 3 * sizeof(Key));

  const std::string tfra = dir_ / "tfra";
  EXPECT_TRUE(Gives({"export", "--to", "tfra", snap_, tfra, "--table", "a"}, 2, {item_}));
  EXPECT_EQ(JsonOf({"export", "--to", "tfra", snap_, tfra})["files"].size(), 6);
  const Words import = {"import", "--from", "tfra", tfra, other_, "--all"};
  WriteText(tfra + "/z_mht_1of1-keys", "123");
  WriteText(tfra + "/z_mht_1of1-values", "");
  EXPECT_TRUE(Gives(import, 1, {"z_mht_1of1-keys has 3 bytes"}));
  EXPECT_FALSE(fs::exists(other_ + "/user/manifest.json"));
  fs::remove(tfra + "/z_mht_1of1-keys");
  fs::remove(tfra + "/z_mht_1of1-values");

  const json imported = JsonOf(import);
  EXPECT_EQ(imported["rows"], 4);
  EXPECT_EQ(imported["tables"][1]["optimizer"], "adagrad");
  EXPECT_TRUE(Gives(import, 1, {"already holds a snapshot"}));
  EXPECT_TRUE(Gives({"diff", item_, other_ + "/item_id"}, 0));
  const std::string config = Toml("ssd.path = 'data'");
  ASSERT_TRUE(Gives({"load", config, other_}, 0));
  EXPECT_TRUE(Same(ContentsOf(OpenFile(config)->table(0)), ContentsOf(model->table(0))));
}

}  // namespace
}  // namespace embertier::test
