#ifndef EMBERTIER_BASE_RECYCLED_H_
#define EMBERTIER_BASE_RECYCLED_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "base/parallel.h"

namespace embertier {

// Working memory that one call owns. Afterwards the thread holds on to it for its next call, which
// saves the allocations; what that call finds in it means nothing. Helpers share theirs, since any
// of the machine's cores may be the next to help, however few do at once.
template <typename Memory>
class Recycled {
 public:
  // Memory for an unusually large call is not worth keeping.
  explicit Recycled(bool keep = true) : keep_(keep) {
    own_ = shared_ ? TakeShared() : std::move(Spare());
    if (!own_) own_ = std::make_unique<Memory>();
  }
  ~Recycled() {
    if (keep_ && shared_) Share(own_.release());
    if (keep_ && !shared_) Spare() = std::move(own_);
  }

  Memory& operator*() const { return *own_; }
  Memory* operator->() const { return own_.get(); }

 private:
  static constexpr size_t kShelves = 128;

  static std::unique_ptr<Memory>& Spare() {
    thread_local std::unique_ptr<Memory> spare;
    return spare;
  }

  // Both start at the thread's last shelf, whose memory its core may still have in cache.
  static std::unique_ptr<Memory> TakeShared() {
    for (size_t i = 0; i < kShelves; ++i, last_shelf = (last_shelf + 1) % kShelves) {
      if (shelves[last_shelf].load(std::memory_order_relaxed) == nullptr) continue;
      if (Memory* const found = shelves[last_shelf].exchange(nullptr))
        return std::unique_ptr<Memory>(found);
    }
    return nullptr;
  }
  static void Share(Memory* memory) {
    for (size_t i = 0; i < kShelves; ++i, last_shelf = (last_shelf + 1) % kShelves) {
      Memory* empty = nullptr;
      if (shelves[last_shelf].compare_exchange_strong(empty, memory)) return;
    }
    delete memory;
  }

  static inline std::array<std::atomic<Memory*>, kShelves> shelves{};
  static inline thread_local size_t last_shelf = 0;

  std::unique_ptr<Memory> own_;
  const bool keep_;
  const bool shared_ = IsHelper();
};

// Room for `size` values, whatever they were. Shrinking would make the next growth write zeros.
template <typename T>
T* AtLeast(std::vector<T>& list, size_t size) {
  list.resize(std::max(list.size(), size));
  return list.data();
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_RECYCLED_H_
