#include "api/cli/text_table.h"

#include "base/status.h"
#include "base/text.h"
#include "embertier/hash_ids.h"
#include "tests/support/checks.h"
#include "tests/support/files.h"

namespace embertier::test {
namespace {

// The rows of a file of ratings as "user/movie/stars ", or with `ids`, those of that column.
absl::StatusOr<std::string> Read(const std::string& text,
                                 const std::optional<TextTable::Column>& ids = {}) {
  const TempDir folder;
  WriteText(folder / "r.csv", text);
  std::vector<TextTable::Column> columns = {
      {"user id", {"userId"}, 0}, {"movie id", {"movieId"}, 1}, {"rating", {"rating"}, 2}};
  if (ids) columns = {*ids};
  ASSIGN_OR_RETURN(const auto table, TextTable::Open(folder / "r.csv", columns));
  std::string rows;
  while (true) {
    ASSIGN_OR_RETURN(const bool more, table->Next());
    if (!more) return rows;
    ASSIGN_OR_RETURN(const Key first, table->KeyAt(0));
    absl::StrAppend(&rows, first);
    if (!ids) {
      ASSIGN_OR_RETURN(const Key movie, table->KeyAt(1));
      ASSIGN_OR_RETURN(const double stars, table->NumberAt(2));
      absl::StrAppend(&rows, "/", movie, "/", stars);
    }
    rows += ' ';
  }
}

TEST(TextTableTest, EverydayFormsReadAlike) {
  for (
      const char* text : {
          "userId,movieId,rating\n1,2,3.5\n4,5,1\n",
          "1,2,3.5\n4,5,1",
          "1::2::3.5::978300760\n4::5::1::978300761\n",
          "1\t2\t3.5\r\n4\t5\t1\r\n",
          "1|2|3.5\r4|5|1\r",
          "  1   2  3.5 \n  4 \t5  1 \n",
          "1, 2, 3.5\n4, 5, 1\n",
          "1;2;3,5\n4;5;1,0\n",
          "sep=;\nUser ID;Movie ID;Rating\n1;2;3,5\n4;5;1\n",
          "\ufeff1,2,3.5\n4,5,1\n",
          "\xef\xbb\xbf\"userId\",\"movieId\",\"rating\"\n\"1\",\"2\",\"3,5\"\n\"4\",\"5\",\"1\"\n",
          "Ratings of 2024\nExported,2024,3\n\nuserId,movieId,rating\n1,2,3.5\n4,5,1\n",
          "Ratings, all of them\n\n1,2,3.5\n4,5,1\n",
          "Ratings,,\n,,\n1,2,3.5\n4,5,1\n",
          "Ratings;;\nExported;today;\n1;2;3,5\n4;5;1\n",
          "\n1,2,3.5\n\n,,\n# later\n4,5,1\n\n\n",
          "userId,movieId,rating\n1,2,3.5,\n4,5,1,\n",
          "userId,movieId,rating,note\n1,2,3.5,\n4,5,1,\n",
          "rating,movie_id,user_id\n3.5,2,1\n1,5,4\n",
          ",userId,movieId,rating\n0,1,2,3.5\n1,4,5,1\n",
          "u,m,r\n1.0,2.0,3.5\n+4,0x5,1e0\n",
          "# userId movieId rating\n1.000e+00 2.000e+00 3.500e+00\n4.000e+00 5.000e+00 1.000e+00\n",
          "userId,movieId,rating\n1,2,3.5\nuserId,movieId,rating\n4,5,1\n",
          "title,userId,movieId,rating\n\"A, \"\"B\"\"\nC\",1,2,3.5\nD 5\" disc,4,5,1\n",
      }) {
    const absl::StatusOr<std::string> rows = Read(text);
    EXPECT_EQ(rows.value_or(rows.status().ToString()), "1/2/3.5 4/5/1 ") << text;
  }
}

TEST(TextTableTest, BadRowsNameFileLineAndValue) {
  const std::string good = "userId,movieId,rating\r\n1,2,3\r\n\r\n4,5,1\r\n";
  const std::pair<std::string, std::string> cases[] = {
      {good + "1,x,3", "r.csv:5: the movie id \"x\" is not a whole number"},
      {good + "1,2.5,3", ":5: the movie id \"2.5\""},
      {good + "1,18446744073709551616,3", "2^64 - 1"},
      {good + "1,1.23457E+11,3", "may have lost digits"},
      {good + "1,2,nan", ":5: the rating \"nan\" is not a number"},
      {good + "1,2,\"1,234\"", "the rating \"1,234\""},
      {good + "1,,3", ":5: the movie id is missing"},
      {good + "1,2", ":5: found 2 fields where the header has 3"},
      {good + "1,2,3,5", ":5: found 4 fields"},
      {good + "1,2,\"3\n4,5,1\n", ":5: a quote is never closed"},
      {good + std::string(3 << 20, '7'), ":5: the row is longer than 1 MiB"},
      {"1,2\n1,2,3\n4,5,1\n", ":1: found 2 fields"},
      {"x,2,3\n1,2,3\n", ":1: the user id \"x\""},
      {"userId,movieId,rating\n\"1\",1,2,3\n\"2\",4,5,1\n", ":2: found 4 fields"},
      {"\n\n", "r.csv: the file has no rows"},
      {"userId,movieId,rating\n", "no rows of numbers"},
      {"\xff\xfe"
       "1",
       "UTF-16"},
      {std::string("\x1f\x8b\x08\0", 4), "unpack it"}};
  for (const auto& [text, message] : cases) {
    EXPECT_TRUE(Fails(Read(text), Code::kInvalidArgument, message)) << text.substr(0, 100);
  }
}

TEST(TextTableTest, DoubtfulColumnsAreRefused) {
  for (const char* text : {"1,2\n", "movieId,who,rating\n1,2,3\n", ",u,m,r\n0,1,2,3\n",
                           "movieId,userId,\n1,2,3\n", "userId,movieId,rating,Rating\n1,2,3,4\n"}) {
    EXPECT_TRUE(Fails(Read(text), Code::kOutOfRange, "the file has")) << text;
  }
  EXPECT_TRUE(Fails(Read("a,b\n1,2\n", {{.label = "id"}}), Code::kOutOfRange, "2 columns: a, b"));
}

TEST(TextTableTest, OneColumnNeedsNoName) {
  EXPECT_EQ(Value(Read("Clicks of 2024\nitem\n9223372036854775808\n18446744073709551615\n-7\n",
                       {{.label = "id"}})),
            "-9223372036854775808 -1 -7 ");
}

TEST(TextTableTest, TextIdsAreHashedWhole) {
  const std::pair<std::string, std::vector<std::string>> cases[] = {
      {"ID\niphone 12\ngalaxy 5\n", {"iphone 12", "galaxy 5"}},
      {"id\nuser::1\nuser::2\n", {"user::1", "user::2"}},
      {",id\n0,tea\n1,007\n", {"tea", "007"}},
      {"# Tags\n#a\n#b\nc\n", {"#a", "#b", "c"}},
      {"id,at\n\"5\"\" disc, red\",1\na\"\"b,2\n", {"5\" disc, red", "a\"\"b"}}};
  const TempDir folder;
  for (const auto& [text, ids] : cases) {
    WriteText(folder / "ids", text);
    const auto table =
        Value(TextTable::Open(folder / "ids", {{.label = "id", .names = {"id"}, .text = true}}));
    for (const std::string& id : ids) {
      ASSERT_TRUE(Value(table->Next())) << id;
      EXPECT_EQ(table->HashAt(0), HashId(id)) << id;
    }
    EXPECT_FALSE(Value(table->Next())) << text;
  }
}

TEST(TextTableTest, ColumnNumbersFromPandasAreNoRow) {
  const TextTable::Column second{.label = "id", .position = 1};
  EXPECT_EQ(Value(Read(",0\n0,7\n1,0\n", second)), "7 0 ");
  EXPECT_EQ(Value(Read("Clicks\n\t0\t1\n0\t7\t8\n1\t0\t1\n", second)), "7 0 ");
  EXPECT_EQ(Value(Read(",0\n,7\n,0\n", second)), "0 7 0 ");
}

TEST(TextTableTest, RowsAndLineNumbersSurviveRefills) {
  // Each padding puts the end of the first 1 MiB at another place in a row.
  for (size_t padding = 0; padding < 10; ++padding) {
    std::string text = std::string(padding, ' ') + "\r\n" + std::string(1'048'000, '\n');
    text.insert(0, "\"12\"::34\r\n");
    for (int i = 0; i < 99; ++i) text += "\"12\"::34\r\n";
    const TextTable::Column second{.label = "id", .position = 1};
    std::string expected;
    for (int i = 0; i < 100; ++i) expected += "34 ";
    EXPECT_EQ(Value(Read(text, second)), expected);
    EXPECT_TRUE(Fails(Read(text + "1::x", second), Code::kInvalidArgument, ":1048102: "));
  }
}

TEST(TextTest, MalformedUtf8IsFound) {
  EXPECT_TRUE(IsUtf8("a\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80"));
  for (const char* text : {"\x80", "\xc3", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_FALSE(IsUtf8(text));
  }
  EXPECT_EQ(Shortened("a\xc3\xa9z", 2), "a...");
}

}  // namespace
}  // namespace embertier::test
