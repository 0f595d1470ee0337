#include "tiers/ssd/pending_erases.h"

#include <cstring>

#include "base/status.h"

namespace embertier::ssd {

class PendingErases::FilteredScan final : public RowScan {
 public:
  FilteredScan(std::unique_ptr<RowScan> rows, size_t row_bytes, KeySet hidden)
      : rows_(std::move(rows)), row_bytes_(row_bytes), hidden_(std::move(hidden)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    std::vector<TableId> unwanted(tables == nullptr ? keys.size() : 0);
    if (tables == nullptr) tables = unwanted.data();
    for (size_t kept = 0;;) {
      ASSIGN_OR_RETURN(const size_t count, rows_->Next(keys, rows, tables));
      for (size_t i = 0; i < count; ++i) {
        if (hidden_.contains({keys[i], tables[i]})) continue;
        std::memmove(rows + kept * row_bytes_, rows + i * row_bytes_, row_bytes_);
        tables[kept] = tables[i];
        keys[kept++] = keys[i];
      }
      if (kept != 0 || count == 0) return kept;
    }
  }

 private:
  const std::unique_ptr<RowScan> rows_;
  const size_t row_bytes_;
  const KeySet hidden_;
};

KeyList PendingErases::keys() const {
  const std::lock_guard lock(mutex_);
  KeyList keys;
  for (const auto& [key, table] : keys_) keys.push_back(key, table);
  return keys;
}

std::vector<TableId> PendingErases::tables() const {
  const std::lock_guard lock(mutex_);
  return {tables_.begin(), tables_.end()};
}

void PendingErases::Add(KeySpan keys) {
  const std::lock_guard lock(mutex_);
  any_ = true;
  for (size_t i = 0; !all() && i < keys.size(); ++i) keys_.emplace(keys[i], keys.table(i));
}

void PendingErases::AddTables(std::span<const TableId> tables) {
  const std::lock_guard lock(mutex_);
  any_ = true;
  if (!all()) tables_.insert(tables.begin(), tables.end());
}

void PendingErases::AddAll() {
  const std::lock_guard lock(mutex_);
  any_ = all_ = true;
  keys_ = KeySet();
  tables_.clear();
}

void PendingErases::Forget() {
  const std::lock_guard lock(mutex_);
  any_ = all_ = false;
  keys_ = KeySet();
  tables_.clear();
}

std::vector<uint8_t> PendingErases::Hidden(KeySpan keys) const {
  std::vector<uint8_t> hidden(keys.size());
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    hidden[i] = tables_.contains(keys.table(i)) || keys_.contains({keys[i], keys.table(i)}) ? 1 : 0;
  }
  return hidden;
}

std::unique_ptr<RowScan> PendingErases::Filter(std::unique_ptr<RowScan> rows,
                                               size_t row_bytes) const {
  if (!any()) return rows;
  const std::lock_guard lock(mutex_);
  return std::make_unique<FilteredScan>(std::move(rows), row_bytes, keys_);
}

}  // namespace embertier::ssd
