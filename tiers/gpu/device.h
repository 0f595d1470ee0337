// The little that the GPU tier needs from a device: memory, and streams of copies and kernels.
#ifndef EMBERTIER_TIERS_GPU_DEVICE_H_
#define EMBERTIER_TIERS_GPU_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/gpu/kernel.h"

namespace embertier::gpu {

// Aligned to 256 bytes, and not cleared. Its device must outlive it.
using Memory = std::shared_ptr<std::byte>;

enum class Space { kDevice, kPinned };

// Work runs in order, at any time up to Finish. Until then its host memory must be left alone.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual absl::Status Upload(void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Download(void* to, const void* from, size_t bytes) = 0;
  // Within the device.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Fill(void* to, uint8_t value, size_t bytes) = 0;
  // Runs `kernel` on each of `items` > 0, with a tile of `lanes`: a power of two up to 32.
  virtual absl::Status Launch(const Kernel& kernel, uint32_t items, uint32_t lanes) = 0;
  // With a null `scratch`, only sets `scratch_bytes`.
  virtual absl::Status Sort(const SortJob& job, void* scratch, size_t& scratch_bytes) = 0;
  // Later work waits for what is now queued on `other`, a Placement::stream.
  virtual absl::Status WaitFor(void* other) = 0;
  // The other way round.
  virtual absl::Status Precede(void* other) = 0;
  virtual absl::Status Finish() = 0;

  // This stream as a Placement::stream.
  virtual void* handle() = 0;
};

// Safe to call from many threads. A stream is for one at a time.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  // ResourceExhausted if there is too little.
  virtual absl::StatusOr<Memory> Allocate(Space space, size_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
  // Whether kernels can reach this range of the caller's.
  virtual bool Reaches(const void* data, size_t bytes) = 0;
  // Whether what is queued on a Placement::stream goes into a CUDA graph.
  virtual bool IsCapturing(void* stream) = 0;
};

// `index` is a GpuConfig::device. Unavailable if it cannot be used.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int index);

// Lets a test stand between the tiers that this thread opens and their devices.
inline thread_local std::function<std::unique_ptr<Device>(std::unique_ptr<Device>)> wrap_device;

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);

// All emulated devices share their memory and streams, so a test can open one of its own to make
// batches "in device memory" for a table.
std::unique_ptr<Device> OpenEmulatedDevice();

}  // namespace embertier::gpu

#endif  // EMBERTIER_TIERS_GPU_DEVICE_H_
