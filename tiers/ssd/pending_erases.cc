#include "tiers/ssd/pending_erases.h"

#include <cstring>

#include "base/status.h"

namespace embertier::ssd {
namespace {

class FilteredScan final : public RowScan {
 public:
  FilteredScan(std::unique_ptr<RowScan> rows, size_t row_bytes, std::unordered_set<Key> hidden)
      : rows_(std::move(rows)), row_bytes_(row_bytes), hidden_(std::move(hidden)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    for (size_t kept = 0;;) {
      ASSIGN_OR_RETURN(const size_t count, rows_->Next(keys, rows));
      for (size_t i = 0; i < count; ++i) {
        if (hidden_.contains(keys[i])) continue;
        std::memmove(rows + kept * row_bytes_, rows + i * row_bytes_, row_bytes_);
        keys[kept++] = keys[i];
      }
      if (kept != 0 || count == 0) return kept;
    }
  }

 private:
  const std::unique_ptr<RowScan> rows_;
  const size_t row_bytes_;
  const std::unordered_set<Key> hidden_;
};

}  // namespace

std::vector<Key> PendingErases::keys() const {
  const std::lock_guard lock(mutex_);
  return {keys_.begin(), keys_.end()};
}

void PendingErases::Add(std::span<const Key> keys) {
  const std::lock_guard lock(mutex_);
  any_ = true;
  if (!all()) keys_.insert(keys.begin(), keys.end());
}

void PendingErases::AddAll() {
  const std::lock_guard lock(mutex_);
  any_ = all_ = true;
  keys_ = std::unordered_set<Key>();
}

void PendingErases::Forget() {
  const std::lock_guard lock(mutex_);
  any_ = all_ = false;
  keys_ = std::unordered_set<Key>();
}

std::vector<uint8_t> PendingErases::Hidden(std::span<const Key> keys) const {
  std::vector<uint8_t> hidden(keys.size());
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) hidden[i] = keys_.contains(keys[i]) ? 1 : 0;
  return hidden;
}

std::unique_ptr<RowScan> PendingErases::Filter(std::unique_ptr<RowScan> rows,
                                               size_t row_bytes) const {
  if (!any()) return rows;
  const std::lock_guard lock(mutex_);
  return std::make_unique<FilteredScan>(std::move(rows), row_bytes, keys_);
}

}  // namespace embertier::ssd
