#include "engine/host_runner.h"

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

}  // namespace

struct HostRunner::Scratch {
  absl::Status ReserveRows(size_t row_bytes) {
    const size_t bytes = std::max(kReadBufferBytes, row_bytes);
    if (rows.size() < bytes) {
      ASSIGN_OR_RETURN(rows, Pages::Map(bytes));
    }
    return absl::OkStatus();
  }

  BatchPass pass;
  std::vector<uint32_t> pending;
  std::vector<uint32_t> refused;
  Pages rows;
  std::vector<uint8_t> found;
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

absl::Status HostRunner::Run(const Request& request, std::vector<uint8_t>* done) {
  thread_local Scratch scratch;
  const size_t n = request.keys.size();
  std::optional<Timed<Histogram>> timed;
  if (request.access != Access::kPrefetch) {
    const bool reads = request.access == Access::kRead || request.access == Access::kInsert;
    timed.emplace(reads ? read_latency_ : write_latency_);
    (reads ? rows_read_ : rows_written_).fetch_add(n, std::memory_order_relaxed);
  }
  if (stores_ != nullptr) RETURN_IF_ERROR(scratch.ReserveRows(cache_->options().row_bytes));
  // Each round probes all that is left of a chunk, so a tiny tier takes small ones.
  const size_t chunk = std::clamp<size_t>(cache_->options().rows, 64, 32768);
  scratch.refused.clear();
  absl::Status status;
  size_t end = 0;
  while (end < n && status.ok()) {
    scratch.pending.resize(std::min(chunk, n - end));
    std::iota(scratch.pending.begin(), scratch.pending.end(), static_cast<uint32_t>(end));
    end += scratch.pending.size();
    status = RunChunk(request, scratch);
    if (status.ok() && !scratch.refused.empty()) status = count_.Full();
  }
  if (!status.ok() && done != nullptr) {
    done->assign(end, 1);
    done->resize(n, 0);
    for (const uint32_t at : scratch.pending) (*done)[at] = 0;
    for (const uint32_t at : scratch.refused) (*done)[at] = 0;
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

    const std::optional<uint32_t> crowded = scratch.pass.crowded_shard();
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
  BatchPass& pass = scratch.pass;
  const size_t row_bytes = cache_->options().row_bytes;
  const bool prefetch = request.access == Access::kPrefetch;
  scratch.found.resize(scratch.pending.size());
  const auto read = [&](std::span<const Key> keys, size_t first) {
    return Guarded([&] {
      return stores_->Read(keys, scratch.rows.data() + first * row_bytes, &scratch.found[first],
                           /*promote=*/true);
    });
  };

  // The misses of the first shards are read while the others are probed, their hits served and
  // their misses read.
  std::span<const Key> early;
  std::optional<absl::Status> early_status;
  std::optional<Job> early_read;
  pass.Probe(*cache_, request, scratch.pending, most_fills(), [&] {
    if (cache_->shard_count() == 1 || pass.fills().size() < kFewestToOverlap) return;
    early = pass.fills();
    // If no thread takes them, they are read below.
    Guarded([&] {
      early_read.emplace([&] { early_status = read(early, 0); }).Wake();
      return absl::OkStatus();
    }).IgnoreError();
  });
  if (pass.wants_write_back()) write_back_->Wake();

  absl::Status status;
  if (!pass.fills().empty()) {
    {
      TotalTime unreported;
      const Timed timed(prefetch ? unreported : stalls_.read);
      const std::span<const Key> late = pass.fills().subspan(early.size());
      if (!late.empty()) status = read(late, early.size());
      early_read.reset();
      if (status.ok() && !early.empty()) {
        status = early_status ? *std::move(early_status) : read(early, 0);
      }
    }
    status.ok() ? pass.Install(scratch.rows.data(), scratch.found.data()) : pass.Abandon();
    if (pass.wants_write_back()) write_back_->Wake();
  }
  scratch.pending.swap(pass.deferred());
  scratch.refused.assign(pass.refused().begin(), pass.refused().end());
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
