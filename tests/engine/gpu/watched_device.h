// A device with its work counted and its memory limited.
#ifndef EMBERTIER_TESTS_ENGINE_GPU_WATCHED_DEVICE_H_
#define EMBERTIER_TESTS_ENGINE_GPU_WATCHED_DEVICE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "tiers/gpu/device.h"

namespace embertier::test {

struct DeviceWatch {
  std::atomic<int> launches{0};
  std::atomic<int> copies{0};
  std::atomic<int> waits{0};
  std::atomic<size_t> bytes_up{0};
  std::atomic<size_t> bytes_down{0};
  // These get a copy's bytes and its stream, as it is queued. Set them while no call runs.
  std::function<void(size_t, void*)> on_upload;
  std::function<void(size_t, void*)> on_download;
  std::atomic<bool> capturing{false};
  // These are of device memory.
  std::atomic<size_t> bytes{0};
  std::atomic<size_t> most_bytes{0};
  std::atomic<size_t> largest_granted{SIZE_MAX};  // Larger allocations fail.
  std::atomic<int> refusals{0};
};

class WatchedStream final : public gpu::Stream {
 public:
  WatchedStream(std::unique_ptr<gpu::Stream> real, DeviceWatch& watch)
      : real_(std::move(real)), watch_(watch) {}

  absl::Status Upload(void* to, const void* from, size_t bytes) override {
    ++watch_.copies;
    watch_.bytes_up += bytes;
    if (watch_.on_upload) watch_.on_upload(bytes, this);
    return real_->Upload(to, from, bytes);
  }
  absl::Status Download(void* to, const void* from, size_t bytes) override {
    ++watch_.copies;
    watch_.bytes_down += bytes;
    if (watch_.on_download) watch_.on_download(bytes, this);
    return real_->Download(to, from, bytes);
  }
  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    ++watch_.launches;
    return real_->Copy(to, from, bytes);
  }
  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    ++watch_.launches;
    return real_->Fill(to, value, bytes);
  }
  absl::Status Launch(const gpu::Kernel& kernel, uint32_t items, uint32_t lanes) override {
    ++watch_.launches;
    return real_->Launch(kernel, items, lanes);
  }
  absl::Status Sort(const gpu::SortJob& job, void* scratch, size_t& scratch_bytes) override {
    if (scratch != nullptr) ++watch_.launches;
    return real_->Sort(job, scratch, scratch_bytes);
  }
  absl::Status WaitFor(void* other) override { return real_->WaitFor(other); }
  absl::Status Precede(void* other) override { return real_->Precede(other); }
  absl::Status Finish() override {
    ++watch_.waits;
    return real_->Finish();
  }
  void* handle() override { return real_->handle(); }

 private:
  const std::unique_ptr<gpu::Stream> real_;
  DeviceWatch& watch_;
};

class WatchedDevice final : public gpu::Device {
 public:
  WatchedDevice(std::unique_ptr<gpu::Device> real, DeviceWatch& watch)
      : real_(std::move(real)), watch_(watch) {}

  std::string name() const override { return real_->name(); }
  absl::StatusOr<gpu::Memory> Allocate(gpu::Space space, size_t bytes) override {
    if (space == gpu::Space::kPinned) return real_->Allocate(space, bytes);
    if (bytes > watch_.largest_granted) {
      ++watch_.refusals;
      return absl::ResourceExhaustedError("the device is full");
    }
    ASSIGN_OR_RETURN(const gpu::Memory memory, real_->Allocate(space, bytes));
    const size_t now = watch_.bytes += bytes;
    if (now > watch_.most_bytes) watch_.most_bytes = now;
    return gpu::Memory(memory.get(), [memory, bytes, this](std::byte*) { watch_.bytes -= bytes; });
  }
  absl::StatusOr<std::unique_ptr<gpu::Stream>> NewStream() override {
    ASSIGN_OR_RETURN(std::unique_ptr<gpu::Stream> stream, real_->NewStream());
    return std::unique_ptr<gpu::Stream>(std::make_unique<WatchedStream>(std::move(stream), watch_));
  }
  bool Reaches(const void* data, size_t bytes) override { return real_->Reaches(data, bytes); }
  bool IsCapturing(void* /*stream*/) override { return watch_.capturing; }

 private:
  const std::unique_ptr<gpu::Device> real_;
  DeviceWatch& watch_;
};

// Gives what `open` does, with the device that it opens watched.
template <typename Open>
auto Watching(DeviceWatch& watch, Open open) {
  gpu::wrap_device = [&](std::unique_ptr<gpu::Device> real) {
    return std::make_unique<WatchedDevice>(std::move(real), watch);
  };
  const absl::Cleanup stop = [] { gpu::wrap_device = nullptr; };
  return open();
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_ENGINE_GPU_WATCHED_DEVICE_H_
