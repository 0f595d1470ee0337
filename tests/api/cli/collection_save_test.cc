// save and verify, on the directories and snapshots of a collection.
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "embertier/collection.h"
#include "tests/api/cli/advice.h"
#include "tests/support/snapshots.h"
#include "tiers/ssd/directory.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Model = std::map<std::string, Contents>;

constexpr Key kMarkedKey = 0x1122334455667788;
constexpr float kMarkedWeight = 12345.678F;

void AddContents(Collection& group, Model& model) {
  for (size_t i = 0; i < group.table_count(); ++i) {
    Contents own = ContentsOf(group.table(i));
    Contents& all = model[group.config().tables[i].name];
    all.rows.merge(own.rows);
    all.step = own.step;
  }
}

testing::AssertionResult SameModel(const Model& actual, const Model& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "other tables";
  for (const auto& [name, contents] : expected) {
    if (auto same = Same(actual.at(name), contents); !same) return same << " in " << name;
  }
  return testing::AssertionSuccess();
}

json JsonOf(std::vector<std::string> words, int exit_code = 0) {
  words.emplace_back("--json");
  const Outcome outcome = RunCommand(words);
  EXPECT_EQ(outcome.exit_code, exit_code) << outcome.out << outcome.err;
  return json::parse(outcome.out);
}

class CollectionSave : public LayoutTest {
 protected:
  // "user" and "shop" have rows of one size, and so share the log's segments.
  CollectionSave() : config_(MakeConfig(/*dim=*/4)) {
    config_.seed.reset();
    config_.optimizer.kind = OptimizerKind::kAdagrad;
    config_.tables = {{.name = "user"},
                      {.name = "item/id",
                       .dim = 21,
                       .dtype = DType::kBFloat16,
                       .optimizer = OptimizerConfig{.kind = OptimizerKind::kAdam}},
                      {.name = "shop"}};
  }

  Config Sharded(int rank, int count) const {
    Config config = config_;
    config.shard = {rank, count};
    if (config.ssd) config.ssd->path += std::to_string(count);
    return config;
  }

  void Start(int count) {
    workers_.clear();
    for (int rank = 0; rank < count; ++rank) {
      workers_.push_back(Value(Collection::Open(Sharded(rank, count))));
    }
    WriteText(file_, FormatConfig(Sharded(0, count)));
  }

  void Crash() {
    for (const auto& worker : workers_) EXPECT_OK(worker->Close({.commit = false}));
  }

  // The first table takes one step, the second two, and the third three.
  static void Train(Collection& group) {
    const ShardConfig shard = group.config().shard;
    for (size_t i = 0; i < group.table_count(); ++i) {
      Table& table = group.table(i);
      for (size_t turn = 0; turn <= i % 3; ++turn) {
        std::vector<Key> keys = Range(table.step() * 20, 50);
        std::erase_if(keys, [&](Key key) { return ShardOf(key, shard.count) != shard.rank; });
        const std::vector<float> rows = Rows(table, keys);
        EXPECT_OK(table.ApplyGradients(keys, rows));
        EXPECT_OK(table.Accumulate(keys, rows));
      }
    }
  }

  Model TrainAndCommit(const std::string& tag) {
    Model model;
    for (const auto& worker : workers_) {
      Train(*worker);
      EXPECT_OK(worker->Commit(tag));
      AddContents(*worker, model);
    }
    return model;
  }

  // A new directory of one shard, in which "shop" has the marked row.
  Model Build() {
    workers_.clear();
    fs::remove_all(Sharded(0, 1).ssd->path);
    Start(1);
    EXPECT_OK(Put(workers_[0]->table(2), {kMarkedKey}, kMarkedWeight));
    Model model = TrainAndCommit("one");
    Crash();
    return model;
  }

  Model LoadedFrom(const fs::path& snapshot) const {
    const auto group = Value(Collection::Open(InMemory(config_)));
    EXPECT_OK(group->Load(snapshot));
    Model model;
    AddContents(*group, model);
    return model;
  }

  Config config_;
  const std::string file_ = folder() / "model.toml";
  const std::string snap_ = folder() / "snap";
  const std::string other_ = folder() / "other";
  std::vector<std::unique_ptr<Collection>> workers_;
};
INSTANTIATE_LAYOUTS(CollectionSave, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(CollectionSave, EqualsTheJobsOwnAndGoesOnWithAnotherNumberOfWorkers) {
  Start(2);
  const Model first = TrainAndCommit("one");
  TrainAndCommit("two");
  for (const auto& worker : workers_) ASSERT_OK(worker->Save(other_));
  Train(*workers_[0]);
  Crash();
  EXPECT_TRUE(Gives({"verify", file_}, 0, {"the collection of", "intact: 330 rows in 3 tables"}));
  const json saved = JsonOf({"save", file_, snap_});
  EXPECT_EQ(saved["step"], 6);
  EXPECT_EQ(saved["tables"][2],
            json::parse(R"({"name": "user", "rows": 70, "step": 2, "incomplete": false})"));
  EXPECT_TRUE(Gives({"diff", snap_, other_}, 0, {"the same: 3 tables, 330 rows"}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"already holds a snapshot"}));
  ASSERT_TRUE(Gives({"save", file_, folder() / "first", "--commit", "one"}, 0));
  EXPECT_TRUE(SameModel(LoadedFrom(folder() / "first"), first));

  Start(3);
  for (const auto& worker : workers_) ASSERT_OK(worker->Load(snap_));
  const auto unbroken = Value(Collection::Open(InMemory(config_)));
  for (int turn = 0; turn < 3; ++turn) Train(*unbroken);
  Model expected;
  AddContents(*unbroken, expected);
  EXPECT_TRUE(SameModel(TrainAndCommit("three"), expected));
}

TEST_P(CollectionSave, AfterOneFlippedBitTheAdviceReturnsEveryIntactRow) {
  Build();
  std::vector<std::pair<fs::path, size_t>> bits;
  for (const auto& entry : fs::recursive_directory_iterator(Sharded(0, 1).ssd->path)) {
    if (!entry.is_regular_file() || entry.file_size() == 0) continue;
    const size_t row = OffsetOf(kMarkedWeight, entry);
    const size_t key = OffsetOf(kMarkedKey, entry);
    bits.emplace_back(entry, row != std::string::npos ? row : entry.file_size() / 2);
    if (key != std::string::npos) bits.emplace_back(entry, key);
  }

  size_t rescues = 0;
  size_t naming_the_table = 0;
  for (const auto& [file, offset] : bits) {
    SCOPED_TRACE(file.native() + " at " + std::to_string(offset));
    Model expected = Build();
    FlipBitAt(file, offset);
    const Outcome verdict = RunCommand({"verify", file_});
    const absl::Status status = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto group, Collection::Open(Sharded(0, 1)));
      absl::Status saved = group->Save(other_);
      EXPECT_OK(group->Close({.commit = false}));
      return saved;
    }();
    if (status.ok()) {  // No row depends on that bit.
      EXPECT_TRUE(SameModel(LoadedFrom(other_), expected));
      continue;
    }
    ++rescues;
    EXPECT_EQ(verdict.exit_code, 1);
    naming_the_table += verdict.out.find("table \"shop\": ") != std::string::npos ? 1 : 0;
    fs::remove_all(snap_);
    const json report =
        FollowAdvice(std::string(status.message()), {{"CONFIG", file_}, {"SNAPSHOT", snap_}});
    size_t lost = 0;
    for (const json& damage : report["damaged"]) {
      for (const Key key : damage["keys"]) lost += expected.at(damage["table"]).rows.erase(key);
    }
    EXPECT_LE(lost, 1);
    EXPECT_TRUE(SameModel(LoadedFrom(snap_), expected));
    EXPECT_EQ(ManifestOf(snap_ + "/shop").incomplete, lost > 0);
    EXPECT_FALSE(ManifestOf(snap_ + "/user").incomplete);
  }
  EXPECT_GE(rescues, 4);
  EXPECT_GE(naming_the_table, 1);
}

TEST_P(CollectionSave, RowsBeyondMendingAreCountedAgainstTheirTables) {
  const Model all = Build();
  // In the log, this takes the record and its entry in the key list.
  for (const auto& entry : fs::recursive_directory_iterator(Sharded(0, 1).ssd->path)) {
    if (!entry.is_regular_file()) continue;
    for (const size_t at : {OffsetOf(kMarkedWeight, entry), OffsetOf(kMarkedKey, entry)}) {
      for (size_t i = 0; at != std::string::npos && i < 4; ++i) FlipBitAt(entry, at + i);
    }
  }
  EXPECT_TRUE(Gives({"verify", file_}, 1, {"table \"shop\"", "rows lost", "--skip-damaged"}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"rows lost", "--skip-damaged"}));
  EXPECT_EQ(CountFiles(snap_), 0);

  const json report = JsonOf({"save", file_, snap_, "--skip-damaged"});
  int64_t unexplained = 0;
  for (const json& damage : report["damaged"]) unexplained -= damage["lost_rows"].get<int64_t>();
  const Model rescued = LoadedFrom(snap_);
  for (const json& table : report["tables"]) {
    const auto& before = all.at(table["name"]).rows;
    const auto& after = rescued.at(table["name"]).rows;
    unexplained += std::ssize(before) - std::ssize(after);
    EXPECT_EQ(table["incomplete"], after.size() < before.size());
    for (const auto& [key, row] : after) EXPECT_TRUE(row == before.at(key)) << key;
  }
  EXPECT_EQ(unexplained, 0);
  EXPECT_FALSE(rescued.at("shop").rows.contains(kMarkedKey));
}

TEST_P(CollectionSave, ATableThatTheConfigLacksIsVerifiedButNotSaved) {
  Model expected = Build();
  config_.tables[2].name = "new";
  WriteText(file_, FormatConfig(Sharded(0, 1)));
  EXPECT_EQ(JsonOf({"verify", file_})["tables"][1], json::parse(R"({"name": "shop", "rows": 91})"));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 0, {"left out: \"shop\"", "120 rows in 3 tables"}));
  EXPECT_FALSE(ManifestOf(snap_ + "/new").incomplete);
  expected.erase("shop");
  expected["new"] = {};
  EXPECT_TRUE(SameModel(LoadedFrom(snap_), expected));

  for (const auto& entry : fs::recursive_directory_iterator(Sharded(0, 1).ssd->path)) {
    const size_t at = entry.is_regular_file() ? OffsetOf(kMarkedWeight, entry) : std::string::npos;
    if (at != std::string::npos) FlipBitAt(entry, at);
  }
  EXPECT_TRUE(Gives({"verify", file_}, 1, {"table \"shop\""}));
  EXPECT_EQ(JsonOf({"save", file_, other_})["left_out"], json::array({"shop"}));
}

class CollectionSaveRules : public CollectionSave {};
INSTANTIATE_LAYOUTS(CollectionSaveRules, Layouts{"host_ssd"});

TEST_P(CollectionSaveRules, AConfigThatDoesNotFitIsRefused) {
  Build();
  const auto refused = [&](std::vector<TableConfig> tables, const std::vector<std::string>& why) {
    config_.tables = std::move(tables);
    WriteText(file_, FormatConfig(Sharded(0, 1)));
    return Gives({"save", file_, snap_, "--skip-damaged"}, 1, why);
  };
  EXPECT_TRUE(refused({{.name = "user", .dim = 5}}, {"table \"user\"", "dim 4", "dim 5"}));
  EXPECT_TRUE(refused({{.name = "users"}}, {"none of the config's tables", "\"user\""}));
  EXPECT_TRUE(refused({}, {"holds a collection"}));
  EXPECT_FALSE(fs::exists(snap_));
}

TEST_P(CollectionSaveRules, AMissingShardMakesEveryTableIncomplete) {
  Start(2);
  Model expected = TrainAndCommit("one");
  Crash();
  fs::remove_all(ssd::Directory::PathFor(*Sharded(0, 2).ssd, {0, 2}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"shard-0-of-2", "--skip-damaged"}));
  const json report = JsonOf({"save", file_, snap_, "--skip-damaged"});
  for (const json& table : report["tables"]) EXPECT_EQ(table["incomplete"], true);
  for (auto& [name, table] : expected) {
    std::erase_if(table.rows, [](const auto& row) { return ShardOf(row.first, 2) == 0; });
  }
  EXPECT_TRUE(SameModel(LoadedFrom(snap_), expected));
}

TEST_P(CollectionSaveRules, ManyTablesNeedFewDescriptors) {
  config_.tables.clear();
  for (int i = 0; i < 60; ++i) config_.tables.push_back({.name = absl::StrCat("t", i)});
  const Model expected = Build();
  const Outcome outcome =
      RunProgram({"/bin/sh", "-c", R"(ulimit -n 32 && exec "$0" save "$1" "$2")", EMBERTIER_COMMAND,
                  file_, snap_});
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_TRUE(SameModel(LoadedFrom(snap_), expected));
}

TEST_P(CollectionSaveRules, ADamagedSnapshotLosesOnlyWhatIsDamaged) {
  Start(2);
  Model expected = TrainAndCommit("one");
  for (const auto& worker : workers_) ASSERT_OK(worker->Save(snap_));
  FlipLastBit(LastPart(snap_ + "/user"));
  FlipBitAt(snap_ + "/shop/manifest.json", 100);
  EXPECT_TRUE(Gives({"save", snap_, other_}, 1, {"table \"user\"", "--skip-damaged"}));
  EXPECT_EQ(CountFiles(other_), 0);
  const absl::Status status = Value(Collection::Open(InMemory(config_)))->Load(snap_);
  const json report =
      FollowAdvice(std::string(status.message()), {{"SNAPSHOT", snap_}, {"NEW_FOLDER", other_}});
  EXPECT_EQ(report["damaged"][0]["table"], "shop");
  EXPECT_EQ(report["damaged"][1]["table"], "user");
  std::erase_if(expected["user"].rows, [](const auto& row) { return ShardOf(row.first, 2) == 1; });
  EXPECT_TRUE(SameModel(LoadedFrom(other_), expected));
  EXPECT_FALSE(ManifestOf(other_ + "/shop").incomplete);

  fs::remove_all(other_);
  fs::remove(snap_ + "/user/manifest.json");
  EXPECT_TRUE(Gives({"save", snap_, other_}, 1, {"table \"user\"", "--skip-damaged"}));
  EXPECT_EQ(JsonOf({"save", snap_, other_, "--skip-damaged"})["left_out"], json::array({"user"}));
  expected["user"] = {};
  const Warnings warnings;
  EXPECT_TRUE(SameModel(LoadedFrom(other_), expected));
  EXPECT_TRUE(warnings.Has("saved past damage"));
}

TEST_P(CollectionSaveRules, TablesOfDifferentSavesAreNoSnapshot) {
  Build();
  for (const std::string& to : {snap_, other_}) ASSERT_TRUE(Gives({"save", file_, to}, 0));
  fs::remove_all(snap_ + "/user");
  fs::rename(other_ + "/user", snap_ + "/user");
  EXPECT_TRUE(Gives({"verify", snap_}, 1, {"\"user\" from different saves"}));
  EXPECT_TRUE(Gives({"save", snap_, folder() / "none", "--skip-damaged"}, 1, {"different saves"}));
  EXPECT_TRUE(Gives({"verify", snap_ + "/user"}, 0));
}

class CollectionInRedis : public CollectionSave {};
INSTANTIATE_LAYOUTS(CollectionInRedis, Layouts{"host_redis"});

TEST_P(CollectionInRedis, VerifyReadsEveryStoredTable) {
  Start(1);
  Train(*workers_[0]);
  ASSERT_OK(workers_[0]->Close());
  config_.tables.resize(1);
  WriteText(file_, FormatConfig(config_));
  EXPECT_TRUE(Gives({"verify", file_}, 0, {"intact: 210 rows in 3 tables", "no checksums"}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"open the collection"}));
}

}  // namespace
}  // namespace embertier::test
