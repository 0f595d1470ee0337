#ifndef EMBERTIER_ENGINE_ROW_COUNT_H_
#define EMBERTIER_ENGINE_ROW_COUNT_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace embertier {

// The capacity of a bounded home, which its tables share.
struct Room {
  uint64_t limit = 0;
  const char* section = "";  // Of the config, that sets the limit.
  std::atomic<uint64_t> used{0};
};

// A table's exact size. Its pipeline counts each key that it creates or erases.
class RowCount {
 public:
  // Before any other call. Each row takes `cost` of `room`.
  void Bound(Room& room, uint64_t cost) {
    room_ = &room;
    cost_ = cost;
  }
  // Null, and 0, if the home is unbounded.
  const Room* room() const { return room_; }
  uint64_t cost() const { return cost_; }

  // Claims room for up to `wanted` new keys, and says for how many.
  uint64_t TryAdd(uint64_t wanted) {
    uint64_t granted = wanted;
    for (uint64_t used = room_ != nullptr ? room_->used.load(kRelaxed) : 0; room_ != nullptr;) {
      const uint64_t left = room_->limit - std::min(room_->limit, used);
      granted = wanted * cost_ <= left ? wanted : left / cost_;
      if (room_->used.compare_exchange_weak(used, used + granted * cost_, kRelaxed)) break;
    }
    rows_.fetch_add(granted, kRelaxed);
    return granted;
  }
  // Whether so much room is left that a call may create a block of rows in each stripe, and only then
  // Add them. Threads that count row by row would fight over the counter.
  bool Ample() const {
    constexpr uint64_t kRows = 4096;
    return room_ == nullptr || room_->used.load(kRelaxed) + kRows * cost_ <= room_->limit;
  }
  void Add(uint64_t count) {
    if (room_ != nullptr) room_->used.fetch_add(count * cost_, kRelaxed);
    rows_.fetch_add(count, kRelaxed);
  }
  // Keys were erased, or added and then not created.
  void Remove(uint64_t count) {
    if (room_ != nullptr) room_->used.fetch_sub(count * cost_, kRelaxed);
    const uint64_t before = rows_.fetch_sub(count, kRelaxed);
    uint64_t most = most_.load(kRelaxed);
    while (most < before && !most_.compare_exchange_weak(most, before, kRelaxed)) continue;
  }
  void Reset(uint64_t rows, uint64_t most = 0) {
    const uint64_t before = rows_.exchange(rows, kRelaxed);
    if (room_ != nullptr) room_->used.fetch_add((rows - before) * cost_, kRelaxed);
    most_.store(most, kRelaxed);
  }

  // What to answer when TryAdd grants too few.
  absl::Status Full() const {
    const bool alone = room_ == nullptr || room_->used == rows() * cost_;
    return absl::ResourceExhaustedError(absl::StrCat(
        "the table is full at ", rows(), " rows", alone ? "" : ", beside the collection's others",
        "; raise the capacity of [", room_ != nullptr ? room_->section : "host",
        "], add a tier below it, or erase rows"));
  }

  uint64_t rows() const { return rows_.load(kRelaxed); }
  // The most rows that the table has had at once.
  uint64_t most() const { return std::max(most_.load(kRelaxed), rows()); }

 private:
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  std::atomic<uint64_t> rows_{0};
  std::atomic<uint64_t> most_{0};  // Before the last Remove.
  Room* room_ = nullptr;
  uint64_t cost_ = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_ROW_COUNT_H_
