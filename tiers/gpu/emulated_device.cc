// Runs the kernel bodies on the CPU, as unkindly as a GPU may: work is put off until somebody waits
// for it, tiles run shuffled, interleaved and on threads, and fresh memory is poisoned.
#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "base/process_lock.h"
#include "base/status.h"
#include "tiers/gpu/device.h"

namespace embertier::gpu {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kPoisonedBytes = size_t{64} << 20;  // The rest costs nothing until it is used.
constexpr uint32_t kThreadedItems = 4096;

// A stream's work, which whoever waits for it runs.
class WorkQueue {
 public:
  void Add(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(work));
    ++added_;
  }
  uint64_t length() {
    const std::lock_guard lock(mutex_);
    return added_;
  }

  // With no lock held, since two streams may each wait for an earlier point of the other.
  void RunTo(uint64_t length) {
    for (std::unique_lock lock(mutex_); done_ < length;) {
      if (done_ + waiting_.size() != added_) {
        ran_.wait(lock);
        continue;
      }
      const std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      const absl::Cleanup count = [&] {
        lock.lock();
        ++done_;
        ran_.notify_all();
      };
      lock.unlock();
      work();
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable ran_;
  std::deque<std::function<void()>> waiting_;
  uint64_t added_ = 0;
  uint64_t done_ = 0;
};

// The device memory and the streams of the process.
struct Registry {
  // Needs the ProcessLock.
  static Registry& Get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  static bool Holds(const void* data, size_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    const ProcessLock lock;
    const auto after = Get().ranges.upper_bound(begin);
    return after != Get().ranges.begin() && begin + bytes <= std::prev(after)->second;
  }

  std::map<uintptr_t, uintptr_t> ranges;
  std::map<void*, std::shared_ptr<WorkQueue>> streams;
};

// One thread's share of a launch.
class TileRunner {
 public:
  static void RunAll(uint32_t items, uint64_t seed, absl::FunctionRef<void(uint32_t)> body) {
    if (items < kThreadedItems) return TileRunner(items, seed, body, 0, 1).Run();
    const std::jthread other([&] { TileRunner(items, seed, body, 1, 2).Run(); });
    TileRunner(items, seed, body, 0, 2).Run();
  }

 private:
  TileRunner(uint32_t items, uint64_t seed, absl::FunctionRef<void(uint32_t)> body, uint32_t first,
             uint32_t stride)
      : body_(body),
        items_(items),
        stride_(stride),
        next_(first),
        shift_(seed % items),
        dice_(seed) {}

  void Run() {
    current = this;
    preempt_tile = &Preempt;
    while (next_ < items_) RunNext();
    preempt_tile = nullptr;
    current = nullptr;
  }

  void RunNext() {
    constexpr uint64_t kPrime = 2654435761;  // Above any count, so this is a permutation.
    const uint64_t turn = std::exchange(next_, next_ + stride_);
    body_(static_cast<uint32_t>((turn * kPrime + shift_) % items_));
  }

  static void Preempt() {
    TileRunner& self = *current;
    self.dice_ = self.dice_ * 6364136223846793005ULL + 1442695040888963407ULL;
    if (self.dice_ >> 62 != 0 || self.depth_ == 4 || self.next_ >= self.items_) return;
    ++self.depth_;
    self.RunNext();
    --self.depth_;
  }

  static inline thread_local TileRunner* current = nullptr;

  absl::FunctionRef<void(uint32_t)> body_;
  uint32_t items_;
  uint32_t stride_;
  uint64_t next_;
  uint64_t shift_;
  uint64_t dice_;
  int depth_ = 0;
};

void SortPairs(const SortJob& job) {
  const uint64_t mask = (uint64_t{1} << job.bits) - 1;
  std::vector<uint64_t> pairs(job.size);
  for (uint32_t i = 0; i < job.size; ++i) pairs[i] = (job.keys[i] & mask) << 32 | i;
  std::sort(pairs.begin(), pairs.end());
  for (uint32_t i = 0; i < job.size; ++i) {
    job.sorted_keys[i] = job.keys[static_cast<uint32_t>(pairs[i])];
    job.sorted_values[i] = job.values[static_cast<uint32_t>(pairs[i])];
  }
}

class EmulatedStream final : public Stream {
 public:
  EmulatedStream() {
    const ProcessLock lock;
    Registry::Get().streams[this] = queue_;
  }
  ~EmulatedStream() override {
    const ProcessLock lock;
    Registry::Get().streams.erase(this);
  }

  absl::Status Upload(void* to, const void* from, size_t bytes) override {
    RETURN_IF_ERROR(CheckRange(to, bytes));
    return Queue([=] { memcpy(to, from, bytes); });
  }
  absl::Status Download(void* to, const void* from, size_t bytes) override {
    RETURN_IF_ERROR(CheckRange(from, bytes));
    return Queue([=] { memcpy(to, from, bytes); });
  }
  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    RETURN_IF_ERROR(CheckRange(to, bytes));
    return Download(to, from, bytes);
  }
  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    RETURN_IF_ERROR(CheckRange(to, bytes));
    return Queue([=] { memset(to, value, bytes); });
  }
  absl::Status Launch(const Kernel& kernel, uint32_t items, uint32_t /*lanes*/) override {
    return Queue([kernel, items, seed = Mix64(++launches_)] {
      std::visit(
          [&](const auto& body) {
            TileRunner::RunAll(items, seed, [&](uint32_t item) { body(Tile{}, item); });
          },
          kernel);
    });
  }
  absl::Status Sort(const SortJob& job, void* scratch, size_t& scratch_bytes) override {
    scratch_bytes = 1;
    return scratch == nullptr ? absl::OkStatus() : Queue([job] { SortPairs(job); });
  }
  absl::Status WaitFor(void* other) override {
    if (other == nullptr) return absl::OkStatus();  // Nothing can be queued on the default stream.
    ASSIGN_OR_RETURN(const std::shared_ptr<WorkQueue> first, QueueOf(other));
    return Queue(WaitingFor(first));
  }
  absl::Status Precede(void* other) override {
    if (other == nullptr) return Finish();
    ASSIGN_OR_RETURN(const std::shared_ptr<WorkQueue> second, QueueOf(other));
    second->Add(WaitingFor(queue_));
    return absl::OkStatus();
  }
  absl::Status Finish() override {
    queue_->RunTo(queue_->length());
    return absl::OkStatus();
  }
  void* handle() override { return this; }

 private:
  static absl::Status CheckRange(const void* data, size_t bytes) {
    if (Registry::Holds(data, bytes)) return absl::OkStatus();
    return absl::InternalError("a copy leaves the memory of the emulated device");
  }

  static absl::StatusOr<std::shared_ptr<WorkQueue>> QueueOf(void* stream) {
    const ProcessLock lock;
    const auto known = Registry::Get().streams.find(stream);
    if (known != Registry::Get().streams.end()) return known->second;
    return absl::InvalidArgumentError("the stream is not one of the emulated device");
  }

  static std::function<void()> WaitingFor(const std::shared_ptr<WorkQueue>& queue) {
    return [queue, length = queue->length()] { queue->RunTo(length); };
  }

  absl::Status Queue(std::function<void()> work) {
    queue_->Add(std::move(work));
    return absl::OkStatus();
  }

  const std::shared_ptr<WorkQueue> queue_ = std::make_shared<WorkQueue>();
  uint64_t launches_ = 0;
};

class EmulatedDevice final : public Device {
 public:
  std::string name() const override { return "emulated"; }

  absl::StatusOr<Memory> Allocate(Space space, size_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, kAlignment, bytes) != 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the emulated device could not allocate ", bytes, " bytes"));
    }
    memset(data, 0xa5, std::min(bytes, kPoisonedBytes));
    const auto begin = reinterpret_cast<uintptr_t>(data);
    if (space == Space::kDevice) {
      const ProcessLock lock;
      Registry::Get().ranges[begin] = begin + bytes;
    }
    return Memory(static_cast<std::byte*>(data), [begin](std::byte* memory) {
      const ProcessLock lock;
      Registry::Get().ranges.erase(begin);
      free(memory);
    });
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    return std::unique_ptr<Stream>(std::make_unique<EmulatedStream>());
  }

  bool Reaches(const void* data, size_t bytes) override { return Registry::Holds(data, bytes); }
  bool IsCapturing(void* /*stream*/) override { return false; }
};

}  // namespace

std::unique_ptr<Device> OpenEmulatedDevice() { return std::make_unique<EmulatedDevice>(); }

}  // namespace embertier::gpu
