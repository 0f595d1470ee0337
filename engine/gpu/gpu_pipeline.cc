#include "engine/gpu/gpu_pipeline.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "engine/gpu/gpu_class.h"
#include "tiers/gpu/batch.h"

namespace embertier {
namespace {

using Lease = gpu::WorkspacePool::Lease;

// The bytes that the size classes share.
absl::StatusOr<uint64_t> TotalBytes(const GpuConfig& config, gpu::SlotShape widest) {
  ASSIGN_OR_RETURN(const gpu::Budget budget, gpu::Budget::For(config, widest));
  return budget.device_bytes;
}

// The copies of the keys of prefetches, which may outlive the tier. Each takes a workspace, and
// those of the calls are far larger.
struct KeyShelf {
  explicit KeyShelf(std::shared_ptr<gpu::Device> its) : device(std::move(its)), pool(*device) {}

  std::shared_ptr<gpu::Device> device;
  gpu::WorkspacePool pool;
};

class SharedGpu final : public GpuBudget {
 public:
  SharedGpu(std::unique_ptr<gpu::Device> device, Tables tables, Stalls& stalls)
      : device_(std::move(device)),
        commons_{gpu::WorkspacePool(*device_), stalls, {tables.begin(), tables.end()}} {}

  // The classes start with equal shares.
  absl::Status Open(const Config& config, std::span<LowerTiers* const> lower) {
    std::vector<GpuClass::Options> classes(lower.size());
    for (const TableState* table : commons_.tables) {
      GpuClass::Options& options = classes[table->size_class];
      options.number = table->size_class;
      options.shape = {table->spec.layout.row_bytes(), commons_.tables.size() > 1};
      ++options.tables;
    }
    ASSIGN_OR_RETURN(const uint64_t total,
                     TotalBytes(config.gpu.value_or(GpuConfig{}), classes.back().shape));
    RETURN_IF_ERROR(MakeFeatures());
    std::vector<GpuBalancer::Member*> members;
    for (GpuClass::Options& options : classes) {
      options.share = total / classes.size();
      ASSIGN_OR_RETURN(classes_.emplace_back(),
                       GpuClass::Open(config, options, commons_, *lower[options.number]));
      members.push_back(classes_.back().get());
    }
    if (members.size() > 1) commons_.balancer.emplace(total, members);
    return absl::OkStatus();
  }

  GpuTiers& size_class(size_t number) override { return *classes_[number]; }

  absl::StatusOr<std::vector<int64_t>> ReadOffsets(std::span<const int64_t> offsets, size_t stride,
                                                   Placement placement) override {
    stride = std::max<size_t>(stride, 1);
    std::vector<int64_t> picked(DivideRoundingUp(offsets.size(), stride));
    ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(offsets.size(), placement));
    const gpu::PickOffsets pick{work->Input(offsets, "offsets"), work->Take<int64_t>(picked.size()),
                                work->counters(), static_cast<uint32_t>(stride)};
    work->Launch(pick, offsets.size());
    work->Download(picked.data(), pick.picked, picked.size());
    ASSIGN_OR_RETURN(const gpu::Counters counters, work->ReadCounters());
    if (counters.bad_offsets == 0) return picked;
    const int64_t* all = work->Fetched(offsets.data(), offsets.size());
    RETURN_IF_ERROR(work->Finish());
    RETURN_IF_ERROR(
        CheckOffsets({all, offsets.size()}, static_cast<size_t>(all[offsets.size() - 1])));
    return picked;
  }

  absl::StatusOr<std::vector<Key>> ReadKeys(std::span<const Key> keys,
                                            Placement placement) override {
    std::vector<Key> copy(keys.size());
    ASSIGN_OR_RETURN(const Lease work, commons_.Borrow(keys.size(), placement));
    work->Download(copy.data(), work->Input(keys, "keys"), keys.size());
    RETURN_IF_ERROR(work->Finish());
    return copy;
  }

  absl::StatusOr<std::shared_ptr<void>> CopyKeys(Batch& batch) override {
    struct Kept {
      std::shared_ptr<KeyShelf> shelf;
      Lease work;
    };
    ASSIGN_OR_RETURN(Lease lease, shelf_->pool.Borrow(batch.placement));
    auto kept = std::make_shared<Kept>(Kept{shelf_, std::move(lease)});
    gpu::Workspace& work = *kept->work;
    const size_t size = batch.bags.keys.size();
    Key* const copy = work.Take<Key>(size);
    work.Copy(copy, work.Input(batch.bags.keys, "keys"), size);
    work.Precede(batch.placement);
    RETURN_IF_ERROR(work.status());
    batch.bags.keys = {copy, size};
    batch.placement = work.placement();
    return std::shared_ptr<void>(std::move(kept));
  }

  const GpuPhases& phases() const override { return commons_.phases; }

  TierStats Describe() override {
    TierStats stats{.name = "gpu",
                    .detail = device_->name(),
                    .read_latency = commons_.read_latency.Summary(),
                    .write_latency = commons_.write_latency.Summary()};
    for (const auto& each : classes_) each->AddTo(stats);
    return stats;
  }

 private:
  // Tables with the same initial state share one copy of it.
  absl::Status MakeFeatures() {
    const auto bytes_of = [](const TableState* table) {
      const std::vector<float>& state = table->spec.initial_state;
      return std::string_view(reinterpret_cast<const char*>(state.data()),
                              state.size() * sizeof(float));
    };
    absl::flat_hash_map<std::string_view, size_t> starts;
    std::string states;
    for (const TableState* table : commons_.tables) {
      if (starts.emplace(bytes_of(table), states.size()).second) states += bytes_of(table);
    }
    if (!states.empty()) {
      ASSIGN_OR_RETURN(initial_states_, device_->Allocate(gpu::Space::kDevice, states.size()));
    }
    auto* const copy = reinterpret_cast<char*>(initial_states_.get());
    for (const TableState* table : commons_.tables) {
      const auto* state = reinterpret_cast<const float*>(copy + starts[bytes_of(table)]);
      commons_.features.push_back(gpu::FeatureOf(table->spec, table->number, state));
    }
    ASSIGN_OR_RETURN(const Lease work, commons_.pool.Borrow());
    work->Upload(copy, states.data(), states.size());
    return work->Finish();
  }

  const std::shared_ptr<gpu::Device> device_;
  const std::shared_ptr<KeyShelf> shelf_ = std::make_shared<KeyShelf>(device_);
  gpu::Memory initial_states_;
  GpuCommons commons_;
  std::vector<std::unique_ptr<GpuClass>> classes_;
};

absl::Status Unusable(const GpuConfig& config, const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return status;
  if (config.optional) return absl::UnavailableError(status.message());
  return absl::UnavailableError(
      absl::StrCat("[gpu] ", status.message(), "; ",
                   absl::IsResourceExhausted(status) ? "lower its capacity" : "remove the section",
                   ", or set optional = true to go on without a GPU"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<GpuBudget>> OpenGpu(const Config& config, Tables tables,
                                                   std::span<LowerTiers* const> lower,
                                                   Stalls& stalls) {
  const GpuConfig settings = config.gpu.value_or(GpuConfig{});
  size_t widest = 0;
  for (const TableState* table : tables) widest = std::max(widest, table->spec.layout.row_bytes());
  // A bad capacity is an error even where an optional GPU is missing.
  RETURN_IF_ERROR(TotalBytes(settings, {widest, tables.size() > 1}).status());
  absl::StatusOr<std::unique_ptr<gpu::Device>> device = gpu::OpenDevice(settings.device);
  if (!device.ok()) return Unusable(settings, device.status());
  if (gpu::wrap_device) device = gpu::wrap_device(*std::move(device));
  auto shared = std::make_unique<SharedGpu>(*std::move(device), tables, stalls);
  if (const absl::Status status = shared->Open(config, lower); !status.ok())
    return Unusable(settings, status);
  return std::unique_ptr<GpuBudget>(std::move(shared));
}

absl::StatusOr<Footprint::Tier> GpuFootprint(const GpuConfig& config,
                                             std::span<const size_t> row_bytes, size_t tables) {
  ASSIGN_OR_RETURN(const gpu::Budget budget,
                   gpu::Budget::For(config, {row_bytes.back(), tables > 1}));
  uint64_t pinned = 0;
  for (const size_t bytes : row_bytes) {
    pinned += gpu::Budget::Within(budget.device_bytes, {bytes, tables > 1}).pinned_bytes;
  }
  // However the budget is split, no class stages more rows than it holds.
  Footprint::Tier tier{"gpu", budget.rows, budget.device_bytes,
                       std::min(pinned, budget.device_bytes / 2)};
  if (config.device == GpuConfig::kEmulated) tier.host_bytes += tier.device_bytes;
  return tier;
}

absl::StatusOr<std::string> ProbeGpu(const GpuConfig& config) {
  const absl::StatusOr<std::unique_ptr<gpu::Device>> device = gpu::OpenDevice(config.device);
  if (!device.ok()) return Unusable(config, device.status());
  return (*device)->name();
}

}  // namespace embertier
