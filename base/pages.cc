#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "kernels/portable.h"

namespace embertier {

namespace {

constexpr size_t kLargestBasePage = size_t{64} << 10;

}  // namespace

void AskForHugePages(void* first, size_t bytes) {
  const size_t lead = -reinterpret_cast<uintptr_t>(first) % kHugePage;
  if (bytes < lead + kHugePage) return;
  madvise(static_cast<std::byte*>(first) + lead, (bytes - lead) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

absl::StatusOr<Pages> Pages::Map(size_t bytes) {
  Pages pages;
  if (bytes == 0) return pages;
  const size_t size = RoundUp(bytes, kLargestBasePage);
  const size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot reserve ", bytes, " bytes of memory: ", std::generic_category().message(errno)));
  }
  pages.data_ = static_cast<std::byte*>(mapped);
  pages.size_ = size;
  if (slack != 0) {
    const auto address = reinterpret_cast<uintptr_t>(mapped);
    const size_t lead = RoundUp<uintptr_t>(address, kHugePage) - address;
    pages.data_ += lead;
    if (lead != 0) munmap(mapped, lead);
    munmap(pages.data_ + size, slack - lead);
    madvise(pages.data_, size, MADV_HUGEPAGE);
  }
  // A forked child never uses a table, and sharing would make each later write copy a page.
  madvise(pages.data_, size, MADV_WIPEONFORK);
  return pages;
}

Pages::~Pages() {
  if (data_ != nullptr) munmap(data_, size_);
}

void Pages::Zero(size_t offset) {
  if (offset >= size_) return;
  const size_t whole = RoundUp<size_t>(offset, sysconf(_SC_PAGE_SIZE));
  // Locked memory cannot be given back.
  const bool given = madvise(data_ + whole, size_ - whole, MADV_DONTNEED) == 0;
  std::memset(data_ + offset, 0, (given ? whole : size_) - offset);
}

}  // namespace embertier
