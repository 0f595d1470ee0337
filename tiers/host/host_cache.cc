#include "tiers/host/host_cache.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "base/status.h"

namespace embertier {
namespace {

// Few stripes keep a batch's accesses nearly in order; many keep threads apart.
size_t StripesFor(uint64_t rows) {
  const uint64_t for_threads = std::bit_ceil(4 * std::max(std::thread::hardware_concurrency(), 2U));
  const uint64_t most = std::bit_floor(std::clamp<uint64_t>(rows / 4096, 1, 64));
  return std::clamp<uint64_t>(std::bit_ceil((rows >> 30) + 1), std::min(for_threads, most), most);
}

class SlotScan : public RowScan {
 public:
  SlotScan(HostCache& cache, uint32_t number) : cache_(cache), number_(number) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId*) override {
    const size_t row_bytes = cache_.options().row_bytes;
    size_t count = 0;
    for (; stripe_ < cache_.stripe_count(); ++stripe_, slot_ = 0) {
      Stripe& stripe = cache_.stripe(stripe_);
      const std::lock_guard lock(stripe.mutex());
      for (; slot_ < stripe.high_water(); ++slot_) {
        if (count == keys.size()) return count;
        SlotHeader& header = stripe.slot(slot_);
        if (header.state != SlotState::kLive || header.scans_before() > number_) continue;
        std::memcpy(rows + count * row_bytes, header.row(), row_bytes);
        keys[count++] = header.key;
      }
    }
    return count;
  }

 private:
  HostCache& cache_;
  uint32_t number_;
  size_t stripe_ = 0;
  uint32_t slot_ = 0;
};

}  // namespace

double HostCache::BytesPerRow(Role role, size_t row_bytes) {
  constexpr double kIndex = double{sizeof(SlotIndex::Bucket)} / SlotIndex::kMeanWays;
  constexpr double kDirtyBit = 0.25;
  return static_cast<double>(sizeof(SlotHeader) + row_bytes) + kIndex + kDirtyBit +
         (role == Role::kHome ? 0 : Policy::kBytesPerSlot);
}

absl::StatusOr<std::unique_ptr<HostCache>> HostCache::Create(const Options& options) {
  const size_t count = StripesFor(options.rows);
  Stripe::Options each{.row_bytes = options.row_bytes};
  uint64_t most = DivideRoundingUp<uint64_t>(options.rows, count);
  if (options.role != Role::kHome) {
    each.policy = options.policy;
  } else if (count > 1) {
    // The table's row count is the limit. Keys spread unevenly, and untouched slots cost nothing.
    most += static_cast<uint64_t>(8 * std::sqrt(static_cast<double>(most)));
  }
  if (most >= kNoSlot) return absl::InvalidArgumentError("[host] holds too many rows");
  if (options.role == Role::kCache) {
    // Enough for a few large batches of misses. Until it is reused, a cold row still serves hits.
    each.reserve = std::clamp<uint64_t>(most / 8, 1, std::max<uint64_t>(32768 / count, most / 256));
  }

  std::unique_ptr<HostCache> cache(new HostCache(options));
  const size_t buckets = SlotIndex::BucketsFor(most);
  ASSIGN_OR_RETURN(cache->buckets_, Pages::Map(count * buckets * sizeof(SlotIndex::Bucket)));
  auto* const memory = reinterpret_cast<SlotIndex::Bucket*>(cache->buckets_.data());
  for (size_t i = 0; i < count; ++i) {
    each.capacity = options.role == Role::kHome ? most : (options.rows + i) / count;
    ASSIGN_OR_RETURN(Pages slots, Pages::Map(most * (sizeof(SlotHeader) + options.row_bytes)));
    cache->stripes_.push_back(
        std::make_unique<Stripe>(each, std::move(slots), memory + i * buckets));
  }
  return cache;
}

void HostCache::TakeCold(uint32_t stripe, Outgoing& batch) {
  std::unique_lock lock(stripes_[stripe]->mutex());
  const bool moved = stripes_[stripe]->TakeCold(stripe, batch);
  lock.unlock();
  if (moved) NoteProgress();
}

bool HostCache::TakeDirty(uint32_t stripe, uint32_t& cursor, Outgoing& batch) {
  const std::lock_guard lock(stripes_[stripe]->mutex());
  return stripes_[stripe]->TakeDirty(stripe, cursor, batch);
}

void HostCache::Settle(const Outgoing& batch, bool written) {
  for (size_t i = 0; i < batch.sources.size();) {
    const uint32_t number = batch.sources[i].stripe;
    Stripe& stripe = *stripes_[number];
    const std::lock_guard lock(stripe.mutex());
    for (; i < batch.sources.size() && batch.sources[i].stripe == number; ++i) {
      SlotHeader& header = stripe.slot(batch.sources[i].slot);
      header.clear(SlotHeader::kWriting);
      if (!written) stripe.MarkDirty(batch.sources[i].slot, header);
    }
  }
  NoteProgress();
}

void HostCache::NoteProgress() {
  const std::lock_guard lock(progress_mutex_);
  ++progress_;
  progressed_.notify_all();
}

bool HostCache::WaitForProgress(uint64_t seen, std::chrono::seconds patience) {
  std::unique_lock lock(progress_mutex_);
  return progressed_.wait_for(lock, patience, [&] { return progress_ != seen; });
}

void HostCache::BeginPrefetch() {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->BeginPrefetch();
  }
}

void HostCache::ListDirty(std::vector<Key>& keys) {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    for (uint32_t at = stripe->NextDirty(0); at != kNoSlot; at = stripe->NextDirty(at + 1)) {
      keys.push_back(stripe->slot(at).key);
    }
  }
}

std::optional<bool> HostCache::Peek(Key key, std::byte* row) {
  const uint64_t hash = IndexHash(key);
  Stripe& stripe = *stripes_[StripeOf(hash, stripes_.size())];
  const std::lock_guard lock(stripe.mutex());
  const uint32_t at = stripe.Find(key, hash);
  const SlotState state = at != kNoSlot ? stripe.slot(at).state : SlotState::kUnknown;
  if (state == SlotState::kLive) {
    std::memcpy(row, stripe.slot(at).row(), options_.row_bytes);
    return true;
  }
  if (state == SlotState::kAbsent || options_.role != Role::kCache) return false;
  return std::nullopt;
}

void HostCache::MarkAbsent(std::span<const Key> keys) {
  for (const Key key : keys) {
    const uint64_t hash = IndexHash(key);
    Stripe& stripe = *stripes_[StripeOf(hash, stripes_.size())];
    const std::lock_guard lock(stripe.mutex());
    const uint32_t at = stripe.Find(key, hash);
    if (at == kNoSlot) continue;
    stripe.MarkClean(at);
    stripe.MarkAbsent(at);
  }
}

void HostCache::DrainWritten(const std::function<void(std::span<const Key>)>& report) {
  constexpr size_t kBatch = 4096;
  std::vector<uint32_t> slots;
  std::vector<Key> keys;
  for (const auto& stripe : stripes_) {
    for (uint32_t at = 0; at != kNoSlot; slots.clear(), keys.clear()) {
      const std::lock_guard lock(stripe->mutex());
      for (at = stripe->NextDirty(at); at != kNoSlot && slots.size() < kBatch;
           at = stripe->NextDirty(at + 1)) {
        slots.push_back(at);
      }
      for (const uint32_t slot : slots) keys.push_back(stripe->slot(slot).key);
      for (const uint32_t slot : slots) stripe->MarkClean(slot);
      if (!keys.empty()) report(keys);
    }
  }
}

std::unique_ptr<RowScan> HostCache::Scan() {
  return std::make_unique<SlotScan>(*this, scans_begun_++);
}

void HostCache::Clear() {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->Clear();
  }
}

TierStats HostCache::Describe() {
  TierStats stats{.name = "host", .capacity_rows = options_.rows};
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->AddTo(stats);
  }
  return stats;
}

}  // namespace embertier
