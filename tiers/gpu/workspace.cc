#include "tiers/gpu/workspace.h"

#include <algorithm>

#include "base/guarded.h"
#include "base/status.h"

namespace embertier::gpu {

absl::StatusOr<std::byte*> Arena::Take(size_t bytes) {
  bytes = RoundUp<size_t>(bytes, 256);
  wanted_ += bytes;
  if (used_ + bytes > size_) {
    const size_t size = std::max(bytes, chunks_.empty() ? peak_ + peak_ / 4 : 0);
    ASSIGN_OR_RETURN(Memory chunk, device_.Allocate(space_, size));
    chunks_.push_back(std::move(chunk));
    size_ = size;
    used_ = 0;
  }
  return chunks_.back().get() + std::exchange(used_, used_ + bytes);
}

void Arena::Reset(bool failed) {
  small_uses_ = wanted_ < peak_ / 4 ? small_uses_ + 1 : 0;
  const bool shrinks = failed || small_uses_ == kPatience;
  peak_ = shrinks ? 0 : std::max(peak_, wanted_);
  used_ = wanted_ = 0;
  if (chunks_.size() <= 1 && !shrinks) return;
  chunks_.clear();
  size_ = 0;
}

absl::StatusOr<std::unique_ptr<Workspace>> Workspace::Create(Device& device) {
  std::unique_ptr<Workspace> work(new Workspace(device));
  ASSIGN_OR_RETURN(work->stream_, device.NewStream());
  ASSIGN_OR_RETURN(work->counters_, device.Allocate(Space::kDevice, sizeof(Counters)));
  ASSIGN_OR_RETURN(work->pinned_counters_, device.Allocate(Space::kPinned, sizeof(Counters)));
  return work;
}

void Workspace::Join(Placement placement) {
  on_device_ = placement.on_device;
  if (on_device_) Note(stream_->WaitFor(placement.stream));
  Fill(counters(), 0, sizeof(Counters));
}

void Workspace::Fill(void* to, uint8_t value, size_t bytes) {
  if (Ready(bytes)) Note(stream_->Fill(to, value, bytes));
}

void Workspace::Launch(const Kernel& kernel, size_t items, uint32_t lanes) {
  if (Ready(items)) Note(stream_->Launch(kernel, static_cast<uint32_t>(items), lanes));
}

void Workspace::Sort(const SortJob& job) {
  size_t bytes = 0;
  if (Ready(job.size)) Note(stream_->Sort(job, nullptr, bytes));
  if (bytes > sort_scratch_.size()) {
    if (std::byte* scratch = TakeBytes(Space::kDevice, bytes)) sort_scratch_ = {scratch, bytes};
  }
  if (Ready(job.size)) Note(stream_->Sort(job, sort_scratch_.data(), bytes));
}

absl::Status Workspace::Finish() {
  if (std::exchange(busy_, false)) status_.Update(stream_->Finish());
  return status_;
}

absl::StatusOr<Counters> Workspace::ReadCounters() {
  auto* copy = reinterpret_cast<Counters*>(pinned_counters_.get());
  Download(copy, counters(), 1);
  RETURN_IF_ERROR(Finish());
  return *copy;
}

void Workspace::Recover() {
  failed_ |= !Finish().ok();
  status_ = absl::OkStatus();
}

void Workspace::Reset() {
  Recover();
  for (Arena& arena : arenas_) arena.Reset(failed_);
  failed_ = false;
  sort_scratch_ = {};
}

void Workspace::CheckReach(const void* data, size_t bytes, const char* name) {
  if (!status_.ok() || device_.Reaches(data, bytes)) return;
  Note(absl::InvalidArgumentError(
      absl::StrCat("`", name, "` is not in the memory of the table's GPU (", device_.name(),
                   "); with on_device, every array of the call must be")));
}

std::byte* Workspace::TakeBytes(Space space, size_t bytes) {
  if (!Ready(bytes)) return nullptr;
  const absl::StatusOr<std::byte*> memory = arenas_[static_cast<int>(space)].Take(bytes);
  if (memory.ok()) return *memory;
  Note(Within("the batch is too large; split it, or lower [gpu] capacity", memory.status()));
  return nullptr;
}

void Workspace::Note(const absl::Status& status) {
  busy_ = true;
  status_.Update(status);
}

void WorkspacePool::Return::operator()(Workspace* workspace) const {
  std::unique_ptr<Workspace> owned(workspace);
  owned->Reset();
  std::unique_ptr<Workspace> spare;  // Freed without the lock, since that waits for the device.
  const std::lock_guard lock(pool->mutex_);
  std::deque<Idle>& idle = pool->idle_;
  if (!idle.empty() && pool->loans_ - idle.front().since > 4 * Arena::kPatience) {
    spare = std::move(idle.front().work);
    idle.pop_front();
  }
  Attempt([&] { idle.push_back({std::move(owned), pool->loans_}); });
}

absl::StatusOr<WorkspacePool::Lease> WorkspacePool::BorrowBare() {
  std::unique_ptr<Workspace> work;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    work = std::move(idle_.back().work);
    idle_.pop_back();
    ++loans_;
  }
  if (work == nullptr) {
    ASSIGN_OR_RETURN(work, Workspace::Create(device_));
  }
  return Lease(work.release(), Return{this});
}

absl::StatusOr<WorkspacePool::Lease> WorkspacePool::Borrow(Placement placement) {
  if (placement.on_device && device_.IsCapturing(placement.stream)) {
    return absl::FailedPreconditionError(
        "the call's stream is being captured in a CUDA graph, which cannot hold a call that may "
        "need the CPU; make it before or after the captured part");
  }
  ASSIGN_OR_RETURN(Lease work, BorrowBare());
  work->Join(placement);
  return work;
}

}  // namespace embertier::gpu
