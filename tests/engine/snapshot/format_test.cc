// The files of a snapshot: their writer, their reader, and the kept example of each version.
#include <atomic>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "engine/snapshot/reader.h"
#include "engine/snapshot/writer.h"
#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
using snapshot::Manifest;

// Row k has step k, weights k and state -k.
absl::Status WriteRows(const fs::path& folder, size_t dim, size_t count,
                       snapshot::WriteOptions options) {
  Manifest manifest{.schema = {dim, DType::kFloat32, {{"accumulator", 0, 1}}}};
  manifest.schema.delta = !options.erased.empty();
  if (manifest.schema.delta) manifest.parent = {1};
  const RowLayout layout = manifest.schema.layout();
  ASSIGN_OR_RETURN(const auto writer,
                   snapshot::Writer::Begin(folder, manifest, std::move(options)));
  std::vector<std::byte> rows(count * layout.row_bytes());
  for (size_t i = 0; i < count; ++i) {
    std::byte* row = &rows[i * layout.row_bytes()];
    RowLayout::Meta(row).step = i;
    std::fill_n(reinterpret_cast<float*>(RowLayout::Weights(row)), dim, i);
    *layout.State(row) = -static_cast<float>(i);
  }
  RETURN_IF_ERROR(writer->Append(Range(0, count), rows.data()));
  return writer->Finish().status();
}

// Checks that the rows are those of WriteRows, and counts them.
absl::StatusOr<size_t> ReadRows(const fs::path& folder, std::vector<Key>* erased = nullptr) {
  ASSIGN_OR_RETURN(const Manifest manifest, snapshot::ReadManifest(folder));
  const size_t dim = manifest.schema.dim;
  snapshot::Reader reader(folder, manifest, {.slots = manifest.schema.slots});
  for (int64_t next = 0;;) {
    ASSIGN_OR_RETURN(const snapshot::Chunk* batch, reader.Next());
    if (batch == nullptr) return next;
    if (erased != nullptr)
      erased->insert(erased->end(), batch->erased.begin(), batch->erased.end());
    for (size_t i = 0; i < batch->keys.size(); ++i, ++next) {
      const auto value = static_cast<float>(next);
      if (batch->keys[i] != next || batch->steps[i] != next || batch->state[i] != -value ||
          batch->weights[i * dim] != value || batch->weights[i * dim + dim - 1] != value) {
        return absl::InternalError(absl::StrCat("row ", next, " is wrong"));
      }
    }
  }
}

TEST(SnapshotFormat, RowsSpanPartsWhateverCountWasExpected) {
  const TempDir dir;
  for (const size_t rows : {0, 1, 31, 32, 33, 100}) {
    for (const auto expected : {std::optional<uint64_t>(), {rows}, {rows / 2}, {rows + 7}}) {
      // 32 rows a part.
      ASSERT_OK(WriteRows(dir.path(), 3, rows,
                          {.erased = {-5, -6}, .expected_rows = expected, .part_bytes = 1024}));
      std::vector<Key> erased;
      EXPECT_EQ(Value(ReadRows(dir.path(), &erased)), rows);
      EXPECT_EQ(erased, (std::vector<Key>{-5, -6}));
      const size_t parts = ManifestOf(dir.path()).shares[0].parts.size();
      EXPECT_GE(parts * 32, rows);
      EXPECT_EQ(CountFiles(dir.path()), parts + 1);
    }
  }
}

TEST(SnapshotFormat, LargePartsSpanBlocksConcurrently) {
  const TempDir dir;
  ASSERT_OK(WriteRows(dir.path(), 1025, 4500, {.erased = Range(-600'000, 600'000)}));
  std::vector<Key> erased;
  EXPECT_EQ(Value(ReadRows(dir.path(), &erased)), 4500);
  EXPECT_TRUE(erased == Range(-600'000, 600'000));
}

TEST(SnapshotFormat, EveryFlippedByteIsNoticed) {
  const TempDir dir;
  ASSERT_OK(WriteRows(dir.path(), 2, 3, {.erased = {9}}));
  for (const fs::path& file : {LastPart(dir.path()), dir / "manifest.json"}) {
    const std::string good = ReadText(file);
    const File out = Value(File::Open(file, File::Mode::kUpdate));
    for (size_t i = 0; i < good.size(); ++i) {
      const char flipped = static_cast<char>(good[i] ^ (1 << i % 8));
      ASSERT_OK(out.WriteAt(i, std::as_bytes(std::span(&flipped, 1))));
      const absl::Status status = ReadRows(dir.path()).status();
      ASSERT_NE(status.message().find(file.native()), std::string::npos) << i << ": " << status;
      ASSERT_TRUE(Fails(status, Code::kDataLoss, "--skip-damaged")) << i;
      ASSERT_OK(out.WriteAt(i, std::as_bytes(std::span(&good[i], 1))));
    }
  }
  EXPECT_EQ(Value(ReadRows(dir.path())), 3);
}

class EditedManifest : public testing::Test {
 protected:
  EditedManifest() {
    EXPECT_OK(WriteRows(dir_.path(), 2, 3, {}));
    text_ = ReadText(dir_ / "manifest.json");
  }

  absl::Status ReadWith(const std::string& from, const std::string& to) {
    std::string text = absl::StrReplaceAll(text_, {{from, to}});
    EXPECT_NE(text, text_) << from;
    snapshot::Seal(text);
    WriteText(dir_ / "manifest.json", text);
    return ReadRows(dir_.path()).status();
  }

  TempDir dir_;
  std::string text_;
};

TEST_F(EditedManifest, NewerVersionIsRefusedByName) {
  EXPECT_TRUE(Fails(ReadWith("\"version\": 1", "\"version\": 3"), Code::kFailedPrecondition,
                    "format version 3"));
  EXPECT_TRUE(Fails(WriteRows(dir_.path(), 2, 3, {}), Code::kFailedPrecondition, "version 3"));
}

TEST_F(EditedManifest, OneFlippedBitIsMendedAndNotTakenForAVersion) {
  for (const char* field : {"\"version\": 1", "\"checksum\": \"", "\"rows\": 3", "{"}) {
    std::string text = text_;
    text[text.find(field) + std::strlen(field) - 1] ^= 2;
    EXPECT_TRUE(Fails(snapshot::ParseManifest(text), Code::kDataLoss)) << field;
    EXPECT_EQ(snapshot::MendOneBit(text), text_) << field;
    text.back() ^= 1;
    EXPECT_FALSE(snapshot::MendOneBit(text)) << field;
  }
}

TEST_F(EditedManifest, ClaimsAreCheckedBeforeMemoryIsTaken) {
  EXPECT_TRUE(Fails(ReadWith("\"rows\": 3", "\"rows\": 4000000000"), Code::kDataLoss, "bytes"));
  EXPECT_TRUE(Fails(ReadWith("\"rows\": 3", "\"rows\": 1e30"), Code::kDataLoss, "\"rows\""));
  EXPECT_TRUE(Fails(ReadWith("\"dim\": 2", "\"dim\": 65537"), Code::kDataLoss, "\"dim\""));
  EXPECT_TRUE(Fails(ReadWith("\"width\": 1", "\"width\": -1"), Code::kDataLoss, "\"width\""));
  EXPECT_TRUE(Fails(ReadWith("\"shard_count\": 1", "\"shard_count\": 2"), Code::kDataLoss,
                    "1 of 2 shards"));
}

TEST_F(EditedManifest, PartsStayInTheFolder) {
  EXPECT_TRUE(Fails(ReadWith("\"part-", "\"../part-"), Code::kDataLoss, "\"file\""));
}

TEST(SnapshotFormat, WhatCouldNotBeLoadedIsNotSaved) {
  const TempDir dir;
  EXPECT_TRUE(Fails(WriteRows(dir.path(), snapshot::kMaxDim + 1, 1, {}), Code::kOutOfRange, "dim"));
  EXPECT_EQ(CountFiles(dir.path()), 0);
}

TEST(SnapshotFormat, AUrlIsNoFolder) {
  const TempDir dir;
  const fs::path before = fs::current_path();
  fs::current_path(dir.path());
  const auto table = Open(HostOnly(2));
  for (const char* url : {"s3://bucket/a", "s3:/bucket/a", "file:///a", "simplecache::gs://a"}) {
    EXPECT_TRUE(Fails(table->Save(url), Code::kInvalidArgument, "is a URL"));
    EXPECT_TRUE(Fails(table->Load(url), Code::kInvalidArgument, "is a URL"));
  }
  EXPECT_EQ(CountFiles(dir.path()), 0);
  for (const char* folder : {"./s3:/bucket", "at 12:30/a", "step:", "a/b:/c"}) {
    EXPECT_OK(table->Save(folder));
    EXPECT_OK(table->Load(folder));
  }
  fs::current_path(before);
}

TEST(SnapshotFormat, SaveLeavesOtherFilesAlone) {
  const TempDir dir;
  WriteText(dir / "model.safetensors", "dense weights");
  ASSERT_OK(WriteRows(dir.path(), 2, 3, {}));
  ASSERT_OK(WriteRows(dir.path(), 2, 4, {}));
  EXPECT_EQ(ReadText(dir / "model.safetensors"), "dense weights");
  EXPECT_EQ(CountFiles(dir.path()), 3);

  WriteText(dir / "manifest.json", R"({"name": "a web app"})");
  EXPECT_TRUE(Fails(WriteRows(dir.path(), 2, 3, {}), Code::kFailedPrecondition, "manifest.json"));
  EXPECT_EQ(ReadText(dir / "manifest.json"), R"({"name": "a web app"})");
}

// Two parts and a manifest are each opened, written and synced. With fewer, the hooks miss some.
constexpr int kFewestOperations = 9;

TEST(SnapshotFormat, ErrorAtAnyPointOfASaveLeavesAWholeSnapshot) {
  const TempDir dir;
  int failing = 0;
  for (;; ++failing) {
    ASSERT_OK(WriteRows(dir.path(), 3, 5, {}));
    std::atomic<int> operations = 0;
    std::atomic<bool> renamed = false;
    std::atomic<bool> durable = false;  // From here on, errors only leave litter.
    absl::Status status;
    {
      const FaultyFiles files([&](const FileEvent& event) {
        if (durable || event.op == FileOp::kCrashPoint) return 0;
        if (operations++ == failing) return EIO;
        durable = renamed && event.op == FileOp::kSyncDirectory;
        if (event.op == FileOp::kRename) renamed = true;
        return 0;
      });
      status = WriteRows(dir.path(), 3, 40, {.part_bytes = 1024});
    }
    ASSERT_EQ(status.ok(), operations <= failing) << failing << ": " << status;
    ASSERT_EQ(Value(ReadRows(dir.path())), renamed ? 40 : 5) << failing;
    ASSERT_TRUE(renamed || CountFiles(dir.path()) == 2) << failing;
    if (status.ok()) break;
  }
  EXPECT_GT(failing, kFewestOperations);
}

TEST(SnapshotFormat, PowerCutAtAnyPointOfASaveLeavesAWholeSnapshot) {
  int cut = 0;
  for (;; ++cut) {
    const TempDir dir;
    ASSERT_OK(WriteRows(dir.path(), 3, 5, {}));
    std::atomic<int> operations = 0;
    bool saved = false;
    {
      std::optional<ForgetfulFiles> files;
      files.emplace([&](const FileEvent&) {
        if (operations++ != cut) return 0;
        files->CutPower(cut);
        return EIO;
      });
      saved = WriteRows(dir.path(), 3, 40, {.part_bytes = 1024}).ok();
      if (operations <= cut) files->CutPower(0);
    }
    const size_t rows = Value(ReadRows(dir.path()));
    ASSERT_TRUE(rows == 40 || (rows == 5 && !saved)) << cut;
    if (operations <= cut) break;
  }
  EXPECT_GT(cut, kFewestOperations);
}

// tests/fixtures/snapshot_v1 is never rewritten. Two shards of a bfloat16 Adam table saved keys
// -2 to 3 at step 7; the delta, at step 8, changes key 1, erases key 2 and adds key 4. Key k has
// weights (k, 0.5, -2), each m of k / 4 and each v of 3; the delta's rows have 8 for 0.5.
TEST(SnapshotFormat, Version1StillLoads) {
  const fs::path fixture = SourcePath("tests/fixtures/snapshot_v1");
  const auto table = Open(HostOnly(3, OptimizerKind::kAdam));
  const auto expect_rows = [&](const std::vector<Key>& keys, const std::vector<Key>& changed) {
    const Contents contents = ContentsOf(*table);
    ASSERT_EQ(contents.rows.size(), keys.size());
    for (const Key key : keys) {
      const bool newer = std::ranges::count(changed, key) > 0;
      const auto k = static_cast<float>(key);
      std::vector<float> weights(3);
      std::vector<float> state(6);
      ASSERT_OK(table->Lookup({&key, 1}, weights, {.state = state}));
      EXPECT_EQ(weights, (std::vector<float>{k, newer ? 8 : 0.5F, -2}));
      EXPECT_EQ(state, (std::vector<float>{k / 4, k / 4, k / 4, 3, 3, 3}));
      EXPECT_EQ(contents.rows.at(key).step, newer ? 8 : 7);
    }
    EXPECT_EQ(contents.step, changed.empty() ? 7 : 8);
  };
  ASSERT_OK(table->Load(fixture / "full"));
  expect_rows({-2, -1, 0, 1, 2, 3}, {});
  ASSERT_OK(table->Load(fixture / "delta"));
  expect_rows({-2, -1, 0, 1, 3, 4}, {1, 4});
}

}  // namespace
}  // namespace embertier::test
