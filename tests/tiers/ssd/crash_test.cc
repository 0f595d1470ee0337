// Kills training processes, and opens what they leave.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <optional>
#include <random>
#include <set>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "engine/probe.h"
#include "tests/support/collections.h"
#include "tests/support/faulty_files.h"
#include "tests/support/process.h"
#include "tests/support/streams.h"
#include "tests/tiers/ssd/ssd_place.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

constexpr int kKilled = 128 + SIGKILL;
constexpr int64_t kStepsInACommit = 5;

// The victim is this program again, running the same test, because a forked child would lack
// RocksDB's threads. It finds `config` and `round` through VictimsOrders.
Outcome RunVictim(const std::vector<Config>& configs, uint64_t round = 0) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const TempDir scratch;  // The victim never cleans up.
  std::vector<std::string> words = {"env", "TMPDIR=" + scratch.path().native(),
                                    absl::StrCat("VICTIM_ROUND=", round)};
  for (size_t i = 0; i < configs.size(); ++i) {
    words.push_back(absl::StrCat("VICTIM_CONFIG_", i, "=", FormatConfig(configs[i])));
  }
  words.push_back(fs::read_symlink("/proc/self/exe"));
  words.push_back(absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name()));
  return RunProgram(words);
}

struct Orders {
  uint64_t round = 0;
  std::vector<Config> configs;
};

std::optional<Orders> VictimsOrders() {
  const char* round = std::getenv("VICTIM_ROUND");
  if (round == nullptr) return std::nullopt;
  Orders orders = {std::stoull(round)};
  while (const char* text =
             std::getenv(absl::StrCat("VICTIM_CONFIG_", orders.configs.size()).c_str())) {
    orders.configs.push_back(Value(ParseConfig(text)));
  }
  return orders;
}

[[noreturn]] void Die() {
  raise(SIGKILL);
  std::abort();
}

void DieAfter(int64_t microseconds) {
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer = {};
  const itimerspec when = {.it_value = {0, 1000 * microseconds + 1}};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 ||
      timer_settime(timer, 0, &when, nullptr) != 0) {
    std::abort();
  }
}

void Say(const char* word, int64_t step) { dprintf(STDERR_FILENO, "%s %jd\n", word, step); }

void Step(Table& table) {
  if (table.step() % 3 == 0) {
    EXPECT_OK(table.Erase(SomeKeys(10, 100, table.step())));
  }
  EXPECT_OK(table.Accumulate(Range(table.step() % 97, 3), RandomFloats(3 * table.dim(), 1)));
  TrainStep(table, /*keys=*/300, /*batch=*/100);
}

// A table, and a collection, each with the reference that trains in memory.
struct OneTable {
  static std::unique_ptr<Table> Subject(const Config& config) { return Open(config); }
  static std::unique_ptr<Table> Reference(const Config& config) { return Open(InMemory(config)); }
  static std::vector<Table*> Tables(Table& table) { return {&table}; }
  static void Train(Table& table) { Step(table); }
};

struct Stream : OneTable {
  static void Train(Table& table) { StreamStep(table); }
};

struct ManyTables {
  static std::unique_ptr<Collection> Subject(const Config& config) {
    return OpenCollection(config);
  }
  static auto Reference(const Config& config) { return std::make_unique<Alone>(config); }
  static std::vector<Table*> Tables(auto& group) {
    std::vector<Table*> tables(group.table_count());
    for (size_t i = 0; i < tables.size(); ++i) tables[i] = &group.table(i);
    return tables;
  }
  // The first table counts the steps, and is ahead of the others.
  static void Train(auto& group) {
    const int64_t step = group.table(0).step();
    const RandomBatch batch(group.config(), step);
    EXPECT_OK(group.table(step % group.table_count())
                  .Erase(std::span(batch.keys).first(batch.keys.size() / 4)));
    EXPECT_OK(Lookup(group, batch));
    EXPECT_OK(Apply(group, batch));
    EXPECT_OK(group.table(0).ApplyGradients({}, {}, {.step = step + 1}));
  }
};

template <typename Kind>
int64_t StepOf(auto& opened) {
  return Kind::Tables(opened)[0]->step();
}

template <typename Kind>
std::vector<Contents> AllOf(auto& opened) {
  std::vector<Contents> all;
  for (Table* table : Kind::Tables(opened)) all.push_back(ContentsOf(*table));
  return all;
}

std::vector<std::string> CrashPointsOf(const Config& config) {
  if (config.ssd && config.ssd->engine == SsdEngine::kLog) {
    return {"ssd.manifest.before", "ssd.manifest.after", "log.appended", "log.sealed",
            "log.compacted",       "log.synced",         "log.forgotten"};
  }
  return {"ssd.manifest.before", "ssd.manifest.after", "rocksdb.cloned", "rocksdb.checkpointed"};
}

// Before each commit and rollback it says "maybe STEP", and after it "surely STEP". It also names
// each crash point that it reaches.
template <typename Kind>
[[noreturn]] void TrainUntilKilled(const Config& config, uint64_t round) {
  const std::vector<std::string> points = CrashPointsOf(config);
  enum Moment { kAtTheEnd, kAtAPoint, kAtAnOperation, kAtATime };
  const Moment moment = round == 0 ? kAtTheEnd : static_cast<Moment>(1 + (round - 1) % 3);
  const std::string_view point = points[round / 3 % points.size()];
  std::mt19937_64 random(round);
  const bool power_cut = random() % 3 != 0;
  const uint64_t seed = random();
  int64_t countdown = static_cast<int64_t>(random() % (moment == kAtAPoint ? 2 : 200));

  ForgetfulFiles files([&](const FileEvent& event) {
    if (event.op == FileOp::kCrashPoint) Say(std::string(event.path).c_str(), 0);
    const bool counts = moment == kAtAPoint ? event.path == point
                                            : moment == kAtAnOperation && event.op != FileOp::kRead;
    if (!counts || --countdown >= 0) return 0;
    if (power_cut) files.CutPower(seed);
    Die();
  });
  if (moment == kAtATime) DieAfter(static_cast<int64_t>(random() % 60000));
  const auto table = Kind::Subject(config);
  for (int commit = 0; commit < 3; ++commit) {
    for (int64_t step = 0; step < kStepsInACommit; ++step) Kind::Train(*table);
    if (testing::Test::HasFailure()) std::abort();
    Say("maybe", StepOf<Kind>(*table));
    Value(table->Commit());
    Say("surely", StepOf<Kind>(*table));
    if (commit != 1 || random() % 2 == 0) continue;
    const CommitInfo older = Value(table->Commits()).front();
    Say("maybe", older.step);
    if (!table->Rollback(older.id).ok()) std::abort();
    Say("surely", older.step);
  }
  Kind::Train(*table);
  if (power_cut) files.CutPower(seed);
  Die();
}

template <typename Kind>
void KillAndResume(const Config& config, const std::string& layout) {
  // Small segments make a small table seal, compact and reuse them.
  ASSERT_OK(ssd::OpenEngine(config.ssd.value_or(SsdConfig()), StoreSpecOf(config), {4096}));

  const auto reference = Kind::Reference(config);
  std::map<int64_t, std::vector<Contents>> expected = {{0, AllOf<Kind>(*reference)}};
  const uint64_t rounds = SlowTestsWanted() ? 1000 : layout == "host_ssd" ? 45 : 13;
  int64_t step = 0;
  std::vector<std::string> unreached = CrashPointsOf(config);
  for (uint64_t round = 0; round < rounds; ++round) {
    const Outcome outcome = RunVictim({config}, round);
    ASSERT_EQ(outcome.exit_code, kKilled) << "round " << round << outcome.out << outcome.err;
    std::set<int64_t> possible = {step};
    std::istringstream lines(outcome.err);
    for (std::string word; lines >> word;) {
      std::erase(unreached, word);
      if (word == "surely") possible.clear();
      if (int64_t said = 0; (word == "surely" || word == "maybe") && lines >> said) {
        possible.insert(said);
      }
    }
    const auto table = Kind::Subject(config);
    step = StepOf<Kind>(*table);
    ASSERT_TRUE(possible.contains(step)) << "round " << round << " at step " << step << outcome.err;
    while (StepOf<Kind>(*reference) < step) {
      Kind::Train(*reference);
      if (StepOf<Kind>(*reference) % kStepsInACommit != 0) continue;
      expected[StepOf<Kind>(*reference)] = AllOf<Kind>(*reference);
    }
    expected.erase(expected.begin(), expected.find(step));
    // An export reads the home, and a lookup every tier.
    ASSERT_TRUE(Same(AllOf<Kind>(*table), expected.at(step))) << "round " << round;
    for (size_t i = 0; i < expected.at(step).size(); ++i) {
      std::vector<Key> keys;
      for (const auto& [key, row] : expected.at(step)[i].rows) keys.push_back(key);
      ASSERT_EQ(Rows(*Kind::Tables(*table)[i], keys), Rows(*Kind::Tables(*reference)[i], keys))
          << "round " << round;
    }
    ASSERT_OK(table->Close({.commit = false}));
  }
  EXPECT_GT(step, 0);
  EXPECT_EQ(unreached, std::vector<std::string>());
}

class CrashTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(CrashTest, (Layouts{"host_ssd", "gpu_host_redis_ssd", "host_rocksdb"}));

TEST_P(CrashTest, TrainingResumesAtExactlyTheLastCommit) {
  if (const auto orders = VictimsOrders())
    TrainUntilKilled<OneTable>(orders->configs[0], orders->round);
  Config config = MakeConfig(/*dim=*/4);
  config.optimizer.kind = OptimizerKind::kAdam;
  KillAndResume<OneTable>(config, GetParam());
}

TEST_P(CrashTest, AdmissionAndExpiryResumeAtExactlyTheLastCommit) {
  if (const auto orders = VictimsOrders())
    TrainUntilKilled<Stream>(orders->configs[0], orders->round);
  KillAndResume<Stream>(WithRules(MakeConfig(/*dim=*/8)), GetParam());
}

TEST_P(CrashTest, AllTablesOfACollectionResumeAtOneCommit) {
  if (const auto orders = VictimsOrders())
    TrainUntilKilled<ManyTables>(orders->configs[0], orders->round);
  KillAndResume<ManyTables>(WithMixedTables(MakeConfig(/*dim=*/4)), GetParam());
}

TEST_P(CrashTest, RowsEvictedAfterTheCommitAreGone) {
  if (const auto orders = VictimsOrders()) {
    const auto table = Open(orders->configs[0]);
    ASSERT_OK(table->Upsert(Range(1, 1), std::vector{1.0F}));
    ASSERT_OK(table->Commit());
    ASSERT_OK(table->ApplyGradients(Range(1, 1), std::vector{-1.0F}, {.lr = 1}));
    ASSERT_EQ(Rows(*table, {1}), std::vector{2.0F});
    ASSERT_OK(table->Upsert(Range(9, 1), std::vector{9.0F}));
    ASSERT_OK(table->Upsert(Range(100, 1000), RandomFloats(1000, 1)));
    ASSERT_OK(table->Flush());
    ASSERT_EQ(Rows(*table, {1, 9}), (std::vector{2.0F, 9.0F}));
    Die();
  }
  Config config = MakeConfig(/*dim=*/1);
  config.optimizer.kind = OptimizerKind::kSgd;
  const Outcome outcome = RunVictim({config});
  ASSERT_EQ(outcome.exit_code, kKilled) << outcome.out << outcome.err;
  const auto table = Open(config);
  EXPECT_EQ(Rows(*table, {1}), std::vector{1.0F});
  std::vector<uint8_t> found(1);
  ASSERT_OK(table->Contains(Range(9, 1), found));
  EXPECT_EQ(found[0], 0);
  EXPECT_EQ(Value(table->Size()), 1);
}

TEST_P(CrashTest, TwoTablesResumeAtTheirNewestCommonTag) {
  if (const auto orders = VictimsOrders()) {
    const auto users = Open(orders->configs[0]);
    const auto items = Open(orders->configs[1]);
    for (const std::string_view tag : {"first", "second", "third"}) {
      Step(*users);
      Step(*items);
      ASSERT_OK(users->Commit(tag));
      if (tag == "third") Die();
      ASSERT_OK(items->Commit(tag));
    }
  }
  std::vector<Config> configs = {MakeConfig(4, 32, "users"), MakeConfig(4, 32, "items")};
  for (Config& config : configs) config.optimizer.kind = OptimizerKind::kAdagrad;
  const Outcome outcome = RunVictim(configs);
  ASSERT_EQ(outcome.exit_code, kKilled) << outcome.out << outcome.err;

  const auto users = Open(configs[0]);
  const auto items = Open(configs[1]);
  const std::vector<CommitInfo> of_users = Value(users->Commits());
  ASSERT_EQ(of_users.size(), 2);
  EXPECT_EQ(of_users[1].tag, "third");
  EXPECT_EQ(of_users[0].tag, "second");
  EXPECT_EQ(Value(items->Commits()).back().tag, "second");
  ASSERT_OK(users->Rollback(of_users[0].id));
  const auto reference = Open(InMemory(configs[0]));
  for (int step = 0; step < 2; ++step) Step(*reference);
  EXPECT_TRUE(Same(ContentsOf(*users), ContentsOf(*reference)));
  EXPECT_TRUE(Same(ContentsOf(*items), ContentsOf(*reference)));
}

}  // namespace
}  // namespace embertier::test
