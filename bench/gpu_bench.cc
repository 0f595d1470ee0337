// The GPU tier: its hash table alone, in the shape that HierarchicalKV publishes, and through
// Table. Rates are in 2^30 keys a second, with batches in device memory.
//
// Without a GPU, or with EMBERTIER_GPU=emulated, it runs a tiny size on the emulated device. That
// shows that the program works; its figures say nothing about a GPU.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "api/cli/workload.h"
#include "base/status.h"
#include "bench/harness.h"
#include "embertier/table.h"
#include "tiers/gpu/hash_tier.h"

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
  int turns;
};

constexpr Scale kReal{0, "gpu", 1 << 20, 1 << 26, 20 << 20, 20, 15};
constexpr Scale kEmulated{
    GpuConfig::kEmulated, "emulated-not-a-gpu", 1 << 10, 1 << 13, 20 << 10, 3, 3};

class Bench {
 public:
  Bench(const Scale& scale, std::unique_ptr<gpu::Device> device)
      : scale_(scale),
        device_(std::move(device)),
        stream_(Must(device_->NewStream())),
        keys_(Allocate<Key>(scale.batch)),
        host_keys_(scale.batch) {}

  // Victims are discarded, and a lookup that misses does nothing more.
  void HashTable(uint32_t dim, double load) {
    const std::string name = absl::StrCat(scale_.label, "/hash/dim", dim, "/load", load);
    if (!Selected(name)) return;
    const RowSpec spec(Config{.dim = dim});
    const auto tier =
        Must(gpu::HashTier::Open(*device_, scale_.slots, spec, EvictionPolicy::kLru, false));
    const size_t kept = memory_.size();
    const std::span rows = Zeroed(scale_.batch * dim);
    const auto resident = static_cast<uint64_t>(scale_.slots * load);
    const std::span dense = Zeroed(resident * dim);
    const std::span indices = Allocate<uint32_t>(scale_.batch);
    const gpu::Columns columns = gpu::Columns::For(spec.layout, {rows.data()});

    uint64_t misses = 0;
    const auto find = [&] {
      const auto work = Must(tier->pool().Borrow());
      Batch batch(*tier, *work, keys_.data(), keys_.size());
      TableLock locked(*tier, *work);
      batch.Find(locked, Touch::kNone);  // As in HierarchicalKV, a find leaves the scores alone.
      work->Launch(
          gpu::Gather{
              .table = batch.table, .batch = batch.view, .rows = rows.data(), .wide = columns.wide},
          keys_.size(), columns.lanes);
      misses = Must(work->ReadCounters()).missing;
    };
    const auto upsert = [&] { Upsert(*tier, rows); };
    const auto gather = [&] {
      Must(stream_->Launch(gpu::DenseGather{dense.data(), indices.data(), rows.data(), dim},
                           scale_.batch, columns.lanes));
      Must(stream_->Finish());
    };

    for (const double hits : {1.0, 0.6}) {
      uint64_t next_rank = 0;
      // Upserts add keys, so the table is filled afresh to keep the load what the name says.
      const auto refill = [&] {
        const auto work = Must(tier->pool().Borrow());
        TableLock(*tier, *work).Clear();
        for (next_rank = 0; next_rank < resident;) {
          for (Key& key : host_keys_) key = KeyOfRank(next_rank++);
          Put(keys_, host_keys_);
          upsert();
        }
      };
      // The newer half of the keys, which even a full table still has.
      const auto draw = [&] {
        for (Key& key : host_keys_) {
          const bool hit = std::uniform_real_distribution()(random_) < hits;
          const uint64_t span = load < 1 ? resident : resident / 2;
          key = KeyOfRank(hit ? resident - 1 - random_() % span : next_rank++);
        }
        Put(keys_, host_keys_);
      };
      const auto draw_indices = [&] {
        std::vector<uint32_t> drawn(scale_.batch);
        for (uint32_t& index : drawn) index = random_() % resident;
        Put(indices, drawn);
      };
      refill();
      const Timings reads =
          Interleave({{"find", find, draw}, {"dense", gather, draw_indices}}, scale_.turns);
      const auto prepare = [&] {
        if (hits < 1) refill();
        draw();
      };
      const Timings writes = Interleave({{"upsert", upsert, prepare}}, 3);
      Report(absl::StrCat(name, "/hits", hits),
             {{"find", Rate(reads, 0)},
              {"upsert", Rate(writes, 0)},
              {"dense_gather", Rate(reads, 1)},
              {"hit_ratio", 1 - static_cast<double>(misses) / static_cast<double>(scale_.batch)}});
    }
    memory_.resize(kept);
  }

  // Zipf 1.05 at dim 64, with a tenth of the rows on the GPU and the rest in host memory.
  void Tiered(bool train) {
    const std::string name = absl::StrCat(scale_.label, "/table/", train ? "train" : "lookup");
    if (!Selected(name)) return;
    constexpr size_t kDim = 64;
    const auto table = Must(
        Table::Open({.dim = kDim,
                     .optimizer = {.kind = train ? OptimizerKind::kAdagrad : OptimizerKind::kNone},
                     .gpu = GpuConfig{.rows = scale_.table_rows / 10, .device = scale_.device},
                     .host = {.rows = scale_.table_rows + scale_.table_rows / 8}}));
    const Placement placement{true, stream_->handle()};
    const size_t kept = memory_.size();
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
    Interleave({{"warm", step, draw}}, scale_.warm_ups, 0);
    const TierStats before = Must(table->GetStats()).tiers[0];
    const Timings timings = Interleave({{"step", step, draw}}, scale_.turns, 0);
    const TierStats after = Must(table->GetStats()).tiers[0];
    const auto hits = static_cast<double>(after.hits - before.hits);
    Report(name,
           {{"rate", Rate(timings, 0)},
            {"hit_ratio", hits / (hits + static_cast<double>(after.misses - before.misses))}});
    memory_.resize(kept);
  }

 private:
  void Upsert(gpu::HashTier& tier, std::span<const float> rows) {
    const auto work = Must(tier.pool().Borrow());
    Batch batch(tier, *work, keys_.data(), keys_.size());
    batch.Dedup(Batch::Leader::kLast);
    TableLock locked(tier, *work);
    batch.Find(locked, Touch::kWrite);
    Must(batch.ListMisses());
    batch.Stage(nullptr, nullptr);
    batch.Install(Touch::kWrite, /*keep_marks=*/0);
    const gpu::Columns columns = gpu::Columns::For(tier.layout(), {rows.data()});
    work->Launch(gpu::Assign{.table = batch.table,
                             .batch = batch.view,
                             .rows = rows.data(),
                             .row_stride = tier.layout().dim,
                             .wide = columns.wide},
                 keys_.size(), columns.lanes);
    Must(work->Finish());
  }

  template <typename T>
  std::span<T> Allocate(size_t count) {
    memory_.push_back(Must(device_->Allocate(gpu::Space::kDevice, count * sizeof(T))));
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
  const std::unique_ptr<gpu::Device> device_;
  const std::unique_ptr<gpu::Stream> stream_;
  std::vector<gpu::Memory> memory_;
  const std::span<Key> keys_;
  std::vector<Key> host_keys_;
  std::mt19937_64 random_{1};
};

}  // namespace
}  // namespace embertier::bench

int main(int argc, char** argv) {
  using namespace embertier;
  bench::Select(argc, argv);
  const char* wanted = std::getenv("EMBERTIER_GPU");
  const bool emulate = wanted != nullptr && std::string_view(wanted) == "emulated";
  auto device = gpu::OpenDevice(emulate ? GpuConfig::kEmulated : 0);
  const bool real = !emulate && device.ok();
  if (!device.ok()) {
    std::printf("%s\n", std::string(device.status().message()).c_str());
    device = gpu::OpenEmulatedDevice();
  }
  std::printf("device: %s\n", (*device)->name().c_str());
  bench::Bench bench(real ? bench::kReal : bench::kEmulated, *std::move(device));
  for (const uint32_t dim : {8, 32, 64}) {
    for (const double load : {0.5, 1.0}) bench.HashTable(dim, load);
  }
  bench.Tiered(/*train=*/false);
  bench.Tiered(/*train=*/true);
}
