#include "engine/host/spread.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <vector>

#include "base/parallel.h"
#include "base/recycled.h"
#include "base/status.h"
#include "engine/pipeline.h"

namespace embertier {
namespace {

constexpr size_t kMostKeptKeys = size_t{1} << 22;

// The positions of a batch, with those of each slice sorted by share.
class Sorted {
 public:
  void Reserve(size_t keys, size_t tasks) {
    AtLeast(applied, keys);
    if (tasks == 1) return;
    AtLeast(shares_, keys);
    AtLeast(positions_, keys);
    starts_.resize(tasks);
  }

  void Sort(size_t slice, KeySpan keys, size_t begin, size_t end) {
    const size_t count = starts_.size();
    uint8_t* const shares = shares_.data();
    Starts next{};
    for (size_t at = begin; at < end; ++at) {
      shares[at] = HostCache::StripeOf(IndexHash(keys[at], keys.table(at)), count);
    }
    for (size_t at = begin; at < end; ++at) ++next[shares[at]];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), static_cast<uint32_t>(begin));
    starts_[slice] = next;
    uint32_t* const positions = positions_.data();
    for (size_t at = begin; at < end; ++at) positions[next[shares[at]]++] = at;
  }

  void Collect(size_t share, std::vector<uint32_t>& positions) const {
    positions.clear();
    for (const Starts& starts : starts_) {
      positions.insert(positions.end(), positions_.begin() + starts[share],
                       positions_.begin() + starts[share + 1]);
    }
  }

  size_t ShareOf(size_t at) const { return shares_[at]; }

  std::vector<uint8_t> applied;

 private:
  using Starts = std::array<uint32_t, HostCache::kMostStripes + 1>;

  std::vector<uint8_t> shares_;
  std::vector<uint32_t> positions_;
  std::vector<Starts> starts_;  // By slice.
};

}  // namespace

Spread::Spread(const HostCache::Options& options) {
  // Which rows a dropping home loses depends on the order of all its keys.
  threads_ = options.role == HostCache::Role::kDroppingHome ? 1 : options.threads;
  // More tasks than threads even out their loads, but the stores like long batches.
  const size_t for_each_thread = options.role == HostCache::Role::kCache ? 2 : 4;
  most_tasks_ = threads_ == 1 ? 1
                              : std::min(HostCache::kMostStripes,
                                         std::bit_ceil<size_t>(threads_) * for_each_thread);
  // Some 100 microseconds, which is about what a helper takes to wake.
  keys_worth_a_task_ = std::max<size_t>((size_t{1} << 20) / (options.row_bytes + 256), 16);
}

size_t Spread::Tasks(size_t keys) const {
  if (keys < 2 * keys_worth_a_task_) return 1;
  return std::min(most_tasks_, std::bit_floor(keys / keys_worth_a_task_));
}

absl::Status Spread::BySlice(size_t keys, absl::FunctionRef<absl::Status(Slice)> read) const {
  const size_t tasks = Tasks(keys);
  return Parallel(threads_, tasks, [&](size_t number) { return read({number, tasks}); });
}

absl::Status Spread::ByShare(KeySpan keys, Prepare prepare, Work write, const uint8_t* skip) const {
  const size_t tasks = Tasks(keys.size());
  const Recycled<Sorted> sorted(/*keep=*/keys.size() <= kMostKeptKeys);
  sorted->Reserve(keys.size(), tasks);
  RETURN_IF_ERROR(Parallel(threads_, tasks, [&](size_t slice) {
    const auto [begin, end] = prepare({slice, tasks});
    if (tasks > 1) sorted->Sort(slice, keys, begin, end);
    return absl::OkStatus();
  }));

  enum Progress : uint8_t { kUntried, kPartly, kDone };
  std::array<Progress, HostCache::kMostStripes> progress{};
  absl::Status status = Parallel(threads_, tasks, [&](size_t number) {
    Share share{number, tasks, keys.size(), nullptr, sorted->applied.data()};
    const Recycled<std::vector<uint32_t>> positions(/*keep=*/keys.size() <= kMostKeptKeys);
    if (tasks > 1) {
      sorted->Collect(number, *positions);
      share.size = positions->size();
      share.positions = positions->data();
      if (share.size == 0) return absl::OkStatus();
    }
    absl::Status written = write(share);
    progress[number] = written.ok() ? kDone : share.tried ? kPartly : kUntried;
    return written;
  });
  if (status.ok() || std::ranges::max(progress) == kUntried) return status;
  return WithApplied(std::move(status), keys.size(), [&](size_t at) {
    const Progress its = progress[tasks == 1 ? 0 : sorted->ShareOf(at)];
    return its == kDone || (its == kPartly && sorted->applied[at] != 0) ||
           (skip != nullptr && skip[at] != 0);
  });
}

}  // namespace embertier
