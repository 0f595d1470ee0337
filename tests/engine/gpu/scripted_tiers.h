// Lower tiers that a test can stall and break.
#ifndef EMBERTIER_TESTS_ENGINE_GPU_SCRIPTED_TIERS_H_
#define EMBERTIER_TESTS_ENGINE_GPU_SCRIPTED_TIERS_H_

#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "engine/cache_stack.h"
#include "kernels/row_layout.h"

namespace embertier::test {

// One size class's rows, in a map.
class ScriptedTiers final : public LowerTiers {
 public:
  explicit ScriptedTiers(size_t row_bytes) : row_bytes_(row_bytes) {}

  absl::Status ReadRows(KeySpan keys, std::byte* rows, uint8_t* found, OnPiece read) override {
    absl::Status status = Peek(keys, rows, found);
    if (status.ok()) read(0, keys.size());
    return status;
  }
  absl::Status Peek(KeySpan keys, std::byte* rows, uint8_t* found) override {
    if (during_read) std::exchange(during_read, nullptr)();
    const std::lock_guard lock(mutex_);
    ++reads;
    if (reads_fail) return absl::UnavailableError("cannot read");
    for (size_t i = 0; i < keys.size(); ++i) {
      const auto row = rows_.find({keys.table(i), keys[i]});
      found[i] = row != rows_.end() ? 1 : 0;
      if (found[i] != 0) memcpy(rows + i * row_bytes_, row->second.data(), row_bytes_);
    }
    return absl::OkStatus();
  }

  // A failure applies half of the batch.
  absl::Status WriteRows(KeySpan keys, const std::byte* rows) override {
    if (during_write) std::exchange(during_write, nullptr)();
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < keys.size(); i += writes_fail ? 2 : 1) {
      rows_[{keys.table(i), keys[i]}].assign(rows + i * row_bytes_, rows + (i + 1) * row_bytes_);
    }
    return writes_fail ? absl::UnavailableError("cannot write") : absl::OkStatus();
  }

  absl::Status EraseRows(KeySpan keys) override {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < keys.size(); i += writes_fail ? 2 : 1)
      rows_.erase({keys.table(i), keys[i]});
    return writes_fail ? absl::UnavailableError("cannot erase") : absl::OkStatus();
  }

  absl::Status Flush() override { return absl::OkStatus(); }
  absl::Status Drop(std::span<const TableId> /*tables*/) override { return absl::OkStatus(); }
  absl::Status ListUnwritten(KeyList& /*keys*/) override { return absl::OkStatus(); }
  absl::Status EraseThrough(KeySpan keys) override { return EraseRows(keys); }

  // These two are of a row's first weight, in float32.
  void Set(Key key, float weight, TableId table = 0) {
    const std::lock_guard lock(mutex_);
    std::vector<std::byte>& row = rows_[{table, key}];
    row.resize(row_bytes_);
    memcpy(RowLayout::Weights(row.data()), &weight, sizeof(weight));
  }
  std::map<Key, float> Weights(TableId table = 0) {
    const std::lock_guard lock(mutex_);
    std::map<Key, float> weights;
    for (const auto& [name, row] : rows_) {
      if (name.first == table)
        memcpy(&weights[name.second], RowLayout::Weights(row.data()), sizeof(float));
    }
    return weights;
  }

  // Set these only while no write runs in the background. Each hook runs once.
  bool reads_fail = false;
  bool writes_fail = false;
  std::function<void()> during_read;
  std::function<void()> during_write;
  int reads = 0;

 private:
  const size_t row_bytes_;
  std::mutex mutex_;
  std::map<std::pair<TableId, Key>, std::vector<std::byte>> rows_;
};

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_ENGINE_GPU_SCRIPTED_TIERS_H_
