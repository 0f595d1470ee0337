#include "tiers/gpu/workspace.h"

#include <algorithm>

#include "base/guarded.h"
#include "base/status.h"

namespace embertier::gpu {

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
  std::byte* scratch = TakeBytes(Space::kDevice, std::max<size_t>(bytes, 1));
  if (Ready(job.size)) Note(stream_->Sort(job, scratch, bytes));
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

void Workspace::Reset() {
  const bool failed = !Finish().ok();
  status_ = absl::OkStatus();
  for (Arena& arena : arenas_) {
    // A batch that was too large must not set the size for the next.
    arena.peak = failed ? 0 : std::max(arena.peak, arena.wanted);
    arena.used = arena.wanted = 0;
    if (arena.chunks.size() <= 1 && !failed) continue;
    arena.chunks.clear();
    arena.size = 0;
  }
}

void Workspace::CheckReach(const void* data, size_t bytes, const char* name) {
  if (!status_.ok() || device_.Reaches(data, bytes)) return;
  Note(absl::InvalidArgumentError(
      absl::StrCat("`", name, "` is not in the memory of the table's GPU (", device_.name(),
                   "); with on_device, every array of the call must be")));
}

std::byte* Workspace::TakeBytes(Space space, size_t bytes) {
  if (!Ready(bytes)) return nullptr;
  Arena& arena = arenas_[static_cast<int>(space)];
  bytes = RoundUp<size_t>(bytes, 256);
  arena.wanted += bytes;
  if (arena.used + bytes > arena.size) {
    const size_t size = std::max(bytes, arena.chunks.empty() ? arena.peak + arena.peak / 4 : 0);
    absl::StatusOr<Memory> chunk = device_.Allocate(space, size);
    if (!chunk.ok()) {
      Note(Within("the batch is too large; split it, or lower [gpu] capacity", chunk.status()));
      return nullptr;
    }
    arena.chunks.push_back(*std::move(chunk));
    arena.size = size;
    arena.used = 0;
  }
  return arena.chunks.back().get() + std::exchange(arena.used, arena.used + bytes);
}

void Workspace::Note(const absl::Status& status) {
  busy_ = true;
  status_.Update(status);
}

void WorkspacePool::Return::operator()(Workspace* workspace) const {
  std::unique_ptr<Workspace> owned(workspace);
  owned->Reset();
  const std::lock_guard lock(pool->mutex_);
  Attempt([&] { pool->idle_.push_back(std::move(owned)); });
}

absl::StatusOr<WorkspacePool::Lease> WorkspacePool::Borrow(Placement placement) {
  std::unique_ptr<Workspace> work;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    work = std::move(idle_.back());
    idle_.pop_back();
  }
  if (work == nullptr) {
    ASSIGN_OR_RETURN(work, Workspace::Create(device_));
  }
  work->Join(placement);
  return Lease(work.release(), Return{this});
}

}  // namespace embertier::gpu
