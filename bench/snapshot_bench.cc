// Saves and loads beside plain file I/O on the same bytes, and deltas and commits beside a full
// save. EMBERTIER_BENCH_MIB sets the table's size (2048); the files go under TMPDIR.
#include <fcntl.h>

#include <cstdlib>
#include <filesystem>

#include "api/cli/workload.h"
#include "base/file.h"
#include "bench/cases.h"
#include "embertier/table.h"
#include "tests/support/files.h"

namespace embertier::bench {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDim = 64;
constexpr size_t kSavedRowBytes = sizeof(Key) + sizeof(int64_t) + 2 * kDim * sizeof(float);
constexpr size_t kPlainBlock = size_t{4} << 20;
constexpr size_t kBatch = 8192;
constexpr int kRounds = 3;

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

class SaveAndLoad {
 public:
  explicit SaveAndLoad(uint64_t rows) : rows_(rows), table_(Must(Table::Open(MakeConfig(rows)))) {
    Train(*table_, rows, 0, 1);
  }

  Figures Save(State& state) {
    const fs::path plain = dir_ / "plain";
    const Timings timings = Interleave(
        state, {{[&] { WritePlainly(plain, rows_ * kSavedRowBytes); }, [&] { Remove(plain); }},
                {[&] { Must(table_->Save(snapshot_)); }, [&] { Remove(snapshot_); }}});
    Remove(plain);
    return BesidePlain(timings, 1);
  }

  // Into a new table, and over the rows of that one.
  std::vector<Figures> Load(State& state) {
    if (!fs::exists(snapshot_)) Must(table_->Save(snapshot_));
    const auto load = [&] { Must(table_->Load(snapshot_)); };
    const auto chill = [&] { DropFromCache(snapshot_); };
    const auto reopen = [&] {
      table_.reset();
      table_ = Must(Table::Open(MakeConfig(rows_)));
      chill();
    };
    const Timings timings = Interleave(
        state, {{[&] { ReadPlainly(snapshot_); }, chill}, {load, reopen}, {load, chill}});
    return {BesidePlain(timings, 1), BesidePlain(timings, 2)};
  }

 private:
  Figures BesidePlain(const Timings& timings, size_t contender) const {
    const double mib = static_cast<double>(rows_ * kSavedRowBytes) / (1 << 20);
    return {{"MiB/s", mib / timings.Median(contender)},
            {"plain_MiB/s", mib / timings.Median(0)},
            {"vs_plain", timings.Speedup(contender, 0)}};
  }

  const uint64_t rows_;
  const test::TempDir dir_;
  const fs::path snapshot_ = dir_ / "snapshot";
  std::unique_ptr<Table> table_;
};

// What it costs to keep a step that changed 1% of the rows, as a share of a full save: by a delta
// and, with an SSD tier, by a commit.
std::vector<Figures> OnePercent(State& state, uint64_t rows, bool ssd) {
  FreeShared();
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
      {[&] { save("full", false); }, [&] { Remove(dir / "full"); }},
      {[&] { save("delta" + std::to_string(turn), true); }, change}};
  if (ssd) {
    contenders.push_back({[&] { Must(table->Commit()); },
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
  const Timings timings = Interleave(state, contenders);
  Must(table->Close());
  std::vector<Figures> figures;
  for (size_t i = 1; i < contenders.size(); ++i) {
    figures.push_back({{"seconds", timings.Median(i)},
                       {"full_save_seconds", timings.Median(0)},
                       {"share_of_full_save", timings.Speedup(0, i)}});
  }
  return figures;
}

}  // namespace

void AddCases() {
  const uint64_t rows = TableRows();
  const auto shared = [=]() -> SaveAndLoad& { return Shared<SaveAndLoad>("table", rows); };
  AddCase("snapshot/save", kRounds, [=](State& state) { return shared().Save(state); });
  AddJointCases({"snapshot/load", "snapshot/load_over_rows"}, kRounds,
                [=](State& state) { return shared().Load(state); });
  AddCase("snapshot/host_delta", kRounds,
          [=](State& state) { return OnePercent(state, rows, /*ssd=*/false)[0]; });
  AddJointCases({"snapshot/ssd_delta", "snapshot/ssd_commit"}, kRounds,
                [=](State& state) { return OnePercent(state, rows, /*ssd=*/true); });
}

}  // namespace embertier::bench
