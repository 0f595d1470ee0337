// inspect, verify, diff, load, import and export, as users run them.
#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/api/cli/run.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

class SnapshotCommands : public testing::Test {
 protected:
  void WriteTfra(const std::string& stem, const std::vector<Key>& keys,
                 const std::vector<float>& values) {
    fs::create_directories(foreign_);
    WriteArray(foreign_ + "/" + stem + "-keys", keys);
    WriteArray(foreign_ + "/" + stem + "-values", values);
  }
  std::vector<std::string> ImportTfra(std::vector<std::string> more = {}) {
    more.insert(more.begin(), {"import", "--from", "tfra", foreign_, snap_});
    return more;
  }

  const TempDir dir_;
  const std::string snap_ = dir_ / "a snapshot";
  const std::string other_ = dir_ / "other";
  const std::string foreign_ = dir_ / "foreign";
  const std::string full_ = SourcePath("tests/fixtures/snapshot_v1/full");
  const std::string delta_ = SourcePath("tests/fixtures/snapshot_v1/delta");
};

TEST_F(SnapshotCommands, InspectDescribesASnapshotOrARow) {
  EXPECT_TRUE(Gives({"inspect", full_}, 0, {"rows 6", "3 x bfloat16", "state m, v", "shards 2"}));
  EXPECT_TRUE(Gives({"inspect", delta_, "--json"}, 0, {R"("delta": true)", R"("erased": 1)"}));
  EXPECT_TRUE(Gives({"inspect", full_, "--key", "-2", "--json"}, 0,
                    {R"("weights": [-2, 0.5, -2])", R"("m": [-0.5, -0.5, -0.5])"}));
  EXPECT_TRUE(Gives({"inspect", full_, "--key", "18446744073709551615"}, 0, {"key -1", "step 7"}));
  EXPECT_TRUE(Gives({"inspect", delta_, "--key", "2"}, 0, {"erased"}));
  EXPECT_TRUE(Gives({"inspect", full_, "--key", "99"}, 1, {"key 99 is not"}));
  EXPECT_TRUE(Gives({"inspect", full_, "--key", "seven"}, 2, {"64-bit integer"}));
  EXPECT_TRUE(Gives({"inspect", other_}, 1, {"no snapshot at"}));
}

TEST_F(SnapshotCommands, VerifyNamesEveryDamagedPartAndExportLeavesNothing) {
  fs::copy(full_, snap_);
  EXPECT_TRUE(Gives({"verify", snap_}, 0, {"intact"}));
  const std::string first = ManifestOf(snap_).shares[0].parts[0].file;
  FlipLastBit(LastPart(snap_));
  EXPECT_TRUE(Gives({"export", "--to", "hkv", snap_, foreign_}, 1, {"checksum"}));
  EXPECT_EQ(CountFiles(foreign_), 0);
  fs::remove(fs::path(snap_) / first);
  EXPECT_TRUE(Gives({"verify", snap_}, 1, {first, LastPart(snap_)}));
  EXPECT_TRUE(Gives({"verify", snap_, "--json"}, 1, {R"("intact": false)"}));
}

TEST_F(SnapshotCommands, DiffIgnoresShardingAndNamesTheKeysThatDiffer) {
  Config config = HostOnly(3, OptimizerKind::kAdam);
  config.dtype = DType::kBFloat16;
  const auto table = Open(config);
  ASSERT_OK(table->Load(full_));
  ASSERT_OK(table->Save(snap_));
  EXPECT_TRUE(Gives({"diff", full_, snap_}, 0, {"the same: 6 rows"}));

  ASSERT_OK(table->Load(full_));
  ASSERT_OK(table->Load(delta_));
  const std::vector<Key> zero = {0};
  ASSERT_OK(table->Upsert(zero, Rows(*table, zero), {.state = RandomFloats(6, 1)}));
  ASSERT_OK(table->Save(snap_));
  EXPECT_TRUE(Gives({"diff", full_, snap_}, 1,
                    {"step: 7 in A, 8 in B", "only in A: 1 (2)", "only in B: 1 (4)",
                     "weights: 1 (1)", "state: 1 (0)", "another step: 2 (0, 1)"}));
  EXPECT_TRUE(Gives({"diff", full_, delta_}, 1, {"full in A"}));
  EXPECT_TRUE(Gives({"diff", full_, delta_, "--json"}, 1,
                    {R"("same": false)", R"("settings": ["delta", "step"])"}));
}

TEST_F(SnapshotCommands, LoadFillsAndUpdatesATableAcrossRuns) {
  for (const char* layout : {"host_redis", "host_ssd"}) {
    Tiers tiers(layout);
    const Config config = tiers.MakeConfig(3);
    const std::string file = dir_ / "table.toml";
    WriteText(file, FormatConfig(config));
    EXPECT_TRUE(Gives({"load", file, delta_}, 1, {"its parent is"}));
    EXPECT_TRUE(Gives({"load", file, full_, other_}, 1, {"no snapshot at"}));
    EXPECT_TRUE(Gives({"load", file, full_}, 0, {"6 rows, at step 7"}));
    EXPECT_TRUE(Gives({"load", file, delta_, delta_, "--json"}, 0, {R"("step": 8)"}));
    EXPECT_EQ(Rows(*Open(config), {4}), (std::vector<float>{4, 8, -2}));
    WriteText(file, "dim = 3");
    EXPECT_TRUE(Gives({"load", file, full_}, 1, {"no [redis] or [ssd]"}));
  }
}

TEST_F(SnapshotCommands, LoadWithAWrongConfigMakesNoTable) {
  const std::string file = dir_ / "table.toml";
  const std::pair<std::string, std::string> cases[] = {
      {"dim = 4", "has dim 3, and the table has dim 4"},
      {"dim = 3\noptimizer.kind = 'adagrad'", "needs accumulator"},
      {"dim = 3\nread_only = true", "table.toml has read_only = true"}};
  for (const auto& [text, message] : cases) {
    WriteText(file, "ssd.path = 'data'\n" + text);
    EXPECT_TRUE(Gives({"load", file, full_}, 1, {message}));
    EXPECT_FALSE(fs::exists(dir_ / "data"));
  }
}

// adam.csv has each key's weights, m and v, as TFRA itself gave them.
TEST_F(SnapshotCommands, FilesOfTheRealTfraImportExactlyAndGoBack) {
  const fs::path fixture = SourcePath("tests/fixtures/tfra");
  ASSERT_TRUE(Gives({"import", "--from", "tfra", fixture / "adam", snap_, "--step", "3"}, 0,
                    {"20 rows of 4 x float32", "without slot m, which got its initial value: 1"}));
  const auto table = Open(HostOnly(4, OptimizerKind::kAdam));
  ASSERT_OK(table->Load(snap_));
  EXPECT_EQ(table->step(), 3);
  const std::vector<std::string> lines =
      absl::StrSplit(ReadText(fixture / "adam.csv"), '\n', absl::SkipEmpty());
  ASSERT_EQ(lines.size(), 20);
  for (const std::string& line : lines) {
    const std::vector<std::string> cells = absl::StrSplit(line, ',');
    const Key key = std::stoll(cells[0]);
    std::vector<float> row(12);
    ASSERT_OK(table->Lookup({&key, 1}, std::span(row).first(4), {.state = std::span(row).last(8)}));
    for (size_t i = 0; i < row.size(); ++i) EXPECT_EQ(row[i], std::stof(cells[i + 1])) << line;
  }

  ASSERT_TRUE(Gives({"export", "--to", "tfra", snap_, foreign_, "--slot-scope", "shadow"}, 0));
  EXPECT_TRUE(fs::exists(foreign_ + "/items_shadow_v_mht_1of1_rank0_size1-values"));
  EXPECT_TRUE(Gives({"export", "--to", "tfra", snap_, foreign_}, 1, {"exists"}));
  ASSERT_TRUE(Gives({"import", "--from", "TFRA", foreign_, other_, "--step", "3"}, 0));
  EXPECT_TRUE(Gives({"diff", snap_, other_}, 0));
}

TEST_F(SnapshotCommands, ImportJoinsSlotsByKeyAndTakesTheLaterRow) {
  WriteTfra("user_mht_1of1_rank0_size2", {1, 2, 1}, {10, 20, 11});
  WriteTfra("user_mht_1of1_rank1_size2", {3}, {30});
  WriteTfra("user_accumulator_mht_1of2", {3, 9}, {0.75F, 0.25F});
  WriteTfra("user_accumulator_mht_2of2", {1}, {0.5F});
  WriteTfra("user_timestamp_mht_1of1", {1}, {0});
  WriteTfra("user_age_mht_1of1", {7}, {70});
  WriteTfra("user_age_Adagrad_accumulator_mht_1of1", {7}, {7});
  EXPECT_TRUE(Gives(ImportTfra(), 2, {"--table", ": user, user_age\n"}));
  ASSERT_TRUE(Gives(ImportTfra({"--table", "user", "--json"}), 0,
                    {R"("rows": 3)", R"("repeated": 1)", R"("keys_without_slot": 1)",
                     R"("rows_without_weights": 1)", R"("optimizer": "adagrad")"}));
  ASSERT_TRUE(Gives({"export", "--to", "csv", snap_, other_}, 0));
  EXPECT_EQ(ReadText(other_),
            "key,step,weights.0,state.accumulator.0\n1,0,11,0.5\n2,0,20,0.1\n3,0,30,0.75\n");
}

TEST_F(SnapshotCommands, ImportRefusesMissingShardsAndOddSizes) {
  WriteTfra("t_mht_1of2_rank0_size2", {1}, {1, 2});
  WriteTfra("t_mht_1of2_rank1_size2", {}, {});
  EXPECT_TRUE(Gives(ImportTfra(), 1, {"missing", "t_mht_2of2_rank0_size2-keys"}));
  WriteTfra("t_mht_2of2_rank0_size2", {2, 3}, {1, 2, 3});
  EXPECT_TRUE(Gives(ImportTfra(), 1, {"missing", "t_mht_2of2_rank1_size2-keys"}));
  WriteTfra("t_mht_2of2_rank1_size2", {}, {});
  EXPECT_TRUE(Gives(ImportTfra(), 1, {"t_mht_2of2_rank0_size2-values has 12 bytes"}));
  WriteTfra("t_mht_2of2_rank0_size2", {2, 3}, {1, 2, 3, 4});
  EXPECT_TRUE(Gives(ImportTfra({"--dim", "4"}), 1, {"rows of 4 float32"}));
  EXPECT_FALSE(fs::exists(snap_));
  EXPECT_TRUE(Gives(ImportTfra(), 0, {"3 rows of 2"}));
  WriteTfra("t_mht_1of1_rank0_size1", {1}, {1, 2});
  EXPECT_TRUE(Gives(ImportTfra(), 1, {"different numbers of shards"}));
}

TEST_F(SnapshotCommands, ImportReadsNarrowTypesInASavedModel) {
  const fs::path files = fs::path(foreign_) / "variables/TFRADynamicEmbedding";
  fs::create_directories(files);
  WriteArray<int32_t>(files / "t_mht_1of1-keys", {-7});
  WriteArray<uint16_t>(files / "t_mht_1of1-values", {0x3c00, 0xc000, 0x3800});
  EXPECT_TRUE(Gives(ImportTfra(), 1, {"--key-dtype"}));
  ASSERT_TRUE(Gives(ImportTfra({"--key-dtype", "int32", "--dtype", "float16"}), 0));
  EXPECT_TRUE(Gives({"inspect", snap_, "--key", "-7", "--json"}, 0, {"[1, -2, 0.5]"}));
}

TEST_F(SnapshotCommands, HkvRowsBeyondOneGroupGoThroughScratchFiles) {
  constexpr size_t kRows = 9000;
  const std::vector<Key> keys = Range(-2, kRows);
  const std::vector<float> values = RandomFloats(kRows * 1024, 1);
  WriteArray(dir_ / "table_keys.bin", keys);
  WriteArray(dir_ / "table_values.bin", values);
  ASSERT_TRUE(Gives({"import", "--from", "hkv", dir_ / "table_keys.bin", snap_}, 0, {"9,000"}));
  EXPECT_EQ(CountFiles(snap_), 2);
  Config config = HostOnly(1024);
  config.host = {.rows = kRows};
  const auto table = Open(config);
  ASSERT_OK(table->Load(snap_));
  EXPECT_TRUE(Rows(*table, keys) == values);

  ASSERT_TRUE(Gives({"export", "--to", "hkv", snap_, foreign_}, 0, {"reserves by default: 2"}));
  EXPECT_EQ(fs::file_size(foreign_ + "/scores"), kRows * 8);
  ASSERT_TRUE(Gives({"import", "--from", "hkv", foreign_, other_}, 0));
  EXPECT_TRUE(Gives({"diff", snap_, other_}, 0));
}

TEST_F(SnapshotCommands, ExportRefusesDeltasAndExistingFiles) {
  EXPECT_TRUE(Gives({"export", "--to", "csv", delta_, other_}, 1, {"is a delta"}));
  EXPECT_TRUE(Gives({"export", "--to", "parquet", full_, other_}, 2));
  WriteText(other_, "mine");
  EXPECT_TRUE(Gives({"export", "--to", "csv", full_, other_}, 1, {"exists"}));
  EXPECT_EQ(ReadText(other_), "mine");
  EXPECT_TRUE(Gives({"export", "--to", "csv", full_, foreign_ + "/"}, 2, {"is a file"}));
}

TEST_F(SnapshotCommands, WarningsShowBesideJsonToo) {
  const std::string adam = SourcePath("tests/fixtures/tfra/adam");
  EXPECT_TRUE(Gives({"import", "--from", "tfra", adam, snap_, "--json"}, 0, {"see --step"}));
  EXPECT_TRUE(Gives({"export", "--to", "tfra", snap_, other_, "--json"}, 0, {"--slot-scope"}));
  EXPECT_TRUE(Gives({"export", "--to", "hkv", snap_, other_, "--json"}, 0,
                    {"no optimizer state", "reserves by default: 2"}));
}

TEST_F(SnapshotCommands, ExportSparesFilesBesideItsOwn) {
  WriteText(other_ + ".tmp", "mine");
  EXPECT_TRUE(Gives({"export", "--to", "csv", full_, other_}, 0));
  EXPECT_EQ(ReadText(other_ + ".tmp"), "mine");
  EXPECT_EQ(CountFiles(dir_.path()), 2);
}

TEST_F(SnapshotCommands, NoPathMayBeAUrl) {
  const std::string config = dir_ / "table.toml";
  WriteText(config, "dim = 3\nssd.path = 'data'");
  for (const std::string url : {"s3://me:secret@bucket/a", "memory:/a"}) {
    const std::vector<std::string> commands[] = {
        {"check", url},
        {"plan", config, url},
        {"bench", config, "--ids", url},
        {"bench", config, "--scratch", url},
        {"inspect", url},
        {"verify", url},
        {"diff", full_, url},
        {"import", "--from", "tfra", SourcePath("tests/fixtures/tfra/adam"), url},
        {"import", "--from", "tfra", url, snap_},
        {"import", "--from", "hkv", config, snap_, "--values", url},
        {"export", "--to", "csv", full_, url},
        {"save", full_, url},
        {"load", config, full_, url}};
    for (std::vector<std::string> words : commands) {
      words.insert(words.begin(), {"env", "-C", dir_.path(), EMBERTIER_COMMAND});
      const Outcome outcome = RunProgram(words);
      EXPECT_EQ(outcome.exit_code, 1) << words[4];
      EXPECT_NE(outcome.err.find("is a URL"), std::string::npos) << outcome.err;
      EXPECT_EQ(outcome.err.find("secret"), std::string::npos);
    }
  }
  EXPECT_EQ(CountFiles(dir_.path()), 1);
}

TEST_F(SnapshotCommands, ImportSparesAnExistingSnapshot) {
  fs::copy(full_, snap_);
  WriteTfra("t_mht_1of1", {1}, {1, 2});
  EXPECT_TRUE(Gives(ImportTfra(), 1, {"already holds a snapshot"}));
  EXPECT_TRUE(Gives({"diff", full_, snap_}, 0));
}

}  // namespace
}  // namespace embertier::test
