#include "tiers/ssd/record_reader.h"

#include <fcntl.h>
#include <liburing.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "base/pages.h"
#include "base/status.h"
#include "kernels/portable.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/log_format.h"

namespace embertier::ssd {
namespace {

constexpr size_t kMaxDepth = 256;
constexpr size_t kWorkspaceBytes = size_t{1} << 20;
constexpr size_t kMaxIdleWorkspaces = 4;

size_t DirectAlignment([[maybe_unused]] const File& file) {
#ifdef STATX_DIOALIGN
  struct statx info = {};
  if (statx(file.fd(), "", AT_EMPTY_PATH, STATX_DIOALIGN, &info) == 0 &&
      (info.stx_mask & STATX_DIOALIGN) != 0 && info.stx_dio_offset_align != 0) {
    return std::max(info.stx_dio_offset_align, info.stx_dio_mem_align);
  }
#endif
  return kBlockBytes;
}

}  // namespace

// What one call needs: a slot of memory for each read in flight, and a ring.
struct RecordReader::Workspace {
  ~Workspace() {
    if (has_ring) io_uring_queue_exit(&ring);
  }

  // Gives 0 or an errno value.
  int OpenRing(uint32_t depth, int fd) {
    int result = -EINVAL;
#ifdef IORING_SETUP_COOP_TASKRUN
    result = io_uring_queue_init(depth, &ring, IORING_SETUP_COOP_TASKRUN);
#endif
    if (result == -EINVAL) result = io_uring_queue_init(depth, &ring, 0);
    if (result < 0) return -result;
    // This feature came with plain reads, in Linux 5.6.
    result = (ring.features & IORING_FEAT_RW_CUR_POS) != 0 ? io_uring_register_files(&ring, &fd, 1)
                                                           : -ENOSYS;
    has_ring = result >= 0;
    if (!has_ring) io_uring_queue_exit(&ring);
    return has_ring ? 0 : -result;
  }

  Pages memory;
  io_uring ring = {};
  bool has_ring = false;
  bool lost = false;  // Its ring failed, and the kernel may yet write to its memory.
};

RecordReader::RecordReader(const File& file, size_t record_bytes, bool direct, bool io_uring)
    : file_(file),
      record_bytes_(record_bytes),
      direct_(direct),
      alignment_(direct ? DirectAlignment(file) : 1),
      slot_bytes_(direct ? RoundUp(record_bytes, alignment_) + alignment_
                         : RoundUp<size_t>(record_bytes, 64)),
      depth_(std::clamp<size_t>(kWorkspaceBytes / slot_bytes_, 1, kMaxDepth)),
      io_uring_(io_uring) {
  // Neighbours in the file are unrelated rows, and noting the time of each read is slow.
  posix_fadvise(file.fd(), 0, 0, POSIX_FADV_RANDOM);
  fcntl(file.fd(), F_SETFL, fcntl(file.fd(), F_GETFL) | O_NOATIME);
  if (auto workspace = TakeWorkspace(); workspace.ok()) idle_.push_back(*std::move(workspace));
}

RecordReader::~RecordReader() = default;

uint64_t RecordReader::MaxIdleBytes(size_t record_bytes) {
  return kMaxIdleWorkspaces * std::max(kWorkspaceBytes, record_bytes + 2 * kBlockBytes);
}

inline RecordReader::Range RecordReader::Cover(uint64_t offset) const {
  const uint64_t mask = alignment_ - 1;
  const uint64_t start = offset & ~mask;
  return {start, static_cast<uint32_t>(((offset + record_bytes_ + mask) & ~mask) - start)};
}

void RecordReader::GiveUpRings(int error) {
  io_uring_.store(false);
  static OneWarning warning;
  warning.Say(absl::StrCat("io_uring is not available (", std::generic_category().message(error),
                           "); the SSD tier uses plain reads, which are slower"));
}

absl::StatusOr<std::unique_ptr<RecordReader::Workspace>> RecordReader::TakeWorkspace() {
  std::unique_ptr<Workspace> workspace;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    workspace = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!workspace) {
    workspace = std::make_unique<Workspace>();
    ASSIGN_OR_RETURN(workspace->memory, Pages::Map(depth_ * slot_bytes_));
  }
  if (!workspace->has_ring && uses_io_uring()) {
    // A shortage of descriptors passes, and the workspace tries again next time.
    const int error = workspace->OpenRing(depth_, file_.fd());
    if (error != 0 && error != EMFILE && error != ENFILE) GiveUpRings(error);
  }
  return workspace;
}

void RecordReader::ReadByRing(Workspace& workspace, std::span<const uint64_t> offsets,
                              Deliver deliver, std::vector<size_t>& left) {
  constexpr size_t kIdle = ~size_t{0};
  std::array<size_t, kMaxDepth> reading;  // The record in each slot.
  std::array<uint32_t, kMaxDepth> free_slots;
  reading.fill(kIdle);
  std::iota(free_slots.rend() - depth_, free_slots.rend(), 0);
  uint32_t free_count = depth_;
  size_t next = 0;
  // If an exception ends the call, the workspace's memory must not be freed under the kernel's
  // reads.
  uint32_t in_flight = 0;
  const absl::Cleanup drain = [&] {
    while (!workspace.lost && io_uring_cq_ready(&workspace.ring) < in_flight) {
      const int result = io_uring_submit_and_wait(&workspace.ring, in_flight);
      if (result < 0 && result != -EINTR && result != -EAGAIN) break;
    }
  };
  while (next < offsets.size() || free_count < depth_) {
    for (; next < offsets.size() && free_count > 0; ++next) {
      const uint32_t slot = free_slots[--free_count];
      const Range range = Cover(offsets[next]);
      io_uring_sqe* request = io_uring_get_sqe(&workspace.ring);
      io_uring_prep_read(request, 0, workspace.memory.data() + slot * slot_bytes_, range.size,
                         range.start);
      request->flags |= IOSQE_FIXED_FILE;
      request->user_data = slot;
      reading[slot] = next;
    }
    // Waiting for a quarter keeps the disk's queue deep, and the system calls few.
    in_flight = depth_ - free_count;
    const int result = io_uring_submit_and_wait(
        &workspace.ring, next == offsets.size() ? in_flight : std::max(1U, in_flight / 4));
    if (result < 0 && result != -EINTR && result != -EAGAIN && result != -EBUSY) {
      workspace.lost = true;
      GiveUpRings(-result);
      std::ranges::copy_if(reading, std::back_inserter(left), [](size_t i) { return i != kIdle; });
      for (; next < offsets.size(); ++next) left.push_back(next);
      return;
    }
    std::array<io_uring_cqe*, kMaxDepth> done;
    const uint32_t count = io_uring_peek_batch_cqe(&workspace.ring, done.data(), depth_);
    for (const io_uring_cqe* answer : std::span(done).first(count)) {
      const auto slot = static_cast<uint32_t>(answer->user_data);
      const size_t i = std::exchange(reading[slot], kIdle);
      const Range range = Cover(offsets[i]);
      if (answer->res == static_cast<int64_t>(range.size)) {
        deliver(i, workspace.memory.data() + slot * slot_bytes_ + (offsets[i] - range.start));
      } else {
        left.push_back(i);
      }
      free_slots[free_count++] = slot;
    }
    io_uring_cq_advance(&workspace.ring, count);
    in_flight -= count;
  }
}

// Takes what the page cache has and asks for the rest, so that the disk still works on many at
// once.
void RecordReader::ReadCached(Workspace& workspace, std::span<const uint64_t> offsets,
                              Deliver deliver, std::vector<size_t>& left) {
  const iovec slot = {workspace.memory.data(), record_bytes_};
  for (size_t i = 0; i < offsets.size(); ++i) {
    const ssize_t got = preadv2(file_.fd(), &slot, 1, offsets[i], RWF_NOWAIT);
    if (got == static_cast<ssize_t>(record_bytes_)) {
      deliver(i, workspace.memory.data());
    } else {
      posix_fadvise(file_.fd(), offsets[i], record_bytes_, POSIX_FADV_WILLNEED);
      left.push_back(i);
    }
  }
}

absl::Status RecordReader::Read(std::span<const uint64_t> offsets, Deliver deliver) {
  if (offsets.empty()) return absl::OkStatus();
  if (HasFileHook()) {
    const int error =
        ConsultFileHook({FileOp::kRead, file_.path().native(), offsets[0], record_bytes_});
    if (error != 0) return FileError(error, "read", file_.path());
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Workspace> workspace, TakeWorkspace());
  std::vector<size_t> left;
  if (workspace->has_ring && uses_io_uring()) {
    ReadByRing(*workspace, offsets, deliver, left);
  } else if (!direct_) {
    ReadCached(*workspace, offsets, deliver, left);
  } else {
    left.resize(offsets.size());
    std::iota(left.begin(), left.end(), 0);
  }
  if (workspace->lost) {
    [[maybe_unused]] const Workspace* leaked = workspace.release();
    ASSIGN_OR_RETURN(workspace, TakeWorkspace());
  }
  // A plain read finishes what was short or interrupted, and says what is wrong with the rest.
  for (const size_t i : left) {
    const Range range = Cover(offsets[i]);
    absl::Status status = file_.ReadAt(range.start, {workspace->memory.data(), range.size});
    if (!status.ok() && !absl::IsDataLoss(status)) return status;
    deliver(i, status.ok() ? workspace->memory.data() + (offsets[i] - range.start) : nullptr);
  }
  const std::lock_guard lock(mutex_);
  if (idle_.size() < kMaxIdleWorkspaces) idle_.push_back(std::move(workspace));
  return absl::OkStatus();
}

}  // namespace embertier::ssd
