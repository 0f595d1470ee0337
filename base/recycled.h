#ifndef EMBERTIER_BASE_RECYCLED_H_
#define EMBERTIER_BASE_RECYCLED_H_

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

namespace embertier {

// Working memory that one call owns. Afterwards the thread holds on to it for its next call, which
// saves the allocations; what that call finds in it means nothing.
template <typename Memory>
class Recycled {
 public:
  // Memory for an unusually large call is not worth keeping.
  explicit Recycled(bool keep = true) : own_(std::move(Spare())), keep_(keep) {
    if (!own_) own_ = std::make_unique<Memory>();
  }
  ~Recycled() {
    if (keep_) Spare() = std::move(own_);
  }

  Memory& operator*() const { return *own_; }
  Memory* operator->() const { return own_.get(); }

 private:
  static std::unique_ptr<Memory>& Spare() {
    thread_local std::unique_ptr<Memory> spare;
    return spare;
  }

  std::unique_ptr<Memory> own_;
  bool keep_;
};

// Room for `size` values, whatever they were. Shrinking would make the next growth write zeros.
template <typename T>
T* AtLeast(std::vector<T>& list, size_t size) {
  list.resize(std::max(list.size(), size));
  return list.data();
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_RECYCLED_H_
