// The work of import, export and diff, counted at two sizes.
#include <algorithm>
#include <atomic>
#include <bitset>
#include <cerrno>

#include "kernels/hash.h"
#include "tests/api/cli/run.h"
#include "tests/support/allocations.h"
#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

// Both sizes outgrow the buffers of an import, and go through its scratch files.
constexpr size_t kDim = 64;
constexpr size_t kRows = 80'000;
constexpr size_t kFactor = 4;

struct Work {
  uint64_t file_calls = 0;
  uint64_t file_bytes = 0;
  uint64_t allocations = 0;
  uint64_t allocated_bytes = 0;
};

Work WorkOf(const cli::Command& command, const std::map<std::string, std::string>& arguments) {
  std::atomic<uint64_t> calls = 0;
  std::atomic<uint64_t> bytes = 0;
  const FaultyFiles watch([&](const FileEvent& event) {
    ++calls;
    if (event.op == FileOp::kRead || event.op == FileOp::kWrite) bytes += event.size;
    return 0;
  });
  const Allocations before = AllocationsSoFar();
  EXPECT_FALSE(Value(RunHere(command, arguments)).failed);
  const Allocations after = AllocationsSoFar();
  return {calls, bytes, after.count - before.count, after.bytes - before.bytes};
}

// HierarchicalKV's files, in the order of a hash, as a hash table would write them.
void WriteSource(const fs::path& folder, size_t rows) {
  std::vector<Key> keys = Range(0, rows);
  std::ranges::sort(keys, {}, [](Key key) { return static_cast<uint32_t>(IndexHash(key)); });
  fs::create_directories(folder);
  WriteArray(folder / "keys", keys);
  WriteText(folder / "values", "");
  fs::resize_file(folder / "values", rows * kDim * sizeof(float));
}

// A table's index picks a bucket by these bits. Rows that arrive sorted by them crowd into one part
// of it after another, and each then probes past all the earlier ones.
void ExpectFirstRowsToSpreadOverAnIndex(const fs::path& keys_file) {
  std::vector<Key> keys(2000);
  const File file = Value(File::Open(keys_file, File::Mode::kRead));
  ASSERT_OK(file.ReadAt(0, std::as_writable_bytes(std::span(keys))));
  std::bitset<64> used;
  for (const Key key : keys) used.set(ScaleTo(static_cast<uint32_t>(IndexHash(key)), used.size()));
  EXPECT_TRUE(used.all()) << used;
}

TEST(CommandGrowth, ImportExportAndDiffWorkInProportionToTheRows) {
  std::map<std::string, std::vector<Work>> work;
  for (const size_t rows : {kRows, kRows * kFactor}) {
    const TempDir dir;
    const std::string snap = dir / "snap";
    WriteSource(dir / "in", rows);
    work["import"].push_back(WorkOf(
        cli::ImportCommand(), {{"--from", "hkv"}, {"SOURCE", dir / "in"}, {"SNAPSHOT", snap}}));
    work["export"].push_back(
        WorkOf(cli::ExportCommand(), {{"--to", "hkv"}, {"SNAPSHOT", snap}, {"DEST", dir / "out"}}));
    work["diff"].push_back(WorkOf(cli::DiffCommand(), {{"A", snap}, {"B", snap}}));
  }
  for (const auto& [name, sizes] : work) {
    for (const auto count :
         {&Work::file_calls, &Work::file_bytes, &Work::allocations, &Work::allocated_bytes}) {
      EXPECT_LE(sizes[1].*count, sizes[0].*count * kFactor * 3 / 2) << name;
    }
  }
}

// So many narrow rows go through scratch files in an import, and in a diff.
TEST(CommandGrowth, ImportKeepsRowsOutOfHashOrderAndFullScratchIsAClearError) {
  constexpr size_t kMany = 900'000;
  const TempDir dir;
  const std::string snap = dir / "snap";
  WriteArray(dir / "keys", Range(0, kMany));
  WriteArray(dir / "values", std::vector<float>(kMany));
  const auto import = [&] {
    return RunHere(cli::ImportCommand(),
                   {{"--from", "hkv"}, {"SOURCE", dir.path()}, {"SNAPSHOT", snap}});
  };
  const auto no_scratch = [](const FileEvent& event) {
    return event.op == FileOp::kWrite && event.path.find("-scratch-") != std::string::npos ? ENOSPC
                                                                                           : 0;
  };
  {
    const FaultyFiles files(no_scratch);
    EXPECT_TRUE(Fails(import(), Code::kResourceExhausted, "on another disk"));
    EXPECT_EQ(CountFiles(snap), 0);
  }
  ASSERT_OK(import());
  ASSERT_TRUE(Gives({"export", "--to", "hkv", snap, dir / "out"}, 0));
  ExpectFirstRowsToSpreadOverAnIndex(dir / "out/keys");
  const FaultyFiles files(no_scratch);
  EXPECT_TRUE(Fails(RunHere(cli::DiffCommand(), {{"A", snap}, {"B", snap}}),
                    Code::kResourceExhausted, "set TMPDIR"));
}

}  // namespace
}  // namespace embertier::test
