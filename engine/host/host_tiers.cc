#include "engine/host/host_runner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/guarded.h"
#include "base/status.h"
#include "base/workers.h"
#include "kernels/dedup.h"

namespace embertier {
namespace {

constexpr std::chrono::seconds kPatience{120};
// With fewer misses than this, handing their read to another thread costs more than it hides.
constexpr size_t kFewestToOverlap = 256;
constexpr size_t kMostKeptMaskKeys = size_t{1} << 20;

}  // namespace

struct HostRunner::Scratch {
  // Takes all that a call needs before it changes anything. Most of it is never touched.
  absl::Status Reserve(size_t chunk, size_t read_bytes, size_t mask_keys) {
    visit.Reserve(chunk);
    pending.reserve(chunk);
    refused.reserve(chunk);
    found.reserve(chunk);
    if (handled.capacity() > std::max(mask_keys, kMostKeptMaskKeys))
      handled = std::vector<uint8_t>();
    handled.reserve(mask_keys);
    if (rows.size() < read_bytes) {
      ASSIGN_OR_RETURN(rows, Pages::Map(read_bytes));
    }
    return absl::OkStatus();
  }

  BatchVisit visit;
  std::vector<uint32_t> pending;
  std::vector<uint32_t> refused;
  Pages rows;
  std::vector<uint8_t> found;
  std::vector<uint8_t> handled;
};

HostRunner::HostRunner(std::unique_ptr<HostCache> cache, Stores* stores, int threads,
                       const RowCount& count, Stalls& stalls)
    : cache_(std::move(cache)), stores_(stores), count_(count), stalls_(stalls) {
  if (stores == nullptr) return;
  write_back_.emplace(
      *cache_, [stores](Outgoing& batch) { return stores->Write(batch); },
      cache_->options().row_bytes, threads);
}

size_t HostRunner::most_fills() const {
  return std::max<size_t>(kReadBufferBytes / cache_->options().row_bytes, 1);
}

absl::Status HostRunner::Run(const Request& request, std::span<const uint8_t>* handled) {
  thread_local Scratch scratch;
  const size_t n = request.keys.size();
  std::optional<Timed<Histogram>> timed;
  if (request.access != Access::kPrefetch) {
    const bool reads = request.access == Access::kRead || request.access == Access::kInsert;
    timed.emplace(reads ? read_latency_ : write_latency_);
    (reads ? rows_read_ : rows_written_).fetch_add(n, std::memory_order_relaxed);
  }
  // Each round probes all that is left of a chunk, so a tiny tier takes small ones.
  const size_t chunk = std::clamp<size_t>(cache_->options().rows, 64, 32768);
  const size_t read_bytes = std::max(kReadBufferBytes, cache_->options().row_bytes);
  RETURN_IF_ERROR(scratch.Reserve(std::min(chunk, n), stores_ != nullptr ? read_bytes : 0,
                                  handled != nullptr ? n : 0));
  scratch.refused.clear();
  absl::Status status;
  size_t end = 0;
  while (end < n && status.ok()) {
    scratch.pending.resize(std::min(chunk, n - end));
    std::iota(scratch.pending.begin(), scratch.pending.end(), static_cast<uint32_t>(end));
    end += scratch.pending.size();
    status = Guarded([&] {
      RETURN_IF_ERROR(RunChunk(request, scratch));
      return scratch.refused.empty() ? absl::OkStatus() : count_.Full();
    });
  }
  if (!status.ok() && handled != nullptr) {
    scratch.handled.assign(end, 1);
    scratch.handled.resize(n, 0);
    for (const uint32_t at : scratch.pending) scratch.handled[at] = 0;
    for (const uint32_t at : scratch.refused) scratch.handled[at] = 0;
    *handled = scratch.handled;
  }
  return status;
}

absl::Status HostRunner::RunChunk(const Request& request, Scratch& scratch) {
  const bool prefetch = request.access == Access::kPrefetch;
  TotalTime unreported;  // Nobody waits for a prefetch.
  while (true) {
    const uint64_t progress = cache_->progress();
    const size_t before = scratch.pending.size();
    RETURN_IF_ERROR(RunRound(request, scratch));
    if (scratch.pending.empty() || !scratch.refused.empty()) return absl::OkStatus();

    const std::optional<uint32_t> crowded = scratch.visit.crowded_stripe();
    const Timed timed(prefetch ? unreported : crowded ? stalls_.room : stalls_.fill);
    if (crowded) {
      // Waiting for the threads would take as long, so the caller lends a hand.
      const absl::Status written = write_back_->RunOnce(*crowded).status();
      if (!written.ok()) {
        return request.access == Access::kRead ? ReadPastTheCache(request, scratch) : written;
      }
    }
    if (scratch.pending.size() < before) continue;
    if (prefetch && cache_->progress() == progress) return absl::OkStatus();
    if (!cache_->WaitForProgress(progress, kPatience)) {
      return absl::DeadlineExceededError(absl::StrCat(
          "waited ", kPatience.count(), " s for rows that another call is reading from a store"));
    }
  }
}

absl::Status HostRunner::RunRound(const Request& request, Scratch& scratch) {
  BatchVisit& visit = scratch.visit;
  const size_t row_bytes = cache_->options().row_bytes;
  const bool prefetch = request.access == Access::kPrefetch;
  scratch.found.resize(scratch.pending.size());
  const auto read = [&](std::span<const Key> keys, size_t first) {
    return Guarded([&] {
      return stores_->Read(keys, scratch.rows.data() + first * row_bytes, &scratch.found[first],
                           /*promote=*/true);
    });
  };

  // The misses of the first stripes are read while the others are probed, their hits served and
  // their misses read.
  std::span<const Key> early;
  std::optional<absl::Status> early_status;
  std::optional<Job> early_read;
  visit.Probe(*cache_, request, scratch.pending, most_fills(), [&] {
    if (cache_->stripe_count() == 1 || visit.fills().size() < kFewestToOverlap) return;
    early = visit.fills();
    // If no thread takes them, they are read below.
    Attempt([&] { early_read.emplace([&] { early_status = read(early, 0); }).Wake(); });
  });
  if (visit.wants_write_back()) write_back_->Wake();

  absl::Status status;
  if (!visit.fills().empty()) {
    {
      TotalTime unreported;
      const Timed timed(prefetch ? unreported : stalls_.read);
      const std::span<const Key> late = visit.fills().subspan(early.size());
      if (!late.empty()) status = read(late, early.size());
      early_read.reset();
      if (status.ok() && !early.empty()) {
        status = early_status ? *std::move(early_status) : read(early, 0);
      }
    }
    status.ok() ? visit.Install(scratch.rows.data(), scratch.found.data()) : visit.Abandon();
    if (visit.wants_write_back()) write_back_->Wake();
  }
  scratch.pending.assign(visit.deferred().begin(), visit.deferred().end());
  scratch.refused.assign(visit.refused().begin(), visit.refused().end());
  return status;
}

// Reads must go on when nothing can be written. The keys were not in the tier just now, so the
// stores have their current rows.
absl::Status HostRunner::ReadPastTheCache(const Request& request, Scratch& scratch) {
  const size_t row_bytes = cache_->options().row_bytes;
  Dedup distinct;
  std::vector<Key> keys;
  for (size_t first = 0; first < scratch.pending.size(); first += keys.size()) {
    keys.resize(std::min(most_fills(), scratch.pending.size() - first));
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = request.keys[scratch.pending[first + i]];
    distinct.Run(keys);
    RETURN_IF_ERROR(stores_->Read(distinct.keys(), scratch.rows.data(), scratch.found.data(),
                                  /*promote=*/false));
    for (size_t i = 0; i < keys.size(); ++i) {
      const uint32_t index = distinct.inverse()[i];
      const RowRef row{scratch.rows.data() + index * row_bytes, scratch.pending[first + i]};
      scratch.found[index] != 0 ? request.visitor->Present({&row, 1})
                                : request.visitor->Absent({&row.at, 1});
    }
  }
  return absl::OkStatus();
}

void HostRunner::Describe(std::vector<TierStats>& tiers) {
  TierStats stats = cache_->Describe();
  stats.bytes_read = rows_read_ * cache_->options().row_bytes;
  stats.bytes_written = rows_written_ * cache_->options().row_bytes;
  stats.read_latency = read_latency_.Summary();
  stats.write_latency = write_latency_.Summary();
  tiers.push_back(std::move(stats));
  if (stores_ != nullptr) stores_->Describe(tiers);
}

}  // namespace embertier
