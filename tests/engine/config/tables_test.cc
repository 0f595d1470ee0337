#include "engine/config/tables.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "engine/config/schema.h"
#include "tests/support/checks.h"
#include "tests/support/files.h"

namespace embertier::test {
namespace {

using Names = std::vector<std::string>;

std::string Sample() { return ReadText(SourcePath("tests/fuzz/seeds/config/collection.toml")); }

Names NamesOf(const Config& config) {
  Names names;
  for (const TableConfig& table : config.tables) names.push_back(table.name);
  return names;
}

Config WithNames(const Names& names) {
  Config config{.dim = 1};
  for (const std::string& name : names) config.tables.push_back({.name = name});
  return config;
}

TEST(ConfigTablesTest, ATableHasOnlyWhatItSets) {
  const Config config = Value(ParseConfig(Sample()));
  ASSERT_EQ(NamesOf(config), (Names{"user", "item", "a.b/c"}));
  const TableConfig& user = config.tables[0];
  EXPECT_FALSE(user.dim != 0 || user.dtype || user.seed || user.initializer || user.optimizer);
  const TableConfig& item = config.tables[1];
  EXPECT_EQ(item.dim, 16);
  EXPECT_EQ(item.dtype, DType::kFloat16);
  EXPECT_EQ(item.seed, 3);
  EXPECT_EQ(item.optimizer, (OptimizerConfig{.kind = OptimizerKind::kAdam, .lr = 0.25}));
  EXPECT_EQ(config.tables[2].initializer, InitializerConfig{.kind = InitializerKind::kUniform});
  EXPECT_EQ(config.tables[2].optimizer,
            (OptimizerConfig{.kind = OptimizerKind::kExternal, .slots = {"m"}}));
}

TEST(ConfigTablesTest, ASectionReplacesTheDefaultWhole) {
  const Config parsed = Value(ParseConfig(
      "dim = 2\noptimizer = {kind = 'sgd', lr = 3}\n"
      "tables = {same = {}, other = {optimizer.kind = 'sgd'}, none = {optimizer = {}}}"));
  const std::vector<Config> tables = ConfigsOfTables(Value(ParseConfig(FormatConfig(parsed))));
  EXPECT_EQ(tables[0].optimizer.lr, 3);
  EXPECT_EQ(tables[1].optimizer.lr, 0.001);
  EXPECT_EQ(tables[2].optimizer.kind, OptimizerKind::kNone);
}

TEST(ConfigTablesTest, TheTextsOrderIsKeptInEveryStyle) {
  for (const std::string text :
       {"[tables.z]\n[host]\n[tables.a]\n[tables.m]", "tables = {z = {}, a = {}, m = {}}",
        "[Tables]\nz.dim = 2\na = {}\nm.seed = 1\nz.seed = 1",
        "tables.z.dim = 2\ntables.a = {}\ntables.m = {}",
        "[tables.z.optimizer]\n[tables.a]\n[tables.m]\n[tables.z]"}) {
    EXPECT_EQ(NamesOf(Value(ParseConfig("dim = 1\n" + text))), (Names{"z", "a", "m"})) << text;
  }
}

TEST(ConfigTablesTest, NamesAreTheUsersText) {
  const Names names = {"user-id",
                       "user_id",
                       "User_id",
                       "userid",
                       "dim",
                       "optimizer",
                       "tables",
                       "a.b",
                       "..",
                       " ",
                       "\"q\" \\'",
                       "${HOME}",
                       "$${x",
                       "two\nlines\t",
                       "0",
                       "]",
                       "\xc3\xa9\xf0\x9f\x98\x80",
                       std::string(255, 'n'),
                       std::string(85, '/'),
                       std::string(253, '.')};
  EXPECT_EQ(NamesOf(Value(ParseConfig(FormatConfig(Completed(WithNames(names)))))), names);
}

TEST(ConfigTablesTest, DimIsNeededOnceForEachTable) {
  const Config config = Value(ParseConfig("[tables.a]\ndim = 2\n[tables.b]\ndim = 3"));
  EXPECT_EQ(Value(ParseConfig(FormatConfig(config))).tables[1].dim, 3);
  EXPECT_TRUE(Fails(ParseConfig("[tables.a]\ndim = 2\n[tables.b]"), Code::kInvalidArgument,
                    ":3: table \"b\": dim is required"));
}

TEST(ConfigTablesTest, MistakesAreRefusedWithLineTableAndFix) {
  const std::pair<std::string, std::string> cases[] = {
      {"[tables]", ":2: [tables] names no table"},
      {"tables = ['a']", ":2: [tables] names no table; write a [tables.NAME]"},
      {"[[tables]]\nname = 'a'", "write a [tables.NAME]"},
      {"[table.a]", "did you mean \"tables\"?"},
      {"[tables]\na = 8", ":3: table \"a\": it must be a section"},
      {"[tables.'']", ":2: table \"\": its name must not be empty"},
      {"[tables.a]\n[tables.a]", ":3: not valid TOML"},
      {"[tables.\"a\\u0000\"]", "its name must not hold a zero byte"},
      {"[tables." + std::string(256, 'n') + "]", "longer than the 255 bytes"},
      {"[tables.'" + std::string(84, '%') + "/n']", "take 3 each"},
      {"[tables.'." + std::string(253, 'n') + "']", "take 3 each"},
      {"seed = 1\n[tables.a]", ":2: seed would give all tables the same rows; move it into"},
      {"[tables.a]\n[tables.a.host]", ":3: table \"a\": [host] belongs to the whole collection"},
      {"[tables.a]\nssd.path = 'x'", ":3: table \"a\": [ssd] belongs to the whole collection"},
      {"[tables.a]\ncapacity = '1g'", "it belongs to the whole collection, in [gpu] or [host]"},
      {"[tables.a]\nread_only = true", "it belongs to the whole collection, at the top"},
      {"[tables.a]\nname = 'b'", "a table's name is the NAME"},
      {"[tables.a]\nlr = 1", "it belongs in [tables.NAME.optimizer]"},
      {"[tables.a]\noptimizer = 'adam'", "it is a section: write [tables.NAME.optimizer]"},
      {"[tables.a.optimizer]\ndim = 1", "it belongs right under [tables.NAME]"},
      {"[tables.a]\ndims = 1", ":3: table \"a\": unknown key \"dims\"; did you mean \"dim\"?"},
      {"[tables.user.id]", "name with a dot goes in quotes"},
      {"[tables.a]\ndim = 0", ":3: table \"a\": dim = 0 must be a whole number from 1"},
      {"[tables.a]\ndim = 1\nDim = 2", ":4: table \"a\": dim is already on line 3"},
      {"optimizer.kind = 'sgd'\n[tables.a]\noptimizer.lr = 1",
       ":4: table \"a\": [optimizer] lr does not apply to kind = \"none\""},
      {"[tables.a]\n[tables.b.optimizer]\nkind = 'sgd'\nlr = -1",
       ":5: table \"b\": [optimizer] lr = -1.0 must not be negative"},
      {"[tables.a.initializer]\nkind = 'uniform'\nhigh = -1", ":2: table \"a\": [initializer] low"},
      {"redis.url = 'redis://127.0.0.1'\n[tables.a]", "needs the collection's name"},
      {"host.when_full = 'drop'\n[tables.a]\n[tables.b]\ndim = 8",
       ":2: [host] when_full = \"drop\" needs rows of one size, but table \"a\" has 32 bytes and "
       "table \"b\" has 48"}};
  for (const auto& [text, message] : cases) {
    EXPECT_TRUE(Fails(ParseConfig("dim = 4\n" + text), Code::kInvalidArgument, message)) << text;
  }
}

TEST(ConfigTablesTest, RowsOfOneSizeMayBeDroppedWhateverTheirLayout) {
  EXPECT_OK(ParseConfig(
      "host.when_full = 'drop'\ntables = {a = {dim = 4}, b = {dim = 8, dtype = 'float16'}}"));
}

TEST(ConfigTablesTest, AStructGetsTheChecksOfAFile) {
  const std::pair<TableConfig, std::string> cases[] = {
      {{.name = "a"}, "table \"a\": two tables have this name"},
      {{.name = "\xff"}, "its name must be UTF-8"},
      {{.name = "b", .dim = SIZE_MAX}, "from 1 to 65536"},
      {{.name = "b", .dtype = static_cast<DType>(9)}, "table \"b\": dtype = 9 is unknown"},
      {{.name = "b", .optimizer = {{.kind = OptimizerKind::kAdam, .momentum = 0.9}}},
       "table \"b\": [optimizer] momentum = 0.9 does not apply"}};
  for (const auto& [table, message] : cases) {
    EXPECT_TRUE(Fails(ValidateConfig({.dim = 1, .tables = {{.name = "a"}, table}}),
                      Code::kInvalidArgument, message));
  }
}

TEST(ConfigTablesTest, TheMostTablesRoundTripWithEverySetting) {
  Names names;
  for (size_t i = kMostTables; i > 0; --i) names.push_back(absl::StrCat("model.feature.", i));
  Config config = WithNames(names);
  config.initializer.kind = InitializerKind::kNormal;
  config.optimizer.kind = OptimizerKind::kAdamW;
  const TempDir folder;
  WriteText(folder / "all.toml", FormatConfig(Completed(config)));
  EXPECT_EQ(NamesOf(Value(LoadConfig(folder / "all.toml"))), names);

  config.tables.push_back({.name = "last"});
  EXPECT_TRUE(Fails(ParseConfig(FormatConfig(config)), Code::kInvalidArgument,
                    "table \"last\": a collection has at most 8192 tables"));
}

TEST(ConfigTablesTest, TheLongestTableLeavesRoomForTheMostTables) {
  OptimizerConfig optimizer{.kind = OptimizerKind::kExternal};
  for (char letter = 'a'; letter < 'a' + 16; ++letter) {
    optimizer.slots.emplace_back(128, letter);
    optimizer.slot_values.push_back(-1e-300 / 3);
  }
  Config config = WithNames({std::string(255, '"')});
  const size_t shared_bytes = FormatConfig({.dim = 1, .optimizer = optimizer}).size();
  config.optimizer = optimizer;
  config.initializer = {.kind = InitializerKind::kUniform, .low = -1e-300 / 3, .high = 1e-300 / 3};
  EXPECT_OK(ValidateConfig(config));
  EXPECT_LT((FormatConfig(Completed(config)).size() - shared_bytes) * kMostTables,
            settings::kMaxConfigBytes);
}

TEST(ConfigTablesTest, WhateverAMutatedFileParsesToRoundTrips) {
  const std::string original = Sample();
  const std::string letters = "[]{}=.,\"'\\#$%/-_ \n019ax";
  std::mt19937 random(2);
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = original;
    for (int i = 0; i <= round % 3; ++i) {
      text.replace(random() % text.size(), random() % 3, 1, letters[random() % letters.size()]);
    }
    const absl::StatusOr<Config> config = ParseConfig(text);
    if (!config.ok()) continue;
    ++accepted;
    ASSERT_EQ(FormatConfig(Value(ParseConfig(FormatConfig(*config)))), FormatConfig(*config));
  }
  EXPECT_GT(accepted, 50);
}

}  // namespace
}  // namespace embertier::test
