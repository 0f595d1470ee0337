// Chooses a device, and implements the real one on the CUDA runtime.
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "tiers/gpu/device.h"

#ifdef EMBERTIER_WITH_CUDA
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "kernels/gpu/launch.h"
#endif

namespace embertier::gpu {

#ifdef EMBERTIER_WITH_CUDA
namespace {

absl::Status Check(int result, const char* what) {
  if (result == cudaSuccess) return absl::OkStatus();
  static_cast<void>(cudaGetLastError());  // Or CUB would take it for a failure of its own.
  const auto code = result == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                        : absl::StatusCode::kInternal;
  return {code, absl::StrCat("CUDA could not ", what, ": ",
                             cudaGetErrorString(static_cast<cudaError_t>(result)))};
}

// Makes calls in a device's primary context, and leaves the calling thread as it was. That takes
// the driver's own calls: cudaSetDevice cannot go back to having no device.
class Context {
 public:
  static absl::StatusOr<Context> Open(int index) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    Context context;
    int (*get_device)(int*, int) = nullptr;
    int (*retain)(void**, int) = nullptr;
    const auto find = [&]<typename Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(driver, name));
      return function != nullptr;
    };
    if (driver == nullptr || !find(get_device, "cuDeviceGet") ||
        !find(retain, "cuDevicePrimaryCtxRetain") || !find(context.push_, "cuCtxPushCurrent_v2") ||
        !find(context.pop_, "cuCtxPopCurrent_v2")) {
      return absl::UnavailableError("the NVIDIA driver, libcuda.so.1, cannot be loaded");
    }
    int device = 0;
    int error = get_device(&device, index);
    // Never released, as by the runtime.
    if (error == 0) error = retain(&context.primary_, device);
    if (error != 0) {
      return absl::UnavailableError(
          absl::StrCat("GPU ", index, " gives no context (the driver's error ", error, ")"));
    }
    context.index_ = index;
    return context;
  }

  template <typename Call>
  absl::Status Do(const char* what, Call call) const {
    if (push_(primary_) != 0) return absl::InternalError("CUDA could not select the device");
    // In any other mode, an allocation or a wait here breaks another thread's capture of a graph.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    absl::Status status = Check(cudaThreadExchangeStreamCaptureMode(&mode), "set the capture mode");
    if (status.ok()) {
      status = Check(call(), what);
      status.Update(Check(cudaThreadExchangeStreamCaptureMode(&mode), "restore the capture mode"));
    }
    if (void* ours = nullptr; pop_(&ours) != 0)
      status.Update(absl::InternalError("CUDA could not restore the caller's context"));
    return status;
  }

  int index() const { return index_; }

 private:
  int index_ = 0;
  void* primary_ = nullptr;
  int (*push_)(void*) = nullptr;
  int (*pop_)(void**) = nullptr;
};

class CudaStream final : public Stream {
 public:
  explicit CudaStream(const Context& context) : context_(context) {}
  // Freeing fails only after a fault that a call has reported, or while the process exits.
  ~CudaStream() override {
    if (event_ != nullptr) {
      context_.Do("free an event", [&] { return cudaEventDestroy(event_); }).IgnoreError();
    }
    if (stream_ != nullptr) {
      context_.Do("free a stream", [&] { return cudaStreamDestroy(stream_); }).IgnoreError();
    }
  }

  absl::Status Create() {
    RETURN_IF_ERROR(context_.Do("create a stream", [&] {
      return cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
    }));
    return context_.Do("create an event",
                       [&] { return cudaEventCreateWithFlags(&event_, cudaEventDisableTiming); });
  }

  absl::Status Upload(void* to, const void* from, size_t bytes) override {
    return Transfer("copy to the GPU", to, from, bytes);
  }
  absl::Status Download(void* to, const void* from, size_t bytes) override {
    return Transfer("copy from the GPU", to, from, bytes);
  }
  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    return Transfer("copy within the GPU", to, from, bytes);
  }
  absl::Status Fill(void* to, uint8_t value, size_t bytes) override {
    return context_.Do("fill memory", [&] { return cudaMemsetAsync(to, value, bytes, stream_); });
  }
  absl::Status Launch(const Kernel& kernel, uint32_t items, uint32_t lanes) override {
    return context_.Do("launch a kernel",
                       [&] { return LaunchOnCuda(kernel, items, lanes, stream_); });
  }
  absl::Status Sort(const SortJob& job, void* scratch, size_t& scratch_bytes) override {
    return context_.Do("sort", [&] { return SortOnCuda(job, scratch, scratch_bytes, stream_); });
  }
  absl::Status WaitFor(void* other) override {
    return Order(static_cast<cudaStream_t>(other), stream_);
  }
  absl::Status Precede(void* other) override {
    return Order(stream_, static_cast<cudaStream_t>(other));
  }
  absl::Status Finish() override {
    return context_.Do("finish its work", [&] { return cudaStreamSynchronize(stream_); });
  }
  void* handle() override { return stream_; }

 private:
  absl::Status Transfer(const char* what, void* to, const void* from, size_t bytes) {
    return context_.Do(
        what, [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_); });
  }
  absl::Status Order(cudaStream_t first, cudaStream_t second) {
    return context_.Do("order its work with the caller's stream", [&] {
      const cudaError_t error = cudaEventRecord(event_, first);
      return error != cudaSuccess ? error : cudaStreamWaitEvent(second, event_);
    });
  }

  const Context context_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const Context& context, std::string name)
      : context_(context), name_(std::move(name)) {}

  std::string name() const override { return name_; }

  absl::StatusOr<Memory> Allocate(Space space, size_t bytes) override {
    const bool pinned = space == Space::kPinned;
    const std::string what =
        absl::StrCat("allocate ", bytes, " bytes of ", pinned ? "pinned" : "GPU", " memory");
    void* data = nullptr;
    RETURN_IF_ERROR(context_.Do(what.c_str(), [&] {
      return pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
    }));
    return Memory(static_cast<std::byte*>(data), [context = context_, pinned](std::byte* memory) {
      context.Do("free memory", [&] { return pinned ? cudaFreeHost(memory) : cudaFree(memory); })
          .IgnoreError();
    });
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    auto stream = std::make_unique<CudaStream>(context_);
    RETURN_IF_ERROR(stream->Create());
    return std::unique_ptr<Stream>(std::move(stream));
  }

  // The runtime does not tell where an allocation ends, so only the start is checked.
  bool Reaches(const void* data, size_t /*bytes*/) override {
    cudaPointerAttributes where{};
    const auto inspect = [&] { return cudaPointerGetAttributes(&where, data); };
    if (!context_.Do("inspect a pointer", inspect).ok()) return false;
    if (where.type == cudaMemoryTypeDevice) return where.device == context_.index();
    return where.type != cudaMemoryTypeUnregistered && where.devicePointer == data;
  }

  bool IsCapturing(void* stream) override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaError_t error = cudaSuccess;
    const auto inspect = [&] {
      return error = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture);
    };
    context_.Do("inspect a stream", inspect).IgnoreError();  // Its first use reports that.
    return capture != cudaStreamCaptureStatusNone || error == cudaErrorStreamCaptureImplicit;
  }

 private:
  const Context context_;
  const std::string name_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::UnavailableError(absl::StrCat("no GPU with a driver for CUDA ",
                                               CUDART_VERSION / 1000, " was found (",
                                               cudaGetErrorString(error), ")"));
  }
  if (index >= count) {
    return absl::UnavailableError(
        absl::StrCat("there is no GPU ", index, "; this process sees ", count));
  }
  cudaDeviceProp properties{};
  const absl::Status status =
      Check(cudaGetDeviceProperties(&properties, index), "describe the device");
  if (!status.ok()) return absl::UnavailableError(status.message());
  std::string name = absl::StrCat(properties.name, ", sm_", properties.major, properties.minor);
  if (properties.major < 8) {
    return absl::UnavailableError(absl::StrCat(name, " is too old; sm_80 or later is needed"));
  }
  ASSIGN_OR_RETURN(const Context context, Context::Open(index));
  return std::unique_ptr<Device>(std::make_unique<CudaDevice>(context, std::move(name)));
}

#else

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int /*index*/) {
  return absl::UnavailableError(
      "no GPU can be used by a build without CUDA; build with -DEMBERTIER_CUDA=ON");
}

#endif

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int index) {
  if (index == GpuConfig::kEmulated) return OpenEmulatedDevice();
  if (index == GpuConfig::kLocalRank) {
    const char* rank = std::getenv("LOCAL_RANK");
    index = 0;  // One process, without a launcher.
    if (rank != nullptr && (!absl::SimpleAtoi(rank, &index) || index < 0)) {
      return absl::InvalidArgumentError(
          absl::StrCat("[gpu] device = \"local_rank\", but LOCAL_RANK is \"", rank,
                       "\"; set it to a GPU's number"));
    }
  }
  return OpenCudaDevice(index);
}

}  // namespace embertier::gpu
