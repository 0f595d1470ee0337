// The log engine against the RocksDB engine: reads, sustained overwrite, and whole training steps;
// then how the log's costs grow with its size.
//
// Each engine is filled once, under TMPDIR, and every case uses that directory.
// EMBERTIER_BENCH_SCALE shrinks the tables.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <random>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "api/cli/workload.h"
#include "base/file.h"
#include "bench/cases.h"
#include "bench/machine.h"
#include "embertier/table.h"
#include "engine/probe.h"
#include "tests/support/files.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/key_index.h"
#include "tiers/ssd/log_format.h"
#include "tiers/ssd/record_reader.h"

namespace embertier::bench {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDim = 64;
constexpr size_t kBatch = 16384;
// Alone, RocksDB gets more memory than a table gives it: 384 MiB memtables and a 512 MiB cache.
constexpr ssd::Tuning kTuning = {.rocksdb_scale = 8};

double Scale() {
  const char* scale = std::getenv("EMBERTIER_BENCH_SCALE");
  return scale != nullptr ? std::strtod(scale, nullptr) : 1;
}

size_t Scaled(double amount, size_t least = 1) {
  return std::max(least, static_cast<size_t>(amount * Scale()));
}

std::vector<std::vector<Key>> DistinctBatches(KeySampler& sampler, size_t count, size_t size) {
  std::vector<std::vector<Key>> batches(count);
  for (std::vector<Key>& batch : batches) {
    for (absl::flat_hash_set<Key> seen; batch.size() < size;) {
      const Key key = KeyOfRank(sampler.NextRank());
      if (seen.insert(key).second) batch.push_back(key);
    }
  }
  return batches;
}

// Calls `visit` with the keys of ranks [0, count), a batch at a time.
void ForEachBatch(size_t count, const std::function<void(std::span<const Key>)>& visit) {
  std::vector<Key> keys;
  for (size_t rank = 0; rank < count; visit(keys)) {
    for (keys.clear(); keys.size() < kBatch && rank < count;) keys.push_back(KeyOfRank(rank++));
  }
}

// Lookups and Adagrad on one table, with each batch prefetched during the one before.
class Trainer {
 public:
  Trainer(const Config& config, size_t rows)
      : table_(Must(Table::Open(config))),
        sampler_(rows, 1.05, /*seed=*/5),
        prefetch_(config.ssd.has_value()) {}
  ~Trainer() { Must(table_->Close({.commit = false})); }

  Table& table() { return *table_; }

  void Draw(size_t steps) {
    batches_.assign(steps, std::vector<Key>(kBatch));
    for (std::vector<Key>& batch : batches_) sampler_.Fill(batch);
  }

  void Train() {
    for (size_t i = 0; i < batches_.size(); ++i) {
      if (prefetch_ && i + 1 < batches_.size()) Must(table_->Prefetch(batches_[i + 1]));
      Must(table_->Lookup(batches_[i], rows_));
      Must(table_->ApplyGradients(batches_[i], gradients_));
    }
  }

  void LookUp(std::span<const Key> keys) {
    for (size_t first = 0; first < keys.size(); first += kBatch) {
      const auto batch = keys.subspan(first, std::min(kBatch, keys.size() - first));
      Must(table_->Lookup(batch, std::span(rows_).first(batch.size() * kDim)));
    }
  }

  double ReadsSoFar() { return static_cast<double>(Must(table_->GetStats()).tiers.back().hits); }

 private:
  std::unique_ptr<Table> table_;
  KeySampler sampler_;
  bool prefetch_;
  std::vector<std::vector<Key>> batches_;
  std::vector<float> rows_ = std::vector<float>(kBatch * kDim);
  std::vector<float> gradients_ = std::vector<float>(kBatch * kDim, 0.01F);
};

class Comparison {
 public:
  Comparison() {
    for (const SsdEngine engine : {SsdEngine::kLog, SsdEngine::kRocksDb}) {
      Side& side = sides_[static_cast<size_t>(engine)];
      side.ssd = {.path = folder_ / std::to_string(static_cast<int>(engine)), .engine = engine};
      side.home = Must(ssd::OpenEngine(side.ssd, spec_, kTuning));
      ForEachBatch(rows_, [&](auto keys) { Must(side.home->Write(keys, buffer_.data())); });
      Must(side.home->Settle());
    }
    // A new log has no garbage, which would flatter it. RocksDB compacts from the start.
    KeySampler sampler(rows_, 0, /*seed=*/1);
    for (size_t written = 0; written < 2 * rows_; written += batch_) {
      Must(log().home->Write(DistinctBatches(sampler, 1, batch_)[0], buffer_.data()));
    }
    Must(log().home->Settle());
    SyncAll(folder_.path());
  }

  // A turn ends when compaction has caught up. `synced` adds the wait until the disk has it all.
  Figures Overwrite(State& state) {
    if (!log().home) OpenEngines(/*direct=*/false);
    KeySampler sampler(rows_, 0, /*seed=*/2);
    std::vector<std::vector<Key>> batches;
    const size_t count = std::max<size_t>(1, rows_ / 4 / batch_);
    std::vector<Contender> contenders;
    for (Side& side : sides_) {
      const auto write = [&] {
        for (const auto& keys : batches) Must(side.home->Write(keys, buffer_.data()));
        Must(side.home->Settle());
      };
      const auto prepare = [&] {
        if (&side == &log()) batches = DistinctBatches(sampler, count, batch_);
        WarmUp(side.ssd.path);
      };
      contenders.push_back({write, prepare});
      contenders.push_back({[&] { SyncAll(side.ssd.path); }});
    }
    const auto compacted = [&] {
      TierStats stats;
      log().home->Describe(stats);
      return static_cast<double>(stats.compaction_bytes) / static_cast<double>(spec_.row_bytes + 8);
    };
    const double before = compacted();
    const Timings timings = Interleave(state, contenders, /*warm_ups=*/0);
    // Compaction comes in bursts, so totals are fairer than medians.
    const auto total = [&](size_t i) { return timings.Total(i); };
    const auto rows = static_cast<double>(state.iterations() * count * batch_);
    const auto row_bytes = static_cast<double>(spec_.row_bytes);
    double directory_bytes = 0;
    ForEachFile(log().ssd.path, [&](const File& file) { directory_bytes += Must(file.Size()); });
    return {{"log_rows_per_s", rows / total(0)},
            {"rocksdb_rows_per_s", rows / total(2)},
            {"speedup", total(2) / total(0)},
            {"speedup_synced", (total(2) + total(3)) / (total(0) + total(1))},
            {"write_amplification",
             (1 + (compacted() - before) / rows) * (1 + ssd::RecordOverhead(false) / row_bytes)},
            {"directory_over_live", directory_bytes / (static_cast<double>(rows_) * row_bytes)}};
  }

  Figures Read(State& state, bool direct) {
    CommitAndClose();
    OpenEngines(direct);
    KeySampler sampler(rows_, 0, /*seed=*/3);
    std::vector<std::vector<Key>> batches;
    const size_t count = Scaled(direct ? 2 : 16);
    std::vector<uint8_t> found(batch_);
    std::vector<Contender> contenders;
    for (Side& side : sides_) {
      const auto read = [&] {
        for (const auto& keys : batches) {
          Must(side.home->Read(keys, buffer_.data(), found.data()));
          if (std::ranges::count(found, 0) != 0) Must(absl::InternalError("a key is missing"));
        }
      };
      const auto prepare = [&] {
        if (&side == &log()) batches = DistinctBatches(sampler, count, batch_);
        if (!direct) WarmUp(side.ssd.path);
      };
      contenders.push_back({read, prepare});
    }
    const Timings timings = Interleave(state, contenders);
    for (Side& side : sides_) side.home.reset();
    const auto rows = static_cast<double>(count * batch_);
    return {{"log_rows_per_s", rows / timings.Median(0)},
            {"rocksdb_rows_per_s", rows / timings.Median(1)},
            {"speedup", timings.Speedup(0, 1)}};
  }

  // Random direct reads of 4 KiB from one thread, 256 at a time, with nothing done to them.
  Figures ReadDisk(State& state) {
    CommitAndClose();
    const File data = Must(File::Open(ssd::Directory::PathFor(log().ssd, {}) / "data",
                                      File::Mode::kRead, /*direct=*/true));
    ssd::RecordReader reader(data, /*direct=*/true, /*io_uring=*/true);
    // The file's end may be unwritten, and would read faster than the disk.
    const uint64_t blocks = rows_ * spec_.row_bytes / ssd::kBlockBytes;
    std::mt19937_64 random(4);
    std::vector<ssd::RecordReader::Range> reads(Scaled(50000), {0, ssd::kBlockBytes});
    const Contender disk = {[&] { Must(reader.Read(reads, [](size_t, const std::byte*) {})); },
                            [&] {
                              for (auto& read : reads) read.start = random() % blocks * read.size;
                            }};
    const Timings timings = Interleave(state, {disk});
    return {{"reads_per_s", static_cast<double>(reads.size()) / timings.Median(0)}};
  }

  Figures Step(State& state, bool direct, int percent) {
    CommitAndClose();
    if (!in_memory_) FillMemory();
    const size_t host_rows = rows_ * percent / 100;
    absl::flat_hash_set<Key> hottest;
    ForEachBatch(host_rows, [&](auto keys) { hottest.insert(keys.begin(), keys.end()); });
    const size_t steps = Scaled(direct && percent < 100 ? 20 : 60, 3);
    std::vector<std::unique_ptr<Trainer>> trainers;
    std::vector<Contender> contenders;
    const auto enter = [&](Trainer* trainer, const fs::path& cached) {
      const auto prepare = [=] {
        trainer->Draw(steps);
        AwaitQuiet();
        if (!cached.empty()) WarmUp(cached);
      };
      contenders.push_back({[=] { trainer->Train(); }, prepare});
    };
    for (Side& side : sides_) {
      Config config = TableConfig();
      side.ssd.direct_io = direct;
      config.ssd = side.ssd;
      // The host tier's shards fill unevenly, so "all rows" needs a margin.
      config.host.rows = percent == 100 ? rows_ + rows_ / 16 : host_rows;
      Trainer& trainer = *trainers.emplace_back(std::make_unique<Trainer>(config, rows_));
      // Training alone would take thousands of steps to fill the host tier.
      std::vector<Key> keys = side.stored_order;
      std::erase_if(keys, [&](Key key) { return !hottest.contains(key); });
      if (!direct) WarmUp(side.ssd.path);
      trainer.LookUp(keys);
      trainer.Draw(Scaled(percent == 10 ? 200 : 20));
      trainer.Train();
      enter(&trainer, direct || percent == 100 ? fs::path() : side.ssd.path);
    }
    enter(in_memory_.get(), {});
    const double before = trainers[0]->ReadsSoFar();
    const Timings timings = Interleave(state, contenders, /*warm_ups=*/0);
    const auto keys = static_cast<double>(steps * kBatch);
    return {{"log_keys_per_s", keys / timings.Median(0)},
            {"rocksdb_keys_per_s", keys / timings.Median(1)},
            {"memory_keys_per_s", keys / timings.Median(2)},
            {"speedup", timings.Speedup(0, 1)},
            {"of_memory", timings.Speedup(0, 2)},
            {"ssd_reads_per_step", (trainers[0]->ReadsSoFar() - before) /
                                       static_cast<double>(state.iterations() * steps)}};
  }

 private:
  struct Side {
    SsdConfig ssd;
    std::unique_ptr<ssd::Engine> home;
    std::vector<Key> stored_order;
  };

  static Config TableConfig() {
    Config config{.name = "bench", .dim = kDim};
    config.optimizer.kind = OptimizerKind::kAdagrad;
    return config;
  }

  // Stored rows: a zeroed header, then weights and accumulators that are ordinary numbers.
  std::vector<std::byte> SomeRows() const {
    const size_t width = spec_.row_bytes / sizeof(float);
    std::vector<float> values(kBatch * width);
    std::mt19937 random(6);
    std::uniform_real_distribution<float> value(0.1F, 1.0F);
    for (size_t i = 0; i < values.size(); ++i) values[i] = i % width < 4 ? 0 : value(random);
    const auto bytes = std::as_bytes(std::span(values));
    return {bytes.begin(), bytes.end()};
  }

  void OpenEngines(bool direct) {
    for (Side& side : sides_) {
      side.ssd.direct_io = direct;
      side.home = Must(ssd::OpenEngine(side.ssd, spec_, kTuning));
    }
  }

  // Also notes the order in which each engine reads fastest.
  void CommitAndClose() {
    for (Side& side : sides_) {
      if (!side.home) continue;
      side.stored_order.clear();
      Must(side.home->Commit({.rows = rows_}, ""));
      std::vector<Key> keys(kBatch);
      for (const auto scan = Must(side.home->Scan());;) {
        const size_t count = Must(scan->Next(keys, buffer_.data()));
        if (count == 0) break;
        side.stored_order.insert(side.stored_order.end(), keys.begin(), keys.begin() + count);
      }
      side.home.reset();
    }
  }

  void FillMemory() {
    Config config = TableConfig();
    config.host.rows = rows_ + rows_ / 16;
    in_memory_ = std::make_unique<Trainer>(config, rows_);
    const std::vector<float> weights(kBatch * kDim, 0.5F);
    ForEachBatch(rows_, [&](auto keys) {
      Must(in_memory_->table().Upsert(keys, std::span(weights).first(keys.size() * kDim)));
    });
  }

  Side& log() { return sides_[0]; }

  const size_t rows_ = Scaled(4e6, 4000);
  const size_t batch_ = std::min(kBatch, rows_ / 4);
  const StoreSpec spec_ = StoreSpecOf(TableConfig());
  std::vector<std::byte> buffer_ = SomeRows();
  test::TempDir folder_;
  std::array<Side, 2> sides_;
  std::unique_ptr<Trainer> in_memory_;
};

// Nanoseconds for each row to fill and commit a table of dim 8, to reopen it, and to export it.
std::array<double, 3> CostsAt(size_t rows) {
  const test::TempDir folder;
  Config config{.name = "growth", .dim = 8};
  config.host.capacity = uint64_t{16} << 20;
  config.ssd = SsdConfig{.path = folder.path()};
  std::unique_ptr<Table> table = Must(Table::Open(config));
  const std::vector<float> weights(kBatch * config.dim, 0.5F);
  std::array<double, 3> costs = {};
  costs[0] = Seconds([&] {
    ForEachBatch(rows, [&](auto keys) {
      Must(table->Upsert(keys, std::span(weights).first(keys.size() * config.dim)));
    });
    Must(table->Commit());
  });
  const auto close = [&] {
    Must(table->Close());
    table.reset();
    WarmUp(folder.path());
  };
  const auto export_all = [&] {
    const auto exporter = Must(table->Export());
    size_t seen = 0;
    for (ExportBatch batch; Must(exporter->Next(batch));) seen += batch.keys.size();
    if (seen != rows) Must(absl::InternalError("the export lost rows"));
  };
  const Timings timings =
      Interleave(/*rounds=*/3, {{[&] { table = Must(Table::Open(config)); }, close}, {export_all}},
                 /*warm_ups=*/0);
  costs[1] = timings.Median(0);
  costs[2] = timings.Median(1);
  for (double& cost : costs) cost *= 1e9 / static_cast<double>(rows);
  return costs;
}

// The most, over the last nine tenths of its growth, counting a part twice while it is resized.
double IndexBytesPerKey(size_t keys) {
  ssd::KeyIndex index;
  std::vector<ssd::Location> places;
  double most = 0;
  ForEachBatch(keys, [&](auto batch) {
    places.assign(batch.size(), 0);
    Must(index.Exchange(batch, places.data()));
    if (index.size() < keys / 10) return;
    most = std::max(most, 17.0 / 16 * index.bytes() / static_cast<double>(index.size()));
  });
  return most;
}

Figures Growth(State& state) {
  FreeShared();
  std::array<double, 3> small = {};
  std::array<double, 3> large = {};
  Interleave(state,
             {{[&] { small = CostsAt(Scaled(4e6)); }}, {[&] { large = CostsAt(Scaled(40e6)); }}},
             /*warm_ups=*/0);
  return {{"fill_ns", large[0]},
          {"fill_growth", large[0] / small[0]},
          {"reopen_ns", large[1]},
          {"reopen_growth", large[1] / small[1]},
          {"export_ns", large[2]},
          {"export_growth", large[2] / small[2]},
          {"index_bytes_per_key", IndexBytesPerKey(Scaled(40e6))}};
}

}  // namespace

void AddCases() {
  const auto shared = []() -> Comparison& { return Shared<Comparison>("engines"); };
  const auto mode = [](bool direct) { return direct ? "direct" : "warm"; };
  AddCase("ssd/overwrite", /*rounds=*/4, [=](State& state) { return shared().Overwrite(state); });
  for (const bool direct : {false, true}) {
    AddCase(absl::StrCat("ssd/read/", mode(direct)), /*rounds=*/5,
            [=](State& state) { return shared().Read(state, direct); });
  }
  AddCase("ssd/read/disk", /*rounds=*/3, [=](State& state) { return shared().ReadDisk(state); });
  for (const bool direct : {false, true}) {
    for (const int percent : {100, 10, 1}) {
      AddCase(absl::StrCat("ssd/step/", mode(direct), "/", percent, "%"), /*rounds=*/5,
              [=](State& state) { return shared().Step(state, direct, percent); });
    }
  }
  AddCase("ssd/growth", /*rounds=*/1, Growth);
}

}  // namespace embertier::bench
