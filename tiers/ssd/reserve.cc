#include "tiers/ssd/reserve.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/match.h"
#include "base/status.h"

namespace embertier::ssd {

// No memory and no descriptors have the same code.
bool DiskIsFull(const absl::Status& status) {
  const auto says = [&](int error) {
    return absl::StrContains(status.message(), std::generic_category().message(error));
  };
  return absl::IsResourceExhausted(status) && (says(ENOSPC) || says(EDQUOT));
}

absl::Status WithRoomAdvice(const absl::Status& status) {
  constexpr char kAdvice[] =
      "; free some space and call again, or erase rows or clear the table and then commit "
      "keep_commits times. A save to another disk still works, as does `embertier save CONFIG "
      "SNAPSHOT`";
  if (!DiskIsFull(status) || absl::EndsWith(status.message(), kAdvice)) return status;
  return absl::ResourceExhaustedError(absl::StrCat(status.message(), kAdvice));
}

absl::Status Reserve::Fill(uint64_t bytes) {
  constexpr uint64_t kSmallestStep = 4096;
  if (bytes <= bytes_) return absl::OkStatus();
  absl::StatusOr<File> file = File::Open(path_, File::Mode::kUpdate);
  if (absl::IsNotFound(file.status())) file = File::Open(path_, File::Mode::kCreate);
  if (!file.ok()) return DiskIsFull(file.status()) ? absl::OkStatus() : file.status();
  for (uint64_t step = std::max(bytes - bytes_, kSmallestStep);
       bytes_ < bytes && step >= kSmallestStep;) {
    absl::Status status = file->Allocate(bytes_, step);
    if (!status.ok() && !absl::IsResourceExhausted(status)) return status;
    if (status.ok()) bytes_ += step;
    step = (step + 1) / 2;
  }
  return absl::OkStatus();
}

void Reserve::ShrinkTo(uint64_t bytes) {
  bytes_ = std::min(bytes_, bytes);
  // If this fails, the change that wanted the space says so.
  if (const auto file = File::Open(path_, File::Mode::kUpdate); file.ok()) {
    file->Truncate(bytes_).IgnoreError();
  }
}

absl::Status Reserve::Cover(absl::FunctionRef<absl::Status()> change) {
  absl::Status status = change();
  if (!DiskIsFull(status)) return status;
  const uint64_t before = bytes_;
  ShrinkTo(0);
  status = change();
  // What is left goes back before rows take it.
  Fill(before).IgnoreError();
  return WithRoomAdvice(status);
}

}  // namespace embertier::ssd
