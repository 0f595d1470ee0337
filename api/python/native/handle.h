// Python holds tables and collections through their C handles, which other extensions can share.
#ifndef EMBERTIER_API_PYTHON_NATIVE_HANDLE_H_
#define EMBERTIER_API_PYTHON_NATIVE_HANDLE_H_

#include <cstdint>
#include <memory>

#include "api/c/handle.h"

namespace embertier::python {

template <typename CHandle, void (*Release)(CHandle*)>
class Handle {
 public:
  // Takes over one reference.
  explicit Handle(CHandle* handle) : handle_(handle, Release) {}

  typename CHandle::Target* operator->() const { return handle_->target.get(); }
  CHandle& c() const { return *handle_; }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(handle_.get()); }

 private:
  std::shared_ptr<CHandle> handle_;
};

using TableHandle = Handle<embertier_table, embertier_release>;
using CollectionHandle = Handle<embertier_collection, embertier_collection_release>;

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_HANDLE_H_
