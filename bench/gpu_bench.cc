// The GPU tier: its hash table alone, in the shape that HierarchicalKV publishes, and through
// Table. Rates are in 2^30 keys a second, with batches in device memory.
//
// Without a GPU, or with EMBERTIER_GPU=emulated, it runs a tiny size on the emulated device. That
// shows that the program works; its figures say nothing about a GPU.
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "api/cli/workload.h"
#include "base/status.h"
#include "bench/cases.h"
#include "embertier/table.h"
#include "tiers/gpu/batch.h"

namespace embertier::bench {
namespace {

using gpu::Batch;
using gpu::Touch;
using TableLock = gpu::HashTier::TableLock;

struct Scale {
  int device;
  const char* label;
  size_t batch;
  uint32_t slots;     // Of the hash table alone.
  size_t table_rows;  // Through Table; the GPU holds a tenth.
  int warm_ups;
  int rounds;
};

constexpr Scale kReal{0, "gpu", 1 << 20, 1 << 26, 20 << 20, 20, 15};
constexpr Scale kEmulated{
    GpuConfig::kEmulated, "emulated-not-a-gpu", 1 << 10, 1 << 13, 20 << 10, 3, 3};

// A stream, a batch of keys, and device arrays that last as long as it does.
class DeviceBench {
 protected:
  DeviceBench(const Scale& scale, gpu::Device& device)
      : scale_(scale),
        device_(device),
        stream_(Must(device.NewStream())),
        keys_(Allocate<Key>(scale.batch)),
        host_keys_(scale.batch) {}

  template <typename T>
  std::span<T> Allocate(size_t count) {
    memory_.push_back(Must(device_.Allocate(gpu::Space::kDevice, count * sizeof(T))));
    return {reinterpret_cast<T*>(memory_.back().get()), count};
  }

  std::span<float> Zeroed(size_t count) {
    const std::span array = Allocate<float>(count);
    Must(stream_->Fill(array.data(), 0, array.size_bytes()));
    Must(stream_->Finish());
    return array;
  }

  template <typename T>
  void Put(std::span<T> array, const std::vector<T>& values) {
    Must(stream_->Upload(array.data(), values.data(), array.size_bytes()));
    Must(stream_->Finish());
  }

  double Rate(const Timings& timings, size_t contender) const {
    return static_cast<double>(scale_.batch) / timings.Median(contender) / (1 << 30);
  }

  const Scale scale_;
  gpu::Device& device_;
  const std::unique_ptr<gpu::Stream> stream_;
  std::vector<gpu::Memory> memory_;
  const std::span<Key> keys_;
  std::vector<Key> host_keys_;
};

// Victims are discarded, and a lookup that misses does nothing more.
class HashTableBench : DeviceBench {
 public:
  HashTableBench(const Scale& scale, gpu::Device& device, uint32_t dim, double load)
      : DeviceBench(scale, device),
        dim_(dim),
        resident_(static_cast<uint64_t>(scale.slots * load)),
        feature_(gpu::FeatureOf(RowSpec(Config{.dim = dim}), 0, nullptr)),
        pool_(device),
        tier_(pool_, {feature_.layout.row_bytes()}, EvictionPolicy::kLru, false),
        rows_(Zeroed(scale.batch * dim)),
        dense_(Zeroed(resident_ * dim)),
        indices_(Allocate<uint32_t>(scale.batch)) {
    Must(tier_.Allocate(scale.slots));
  }

  Figures Measure(State& state, double hits) {
    uint64_t misses = 0;
    const auto find = [&] {
      const auto work = Must(pool_.Borrow());
      Batch batch(tier_, *work, feature_, keys_.data(), keys_.size());
      TableLock locked(tier_, *work);
      batch.Find(locked, Touch::kNone);  // As in HierarchicalKV, a find leaves the scores alone.
      const gpu::Columns columns = batch.ColumnsOf({rows_.data()});
      work->Launch(gpu::Gather<gpu::OneFeature>{.table = batch.table,
                                                .batch = batch.view,
                                                .features = {feature_},
                                                .rows = rows_.data(),
                                                .wide = columns.wide},
                   keys_.size(), columns.lanes);
      misses = Must(work->ReadCounters()).missing;
    };
    const auto gather = [&] {
      Must(stream_->Launch(gpu::DenseGather{dense_.data(), indices_.data(), rows_.data(), dim_},
                           scale_.batch, gpu::LanesFor(dim_ / 4)));
      Must(stream_->Finish());
    };
    const auto draw_indices = [&] {
      std::vector<uint32_t> drawn(scale_.batch);
      for (uint32_t& index : drawn) index = random_() % resident_;
      Put(indices_, drawn);
    };
    Refill();
    const Timings reads = Interleave(state, {{find, [&] { Draw(hits); }}, {gather, draw_indices}});
    const auto prepare = [&] {
      if (hits < 1) Refill();
      Draw(hits);
    };
    const Timings writes = Interleave(/*rounds=*/3, {{[&] { Upsert(); }, prepare}});
    return {{"find", Rate(reads, 0)},
            {"upsert", Rate(writes, 0)},
            {"dense_gather", Rate(reads, 1)},
            {"hit_ratio", 1 - static_cast<double>(misses) / static_cast<double>(scale_.batch)}};
  }

 private:
  // Upserts add keys, so the table is filled afresh to keep the load what the name says.
  void Refill() {
    const auto work = Must(pool_.Borrow());
    TableLock(tier_, *work).Clear();
    for (next_rank_ = 0; next_rank_ < resident_;) {
      for (Key& key : host_keys_) key = KeyOfRank(next_rank_++);
      Put(keys_, host_keys_);
      Upsert();
    }
  }

  // Of a full table, only the newer half of the keys is sure to be there still.
  void Draw(double hits) {
    const uint64_t span = resident_ < scale_.slots ? resident_ : resident_ / 2;
    for (Key& key : host_keys_) {
      const bool hit = std::uniform_real_distribution()(random_) < hits;
      key = KeyOfRank(hit ? resident_ - 1 - random_() % span : next_rank_++);
    }
    Put(keys_, host_keys_);
  }

  void Upsert() {
    const auto work = Must(pool_.Borrow());
    Batch batch(tier_, *work, feature_, keys_.data(), keys_.size());
    batch.Dedup(Batch::Leader::kLast);
    TableLock locked(tier_, *work);
    batch.Find(locked, Touch::kWrite);
    Must(batch.ListMisses());
    batch.Stage(nullptr, nullptr);
    batch.Install(Touch::kWrite, /*keep_marks=*/0);
    const gpu::Columns columns = batch.ColumnsOf({rows_.data()});
    work->Launch(gpu::Assign{.table = batch.table,
                             .batch = batch.view,
                             .layout = feature_.layout,
                             .rows = rows_.data(),
                             .row_stride = dim_,
                             .wide = columns.wide},
                 keys_.size(), columns.lanes);
    Must(work->Finish());
  }

  const uint32_t dim_;
  const uint64_t resident_;
  const gpu::Feature feature_;
  gpu::WorkspacePool pool_;
  gpu::HashTier tier_;
  const std::span<float> rows_;
  const std::span<float> dense_;
  const std::span<uint32_t> indices_;
  uint64_t next_rank_ = 0;
  std::mt19937_64 random_{1};
};

// Zipf 1.05 at dim 64, with a tenth of the rows on the GPU and the rest in host memory.
class TableBench : DeviceBench {
 public:
  TableBench(const Scale& scale, gpu::Device& device) : DeviceBench(scale, device) {}

  Figures Measure(State& state, bool train) {
    constexpr size_t kDim = 64;
    const auto table = Must(
        Table::Open({.dim = kDim,
                     .optimizer = {.kind = train ? OptimizerKind::kAdagrad : OptimizerKind::kNone},
                     .gpu = GpuConfig{.rows = scale_.table_rows / 10, .device = scale_.device},
                     .host = {.rows = scale_.table_rows + scale_.table_rows / 8}}));
    const Placement placement{true, stream_->handle()};
    const std::span rows = Zeroed(scale_.batch * kDim);
    const std::span grads = Zeroed(scale_.batch * kDim);
    for (uint64_t rank = scale_.table_rows; rank > 0;) {
      for (Key& key : host_keys_) key = KeyOfRank(--rank);
      Put(keys_, host_keys_);
      Must(table->Upsert(keys_, rows, {.placement = placement}));
    }
    Must(table->Flush());

    KeySampler sampler(scale_.table_rows, 1.05, 1);
    const auto draw = [&] {
      sampler.Fill(host_keys_);
      Put(keys_, host_keys_);
    };
    const auto step = [&] {
      Must(table->Lookup(keys_, rows, {.placement = placement}));
      if (train) Must(table->ApplyGradients(keys_, grads, {.placement = placement}));
    };
    Interleave(/*rounds=*/0, {{step, draw}}, scale_.warm_ups);
    const TierStats before = Must(table->GetStats()).tiers[0];
    const Timings timings = Interleave(state, {{step, draw}}, /*warm_ups=*/0);
    const TierStats after = Must(table->GetStats()).tiers[0];
    const auto hits = static_cast<double>(after.hits - before.hits);
    return {{"rate", Rate(timings, 0)},
            {"hit_ratio", hits / (hits + static_cast<double>(after.misses - before.misses))}};
  }
};

}  // namespace

void AddCases() {
  const char* wanted = std::getenv("EMBERTIER_GPU");
  const bool emulate = wanted != nullptr && std::string_view(wanted) == "emulated";
  auto opened = gpu::OpenDevice(emulate ? GpuConfig::kEmulated : 0);
  const Scale scale = !emulate && opened.ok() ? kReal : kEmulated;
  if (!opened.ok()) {
    benchmark::AddCustomContext("why_emulated", std::string(opened.status().message()));
    opened = gpu::OpenEmulatedDevice();
  }
  const std::shared_ptr<gpu::Device> device = *std::move(opened);
  benchmark::AddCustomContext("device", device->name());

  for (const uint32_t dim : {8, 32, 64}) {
    for (const double load : {0.5, 1.0}) {
      const std::string table = absl::StrCat(scale.label, "/hash/dim", dim, "/load", load);
      for (const double hits : {1.0, 0.6}) {
        AddCase(absl::StrCat(table, "/hits", hits), scale.rounds, [=](State& state) {
          return Shared<HashTableBench>(table, scale, *device, dim, load).Measure(state, hits);
        });
      }
    }
  }
  for (const bool train : {false, true}) {
    const std::string name = absl::StrCat(scale.label, "/table/", train ? "train" : "lookup");
    AddCase(name, scale.rounds, [=](State& state) {
      FreeShared();
      return TableBench(scale, *device).Measure(state, train);
    });
  }
}

}  // namespace embertier::bench
