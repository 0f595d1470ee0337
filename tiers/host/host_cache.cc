#include "tiers/host/host_cache.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "base/status.h"

namespace embertier {
namespace {

// Few shards keep a batch's accesses nearly in order; many keep threads apart.
size_t ShardsFor(uint64_t rows) {
  const uint64_t for_threads = std::bit_ceil(4 * std::max(std::thread::hardware_concurrency(), 2U));
  const uint64_t most = std::bit_floor(std::clamp<uint64_t>(rows / 4096, 1, 64));
  return std::clamp<uint64_t>(std::bit_ceil((rows >> 30) + 1), std::min(for_threads, most), most);
}

class SlotScan : public RowScan {
 public:
  SlotScan(HostCache& cache, uint32_t generation) : cache_(cache), generation_(generation) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
    const size_t row_bytes = cache_.options().row_bytes;
    size_t count = 0;
    for (; shard_ < cache_.shard_count(); ++shard_, slot_ = 0) {
      Shard& shard = cache_.shard(shard_);
      const std::lock_guard lock(shard.mutex());
      for (; slot_ < shard.high_water(); ++slot_) {
        if (count == keys.size()) return count;
        SlotHeader& header = shard.slot(slot_);
        if (header.state != SlotState::kLive || header.meta().epoch > generation_) continue;
        std::memcpy(rows + count * row_bytes, header.row(), row_bytes);
        keys[count++] = header.key;
      }
    }
    return count;
  }

 private:
  HostCache& cache_;
  uint32_t generation_;
  size_t shard_ = 0;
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
  const size_t count = ShardsFor(options.rows);
  Shard::Options each{.row_bytes = options.row_bytes};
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
    cache->shards_.push_back(std::make_unique<Shard>(each, std::move(slots), memory + i * buckets));
  }
  return cache;
}

void HostCache::TakeCold(uint32_t shard, Outgoing& batch) {
  std::unique_lock lock(shards_[shard]->mutex());
  const bool moved = shards_[shard]->TakeCold(shard, batch);
  lock.unlock();
  if (moved) NoteProgress();
}

bool HostCache::TakeDirty(uint32_t shard, uint32_t& cursor, Outgoing& batch) {
  const std::lock_guard lock(shards_[shard]->mutex());
  return shards_[shard]->TakeDirty(shard, cursor, batch);
}

void HostCache::Settle(const Outgoing& batch, bool written) {
  for (size_t i = 0; i < batch.sources.size();) {
    const uint32_t number = batch.sources[i].shard;
    Shard& shard = *shards_[number];
    const std::lock_guard lock(shard.mutex());
    for (; i < batch.sources.size() && batch.sources[i].shard == number; ++i) {
      SlotHeader& header = shard.slot(batch.sources[i].slot);
      header.clear(SlotHeader::kWriting);
      if (!written) shard.MarkDirty(batch.sources[i].slot, header);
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
  for (const auto& shard : shards_) {
    const std::lock_guard lock(shard->mutex());
    shard->BeginPrefetch();
  }
}

void HostCache::ListDirty(std::vector<Key>& keys) {
  for (const auto& shard : shards_) {
    const std::lock_guard lock(shard->mutex());
    for (uint32_t at = shard->NextDirty(0); at != kNoSlot; at = shard->NextDirty(at + 1)) {
      keys.push_back(shard->slot(at).key);
    }
  }
}

std::optional<bool> HostCache::Peek(Key key, std::byte* row) {
  const uint64_t hash = IndexHash(key);
  Shard& shard = *shards_[ShardOf(hash, shards_.size())];
  const std::lock_guard lock(shard.mutex());
  const uint32_t at = shard.Find(key, hash);
  const SlotState state = at != kNoSlot ? shard.slot(at).state : SlotState::kUnknown;
  if (state == SlotState::kLive) {
    std::memcpy(row, shard.slot(at).row(), options_.row_bytes);
    return true;
  }
  if (state == SlotState::kAbsent || options_.role != Role::kCache) return false;
  return std::nullopt;
}

void HostCache::MarkAbsent(std::span<const Key> keys) {
  for (const Key key : keys) {
    const uint64_t hash = IndexHash(key);
    Shard& shard = *shards_[ShardOf(hash, shards_.size())];
    const std::lock_guard lock(shard.mutex());
    const uint32_t at = shard.Find(key, hash);
    if (at == kNoSlot) continue;
    shard.MarkClean(at);
    shard.MarkAbsent(at);
  }
}

void HostCache::DrainWritten(const std::function<void(std::span<const Key>)>& report) {
  constexpr size_t kBatch = 4096;
  std::vector<uint32_t> slots;
  std::vector<Key> keys;
  for (const auto& shard : shards_) {
    for (uint32_t at = 0; at != kNoSlot; slots.clear(), keys.clear()) {
      const std::lock_guard lock(shard->mutex());
      for (at = shard->NextDirty(at); at != kNoSlot && slots.size() < kBatch;
           at = shard->NextDirty(at + 1)) {
        slots.push_back(at);
      }
      for (const uint32_t slot : slots) keys.push_back(shard->slot(slot).key);
      for (const uint32_t slot : slots) shard->MarkClean(slot);
      if (!keys.empty()) report(keys);
    }
  }
}

std::unique_ptr<RowScan> HostCache::Scan() {
  return std::make_unique<SlotScan>(*this, generation_++);
}

void HostCache::Clear() {
  for (const auto& shard : shards_) {
    const std::lock_guard lock(shard->mutex());
    shard->Clear();
  }
}

TierStats HostCache::Describe() {
  TierStats stats{.name = "host", .capacity_rows = options_.rows};
  for (const auto& shard : shards_) {
    const std::lock_guard lock(shard->mutex());
    shard->AddTo(stats);
  }
  return stats;
}

}  // namespace embertier
