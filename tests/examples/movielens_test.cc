#include <map>
#include <random>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "tests/support/checks.h"
#include "tests/support/files.h"
#include "tests/support/process.h"
#include "tests/support/redis_server.h"

namespace embertier::test {
namespace {

// What the example printed.
struct Printed {
  explicit Printed(const std::string& out) {
    std::istringstream lines(out);
    for (std::string line; std::getline(lines, line);) {
      if (line.find("rmse") != std::string::npos) errors += line + "\n";
      if (line.starts_with("test rmse: ")) test_rmse = std::stod(line.substr(11));
      std::string tier;
      uint64_t tier_rows = 0;
      uint64_t tier_hits = 0;
      if (line.starts_with("  ") && std::istringstream(line) >> tier >> tier_rows >> tier_hits) {
        rows[tier] += tier_rows;
        hits[tier] += tier_hits;
      }
    }
  }

  std::string errors;  // Of each epoch, and of the test.
  double test_rmse = 99;
  std::map<std::string, uint64_t> rows;
  std::map<std::string, uint64_t> hits;
};

class MovieLensTest : public testing::Test {
 protected:
  Outcome Start(const std::string& tiers, const std::string& ratings, const std::string& url = "") {
    std::vector<std::string> words = {"env", "MOVIELENS_DIR=" + (folder_ / tiers).string(),
                                      "REDIS_URL=" + url, EMBERTIER_MOVIELENS,
                                      SourcePath("examples/configs/" + tiers + ".toml")};
    if (!ratings.empty()) words.push_back(ratings);
    return RunProgram(words);
  }

  // Gives the test error, which every layout must share.
  double TrainOnEveryLayout(const std::string& ratings) {
    const RedisServer redis;
    const Printed in_memory(Start("memory", ratings).out);
    for (const std::string tiers : {"ssd", "redis", "gpu"}) {
      SCOPED_TRACE(tiers);
      const Outcome outcome = Start(tiers, ratings, redis.url());
      EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
      EXPECT_EQ(outcome.out.find("GPU device: ") != std::string::npos, tiers == "gpu");
      Printed printed(outcome.out);
      EXPECT_EQ(printed.errors, in_memory.errors);
      EXPECT_GT(printed.hits["ssd"], 0) << outcome.out;
      EXPECT_GT(printed.hits[tiers], 0) << outcome.out;
      EXPECT_LE(printed.rows["host"] * 5, in_memory.rows.at("host")) << outcome.out;
    }
    return in_memory.test_rmse;
  }

  // Users and movies with a bias each, and ids from 2^63 up.
  std::string WriteRatings(const std::string& separator) {
    std::mt19937 random(1);
    std::string text;
    for (int i = 0; i < 6000; ++i) {
      const uint64_t user = random() % 100;
      const uint64_t movie = random() % 400;
      absl::StrAppend(&text, user, separator, (uint64_t{1} << 63) + movie, separator,
                      1 + user % 3 + movie % 3, "\n");
    }
    WriteText(folder_ / "ratings", text);
    return folder_ / "ratings";
  }

  TempDir folder_;
};

TEST_F(MovieLensTest, RealRatingsGiveTheSameLowErrorOnEveryLayout) {
  const std::optional<std::filesystem::path> ratings = RatingsPath();
  if (!ratings) GTEST_SKIP() << "EMBERTIER_TEST_DATA is not set";
  EXPECT_EQ(TrainOnEveryLayout(*ratings), 0.837628);
}

TEST_F(MovieLensTest, SmallRatingsGiveTheSameLowErrorOnEveryLayout) {
  EXPECT_LE(TrainOnEveryLayout(WriteRatings("::")), 0.5);  // The mean alone gives 1.15.
}

TEST_F(MovieLensTest, WithoutAGpuItSaysThatTheDeviceIsEmulated) {
  const std::string config = folder_ / "gpu.toml";
  const std::string ratings = WriteRatings(",");
  const auto run = [&](const std::string& optional) {
    WriteText(config, "dim = 4\noptimizer.kind = 'sgd'\ngpu.rows = 64\ngpu.optional = " + optional);
    return RunProgram({"env", "CUDA_VISIBLE_DEVICES=", EMBERTIER_MOVIELENS, config, ratings});
  };
  const Outcome outcome = run("true");
  EXPECT_NE(outcome.out.find("GPU device: emulated"), std::string::npos) << outcome.err;
  EXPECT_GT(Printed(outcome.out).hits["gpu"], 0);
  EXPECT_EQ(run("false").exit_code, 1);
}

TEST_F(MovieLensTest, ASecondRunInOneFolderStartsAfresh) {
  const Printed first(Start("ssd", WriteRatings(",")).out);
  EXPECT_LT(first.test_rmse, 1);
  EXPECT_EQ(Printed(Start("ssd", WriteRatings("\t")).out).errors, first.errors);
}

TEST_F(MovieLensTest, WithoutAFileItSaysThatRatingsAreGenerated) {
  const Outcome outcome = Start("memory", "");
  EXPECT_NE(outcome.out.find("generated ratings"), std::string::npos);
  EXPECT_LT(Printed(outcome.out).test_rmse, 0.85);
}

TEST_F(MovieLensTest, ABadRatingNamesFileAndLine) {
  WriteText(folder_ / "bad.csv", "userId,movieId,rating\n1,2,3\n1,3,964982703\n");
  const Outcome outcome = Start("ssd", folder_ / "bad.csv");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_NE(outcome.err.find("bad.csv:3: the rating \"964982703\""), std::string::npos);
  EXPECT_FALSE(std::filesystem::exists(folder_ / "ssd"));
}

}  // namespace
}  // namespace embertier::test
