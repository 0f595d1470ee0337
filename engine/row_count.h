#ifndef EMBERTIER_ENGINE_ROW_COUNT_H_
#define EMBERTIER_ENGINE_ROW_COUNT_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace embertier {

// A table's exact size. Its pipeline counts each key that it creates or erases.
class RowCount {
 public:
  // Claims room for up to `wanted` new keys, and says for how many.
  uint64_t TryAdd(uint64_t wanted) {
    uint64_t before = rows();
    uint64_t granted = 0;
    do {
      granted = std::min(wanted, limit_ - std::min(limit_, before));
    } while (!rows_.compare_exchange_weak(before, before + granted, std::memory_order_relaxed));
    return granted;
  }
  // Keys were erased, or added and then not created.
  void Remove(uint64_t count) {
    const uint64_t before = rows_.fetch_sub(count, std::memory_order_relaxed);
    uint64_t most = most_.load(std::memory_order_relaxed);
    while (most < before && !most_.compare_exchange_weak(most, before, std::memory_order_relaxed)) {
    }
  }
  // What to answer when TryAdd grants too few.
  absl::Status Full() const {
    return absl::ResourceExhaustedError(absl::StrCat("the table is full at ", rows(),
                                                     " rows; raise the capacity of [", section_,
                                                     "], add a tier below it, or erase rows"));
  }

  uint64_t rows() const { return rows_.load(std::memory_order_relaxed); }
  // The most rows that the table has had at once.
  uint64_t most() const { return std::max(most_.load(std::memory_order_relaxed), rows()); }
  void Reset(uint64_t rows, uint64_t most = 0) {
    rows_.store(rows, std::memory_order_relaxed);
    most_.store(most, std::memory_order_relaxed);
  }
  uint64_t limit() const { return limit_; }
  // Before any other call. `section` is the config section that sets the limit.
  void SetLimit(uint64_t limit, const char* section) {
    limit_ = limit;
    section_ = section;
  }

 private:
  std::atomic<uint64_t> rows_{0};
  std::atomic<uint64_t> most_{0};  // Before the last Remove.
  uint64_t limit_ = UINT64_MAX;
  const char* section_ = "";
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_ROW_COUNT_H_
