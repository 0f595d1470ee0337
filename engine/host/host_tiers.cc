#include "engine/host/host_tiers.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "base/guarded.h"
#include "base/parallel.h"
#include "base/recycled.h"
#include "base/status.h"

namespace embertier {
namespace {

constexpr std::chrono::seconds kPatience{120};
constexpr size_t kMostKeptKeys = size_t{1} << 20;

// Moves whole rows for the tier above, which does the counting.
class WholeRowVisitor : public RowVisitor {
 public:
  WholeRowVisitor(size_t row_bytes, const std::byte* in, Tables at_home)
      : row_bytes_(row_bytes), in_(in), at_home_(at_home) {}
  WholeRowVisitor(size_t row_bytes, std::byte* out, uint8_t* found)
      : row_bytes_(row_bytes), out_(out), found_(found) {}

  void Erased(KeySpan keys) override {
    if (!at_home_.empty()) NoteErased(at_home_, keys);
  }

  void Present(RowRefs rows) override {
    for (const RowRef ref : rows) {
      if (out_ != nullptr) {
        std::memcpy(out_ + ref.at * row_bytes_, ref.row, row_bytes_);
        found_[ref.at] = 1;
      } else {
        const uint32_t epoch = RowLayout::Meta(ref.row).epoch;  // The host tier's own.
        std::memcpy(ref.row, in_ + ref.at * row_bytes_, row_bytes_);
        RowLayout::Meta(ref.row).epoch = epoch;
      }
    }
  }

 private:
  const size_t row_bytes_;
  const std::byte* in_ = nullptr;
  Tables at_home_;  // All tables if the host is their home, and otherwise none.
  std::byte* out_ = nullptr;
  uint8_t* found_ = nullptr;
};

}  // namespace

// One request on its way. It takes all its memory before it changes anything; most is never
// touched.
class HostTiers::Call {
 public:
  // `positions` are the `size` keys to handle, or null for the first so many.
  Call(HostTiers& tiers, const Request& request, size_t size, const uint32_t* positions = nullptr)
      : tiers_(tiers), request_(request), size_(size), positions_(positions) {
    pending_.reserve(std::min(chunk_, size_));
    found_.reserve(std::min(chunk_, size_));
  }

  absl::Status Run();
  absl::Status RunWrite(Share& share, const Dedup* dedup);

 private:
  struct Memory {
    std::vector<uint32_t> pending;
    Pages rows;
    std::vector<uint8_t> found;
    std::vector<uint8_t> handled;
  };

  // Leaves the positions that it did not handle pending, or refused.
  absl::Status RunChunk();
  absl::Status RunRound();
  absl::Status ReadPastTheCache();

  HostTiers& tiers_;
  HostCache& cache_ = *tiers_.cache_;
  const Request& request_;
  const size_t size_;
  const uint32_t* const positions_;
  // Nobody waits for a prefetch, and a helper's waits overlap its caller's.
  const bool stalls_count_ = request_.access != Access::kPrefetch && !IsHelper();
  // Each round probes all that is left of a chunk, so a tiny tier takes small ones.
  const size_t chunk_ = std::clamp<size_t>(cache_.room(), 64, 32768);
  const size_t most_fills_ =
      tiers_.is_home() ? 0 : ReadBufferBytes(cache_.options()) / tiers_.row_bytes_;
  size_t begun_ = 0;  // No key from here on has been tried.
  BatchVisit visit_{cache_, request_, std::min(chunk_, size_), most_fills_};
  Recycled<Memory> memory_{/*keep=*/size_ <= kMostKeptKeys};
  std::vector<uint32_t>& pending_ = memory_->pending;
  std::vector<uint8_t>& found_ = memory_->found;
};

absl::Status HostTiers::Call::Run() {
  const size_t read_bytes = most_fills_ * tiers_.row_bytes_;
  if (memory_->rows.size() < read_bytes) {
    ASSIGN_OR_RETURN(memory_->rows, Pages::Map(read_bytes));
  }
  absl::Status status = Guarded([&] {
    while (begun_ < size_) {
      pending_.resize(std::min(chunk_, size_ - begun_));
      if (positions_ != nullptr) {
        std::copy_n(positions_ + begun_, pending_.size(), pending_.begin());
      } else {
        std::iota(pending_.begin(), pending_.end(), static_cast<uint32_t>(begun_));
      }
      begun_ += pending_.size();
      RETURN_IF_ERROR(RunChunk());
      if (visit_.refused().empty()) continue;
      const TableState& table = *tiers_.tables()[request_.keys.table(visit_.refused()[0])];
      return table.Named(table.count.Full());
    }
    return absl::OkStatus();
  });
  tiers_.NoteTurnover(visit_.turnover());
  return status;
}

absl::Status HostTiers::Call::RunWrite(Share& share, const Dedup* dedup) {
  if (dedup != nullptr) AtLeast(memory_->handled, size_);
  absl::Status status = Run();
  share.tried = begun_ != 0;
  if (status.ok() || !share.tried) return status;
  uint8_t* const handled = dedup != nullptr ? memory_->handled.data() : share.applied;
  for (size_t i = 0; i < size_; ++i)
    handled[positions_ != nullptr ? positions_[i] : i] = i < begun_ ? 1 : 0;
  for (const uint32_t at : pending_) handled[at] = 0;
  for (const uint32_t at : visit_.refused()) handled[at] = 0;
  for (size_t i = 0; dedup != nullptr && i < share.size; ++i) {
    const uint32_t key = dedup->inverse()[i];
    share.applied[share.position(i)] = key == Dedup::kSkipped ? 1 : handled[key];
  }
  return status;
}

absl::Status HostTiers::Call::RunChunk() {
  const bool prefetch = request_.access == Access::kPrefetch;
  TotalTime unreported;
  while (true) {
    const uint64_t progress = cache_.progress();
    const size_t before = pending_.size();
    RETURN_IF_ERROR(RunRound());
    if (pending_.empty() || !visit_.refused().empty()) return absl::OkStatus();

    const std::optional<uint32_t> crowded = visit_.crowded_stripe();
    const Timed timed(!stalls_count_ ? unreported
                      : crowded      ? tiers_.shared_.stalls.room
                                     : tiers_.shared_.stalls.fill);
    if (crowded) {
      // Waiting for the threads would take as long, so the caller lends a hand.
      const absl::Status written = tiers_.write_back_->RunOnce(*crowded).status();
      if (!written.ok()) {
        return request_.access == Access::kRead ? ReadPastTheCache() : written;
      }
    }
    if (pending_.size() < before) continue;
    if (prefetch && cache_.progress() == progress) return absl::OkStatus();
    if (!cache_.WaitForProgress(progress, kPatience)) {
      return absl::DeadlineExceededError(absl::StrCat(
          "waited ", kPatience.count(), " s for rows that another call is reading from a store"));
    }
  }
}

absl::Status HostTiers::Call::RunRound() {
  found_.resize(pending_.size());
  const auto grace = tiers_.is_home() ? std::chrono::nanoseconds(0) : tiers_.outage()->grace();
  visit_.Probe(pending_, grace);
  if (visit_.wants_write_back()) tiers_.write_back_->Wake();

  absl::Status status;
  if (!visit_.fills().empty()) {
    status = Guarded([&] {
      TotalTime unreported;
      const Timed timed(stalls_count_ ? tiers_.shared_.stalls.read : unreported);
      return tiers_.stores_->Read(visit_.fills(), memory_->rows.data(), found_.data(),
                                  /*promote=*/true);
    });
    status.ok() ? visit_.Install(memory_->rows.data(), found_.data()) : visit_.Abandon();
    if (visit_.wants_write_back()) tiers_.write_back_->Wake();
  }
  pending_.assign(visit_.deferred().begin(), visit_.deferred().end());
  if (grace == grace.zero()) return status;
  if (request_.access == Access::kRead) status = ReadPastTheCache();
  pending_.clear();
  return status;
}

// Reads must go on when nothing can be written. The keys were not in the tier just now, so the
// stores have their current rows.
absl::Status HostTiers::Call::ReadPastTheCache() {
  const size_t row_bytes = tiers_.row_bytes_;
  Dedup distinct;
  KeyList keys;
  // Dedup compares only the keys of a table that lie side by side.
  std::ranges::sort(pending_);
  for (size_t first = 0; first < pending_.size(); first += keys.size()) {
    keys.resize(std::min(most_fills_, pending_.size() - first));
    for (size_t i = 0; i < keys.size(); ++i) {
      keys.keys[i] = request_.keys[pending_[first + i]];
      keys.tables[i] = request_.keys.table(pending_[first + i]);
    }
    distinct.Run(keys);
    RETURN_IF_ERROR(tiers_.stores_->Read(distinct.keys(), memory_->rows.data(), found_.data(),
                                         /*promote=*/false));
    for (size_t i = 0; i < keys.size(); ++i) {
      const uint32_t index = distinct.inverse()[i];
      const RowRef row{memory_->rows.data() + index * row_bytes, pending_[first + i]};
      found_[index] != 0 ? request_.visitor->Present({&row, 1})
                         : request_.visitor->Absent({&row.at, 1});
    }
  }
  return absl::OkStatus();
}

HostTiers::HostTiers(std::shared_ptr<HostCache> cache, Shared& shared, int threads)
    : cache_(std::move(cache)), shared_(shared) {
  if (is_home()) return;
  write_back_ = std::make_unique<WriteBack>(
      *cache_, [this](Outgoing& batch) { return stores_->Write(batch); },
      WriteBack::Options{row_bytes_, threads, cache_->options().threads});
}

void HostTiers::NoteTurnover(size_t slots) {
  if (slots != 0 && shared_.note_turnover)
    shared_.note_turnover(slots * (sizeof(SlotHeader) + row_bytes_));
}

uint64_t HostTiers::Shrink(uint64_t bytes) {
  const auto write_down = [this](uint32_t stripe) {
    return Guarded([&] { return write_back_->RunOnce(stripe); }).value_or(0) > 0;
  };
  return cache_->Shrink(bytes, write_down, [this] { return Pause(); });
}

Timed<Histogram> HostTiers::Reading(size_t keys) {
  shared_.bytes_read.fetch_add(keys * row_bytes_, std::memory_order_relaxed);
  return Timed(shared_.read_latency);
}

Timed<Histogram> HostTiers::Writing(size_t keys) {
  shared_.bytes_written.fetch_add(keys * row_bytes_, std::memory_order_relaxed);
  return Timed(shared_.write_latency);
}

absl::Status HostTiers::Run(const Request& request) {
  return Call(*this, request, request.keys.size()).Run();
}

absl::Status HostTiers::RunWrite(const Request& request, Share& share, const Dedup* dedup) {
  if (dedup != nullptr) return Call(*this, request, request.keys.size()).RunWrite(share, dedup);
  return Call(*this, request, share.size, share.positions).RunWrite(share, dedup);
}

absl::Status HostTiers::Prefetch(KeySpan keys) {
  if (is_home() || keys.empty()) return absl::OkStatus();
  struct Found {
    KeyList keys;
    Dedup dedup;
    size_t distinct = 0;
    uint32_t last = 0;  // The position at which the last new key occurs.
  };
  const Recycled<std::vector<Found>> shares(/*keep=*/keys.size() <= kMostKeptKeys);
  shares->resize(spread_.Tasks(keys.size()));
  for (Found& found : *shares) found.distinct = found.last = 0;
  RETURN_IF_ERROR(spread_.ByShare(keys, [&](const Share& share) {
    Found& found = (*shares)[share.number];
    found.dedup.Run(share.KeysOf(keys, found.keys));
    found.distinct = found.dedup.keys().size();
    found.last = share.position(found.dedup.first().back());
    return absl::OkStatus();
  }));
  size_t distinct = 0;
  for (const Found& found : *shares) distinct += found.distinct;
  const Key witness = keys[std::ranges::max_element(*shares, {}, &Found::last)->last];
  const PrefetchBudget::Grant grant = prefetches_.Announce(distinct, witness, cache_->room());
  cache_->BeginPrefetch(grant.under_way);
  return Parallel(spread_.threads(), shares->size(), [&](size_t number) {
    const Found& found = (*shares)[number];
    RowVisitor nothing;
    return Run({.keys = found.dedup.keys().first(found.distinct * grant.keys / distinct),
                .access = Access::kPrefetch,
                .visitor = &nothing,
                .pins_hot_rows = grant.tight});
  });
}

absl::Status HostTiers::ReadRows(KeySpan keys, std::byte* rows, uint8_t* found, OnPiece read) {
  const Timed timed = Reading(keys.size());
  // Small pieces start the link early, and large ones use the index and the stores well.
  const size_t bytes = keys.size() * row_bytes_;
  const size_t piece = std::clamp<size_t>(bytes / (4 * spread_.threads()), 512 << 10, 8 << 20);
  const size_t pieces = std::clamp<size_t>(bytes / piece, 1, keys.size());
  return Parallel(spread_.threads(), pieces, [&](size_t number) {
    const auto [begin, end] = Slice{number, pieces}.Of(keys.size());
    std::byte* const out = rows + begin * row_bytes_;
    std::fill(found + begin, found + end, 0);
    WholeRowVisitor mover(row_bytes_, out, found + begin);
    RETURN_IF_ERROR(Run({keys.subspan(begin, end - begin), Access::kRead, Use::kLookup, &mover,
                         row_bytes_, CallerRows{out, row_bytes_}}));
    read(begin, end);
    return absl::OkStatus();
  });
}

// Erases if `rows` is null. The keys are distinct, so slices will do.
absl::Status HostTiers::ChangeRows(KeySpan keys, const std::byte* rows) {
  const Timed timed = Writing(keys.size());
  return spread_.BySlice(keys.size(), [&](Slice slice) {
    const auto [begin, end] = slice.Of(keys.size());
    const std::byte* const in = rows != nullptr ? rows + begin * row_bytes_ : nullptr;
    WholeRowVisitor mover(row_bytes_, in, is_home() ? tables() : Tables());
    return Run({keys.subspan(begin, end - begin),
                in != nullptr ? Access::kOverwrite : Access::kForget,
                Use::kNone,
                &mover,
                row_bytes_,
                {in, row_bytes_}});
  });
}

absl::Status HostTiers::WriteRows(KeySpan keys, const std::byte* rows) {
  return ChangeRows(keys, rows);
}
absl::Status HostTiers::EraseRows(KeySpan keys) { return ChangeRows(keys, nullptr); }

absl::Status HostTiers::Flush() {
  const HostCache::Cursor cursor(*cache_);
  if (write_back_) return write_back_->Flush();
  return cache_->DrainWritten([&](KeySpan keys) { NoteWritten(tables(), keys); });
}

absl::Status HostTiers::Drop(std::span<const TableId> tables) {
  const auto width = [](const TableState* table) { return table->spec.layout.row_bytes(); };
  const bool all = std::ssize(tables) == std::ranges::count(shared_.tables, row_bytes_, width);
  const WriteBack::Paused paused = Pause();
  all ? cache_->Clear() : cache_->Drop(tables);
  if (is_home() && !all) NoteTurnover(cache_->options().rows);
  return absl::OkStatus();
}

absl::Status HostTiers::ListUnwritten(KeyList& keys) {
  const WriteBack::Paused paused = Pause();
  if (!is_home()) cache_->ListDirty(keys);
  return absl::OkStatus();
}

// A key that the tier does not know has its current row in the stores.
absl::Status HostTiers::Peek(KeySpan keys, std::byte* rows, uint8_t* found) {
  std::vector<size_t> unknown;
  for (size_t i = 0; i < keys.size(); ++i) {
    const std::optional<bool> cached = cache_->Peek(keys[i], keys.table(i), rows + i * row_bytes_);
    found[i] = cached.value_or(false) ? 1 : 0;
    if (!cached) unknown.push_back(i);
  }
  return unknown.empty() ? absl::OkStatus() : stores_->Peek(keys, unknown, rows, found);
}

absl::Status HostTiers::EraseThrough(KeySpan keys) {
  if (!write_back_) return EraseRows(keys);
  const WriteBack::Paused paused = Pause();
  RETURN_IF_ERROR(stores_->Erase(keys));
  cache_->MarkAbsent(keys);
  return absl::OkStatus();
}

}  // namespace embertier
