// Reads many scattered records of one file, through io_uring where it is allowed. Mapping the file
// would be quicker for cached pages, but makes I/O errors signals, and counts as resident memory.
#ifndef EMBERTIER_TIERS_SSD_RECORD_READER_H_
#define EMBERTIER_TIERS_SSD_RECORD_READER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/file.h"

namespace embertier::ssd {

// Safe to call from many threads.
class RecordReader {
 public:
  // Gets a record's index in the call, and its bytes: null if the file ends before they do.
  using Deliver = absl::FunctionRef<void(size_t, const std::byte*)>;

  struct Range {
    uint64_t start;
    uint32_t size;
  };

  RecordReader(const File& file, bool direct, bool io_uring);
  ~RecordReader();

  static uint64_t MaxIdleBytes(size_t record_bytes);
  bool uses_io_uring() const { return io_uring_.load(std::memory_order_relaxed); }

  // Delivers each record once, in any order.
  absl::Status Read(std::span<const Range> records, Deliver deliver);

 private:
  struct Workspace;

  Range Cover(Range record) const;
  absl::StatusOr<std::unique_ptr<Workspace>> TakeWorkspace(size_t record_bytes);
  void GiveUpRings(int error);
  // Each lists in `left` the records that it did not get.
  void ReadByRing(Workspace& workspace, std::span<const Range> records, Deliver deliver,
                  std::vector<size_t>& left);
  void ReadCached(Workspace& workspace, std::span<const Range> records, Deliver deliver,
                  std::vector<size_t>& left);

  const File& file_;
  const bool direct_;
  const size_t alignment_;
  std::atomic<bool> io_uring_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> idle_;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_RECORD_READER_H_
