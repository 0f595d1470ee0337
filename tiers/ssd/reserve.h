// Disk space that is set aside, so that a table on a full disk can still open, roll back, and make
// the commits that free its space.
#ifndef EMBERTIER_TIERS_SSD_RESERVE_H_
#define EMBERTIER_TIERS_SSD_RESERVE_H_

#include <cstdint>
#include <filesystem>

#include "absl/functional/function_ref.h"
#include "base/file.h"

namespace embertier::ssd {

bool DiskIsFull(const absl::Status& status);
// Adds what to do, if the disk is full.
absl::Status WithRoomAdvice(const absl::Status& status);

// For one thread at a time.
class Reserve {
 public:
  explicit Reserve(const std::filesystem::path& folder) : path_(folder / "RESERVE") {}

  // Grows to `bytes`, or as far as there is room: a full disk is no error.
  absl::Status Fill(uint64_t bytes);
  uint64_t bytes() const { return bytes_; }
  void ShrinkTo(uint64_t bytes);

  // Runs `change`, and once more with all of the space if the disk was full.
  absl::Status Cover(absl::FunctionRef<absl::Status()> change);

 private:
  const std::filesystem::path path_;
  uint64_t bytes_ = 0;  // Known to have blocks; a copy of the file may have none.
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_RESERVE_H_
