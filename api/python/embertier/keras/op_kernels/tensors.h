// Between a kernel's tensors and statuses, and the arrays and errors of the C ABI.
#ifndef EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TENSORS_H_
#define EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TENSORS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "embertier/c.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace embertier_tensorflow {

namespace tf = ::tensorflow;
using tf::OpKernelConstruction;
using tf::OpKernelContext;
using tf::Tensor;

template <auto kFree>
struct Deleter {
  template <typename T>
  void operator()(T* handle) const {
    kFree(handle);
  }
};

inline absl::Status ToStatus(embertier_error* error) {
  if (error == nullptr) return absl::OkStatus();
  const std::unique_ptr<embertier_error, Deleter<embertier_error_free>> owner(error);
  auto code = static_cast<absl::StatusCode>(embertier_error_code(error));
  // Keras takes OutOfRange for the end of the data. A coordinator takes Unavailable and Aborted
  // for a lost worker and runs the step again, which would repeat a half-applied update.
  if (code == absl::StatusCode::kOutOfRange) code = absl::StatusCode::kInvalidArgument;
  if (code == absl::StatusCode::kUnavailable || code == absl::StatusCode::kAborted) {
    code = absl::StatusCode::kInternal;
  }
  return {code, embertier_error_message(error)};
}

// A tensor's elements. The library checks each count against the table's shape.
template <typename T>
struct Array {
  T* data = nullptr;
  size_t count = 0;
};

template <typename T>
Array<const T> Input(OpKernelContext* c, int index) {
  const auto flat = c->input(index).flat<T>();
  return {flat.data(), static_cast<size_t>(flat.size())};
}

inline embertier_bags Bags(Array<const int64_t> keys, Array<const int64_t> offsets) {
  embertier_bags bags{};
  bags.struct_size = sizeof bags;
  bags.keys = keys.data;
  bags.keys_count = keys.count;
  bags.offsets = offsets.data;
  bags.offsets_count = offsets.count;
  return bags;
}

template <typename T>
absl::Status Output(OpKernelContext* c, int index, std::initializer_list<size_t> sizes,
                    Array<T>& array) {
  tf::TensorShape shape;
  for (const size_t size : sizes) {
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(static_cast<int64_t>(size)));
  }
  Tensor* tensor = nullptr;
  TF_RETURN_IF_ERROR(c->allocate_output(index, shape, &tensor));
  array = {tensor->flat<T>().data(), static_cast<size_t>(tensor->NumElements())};
  return absl::OkStatus();
}

template <typename T>
absl::Status ScalarInput(OpKernelContext* c, int index, T& value) {
  const auto input = Input<T>(c, index);
  if (input.count != 1) return absl::InvalidArgumentError("expected a single value");
  value = *input.data;
  return absl::OkStatus();
}

template <typename T>
absl::Status ScalarOutput(OpKernelContext* c, int index, const T& value) {
  Array<T> output;
  TF_RETURN_IF_ERROR(Output(c, index, {}, output));
  *output.data = value;
  return absl::OkStatus();
}

inline absl::Status TextInput(OpKernelContext* c, int index, std::string& text) {
  tf::tstring value;
  TF_RETURN_IF_ERROR(ScalarInput(c, index, value));
  text.assign(value.data(), value.size());
  if (text.find('\0') == std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError("a path, a tag or an id cannot hold a NUL character");
}

inline absl::Status FolderInput(OpKernelContext* c, int index, std::string& folder) {
  TF_RETURN_IF_ERROR(TextInput(c, index, folder));
  if (folder.find("://") == std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(folder + " is a URL; a snapshot needs a mounted file system");
}

// An array that lives as long as this object.
template <typename T>
class Scratch : public Array<T> {
 public:
  absl::Status Allocate(OpKernelContext* c, size_t count) {
    tf::TensorShape shape;
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(static_cast<int64_t>(count)));
    TF_RETURN_IF_ERROR(c->allocate_temp(tf::DataTypeToEnum<T>::value, shape, &tensor_));
    this->data = tensor_.flat<T>().data();
    this->count = count;
    return absl::OkStatus();
  }

 private:
  Tensor tensor_;
};

// Arrays one after another. A single one is not copied.
template <typename T>
class Joined : public Array<const T> {
 public:
  absl::Status Join(OpKernelContext* c, const std::vector<Array<const T>>& parts) {
    for (const auto& part : parts) this->count += part.count;
    if (parts.size() == 1) {
      this->data = parts[0].data;
      return absl::OkStatus();
    }
    TF_RETURN_IF_ERROR(copy_.Allocate(c, this->count));
    this->data = copy_.data;
    T* end = copy_.data;
    for (const auto& part : parts) end = std::copy_n(part.data, part.count, end);
    return absl::OkStatus();
  }

 private:
  Scratch<T> copy_;
};

}  // namespace embertier_tensorflow

#endif  // EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TENSORS_H_
