// Each operation as the host tier does it, whether it is the top tier or lies under the GPU.
#ifndef EMBERTIER_ENGINE_HOST_HOST_PIPELINE_H_
#define EMBERTIER_ENGINE_HOST_HOST_PIPELINE_H_

#include <atomic>
#include <memory>
#include <vector>

#include "engine/checkpoint/change_log.h"
#include "engine/host/host_runner.h"
#include "engine/lower_tiers.h"
#include "engine/pipeline.h"
#include "eviction/prefetch_budget.h"
#include "kernels/row_spec.h"

namespace embertier {

class HostPipeline : public Pipeline, public LowerTiers {
 public:
  // `stores` is null if the host is the home. The referents outlive the pipeline.
  HostPipeline(const RowSpec& spec, std::unique_ptr<HostCache> cache, Stores* stores, int threads,
               RowCount& count, ChangeLog& changes, Stalls& stalls);

  absl::Status Lookup(std::span<const Key> keys, std::span<float> rows,
                      const LookupOptions& options, int64_t step) override;
  absl::Status LookupPooled(const Bags& bags, std::span<float> pooled,
                            Placement placement) override;
  absl::Status Upsert(std::span<const Key> keys, std::span<const float> rows,
                      const UpsertOptions& options, int64_t step) override;
  absl::Status Update(const UpdateBatch& batch) override;
  absl::Status Erase(std::span<const Key> keys, Placement placement) override;
  absl::Status Prefetch(std::span<const Key> keys) override;

  absl::Status ReadRows(std::span<const Key> keys, std::byte* rows, uint8_t* found) override;
  absl::Status WriteRows(std::span<const Key> keys, const std::byte* rows) override;
  absl::Status EraseRows(std::span<const Key> keys) override;

  absl::Status Flush() override;
  absl::Status Drop() override;
  absl::Status ListUnwritten(std::vector<Key>& keys) override;
  absl::Status Peek(std::span<const Key> keys, std::byte* rows, uint8_t* found) override;
  absl::Status EraseThrough(std::span<const Key> keys) override;
  void Describe(std::vector<TierStats>& tiers) override { runner_.Describe(tiers); }
  uint64_t nonfinite_gradients() const override { return nonfinite_gradients_; }

  HostRunner& runner() { return runner_; }

  // What every call's visitor needs.
  struct Context {
    const RowSpec& spec;
    RowCount& count;
    ChangeLog* home_changes;  // Null unless the host is the home.
  };

 private:
  absl::Status LookupAndInsert(std::span<const Key> keys, std::span<float> rows,
                               const LookupOptions& options, int64_t step);
  absl::Status Read(std::span<const Key> keys, std::span<float> rows, const LookupOptions& options,
                    PrefetchBudget::Outlook outlook);
  absl::Status RunWrite(const Request& request);
  size_t BytesUsed(bool with_state) const {
    return with_state ? context_.spec.layout.used_bytes() : context_.spec.layout.state_offset();
  }
  CallerRows Floats(std::span<const float> rows) const {
    return {rows.data(), context_.spec.layout.dim * sizeof(float)};
  }
  CallerRows WholeRows(const std::byte* rows) const {
    return {rows, context_.spec.layout.row_bytes()};
  }

  Context context_;
  Stores* stores_;
  std::atomic<uint64_t> nonfinite_gradients_{0};
  HostRunner runner_;
  PrefetchBudget prefetches_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_HOST_PIPELINE_H_
