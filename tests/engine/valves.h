// A home whose reads and writes a test can hold or fail.
#ifndef EMBERTIER_TESTS_ENGINE_VALVES_H_
#define EMBERTIER_TESTS_ENGINE_VALVES_H_

#include <condition_variable>
#include <mutex>

#include "engine/core.h"

namespace embertier::test {

// Holds or fails one kind of call.
class Valve {
 public:
  // The next call does its work, if that is a read, and then waits for Release.
  void HoldNext() { Set(State::kArmed); }
  void AwaitHeld() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return state_ == State::kHolding; });
  }
  void Release() { Set(State::kOpen); }
  // After `calls` more, all fail until Release.
  void FailAfter(int calls) {
    const std::lock_guard lock(mutex_);
    state_ = State::kFailing;
    grace_ = calls;
  }

  void RunOutOfMemory() { Set(State::kThrowing); }

  absl::Status Pass() {
    std::unique_lock lock(mutex_);
    if (state_ == State::kThrowing) throw std::bad_alloc();
    if (state_ == State::kFailing && grace_-- <= 0) return absl::UnavailableError("injected");
    if (state_ != State::kArmed) return absl::OkStatus();
    state_ = State::kHolding;
    changed_.notify_all();
    changed_.wait(lock, [&] { return state_ != State::kHolding; });
    return absl::OkStatus();
  }

 private:
  enum class State { kOpen, kArmed, kHolding, kFailing, kThrowing };

  void Set(State state) {
    const std::lock_guard lock(mutex_);
    state_ = state;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::kOpen;
  int grace_ = 0;
};

class ValvedHome : public Home {
 public:
  ValvedHome(std::unique_ptr<Home> home, Valve& reads, Valve& writes)
      : home_(std::move(home)), reads_(reads), writes_(writes) {}

  absl::Status Read(KeySpan keys, std::byte* rows, uint8_t* found) override {
    const absl::Status status = home_->Read(keys, rows, found);
    return status.ok() ? reads_.Pass() : status;
  }
  absl::Status Write(KeySpan keys, const std::byte* rows) override {
    const absl::Status status = writes_.Pass();
    return status.ok() ? home_->Write(keys, rows) : status;
  }
  absl::Status Erase(KeySpan keys) override { return home_->Erase(keys); }
  absl::Status Clear() override { return home_->Clear(); }
  void Describe(TierStats& stats) override { home_->Describe(stats); }
  bool versioned() const override { return home_->versioned(); }
  uint64_t capacity_rows() const override { return home_->capacity_rows(); }
  uint64_t CostOfRow(size_t row_bytes) const override { return home_->CostOfRow(row_bytes); }
  absl::Status SetTables(std::span<const StoredTable> tables) override {
    return home_->SetTables(tables);
  }
  absl::Status ClearTables(std::span<const TableId> tables) override {
    return home_->ClearTables(tables);
  }
  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::vector<TableId> tables) override {
    return home_->Scan(std::move(tables));
  }
  absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(KeyList keys) override {
    return home_->ScanOnly(std::move(keys));
  }
  absl::StatusOr<HomeState> State() override { return home_->State(); }
  absl::StatusOr<uint64_t> Commit(const HomeState& state, std::string_view tag) override {
    return home_->Commit(state, tag);
  }
  std::vector<CommitInfo> Commits() override { return home_->Commits(); }
  absl::Status Rollback(uint64_t id) override { return home_->Rollback(id); }
  absl::Status Close() override { return home_->Close(); }

 private:
  std::unique_ptr<Home> home_;
  Valve& reads_;
  Valve& writes_;
};

inline HomeWrapper WithValves(Valve& reads, Valve& writes) {
  return [&](std::unique_ptr<Home> home) {
    return std::make_unique<ValvedHome>(std::move(home), reads, writes);
  };
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_ENGINE_VALVES_H_
