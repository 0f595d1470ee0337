#include "engine/exports.h"

#include <algorithm>
#include <utility>

#include "base/guarded.h"
#include "base/pages.h"
#include "base/status.h"
#include "engine/owner.h"
#include "kernels/cpu_rows.h"

namespace embertier {

struct Exports::Shared {
  std::mutex mutex;
  std::unique_ptr<RowScan> scan;
  const char* ended_by = nullptr;
};

namespace {

class ScanExporter : public Exporter {
 public:
  ScanExporter(std::shared_ptr<Exports::Shared> shared, const RowLayout& layout,
               const ExportOptions& options)
      : shared_(std::move(shared)), layout_(layout), with_state_(options.state) {
    const size_t bytes = size_t{options.batch_rows == 0 ? 4U : 256U} << 20;
    batch_rows_ = std::max<size_t>(bytes / layout.row_bytes(), 1);
    if (options.batch_rows != 0) batch_rows_ = std::min(batch_rows_, options.batch_rows);
  }

  ~ScanExporter() override {
    if (!owner_.is_current()) return;  // The table's own reference keeps the scan alive.
    const std::lock_guard lock(shared_->mutex);
    shared_->scan.reset();
  }

  absl::StatusOr<bool> Next(ExportBatch& batch) override {
    RETURN_IF_ERROR(owner_.Check());
    return Guarded([&] { return Fill(batch); });
  }

 private:
  absl::StatusOr<bool> Fill(ExportBatch& batch) {
    if (rows_.data() == nullptr) {
      ASSIGN_OR_RETURN(rows_, Pages::Map(batch_rows_ * layout_.row_bytes()));
    }
    batch.keys.resize(batch_rows_);
    ASSIGN_OR_RETURN(const size_t count, Scan(batch.keys));
    const size_t state_dim = with_state_ ? layout_.state_dim : 0;
    batch.keys.resize(count);
    batch.weights.resize(count * layout_.dim);
    batch.state.resize(count * state_dim);
    batch.steps.resize(count);
    refs_.resize(count);
    for (uint32_t i = 0; i < count; ++i) {
      std::byte* const row = rows_.data() + i * layout_.row_bytes();
      refs_[i] = {row, i};
      batch.steps[i] = RowLayout::Meta(row).step;
      std::copy_n(layout_.State(row), state_dim, batch.state.data() + i * state_dim);
    }
    GatherWeights(layout_, refs_, batch.weights.data());
    return count > 0;
  }

  absl::StatusOr<size_t> Scan(std::span<Key> keys) {
    const std::lock_guard lock(shared_->mutex);
    if (shared_->ended_by != nullptr) {
      return absl::FailedPreconditionError(
          absl::StrCat("the table was ", shared_->ended_by, " during this export"));
    }
    if (!shared_->scan) return 0;
    ASSIGN_OR_RETURN(const size_t count, shared_->scan->Next(keys, rows_.data()));
    if (count == 0) shared_->scan.reset();  // Frees what it pins on disk.
    return count;
  }

  Owner owner_;
  std::shared_ptr<Exports::Shared> shared_;
  RowLayout layout_;
  bool with_state_;
  size_t batch_rows_;
  Pages rows_;
  std::vector<RowRef> refs_;
};

}  // namespace

std::unique_ptr<Exporter> Exports::Start(std::unique_ptr<RowScan> scan, const RowLayout& layout,
                                         const ExportOptions& options) {
  auto shared = std::make_shared<Shared>();
  shared->scan = std::move(scan);
  const std::lock_guard lock(mutex_);
  std::erase_if(open_, [](const auto& each) { return each.use_count() == 1; });
  open_.push_back(shared);
  return std::make_unique<ScanExporter>(std::move(shared), layout, options);
}

void Exports::EndAll(const char* event) {
  const std::lock_guard lock(mutex_);
  for (const auto& shared : open_) {
    const std::lock_guard reading(shared->mutex);
    if (shared->scan) shared->ended_by = event;
    shared->scan.reset();
  }
  open_.clear();
}

}  // namespace embertier
