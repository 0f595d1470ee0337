#include "engine/host/host_pipeline.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/status.h"

namespace embertier {
namespace {

using Context = HostPipeline::Context;

// Keeps the table's size, and a host home's record of erased keys.
class SizeKeepingVisitor : public RowVisitor {
 public:
  // A visitor that creates rows needs `spare`: room for one row's weights.
  explicit SizeKeepingVisitor(const Context& context, float* spare = nullptr)
      : context_(context), spare_(spare) {}

  bool MayCreate() override { return context_.count.TryAdd(1) == 1; }
  void Erased(std::span<const Key> keys) override {
    context_.count.Remove(keys.size());
    NoteErased(keys);
  }

 protected:
  void NoteErased(std::span<const Key> keys) const {
    if (context_.home_changes != nullptr) context_.home_changes->NoteErased(keys);
  }
  const RowSpec& spec() const { return context_.spec; }
  const RowLayout& layout() const { return context_.spec.layout; }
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

// Moves whole rows for the tier above, which does the counting.
class WholeRowVisitor : public SizeKeepingVisitor {
 public:
  explicit WholeRowVisitor(const Context& context, const std::byte* in = nullptr)
      : SizeKeepingVisitor(context), in_(in) {}
  WholeRowVisitor(const Context& context, std::byte* out, uint8_t* found)
      : SizeKeepingVisitor(context), out_(out), found_(found) {}

  bool MayCreate() override { return true; }
  void Erased(std::span<const Key> keys) override { NoteErased(keys); }

  void Present(RowRefs rows) override {
    const size_t bytes = layout().row_bytes();
    for (const RowRef ref : rows) {
      if (out_ != nullptr) {
        std::memcpy(out_ + ref.at * bytes, ref.row, bytes);
        found_[ref.at] = 1;
      } else {
        const uint32_t epoch = RowLayout::Meta(ref.row).epoch;  // The host tier's own.
        std::memcpy(ref.row, in_ + ref.at * bytes, bytes);
        RowLayout::Meta(ref.row).epoch = epoch;
      }
    }
  }

 private:
  const std::byte* in_ = nullptr;
  std::byte* out_ = nullptr;
  uint8_t* found_ = nullptr;
};

// A thread's working memory, kept between calls unless the batch was unusually large.
class Scratch {
 public:
  struct Parts {
    Dedup dedup;
    BagTerms pooling;
    GradientSums sums;
    std::vector<float> rows;
  };

  Scratch(size_t keys, size_t dim) : oversized_(keys * (dim + 16) > (size_t{16} << 20)) {}
  ~Scratch() {
    if (oversized_) Own() = {};
  }
  Parts* operator->() const { return &Own(); }

  float* Floats(size_t count) const {
    std::vector<float>& rows = Own().rows;
    rows.resize(std::max(rows.size(), count));
    return rows.data();
  }

 private:
  static Parts& Own() {
    thread_local Parts parts;
    return parts;
  }

  bool oversized_;
};

// Turns a mask over the distinct keys into one over the batch.
absl::Status WithAppliedKeys(absl::Status status, const Dedup& dedup,
                             std::span<const uint8_t> handled) {
  if (handled.empty()) return status;
  return WithApplied(std::move(status), dedup.inverse().size(), [&](size_t at) {
    const uint32_t key = dedup.inverse()[at];
    return key == Dedup::kSkipped || handled[key] != 0;
  });
}

}  // namespace

HostPipeline::HostPipeline(const RowSpec& spec, std::unique_ptr<HostCache> cache, Stores* stores,
                           int threads, RowCount& count, ChangeLog& changes, Stalls& stalls)
    : context_{spec, count, stores == nullptr ? &changes : nullptr},
      stores_(stores),
      runner_(std::move(cache), stores, threads, count, stalls),
      prefetches_(runner_.cache().options().rows) {}

absl::Status HostPipeline::RunWrite(const Request& request) {
  std::span<const uint8_t> handled;
  absl::Status status = runner_.Run(request, &handled);
  if (handled.empty()) return status;
  return WithApplied(std::move(status), handled.size(),
                     [&](size_t at) { return handled[at] != 0; });
}

absl::Status HostPipeline::Lookup(std::span<const Key> keys, std::span<float> rows,
                                  const LookupOptions& options, int64_t step) {
  std::ranges::fill(options.found, 1);
  if (options.insert) return LookupAndInsert(keys, rows, options, step);
  if (!rows.empty()) return Read(keys, rows, options, prefetches_.NoteLookup(keys));
  LookupVisitor reader(context_, keys.data(), nullptr, rows, options, step);
  return runner_.Run({keys, Access::kRead, Use::kNone, &reader});
}

absl::Status HostPipeline::Read(std::span<const Key> keys, std::span<float> rows,
                                const LookupOptions& options, PrefetchBudget::Outlook outlook) {
  LookupVisitor reader(context_, keys.data(), nullptr, rows, options, 0);
  return runner_.Run({keys, Access::kRead, Use::kLookup, &reader, BytesUsed(!options.state.empty()),
                      Floats(rows), outlook});
}

// Duplicates copy the first one's answer, so that all say "not found" and read the same row.
absl::Status HostPipeline::LookupAndInsert(std::span<const Key> keys, std::span<float> rows,
                                           const LookupOptions& options, int64_t step) {
  const RowLayout& layout = context_.spec.layout;
  const Scratch scratch(keys.size(), 0);
  Dedup& dedup = scratch->dedup;
  dedup.Run(keys);
  LookupVisitor reader(context_, dedup.keys().data(), dedup.first().data(), rows, options, step,
                       scratch.Floats(layout.dim));
  std::span<const uint8_t> handled;
  absl::Status status = runner_.Run({dedup.keys(),
                                     Access::kInsert,
                                     Use::kLookup,
                                     &reader,
                                     BytesUsed(!options.state.empty()),
                                     {},
                                     prefetches_.NoteLookup(keys)},
                                    &handled);
  if (!status.ok()) return WithAppliedKeys(std::move(status), dedup, handled);
  for (size_t at = 0; at < keys.size(); ++at) {
    const size_t first = dedup.first()[dedup.inverse()[at]];
    if (first == at) continue;
    const auto repeat = [&](auto array, size_t width) {
      if (!array.empty()) std::copy_n(&array[first * width], width, &array[at * width]);
    };
    repeat(rows, layout.dim);
    repeat(options.state, layout.state_dim);
    repeat(options.found, 1);
  }
  return absl::OkStatus();
}

absl::Status HostPipeline::LookupPooled(const Bags& bags, std::span<float> pooled, Placement) {
  const size_t dim = context_.spec.layout.dim;
  const size_t n = bags.keys.size();
  const Scratch scratch(n, 0);
  scratch->pooling.Compute(bags.offsets, bags.combiner, bags.weights);
  std::ranges::fill(pooled, 0.0F);
  // The gathered rows should stay in the processor's cache, but the stores like long batches.
  const size_t chunk = std::max<size_t>((stores_ != nullptr ? 1 << 20 : 1 << 17) / dim, 1);
  float* const rows = scratch.Floats(std::min(chunk, n) * dim);
  const PrefetchBudget::Outlook outlook = prefetches_.NoteLookup(bags.keys);
  for (size_t first = 0; first < n; first += chunk) {
    const size_t count = std::min(chunk, n - first);
    RETURN_IF_ERROR(Read(bags.keys.subspan(first, count), {rows, count * dim}, {}, outlook));
    AddToBags(scratch->pooling, first, count, rows, dim, pooled.data());
  }
  return absl::OkStatus();
}

absl::Status HostPipeline::Upsert(std::span<const Key> keys, std::span<const float> rows,
                                  const UpsertOptions& options, int64_t step) {
  prefetches_.NoteUpdate();
  UpsertVisitor upserter(context_, rows.data(), options, step);
  return RunWrite({keys, Access::kWrite, Use::kWrite, &upserter, BytesUsed(!options.state.empty()),
                   Floats(rows)});
}

absl::Status HostPipeline::Update(const UpdateBatch& batch) {
  const Bags& bags = batch.bags;
  const size_t dim = context_.spec.layout.dim;
  const Scratch scratch(bags.keys.size(), dim);
  Dedup& dedup = scratch->dedup;
  dedup.Run(bags.keys, batch.skip);
  const bool pooled = !bags.offsets.empty();
  if (pooled) scratch->pooling.Compute(bags.offsets, bags.combiner, bags.weights);
  scratch->sums.Compute(dedup, batch.terms.data(), pooled ? &scratch->pooling : nullptr, dim);

  UpdateVisitor updater(context_, dedup.keys().data(), scratch->sums.gradients(), batch.params,
                        scratch.Floats(dim));
  const Use use = batch.params.rule == Rule::kAdd ? Use::kWrite : Use::kGradient;
  const CallerRows sums{.row_bytes = dim * sizeof(float), .gradients = scratch->sums.gradients()};
  std::span<const uint8_t> handled;
  absl::Status status = runner_.Run(
      {dedup.keys(), Access::kWrite, use, &updater, BytesUsed(use == Use::kGradient), sums},
      &handled);
  prefetches_.NoteUpdate();
  if (updater.nonfinite() != 0) nonfinite_gradients_ += updater.nonfinite();
  return WithAppliedKeys(std::move(status), dedup, handled);
}

absl::Status HostPipeline::Erase(std::span<const Key> keys, Placement) {
  SizeKeepingVisitor erase(context_);
  return RunWrite({keys, Access::kErase, Use::kNone, &erase});
}

absl::Status HostPipeline::Prefetch(std::span<const Key> keys) {
  if (stores_ == nullptr) return absl::OkStatus();
  runner_.cache().BeginPrefetch();
  const Scratch scratch(keys.size(), 0);
  scratch->dedup.Run(keys);
  const PrefetchBudget::Grant grant = prefetches_.Announce(scratch->dedup.keys());
  RowVisitor nothing;
  return runner_.Run({.keys = grant.keys,
                      .access = Access::kPrefetch,
                      .visitor = &nothing,
                      .pins_hot_rows = grant.tight});
}

absl::Status HostPipeline::ReadRows(std::span<const Key> keys, std::byte* rows, uint8_t* found) {
  std::fill_n(found, keys.size(), 0);
  WholeRowVisitor mover(context_, rows, found);
  return runner_.Run({keys, Access::kRead, Use::kLookup, &mover, BytesUsed(true), WholeRows(rows),
                      prefetches_.NoteLookup(keys)});
}

absl::Status HostPipeline::WriteRows(std::span<const Key> keys, const std::byte* rows) {
  WholeRowVisitor mover(context_, rows);
  return runner_.Run(
      {keys, Access::kOverwrite, Use::kNone, &mover, BytesUsed(true), WholeRows(rows)});
}

absl::Status HostPipeline::EraseRows(std::span<const Key> keys) {
  WholeRowVisitor mover(context_);
  return runner_.Run({keys, Access::kForget, Use::kNone, &mover});
}

absl::Status HostPipeline::Flush() {
  if (stores_ != nullptr) return runner_.write_back()->Flush();
  runner_.cache().DrainWritten(
      [&](std::span<const Key> keys) { context_.home_changes->NoteWritten(keys); });
  return absl::OkStatus();
}

absl::Status HostPipeline::Drop() {
  const auto clear = [&] { runner_.cache().Clear(); };
  stores_ != nullptr ? runner_.write_back()->WhilePaused(clear) : clear();
  return absl::OkStatus();
}

absl::Status HostPipeline::ListUnwritten(std::vector<Key>& keys) {
  if (stores_ == nullptr) return absl::OkStatus();
  runner_.write_back()->WhilePaused([&] { runner_.cache().ListDirty(keys); });
  return absl::OkStatus();
}

// A key that the tier does not know has its current row in the stores.
absl::Status HostPipeline::Peek(std::span<const Key> keys, std::byte* rows, uint8_t* found) {
  const size_t row_bytes = context_.spec.layout.row_bytes();
  std::vector<size_t> unknown;
  for (size_t i = 0; i < keys.size(); ++i) {
    const std::optional<bool> cached = runner_.cache().Peek(keys[i], rows + i * row_bytes);
    found[i] = cached.value_or(false) ? 1 : 0;
    if (!cached) unknown.push_back(i);
  }
  return unknown.empty() ? absl::OkStatus() : stores_->Peek(keys, unknown, rows, found);
}

absl::Status HostPipeline::EraseThrough(std::span<const Key> keys) {
  if (stores_ == nullptr) return EraseRows(keys);
  absl::Status status;
  runner_.write_back()->WhilePaused([&] {
    status = stores_->Erase(keys);
    if (status.ok()) runner_.cache().MarkAbsent(keys);
  });
  return status;
}

}  // namespace embertier
