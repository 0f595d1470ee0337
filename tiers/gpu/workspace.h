// The stream and the scratch memory of one call.
#ifndef EMBERTIER_TIERS_GPU_WORKSPACE_H_
#define EMBERTIER_TIERS_GPU_WORKSPACE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embertier/types.h"
#include "tiers/gpu/device.h"

namespace embertier::gpu {

// Memory for one use after another. It grows by chunks during a use, and is one chunk again by the
// next. It shrinks once kPatience uses in a row have needed under a quarter of it.
class Arena {
 public:
  static constexpr uint32_t kPatience = 256;

  Arena(Device& device, Space space) : device_(device), space_(space) {}

  absl::StatusOr<std::byte*> Take(size_t bytes);
  // Ends a use. One that `failed` may have been too large, and must not set the size for the next.
  void Reset(bool failed = false);

 private:
  Device& device_;
  const Space space_;
  std::vector<Memory> chunks_;
  size_t size_ = 0;    // Of the last chunk.
  size_t used_ = 0;    // Of the last chunk.
  size_t wanted_ = 0;  // By this use.
  size_t peak_ = 0;
  uint32_t small_uses_ = 0;
};

// The first failure sticks: later work is not queued, later memory is null, and Finish reports it.
// So a step that changes the table takes its memory before it queues its first kernel.
class Workspace {
 public:
  static absl::StatusOr<std::unique_ptr<Workspace>> Create(Device& device);

  // Memory that lasts until Reset. Null for a count of 0.
  template <typename T>
  T* Take(size_t count, Space space = Space::kDevice) {
    return reinterpret_cast<T*>(TakeBytes(space, count * sizeof(T)));
  }

  // Says where the caller's arrays are, and orders this call after the caller's stream.
  void Join(Placement placement);
  // A caller's array, as kernels can reach it. Null if it is empty.
  template <typename T>
  const T* Input(std::span<const T> array, const char* name) {
    return on_device_ ? Checked(array, name) : Copied(array);
  }
  // The same for an array that kernels fill. Deliver then queues the copy back, if one is needed.
  template <typename T>
  T* Output(std::span<T> array, const char* name) {
    return on_device_ ? Checked(array, name) : Take<T>(array.size());
  }
  template <typename T>
  void Deliver(std::span<T> array, const T* output) {
    if (!on_device_) Download(array.data(), output, array.size());
  }

  // A device copy of host memory.
  template <typename T>
  const T* Copied(std::span<const T> array) {
    T* copy = Take<T>(array.size());
    Upload(copy, array.data(), array.size());
    return copy;
  }
  // A device copy of what write(T*) puts in pinned memory.
  template <typename T, typename Write>
  const T* Staged(size_t count, Write write) {
    T* staged = Take<T>(count, Space::kPinned);
    if (staged == nullptr) return nullptr;
    write(staged);
    return Copied<T>({staged, count});
  }
  // A pinned copy of device memory, once the workspace has finished.
  template <typename T>
  T* Fetched(const T* from, size_t count) {
    T* copy = from != nullptr ? Take<T>(count, Space::kPinned) : nullptr;
    if (copy != nullptr) Download(copy, from, count);
    return copy;
  }
  template <typename T>
  void Upload(T* to, const T* from, size_t count) {
    if (Ready(count)) Note(stream_->Upload(to, from, count * sizeof(T)));
  }
  template <typename T>
  void Download(T* to, const T* from, size_t count) {
    if (Ready(count)) Note(stream_->Download(to, from, count * sizeof(T)));
  }
  template <typename T>
  void Copy(T* to, const T* from, size_t count) {
    if (Ready(count)) Note(stream_->Copy(to, from, count * sizeof(T)));
  }
  void Fill(void* to, uint8_t value, size_t bytes);
  void Launch(const Kernel& kernel, size_t items, uint32_t lanes = 1);
  void Sort(const SortJob& job);

  // Work that comes later on the caller's stream waits for what is queued here.
  void Precede(Placement placement) { Note(stream_->Precede(placement.stream)); }
  // For a call that is to follow this one.
  Placement placement() const { return {true, stream_->handle()}; }

  const absl::Status& status() const { return status_; }
  // Waits for all that was queued.
  absl::Status Finish();
  // Finishes and forgets a failure, so that a change can be taken back.
  void Recover();

  // In device memory.
  Counters* counters() const { return reinterpret_cast<Counters*>(counters_.get()); }
  // Zeroes all but `bad_offsets`.
  void ClearCounters() { Fill(counters(), 0, offsetof(Counters, bad_offsets)); }
  // Finishes, too.
  absl::StatusOr<Counters> ReadCounters();

  // Finishes, then forgets the scratch and any failure.
  void Reset();

 private:
  explicit Workspace(Device& device)
      : device_(device), arenas_{{device, Space::kDevice}, {device, Space::kPinned}} {}

  template <typename T>
  T* Checked(std::span<T> array, const char* name) {
    if (array.empty()) return nullptr;
    CheckReach(array.data(), array.size_bytes(), name);
    return array.data();
  }
  void CheckReach(const void* data, size_t bytes, const char* name);
  std::byte* TakeBytes(Space space, size_t bytes);
  bool Ready(size_t count) const { return count > 0 && status_.ok(); }
  void Note(const absl::Status& status);

  Device& device_;
  Arena arenas_[2];  // By Space.
  Memory counters_;
  Memory pinned_counters_;
  std::unique_ptr<Stream> stream_;
  absl::Status status_;
  bool on_device_ = false;
  bool busy_ = false;
  bool failed_ = false;  // Since the last Reset.
  std::span<std::byte> sort_scratch_;
};

// Lends workspaces, so that a steady stream of calls allocates nothing.
class WorkspacePool {
 public:
  struct Return {
    void operator()(Workspace* workspace) const;
    WorkspacePool* pool;
  };
  using Lease = std::unique_ptr<Workspace, Return>;

  explicit WorkspacePool(Device& device) : device_(device) {}

  Device& device() const { return device_; }
  // For a call. FailedPrecondition if its stream is being captured.
  absl::StatusOr<Lease> Borrow(Placement placement = {});
  // With nothing queued, and its counters as they were.
  absl::StatusOr<Lease> BorrowBare();

 private:
  struct Idle {
    std::unique_ptr<Workspace> work;
    uint64_t since;  // In loans.
  };

  Device& device_;
  std::mutex mutex_;
  std::deque<Idle> idle_;  // The last to come back is lent first, so a spare one ages.
  uint64_t loans_ = 0;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_TIERS_GPU_WORKSPACE_H_
