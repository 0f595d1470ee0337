// The GPU tier: its hash table alone, in the shape that HierarchicalKV publishes, and through
// Collection. Batches are in device memory. Rates are in 2^30 keys a second, and times in
// milliseconds.
//
// Without a GPU, or with EMBERTIER_GPU=emulated, it runs a tiny size on the emulated device. That
// shows that the program works; its figures say nothing about a GPU.
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "api/cli/workload.h"
#include "base/status.h"
#include "bench/cases.h"
#include "embertier/collection.h"
#include "engine/core.h"
#include "engine/gpu/gpu_pipeline.h"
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
  size_t table_rows;  // Through Collection.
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
                   keys_.size() / gpu::kRowsInFlight, columns.lanes);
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

  // The kernels of Table::Upsert, with nothing below.
  void Upsert() {
    const auto work = Must(pool_.Borrow());
    Batch batch(tier_, *work, feature_, keys_.data(), keys_.size());
    batch.view.last_wins = batch.view.creates = batch.view.has_room = batch.view.gated = true;
    const gpu::Columns columns = batch.ColumnsOf({rows_.data()});
    const auto assign = [&] {
      batch.ElectWriters();
      work->Launch(gpu::Assign{.table = batch.table,
                               .batch = batch.view,
                               .layout = feature_.layout,
                               .rows = rows_.data(),
                               .row_stride = dim_,
                               .wide = columns.wide},
                   keys_.size(), columns.lanes);
      return Must(work->ReadCounters()).listed;
    };
    TableLock locked(tier_, *work);
    batch.Find(locked, Touch::kWrite);
    const uint32_t misses = assign();
    if (misses == 0) return;
    batch.Expect(misses);
    batch.Claim(Touch::kWrite, {}, {});
    batch.Install(locked, /*read_at=*/0, /*weights_follow=*/true);
    batch.Locate(locked, Touch::kWrite);
    assign();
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

struct Model {
  size_t tables = 1;
  bool all_on_gpu = false;  // Or a tenth of the rows.
  bool trains = false;      // With Adagrad.
};

// Zipf 1.05 at dim 64, over the host tier.
class StepBench : DeviceBench {
 public:
  StepBench(const Scale& scale, gpu::Device& device, const Model& model)
      : DeviceBench(scale, device),
        model_(model),
        rows_each_(scale.table_rows / (model.tables > 1 ? 2 * model.tables : 1)),
        sampler_(rows_each_, 1.05, 1) {
    const size_t rows = rows_each_ * model.tables;
    Config config{
        .dim = kDim,
        .optimizer = {.kind = model.trains ? OptimizerKind::kAdagrad : OptimizerKind::kNone},
        .gpu = GpuConfig{.rows = model.all_on_gpu ? rows + rows / 4 : rows / 10,
                         .device = scale.device},
        .host = {.rows = rows + rows / 8}};
    for (size_t i = 0; i < model.tables; ++i) config.tables.push_back({std::to_string(i)});
    group_ = Must(Collection::Open(config));
    for (size_t table = 0; table < model.tables; ++table) {
      for (uint64_t rank = rows_each_; rank > 0;) {
        const size_t count = std::min<size_t>(rank, scale.batch);
        for (size_t i = 0; i < count; ++i) host_keys_[i] = KeyOfRank(--rank);
        Put(keys_, host_keys_);
        Must(group_->table(table).Upsert(keys_.first(count), rows_.first(count * kDim),
                                         {.placement = placement_}));
      }
    }
    if (!model.all_on_gpu) Must(group_->Flush());
    Resize(scale.batch);
    Interleave(/*rounds=*/0, {{[&] { Step(); }, [&] { Draw(); }}}, scale.warm_ups);
  }

  // Each table gets an equal part of `keys`. With `prefetches`, the time is that of the step's own
  // calls, with 10 ms of other work before each.
  Figures Measure(State& state, size_t keys, bool prefetches) {
    Resize(keys);
    const auto prepare = [&] {
      Draw();
      if (!prefetches) return;
      // Between steps, where a job has this time too.
      prefetch_seconds_ += Seconds([&] { Must(group_->Prefetch(features_, Keys(), placement_)); });
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    };
    const std::vector<Contender> step = {{[&] { Step(); }, prepare}};
    Interleave(/*rounds=*/0, step, /*warm_ups=*/2);
    const Figures before = Totals();
    const Timings timings = Interleave(state, step, /*warm_ups=*/0);
    Figures figures = Totals();
    for (auto& [name, total] : figures) total = (total - before.at(name)) / scale_.rounds;
    figures["all"] = timings.Median(0) * 1e3;
    return figures;
  }

 private:
  static constexpr size_t kDim = 64;

  void Resize(size_t keys) {
    features_.clear();
    for (size_t i = 0; i < model_.tables; ++i) features_.push_back({i, keys / model_.tables});
    host_keys_.resize(keys / model_.tables * model_.tables);
  }
  std::span<Key> Keys() const { return keys_.first(host_keys_.size()); }

  // A job leaves no pause in which write-backs could catch up, so the keys are drawn ahead.
  void Draw() {
    const size_t size = host_keys_.size();
    if (drawn_.empty()) {
      std::vector<Key> all(scale_.batch * (scale_.warm_ups + 4 * scale_.rounds));
      sampler_.Fill(all);
      Put(drawn_ = Allocate<Key>(all.size()), all);
    }
    if (next_ + size > drawn_.size()) next_ = 0;
    Must(stream_->Copy(keys_.data(), &drawn_[std::exchange(next_, next_ + size)],
                       size * sizeof(Key)));
    Must(stream_->Finish());
  }

  void Step() {
    const size_t floats = host_keys_.size() * kDim;
    Must(group_->Lookup(features_, Keys(), rows_.first(floats), placement_));
    if (!model_.trains) return;
    Must(
        group_->ApplyGradients(features_, Keys(), grads_.first(floats), {.placement = placement_}));
  }

  Figures Totals() {
    const GpuPhases& phases = Internals::CoreOf(group_->table(0)).gpu()->phases();
    const auto ms = [](const TotalTime& time) { return time.seconds() * 1e3; };
    const TierStats host = Must(group_->GetStats()).tiers[1];
    return {{"1_probe", ms(phases.probe)},
            {"2_claim", ms(phases.claim)},
            {"3_earlier_write_backs", ms(phases.earlier_write_backs)},
            {"4_gather", ms(phases.gather)},
            {"5_upload", ms(phases.upload)},
            {"6_install", ms(phases.install)},
            {"7_write_back", ms(phases.write_back)},
            {"prefetch_call", prefetch_seconds_ * 1e3},
            {"rows_missed", static_cast<double>(host.hits + host.misses)}};
  }

  const Model model_;
  const size_t rows_each_;
  const Placement placement_{true, stream_->handle()};
  const std::span<float> rows_ = Zeroed(scale_.batch * kDim);
  const std::span<float> grads_ = Zeroed(scale_.batch * kDim);
  KeySampler sampler_;
  std::span<Key> drawn_;
  size_t next_ = 0;
  double prefetch_seconds_ = 0;
  std::vector<Feature> features_;
  std::unique_ptr<Collection> group_;
};

void AddStepCases(const Scale& scale, const std::shared_ptr<gpu::Device>& device,
                  const Model& model, const std::vector<size_t>& batches) {
  const std::string name =
      absl::StrCat(scale.label, "/step/", model.trains ? "train" : "lookup", "/tables",
                   model.tables, model.all_on_gpu ? "/all" : "/tenth");
  const auto add = [&](size_t keys, bool prefetches) {
    AddCase(
        absl::StrCat(name, "/keys", keys, prefetches ? "/prefetched" : ""), scale.rounds,
        [=](State& state) {
          return Shared<StepBench>(name, scale, *device, model).Measure(state, keys, prefetches);
        });
  };
  for (const size_t keys : batches) add(keys, false);
  if (model.trains && !model.all_on_gpu) add(batches[0], true);
}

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
  for (const bool all_on_gpu : {false, true}) {
    std::vector<size_t> batches = {scale.batch};
    if (!all_on_gpu) batches.insert(batches.end(), {scale.batch / 16, scale.batch / 256});
    for (const bool trains : {false, true})
      AddStepCases(scale, device, {1, all_on_gpu, trains}, batches);
    AddStepCases(scale, device, {26, all_on_gpu, true}, {26 * (scale.batch / 128)});
  }
}

}  // namespace embertier::bench
