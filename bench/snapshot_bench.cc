// Saves and loads beside plain file I/O on the same bytes, and deltas and commits beside a full
// save. EMBERTIER_BENCH_MIB sets the table's size (2048); the files go under TMPDIR.
#include <fcntl.h>

#include <cstdlib>
#include <filesystem>

#include "api/cli/workload.h"
#include "base/file.h"
#include "bench/harness.h"
#include "embertier/table.h"
#include "tests/support/files.h"

namespace embertier::bench {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDim = 64;
constexpr size_t kSavedRowBytes = sizeof(Key) + sizeof(int64_t) + 2 * kDim * sizeof(float);
constexpr size_t kPlainBlock = size_t{4} << 20;
constexpr size_t kBatch = 8192;
constexpr int kTurns = 3;

uint64_t TableRows() {
  const char* const mib = std::getenv("EMBERTIER_BENCH_MIB");
  const uint64_t bytes = (mib == nullptr ? 2048 : std::strtoull(mib, nullptr, 10)) << 20;
  return std::max<uint64_t>(bytes / kSavedRowBytes, 100);
}

Config MakeConfig(uint64_t host_rows) {
  Config config{.name = "bench", .dim = kDim};
  config.initializer.kind = InitializerKind::kUniform;
  config.optimizer.kind = OptimizerKind::kAdagrad;
  config.host.rows = host_rows;
  return config;
}

// A step on every `stride`-th row from `first`.
void Train(Table& table, uint64_t rows, uint64_t first, uint64_t stride) {
  const std::vector<float> grads(kBatch * kDim, 0.1F);
  std::vector<Key> keys;
  for (uint64_t rank = first; rank < rows; rank += stride) {
    keys.push_back(KeyOfRank(rank));
    if (keys.size() < kBatch && rank + stride < rows) continue;
    Must(table.ApplyGradients(keys, std::span(grads).first(keys.size() * kDim)));
    keys.clear();
  }
}

void WritePlainly(const fs::path& path, uint64_t bytes) {
  std::vector<Key> block(kPlainBlock / sizeof(Key));
  for (size_t i = 0; i < block.size(); ++i) block[i] = KeyOfRank(i);
  const File file = Must(File::Open(path, File::Mode::kCreate));
  for (uint64_t at = 0; at < bytes; at += kPlainBlock) {
    Must(
        file.WriteAt(at, std::as_bytes(std::span(block)).first(std::min(kPlainBlock, bytes - at))));
  }
  Must(file.Sync());
}

void ReadPlainly(const fs::path& folder) {
  std::vector<std::byte> block(kPlainBlock);
  for (const std::string& name : Must(ListDirectory(folder))) {
    const File file = Must(File::Open(folder / name, File::Mode::kRead));
    const uint64_t bytes = Must(file.Size());
    for (uint64_t at = 0; at < bytes; at += kPlainBlock) {
      Must(file.ReadAt(at, std::span(block).first(std::min(kPlainBlock, bytes - at))));
    }
  }
}

void DropFromCache(const fs::path& folder) {
  for (const std::string& name : Must(ListDirectory(folder))) {
    posix_fadvise(Must(File::Open(folder / name, File::Mode::kRead)).fd(), 0, 0,
                  POSIX_FADV_DONTNEED);
  }
}

// Durably, so that the next turn does not pay for it.
void Remove(const fs::path& path) {
  fs::remove_all(path);
  Must(SyncDirectory(path.parent_path()));
}

void SaveAndLoad(uint64_t rows) {
  const test::TempDir dir;
  const fs::path snap = dir / "snapshot";
  const uint64_t bytes = rows * kSavedRowBytes;
  const double mib = static_cast<double>(bytes) / (1 << 20);
  std::unique_ptr<Table> table = Must(Table::Open(MakeConfig(rows)));
  Train(*table, rows, 0, 1);
  const Timings save = Interleave(
      {{"plain", [&] { WritePlainly(dir / "plain", bytes); }, [&] { Remove(dir / "plain"); }},
       {"save", [&] { Must(table->Save(snap)); }, [&] { Remove(snap); }}},
      kTurns);
  Report("snapshot/save", {{"MiB/s", mib / save.Median(1)},
                           {"plain_MiB/s", mib / save.Median(0)},
                           {"vs_plain", save.Speedup(1, 0)}});
  Remove(dir / "plain");

  const auto load = [&] { Must(table->Load(snap)); };
  const auto chill = [&] { DropFromCache(snap); };
  const auto reopen = [&] {
    table.reset();
    table = Must(Table::Open(MakeConfig(rows)));
    chill();
  };
  const Timings read = Interleave(
      {{"plain", [&] { ReadPlainly(snap); }, chill}, {"new", load, reopen}, {"used", load, chill}},
      kTurns);
  for (const size_t i : {1, 2}) {
    Report(i == 1 ? "snapshot/load" : "snapshot/load_over_rows",
           {{"MiB/s", mib / read.Median(i)},
            {"plain_MiB/s", mib / read.Median(0)},
            {"vs_plain", read.Speedup(i, 0)}});
  }
}

// What it costs to keep a step that changed 1% of the rows, as a share of a full save.
void OnePercent(uint64_t rows, bool ssd) {
  const test::TempDir dir;
  Config config = MakeConfig(ssd ? rows / 8 : rows);
  if (ssd) config.ssd = {.path = dir / "table"};
  const std::unique_ptr<Table> table = Must(Table::Open(config));
  Train(*table, rows, 0, 1);
  if (ssd) Must(table->Commit());
  Must(table->Save(dir / "full"));
  uint64_t turn = 0;
  const auto change = [&] { Train(*table, rows, turn++ % 100, 100); };
  const auto save = [&](const std::string& name, bool delta) {
    Must(table->Save(dir / name, {.delta = delta}));
  };
  std::vector<Contender> contenders = {
      {"full", [&] { save("full", false); }, [&] { Remove(dir / "full"); }},
      {"delta", [&] { save("delta" + std::to_string(turn), true); }, change}};
  if (ssd) {
    contenders.push_back({"commit", [&] { Must(table->Commit()); },
                          [&] {
                            Must(table->Commit());
                            change();
                          }});
    // The delta's own 1% only, not also that of the commit before it.
    contenders[1].prepare = [&] {
      save("between" + std::to_string(turn), true);
      change();
    };
  }
  const Timings timings = Interleave(contenders, kTurns);
  for (size_t i = 1; i < contenders.size(); ++i) {
    Report(std::string(ssd ? "snapshot/ssd_" : "snapshot/host_") + contenders[i].name,
           {{"seconds", timings.Median(i)},
            {"full_save_seconds", timings.Median(0)},
            {"share_of_full_save", timings.Speedup(0, i)}});
  }
  Must(table->Close());
}

}  // namespace
}  // namespace embertier::bench

int main(int argc, char** argv) {
  namespace bench = embertier::bench;
  bench::Select(argc, argv);
  const uint64_t rows = bench::TableRows();
  if (bench::Selected("snapshot/save snapshot/load")) bench::SaveAndLoad(rows);
  if (bench::Selected("snapshot/host_delta")) bench::OnePercent(rows, /*ssd=*/false);
  if (bench::Selected("snapshot/ssd_delta snapshot/ssd_commit")) bench::OnePercent(rows, true);
}
