#include "engine/host/host_pipeline.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/recycled.h"
#include "base/status.h"

namespace embertier {
namespace {

struct Context {
  TableState& table;
  bool at_home;
};

// Keeps the table's size, and a host home's record of erased keys.
class SizeKeepingVisitor : public RowVisitor {
 public:
  // A visitor that creates rows needs `spare`: room for one row's weights.
  explicit SizeKeepingVisitor(const Context& context, float* spare = nullptr)
      : context_(context), spare_(spare) {}

  bool MayCreate() override { return context_.table.count.TryAdd(1) == 1; }
  void Erased(std::span<const Key> keys) override {
    context_.table.count.Remove(keys.size());
    if (context_.at_home) context_.table.changes.NoteErased(keys);
  }

 protected:
  const RowSpec& spec() const { return context_.table.spec; }
  const RowLayout& layout() const { return spec().layout; }
  float* spare() const { return spare_; }

  // `weights_of(at)` gives a new row's weights, or null for the initial ones.
  template <typename WeightsOf>
  void Start(RowRefs rows, const Key* keys, int64_t step, WeightsOf weights_of) {
    StartRows(spec(), rows, step);
    for (const RowRef ref : rows) {
      const float* weights = weights_of(ref.at);
      if (weights == nullptr) InitialWeights(spec(), keys[ref.at], spare_);
      const RowRef alone{ref.row, 0};
      ScatterWeights(layout(), {&alone, 1}, weights != nullptr ? weights : spare_, nullptr, step);
    }
  }

 private:
  const Context& context_;
  float* spare_;
};

// `options.found` starts as all ones.
class LookupVisitor : public SizeKeepingVisitor {
 public:
  // `origins` is null, or gives each key's position in the arrays.
  LookupVisitor(const Context& context, const Key* keys, const uint32_t* origins,
                std::span<float> rows, const LookupOptions& options, int64_t step,
                float* spare = nullptr)
      : SizeKeepingVisitor(context, spare),
        keys_(keys),
        origins_(origins),
        rows_(rows),
        options_(options),
        step_(step) {}

  void Present(RowRefs rows) override {
    if (origins_ == nullptr) return CopyOut(rows);
    std::array<RowRef, kMostRowsAtOnce> moved;
    for (size_t i = 0; i < rows.size(); ++i) moved[i] = {rows[i].row, origins_[rows[i].at]};
    CopyOut({moved.data(), rows.size()});
  }

  void Absent(std::span<const uint32_t> positions) override {
    for (const size_t at : positions) {
      if (!options_.found.empty()) options_.found[at] = 0;
      if (!options_.state.empty()) std::ranges::copy(spec().initial_state, StateAt(at));
      if (rows_.empty()) continue;
      float* const weights = &rows_[at * layout().dim];
      if (options_.defaults.empty()) {
        InitialWeights(spec(), keys_[at], weights);
      } else {
        std::memmove(weights, DefaultAt(at), layout().dim * sizeof(float));
      }
    }
  }

  void Created(RowRefs rows) override {
    Start(rows, keys_, step_, [&](uint32_t key) {
      if (!options_.found.empty()) options_.found[origins_[key]] = 0;
      return options_.defaults.empty() ? nullptr : DefaultAt(origins_[key]);
    });
  }

 private:
  void CopyOut(RowRefs rows) const {
    if (!rows_.empty()) GatherWeights(layout(), rows, rows_.data());
    if (options_.state.empty()) return;
    for (const RowRef ref : rows) {
      std::copy_n(layout().State(ref.row), layout().state_dim, StateAt(ref.at));
    }
  }
  float* StateAt(size_t at) const { return &options_.state[at * layout().state_dim]; }
  const float* DefaultAt(size_t at) const {
    return &options_.defaults[options_.defaults.size() == layout().dim ? 0 : at * layout().dim];
  }

  const Key* keys_;
  const uint32_t* origins_;
  std::span<float> rows_;
  const LookupOptions& options_;
  int64_t step_;
};

class UpsertVisitor : public SizeKeepingVisitor {
 public:
  UpsertVisitor(const Context& context, const float* rows, const UpsertOptions& options,
                int64_t step)
      : SizeKeepingVisitor(context), rows_(rows), options_(options), step_(step) {}

  void Created(RowRefs rows) override { StartRows(spec(), rows, step_); }

  void Present(RowRefs rows) override {
    ScatterWeights(layout(), rows, rows_, options_.steps.empty() ? nullptr : options_.steps.data(),
                   step_);
    if (options_.state.empty() && options_.scores.empty()) return;
    const size_t width = layout().state_dim;
    for (const RowRef ref : rows) {
      if (!options_.state.empty()) {
        std::copy_n(&options_.state[ref.at * width], width, layout().State(ref.row));
      }
      if (!options_.scores.empty()) {
        RowLayout::Meta(ref.row).score = static_cast<float>(options_.scores[ref.at]);
      }
    }
  }

 private:
  const float* rows_;
  const UpsertOptions& options_;
  int64_t step_;
};

class UpdateVisitor : public SizeKeepingVisitor {
 public:
  UpdateVisitor(const Context& context, const Key* keys, const Gradient* gradients,
                const UpdateParams& params, float* spare)
      : SizeKeepingVisitor(context, spare), keys_(keys), gradients_(gradients), params_(params) {}

  void Created(RowRefs rows) override {
    Start(rows, keys_, params_.step, [](uint32_t) -> const float* { return nullptr; });
  }
  void Present(RowRefs rows) override {
    UpdateRows(layout(), params_, rows, keys_, gradients_, spare());
    nonfinite_ += CountNonFinite(layout().dim, rows, gradients_);
  }

  uint64_t nonfinite() const { return nonfinite_; }

 private:
  const Key* keys_;
  const Gradient* gradients_;
  const UpdateParams& params_;
  uint64_t nonfinite_ = 0;
};

struct CallMemory {
  static Recycled<CallMemory> For(size_t keys, size_t dim) {
    return Recycled<CallMemory>(/*keep=*/keys * (dim + 16) <= (size_t{16} << 20));
  }
  float* Floats(size_t count) {
    rows.resize(std::max(rows.size(), count));
    return rows.data();
  }

  Dedup dedup;
  BagTerms pooling;
  GradientSums sums;
  std::vector<float> rows;
};

class HostPipeline final : public Pipeline {
 public:
  HostPipeline(HostTiers& tiers, TableState& table)
      : tiers_(tiers), context_{table, tiers.is_home()}, layout_(table.spec.layout) {}

  absl::Status Lookup(std::span<const Key> keys, std::span<float> rows,
                      const LookupOptions& options, int64_t step) override {
    std::ranges::fill(options.found, 1);
    if (options.insert) return LookupAndInsert(keys, rows, options, step);
    if (!rows.empty()) return Read(keys, rows, options, tiers_.prefetches().NoteLookup(keys));
    LookupVisitor reader(context_, keys.data(), nullptr, rows, options, step);
    return tiers_.Run({keys, Access::kRead, Use::kNone, &reader});
  }

  absl::Status LookupPooled(const Bags& bags, std::span<float> pooled, Placement) override {
    const size_t dim = layout_.dim;
    const size_t n = bags.keys.size();
    const auto memory = CallMemory::For(n, 0);
    memory->pooling.Compute(bags.offsets, bags.combiner, bags.weights);
    std::ranges::fill(pooled, 0.0F);
    // The gathered rows should stay in the processor's cache, but the stores like long batches.
    const size_t chunk = std::max<size_t>((context_.at_home ? 1 << 17 : 1 << 20) / dim, 1);
    float* const rows = memory->Floats(std::min(chunk, n) * dim);
    const PrefetchBudget::Outlook outlook = tiers_.prefetches().NoteLookup(bags.keys);
    for (size_t first = 0; first < n; first += chunk) {
      const size_t count = std::min(chunk, n - first);
      RETURN_IF_ERROR(Read(bags.keys.subspan(first, count), {rows, count * dim}, {}, outlook));
      AddToBags(memory->pooling, first, count, rows, dim, pooled.data());
    }
    return absl::OkStatus();
  }

  absl::Status Upsert(std::span<const Key> keys, std::span<const float> rows,
                      const UpsertOptions& options, int64_t step) override {
    tiers_.prefetches().NoteUpdate();
    UpsertVisitor upserter(context_, rows.data(), options, step);
    return tiers_.RunWrite({keys, Access::kWrite, Use::kWrite, &upserter,
                            BytesUsed(!options.state.empty()), Floats(rows)});
  }

  absl::Status Update(const UpdateBatch& batch) override {
    const Bags& bags = batch.bags;
    const size_t dim = layout_.dim;
    const auto memory = CallMemory::For(bags.keys.size(), dim);
    Dedup& dedup = memory->dedup;
    dedup.Run(bags.keys, batch.skip);
    const bool pooled = !bags.offsets.empty();
    if (pooled) memory->pooling.Compute(bags.offsets, bags.combiner, bags.weights);
    memory->sums.Compute(dedup, batch.terms.data(), pooled ? &memory->pooling : nullptr, dim);

    UpdateVisitor updater(context_, dedup.keys().data(), memory->sums.gradients(), batch.params,
                          memory->Floats(dim));
    const Use use = batch.params.rule == Rule::kAdd ? Use::kWrite : Use::kGradient;
    const CallerRows sums{.row_bytes = dim * sizeof(float), .gradients = memory->sums.gradients()};
    absl::Status status = tiers_.RunWrite(
        {dedup.keys(), Access::kWrite, use, &updater, BytesUsed(use == Use::kGradient), sums},
        &dedup);
    tiers_.prefetches().NoteUpdate();
    if (updater.nonfinite() != 0) context_.table.nonfinite_gradients += updater.nonfinite();
    return status;
  }

  absl::Status Erase(std::span<const Key> keys, Placement) override {
    SizeKeepingVisitor erase(context_);
    return tiers_.RunWrite({keys, Access::kErase, Use::kNone, &erase});
  }

 private:
  absl::Status Read(std::span<const Key> keys, std::span<float> rows, const LookupOptions& options,
                    PrefetchBudget::Outlook outlook) {
    LookupVisitor reader(context_, keys.data(), nullptr, rows, options, 0);
    return tiers_.Run({keys, Access::kRead, Use::kLookup, &reader,
                       BytesUsed(!options.state.empty()), Floats(rows), outlook});
  }

  // Duplicates copy the first one's answer, so that all say "not found" and read the same row.
  absl::Status LookupAndInsert(std::span<const Key> keys, std::span<float> rows,
                               const LookupOptions& options, int64_t step) {
    const auto memory = CallMemory::For(keys.size(), 0);
    Dedup& dedup = memory->dedup;
    dedup.Run(keys);
    LookupVisitor reader(context_, dedup.keys().data(), dedup.first().data(), rows, options, step,
                         memory->Floats(layout_.dim));
    Request request{dedup.keys(), Access::kInsert, Use::kLookup, &reader,
                    BytesUsed(!options.state.empty())};
    request.outlook = tiers_.prefetches().NoteLookup(keys);
    RETURN_IF_ERROR(tiers_.RunWrite(request, &dedup));
    for (size_t at = 0; at < keys.size(); ++at) {
      const size_t first = dedup.first()[dedup.inverse()[at]];
      if (first == at) continue;
      const auto repeat = [&](auto array, size_t width) {
        if (!array.empty()) std::copy_n(&array[first * width], width, &array[at * width]);
      };
      repeat(rows, layout_.dim);
      repeat(options.state, layout_.state_dim);
      repeat(options.found, 1);
    }
    return absl::OkStatus();
  }

  size_t BytesUsed(bool with_state) const {
    return with_state ? layout_.used_bytes() : layout_.state_offset();
  }
  CallerRows Floats(std::span<const float> rows) const {
    return {rows.data(), layout_.dim * sizeof(float)};
  }

  HostTiers& tiers_;
  const Context context_;
  const RowLayout& layout_;
};

}  // namespace

std::unique_ptr<Pipeline> MakeHostPipeline(HostTiers& tiers, TableState& table) {
  return std::make_unique<HostPipeline>(tiers, table);
}

}  // namespace embertier
