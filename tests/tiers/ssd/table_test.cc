// The SSD tier as a table's user meets it.
#include <atomic>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "engine/probe.h"
#include "tests/support/faulty_files.h"
#include "tests/support/layouts.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_format.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

class SsdTableTest : public LayoutTest {
 protected:
  Config AdagradConfig() {
    Config config = MakeConfig(/*dim=*/4);
    config.optimizer.kind = OptimizerKind::kAdagrad;
    return config;
  }

  // Release 0.1 wrote these directories. They are never regenerated: every release must open them.
  Config CopyOfVersion1() {
    Config config = AdagradConfig();
    config.ssd = SsdConfig{.path = folder() / "copy"};
    fs::copy(SourcePath("tests/fixtures/ssd_v1") / (has("rocksdb") ? "rocksdb" : "log"),
             folder() / "copy", fs::copy_options::recursive);
    return config;
  }
};
INSTANTIATE_LAYOUTS(SsdTableTest, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(SsdTableTest, AFullDiskLosesNothing) {
  std::atomic<bool> full = false;
  const FaultyFiles disk(
      [&](const FileEvent& event) { return full && event.op == FileOp::kWrite ? ENOSPC : 0; });
  const Config config = AdagradConfig();
  auto table = Open(config);
  const std::vector<Key> keys = Range(0, 300);
  std::vector<float> rows = RandomFloats(keys.size() * 4, 1);
  ASSERT_OK(table->Upsert(keys, rows));
  ASSERT_OK(table->Commit());
  full = true;
  rows[0] = 5;
  ASSERT_OK(table->Upsert(Range(0, 1), std::span(rows).first(4)));
  EXPECT_TRUE(Fails(table->Commit(), Code::kResourceExhausted, "No space"));
  EXPECT_EQ(Rows(*table, keys), rows);
  full = false;
  ASSERT_OK(table->Commit());
  ASSERT_OK(table->Close({.commit = false}));
  EXPECT_EQ(Rows(*Open(config), keys), rows);
}

TEST_P(SsdTableTest, AReadErrorIsNeverAMissingKey) {
  std::atomic<bool> failing = false;
  const FaultyFiles disk(
      [&](const FileEvent& event) { return failing && event.op == FileOp::kRead ? EIO : 0; });
  const Config config = AdagradConfig();
  auto table = Open(config);
  ASSERT_OK(table->Upsert(Range(0, 300), RandomFloats(1200, 1)));
  const Contents before = ContentsOf(*table);
  ASSERT_OK(table->Close());
  table = Open(config);

  failing = true;
  const std::vector<Key> keys = Range(10, 2);
  std::vector<float> rows(8);
  std::vector<uint8_t> found(2);
  EXPECT_TRUE(Fails(table->Lookup(keys, rows, {.insert = true}), Code::kUnavailable));
  EXPECT_TRUE(Fails(table->Contains(keys, found), Code::kUnavailable));
  EXPECT_TRUE(Fails(table->Accumulate(keys, rows), Code::kUnavailable));
  failing = false;
  EXPECT_TRUE(Same(ContentsOf(*table), before));
}

TEST_P(SsdTableTest, AnotherDimOrOptimizerIsRefusedNamingBoth) {
  const Config config = AdagradConfig();
  ASSERT_OK(Open(config)->Close());
  Config other = config;
  other.dim = 8;
  other.optimizer.kind = OptimizerKind::kAdam;
  const absl::Status refusal = Table::Open(other).status();
  for (const char* word : {"dim 4", "dim 8", "adagrad", "adam"}) {
    EXPECT_TRUE(Fails(refusal, Code::kFailedPrecondition, word));
  }
}

TEST_P(SsdTableTest, OpensFormatVersion1) {
  const Config config = CopyOfVersion1();
  const auto table = Open(config);
  const std::vector<CommitInfo> commits = {{1, 10, "first"}, {2, 20, "second"}};
  EXPECT_EQ(Value(table->Commits()), commits);

  // The first commit has keys -5 to 394. The second erased those below 0 and rewrote 0 to 9.
  for (const bool second : {true, false}) {
    const Contents contents = ContentsOf(*table);
    EXPECT_EQ(contents.step, second ? 20 : 10);
    ASSERT_EQ(contents.rows.size(), second ? 395 : 400);
    for (const Key key : second ? Range(0, 395) : Range(-5, 400)) {
      const bool rewritten = second && key < 10;
      const auto value = static_cast<float>(rewritten ? -key : key);
      ASSERT_EQ(Rows(*table, {key}), (std::vector{value, value + 1, value + 2, value + 3}));
      ASSERT_EQ(contents.rows.at(key).state, std::vector(4, std::bit_cast<uint32_t>(0.5F)));
      ASSERT_EQ(contents.rows.at(key).step, rewritten ? 20 : 10);
    }
    ASSERT_OK(table->Rollback(1));
  }
}

TEST_P(SsdTableTest, ServesAndTrainsOnFromFormatVersion1) {
  const Config config = CopyOfVersion1();
  Config serving = config;
  serving.read_only = true;
  serving.optimizer = {};
  const auto reader = Open(serving);

  auto table = Open(config);
  const Contents second = ContentsOf(*table);
  ASSERT_OK(table->Erase(Range(0, 200)));
  ASSERT_OK(table->ApplyGradients(Range(390, 10), RandomFloats(40, 1)));
  const Contents third = ContentsOf(*table);
  ASSERT_EQ(Value(table->Commit()), 3);
  ASSERT_OK(table->Close());
  table = Open(config);
  EXPECT_TRUE(Same(ContentsOf(*table), third));
  ASSERT_OK(table->Rollback(2));
  EXPECT_TRUE(Same(ContentsOf(*table), second));
  EXPECT_EQ(Rows(*reader, Range(0, 395)), Rows(*table, Range(0, 395)));
}

// A directory is refused unless its text is the table's, so these never change.
TEST(SsdFormatTest, RowLayoutsKeepTheirWordsAndSizes) {
  const auto stored = [](const std::string& dtype, const std::string& optimizer) {
    const StoreSpec spec = StoreSpecOf(Value(ParseConfig(
        absl::StrCat("dim = 5\ndtype = '", dtype, "'\n[optimizer]\nkind = ", optimizer))));
    return absl::StrCat(spec.weights_layout, "| ", spec.layout.substr(spec.weights_layout.size()),
                        " | ", spec.row_bytes);
  };
  EXPECT_EQ(stored("float32", "'none'"), "dim 5, float32, | optimizer none | 48");
  EXPECT_EQ(stored("float16", "'sgd'"), "dim 5, float16, | optimizer sgd | 32");
  EXPECT_EQ(stored("bfloat16", "'sgd'\nmomentum = 0.9"),
            "dim 5, bfloat16, | optimizer sgd (momentum) | 48");
  EXPECT_EQ(stored("float16", "'rowwise_adagrad'"),
            "dim 5, float16, | optimizer rowwise_adagrad (accumulator) | 32");
  EXPECT_EQ(stored("float32", "'adam'"), "dim 5, float32, | optimizer adam (m, v) | 80");
  EXPECT_EQ(stored("float32", "'adamw'"), "dim 5, float32, | optimizer adamw (m, v) | 80");
  EXPECT_EQ(stored("float32", "'ftrl'"),
            "dim 5, float32, | optimizer ftrl (accumulator, linear) | 80");
  EXPECT_EQ(stored("float32", "'external'\nslots = ['b', 'a']"),
            "dim 5, float32, | optimizer external (b, a) | 80");
}

// The stored directories have no such entry.
TEST(SsdFormatTest, ARemovedSegmentIsAnEntryOfZeros) {
  ssd::Encoder fields;
  // Id, parent, the notes' length; segment, serial, record count, the bitmap's length.
  for (const uint64_t number : {9, 8, 0, 7, 0, 0, 0}) fields.Number(number);
  EXPECT_EQ(ssd::EncodeCommit(9, 8, "", {{7, nullptr}}, {}), std::move(fields).Seal());
}

}  // namespace
}  // namespace embertier::test
