#include <map>
#include <random>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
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

TEST_F(MovieLensTest, EverydayFormsOfAFileGiveTheSameErrors) {
  // $0 is the user, $1 the movie, and $2 the whole stars of a rating that ends in a half.
  const auto errors = [&](std::string text, const std::string& row) {
    for (int i = 0; i < 30; ++i) text += absl::Substitute(row, i % 4, i % 7, i % 5);
    WriteText(folder_ / "ratings", text);
    const Outcome outcome = Start("memory", folder_ / "ratings");
    return outcome.err + Printed(outcome.out).errors;
  };
  const std::string expected = errors("", "$0,$1,$2.5\n");
  ASSERT_TRUE(expected.starts_with("epoch 1")) << expected;
  const std::pair<std::string, std::string> forms[] = {
      {"userId,movieId,rating,timestamp\r\n", "$0,$1,$2.5,964982703\r\n"},
      {"", "$0::$1::$2.5::978300760\n"},
      {"", "$0\t$1\t$2.5\n"},
      {"", "$0|$1|$2.5\r"},
      {"", "  $0 \t $1  $2.5 \n"},
      {"\ufeff", "$0, $1, $2.5,\n"},
      {"sep=;\nUser ID;Movie ID;Rating\n", "$0;$1;$2,5\n"},
      {"\"userId\",\"movieId\",\"rating\"\n", "\"$0\",\"$1\",\"$2,5\"\n"},
      {"Ratings of 2024\nExported,2024,3\n\nuserId,movieId,rating\n", "$0,$1,$2.5\n"},
      {"Ratings,,\n,,\n", "$0,$1,$2.5\n\n,,\n# later\n"},
      {"rating,movie_id,user_id,note\n", "$2.5,$1,$0,\n"},
      {",userId,movieId,rating\n", "9,$0,$1,$2.5\n"},
      {"u,m,r\n", "+$0.0,0x$1,$2.5e0\n"},
      {"# movieId userId rating\n", "$1.000e+00 $0.000e+00 $2.500e+00\n"},
      {"", "userId,movieId,rating\n$0,$1,$2.5\n"},
      {"title,userId,movieId,rating\n", "\"A, \"\"B\"\"\nC\",$0,$1,$2.5\n"},
      {"title,userId,movieId,rating\n", "D 5\" disc,$0,$1,$2.5\n"}};
  for (const auto& [head, row] : forms) EXPECT_EQ(errors(head, row), expected) << head << row;
}

TEST_F(MovieLensTest, ADoubtfulRowIsRefusedAndNeverSkipped) {
  const std::string good = "userId,movieId,rating\r\n1,2,3\r\n\r\n4,5,1\r\n";
  const std::pair<std::string, std::string> cases[] = {
      {good + "1,2.5,3", ":5: the movie id \"2.5\""},
      {good + "1,18446744073709551616,3", ":5: the movie id"},
      {good + "1.23457E+11,2,3", ":5: the user id"},
      {good + "1,2,nan", ":5: the rating \"nan\""},
      {good + "1,2,\"1,234\"", ":5: the rating \"1,234\""},
      {good + "1,2", ":5: the rows above have 3 fields, and this one has 2"},
      {good + "1,2,3,5", "this one has 4"},
      {good + "1,2,\"3\n4,5,1\n", ":5: a quote is never closed"},
      {good, "found 2 ratings"},
      {"x,2,3\nRatings\n1,2,3\n", ":1: expected a user id"},
      {"movieId,who,rating\n1,2,3\n", ":1: expected a user id"},
      {"\n,u,m,r\n0,1,2,3\n", ":2: expected a user id"},
      {"userId,movieId,rating,Rating\n1,2,3,4\n", ":1: expected a user id"},
      {std::string("\x1f\x8b\x08\0", 4), "unpack it"}};
  for (const auto& [text, message] : cases) {
    WriteText(folder_ / "ratings", text);
    const Outcome outcome = Start("memory", folder_ / "ratings");
    EXPECT_EQ(outcome.exit_code, 1) << text;
    EXPECT_NE(outcome.err.find(message), std::string::npos) << text << outcome.err;
  }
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
