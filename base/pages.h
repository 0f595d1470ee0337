#ifndef EMBERTIER_BASE_PAGES_H_
#define EMBERTIER_BASE_PAGES_H_

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"

namespace embertier {

inline constexpr size_t kHugePage = size_t{2} << 20;

// For those that lie wholly in the range.
void AskForHugePages(void* first, size_t bytes);

// Zeroed, page-aligned memory that costs nothing until touched. Large ranges ask for huge pages.
class Pages {
 public:
  static absl::StatusOr<Pages> Map(size_t bytes);

  Pages() = default;
  Pages(Pages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Pages();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  // Gives the memory from `offset` on back to the system; it reads as zeros again.
  void Zero(size_t offset = 0);

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_BASE_PAGES_H_
