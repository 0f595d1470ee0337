#ifndef EMBERTIER_ENGINE_ROW_COUNT_H_
#define EMBERTIER_ENGINE_ROW_COUNT_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace embertier {

// The capacity of a bounded home, which its tables share.
struct Room {
  uint64_t limit = 0;
  const char* section = "";  // Of the config, that sets the limit.
  std::atomic<uint64_t> used{0};
  std::atomic<int> loans{0};  // That `used` includes.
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
    uint64_t granted = room_ == nullptr ? wanted : 0;
    for (bool lent = true; granted < wanted && lent;) {
      lent = room_->loans != 0;
      granted += Take(1, wanted - granted);
      lent = lent || room_->loans != 0;
      if (granted < wanted && lent) std::this_thread::yield();
    }
    rows_.fetch_add(granted, kRelaxed);
    return granted;
  }
  // Threads that claim row by row would fight over the counters, so they borrow the room for a
  // block, and Repay what they did not use. Others may wait for that, so nothing comes in between
  // that could wait for them.
  bool Borrow(uint64_t rows) {
    if (room_ == nullptr) return true;
    if (room_->used + rows * cost_ > room_->limit) return false;
    ++room_->loans;
    if (Take(rows, rows) != 0) return true;
    --room_->loans;
    return false;
  }
  void Repay(uint64_t borrowed, uint64_t used) {
    rows_.fetch_add(used, kRelaxed);
    if (room_ == nullptr) return;
    room_->used -= (borrowed - used) * cost_;
    --room_->loans;
  }
  // Rows in room that a table of the same size class borrowed, and will not repay.
  void AddBorrowed(uint64_t rows) { rows_.fetch_add(rows, kRelaxed); }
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

  // The room for from `least` to `most` rows, or none.
  uint64_t Take(uint64_t least, uint64_t most) {
    for (uint64_t used = room_->used;;) {
      const uint64_t left = room_->limit - std::min(room_->limit, used);
      const uint64_t rows = most * cost_ <= left ? most : left / cost_;
      if (rows < least) return 0;
      if (room_->used.compare_exchange_weak(used, used + rows * cost_)) return rows;
    }
  }

  std::atomic<uint64_t> rows_{0};
  std::atomic<uint64_t> most_{0};  // Before the last Remove.
  Room* room_ = nullptr;
  uint64_t cost_ = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_ROW_COUNT_H_
