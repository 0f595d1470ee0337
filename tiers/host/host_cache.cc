#include "tiers/host/host_cache.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "base/guarded.h"
#include "base/parallel.h"
#include "base/status.h"

namespace embertier {
namespace {

// Few stripes keep a batch's accesses nearly in order; many keep threads apart.
size_t StripesFor(const HostCache::Options& options) {
  const uint64_t rows = options.rows;
  const uint64_t for_threads =
      std::bit_ceil(4 * std::max<uint64_t>({std::thread::hardware_concurrency(), 2,
                                            static_cast<uint64_t>(options.threads)}));
  const uint64_t most =
      std::bit_floor(std::clamp<uint64_t>(rows / 4096, 1, HostCache::kMostStripes));
  return std::clamp<uint64_t>(std::bit_ceil((rows >> 30) + 1), std::min(for_threads, most), most);
}

class SlotScan : public RowScan {
 public:
  SlotScan(HostCache& cache, uint32_t number, std::vector<TableId> tables)
      : cache_(cache), cursor_(cache), number_(number), tables_(std::move(tables)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    const size_t row_bytes = cache_.options().row_bytes;
    size_t count = 0;
    for (; stripe_ < cache_.stripe_count(); ++stripe_, slot_ = 0) {
      Stripe& stripe = cache_.stripe(stripe_);
      const std::lock_guard lock(stripe.mutex());
      for (; slot_ < stripe.high_water(); ++slot_) {
        if (count == keys.size()) return count;
        SlotHeader& header = stripe.slot(slot_);
        if (header.state != SlotState::kLive || header.scans_before() > number_) continue;
        if (!std::ranges::binary_search(tables_, TableId{header.table})) continue;
        if (tables != nullptr) tables[count] = header.table;
        std::memcpy(rows + count * row_bytes, header.row(), row_bytes);
        keys[count++] = header.key;
      }
    }
    return count;
  }

 private:
  HostCache& cache_;
  HostCache::Cursor cursor_;
  uint32_t number_;
  std::vector<TableId> tables_;
  size_t stripe_ = 0;
  uint32_t slot_ = 0;
};

}  // namespace

double HostCache::BytesPerRow(const Options& options) {
  constexpr double kIndex = double{sizeof(SlotIndex::Bucket)} / SlotIndex::kMeanWays;
  constexpr double kDirtyBit = 0.25;
  const double bytes = static_cast<double>(sizeof(SlotHeader) + options.row_bytes) + kDirtyBit +
                       (options.role == Role::kHome ? 0 : Policy::kBytesPerSlot);
  if (!options.elastic) return bytes + kIndex;
  return std::ceil(bytes +
                   kIndex * SlotIndex::Growth::For(/*elastic=*/true, options.row_bytes).most);
}

uint64_t HostCache::MostBytes(std::span<const Options> all) {
  const double budget = static_cast<double>(all[0].rows) * BytesPerRow(all[0]);
  if (!all[0].elastic) return static_cast<uint64_t>(std::ceil(budget));
  // Part-filled huge pages, and a home's erased rows until it is compacted.
  double bytes = budget * (1 + 1.0 / 16 + 1.0 / 32);
  for (const Options& options : all) {
    // A policy keeps the memory of its largest size.
    if (options.role == Role::kCache)
      bytes += static_cast<double>(options.rows) * Policy::kBytesPerSlot;
    bytes += static_cast<double>(StripesFor(options) * (16 << 10));
  }
  return static_cast<uint64_t>(bytes);
}

absl::StatusOr<std::unique_ptr<HostCache>> HostCache::Create(const Options& options) {
  const size_t count = StripesFor(options);
  Stripe::Options each{.row_bytes = options.row_bytes,
                       .elastic = options.elastic,
                       .size_classes = options.size_classes};
  uint64_t most = DivideRoundingUp<uint64_t>(options.rows, count);
  if (options.role != Role::kHome) {
    each.policy = options.policy;
  } else if (count > 1) {
    // The table's row count is the limit. Keys spread unevenly, and untouched slots cost nothing.
    most += static_cast<uint64_t>(8 * std::sqrt(static_cast<double>(most)));
  }
  if (most >= kNoSlot) return absl::InvalidArgumentError("[host] holds too many rows");
  std::unique_ptr<HostCache> cache(new HostCache(options));
  // Enough for a few large batches of misses. Until it is reused, a cold row still serves hits.
  if (options.role == Role::kCache) each.reserve = 32768 / count;
  if (options.spare != nullptr) {
    each.first_limit = DivideRoundingUp<uint64_t>(options.least_rows, count);
    each.spare = options.spare;
    each.slot_cost = cache->slot_cost_;
    each.shadow_slots = DivideRoundingUp(most, kShadowsInBudget);
  }
  const size_t buckets = SlotIndex::BucketsFor(most);
  ASSIGN_OR_RETURN(cache->buckets_, Pages::Map(count * buckets * sizeof(SlotIndex::Bucket)));
  auto* const memory = reinterpret_cast<SlotIndex::Bucket*>(cache->buckets_.data());
  for (size_t i = 0; i < count; ++i) {
    each.capacity = options.role == Role::kHome ? most : (options.rows + i) / count;
    each.first_limit = std::min(each.first_limit, each.capacity);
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

void HostCache::BeginPrefetch(uint8_t under_way) {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->BeginPrefetch(under_way);
  }
}

uint64_t HostCache::room() const {
  if (options_.spare == nullptr) return options_.rows;
  uint64_t rows = options_.spare->load(std::memory_order_relaxed) / slot_cost_;
  for (const auto& stripe : stripes_) rows += stripe->limit();
  return rows;
}

Balance::Share HostCache::Share() {
  Balance::Share share{.least_bytes =
                           RoundUp<uint64_t>(options_.least_rows, stripes_.size()) * slot_cost_};
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    share.bytes += stripe->limit() * slot_cost_;
    share.saved += stripe->shadow().TakeSaved();
  }
  return share;
}

void HostCache::Grow(uint64_t bytes) {
  const uint64_t slots = bytes / slot_cost_ / stripes_.size();
  *options_.spare += bytes - slots * slot_cost_ * stripes_.size();
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->Grow(slots);
  }
  NoteProgress();
}

uint64_t HostCache::Shrink(uint64_t bytes, absl::FunctionRef<bool(uint32_t)> write_down,
                           absl::FunctionRef<WriteBack::Paused()> pause) {
  const uint64_t each = DivideRoundingUp(bytes, slot_cost_ * stripes_.size());
  const uint64_t least = DivideRoundingUp<uint64_t>(options_.least_rows, stripes_.size());
  uint64_t freed = 0;
  for (uint32_t number = 0; number < stripes_.size() && cursors_ == 0; ++number) {
    Stripe& stripe = *stripes_[number];
    const uint64_t wanted =
        std::min(each, stripe.limit() - std::min<uint64_t>(stripe.limit(), least));
    uint32_t slots = 0;
    do {
      const std::lock_guard lock(stripe.mutex());
      slots += stripe.Shrink(wanted - slots);
    } while (slots < wanted && write_down(number));
    bool compacted = false;
    Attempt([&] {
      const WriteBack::Paused paused = pause();
      compacted = Compact(stripe);
    });
    if (compacted) {
      freed += slots * slot_cost_;
    } else {
      const std::lock_guard lock(stripe.mutex());
      stripe.Grow(slots);
    }
  }
  return freed;
}

// A Cursor that comes later waits for the lock.
bool HostCache::Compact(Stripe& stripe) {
  const std::lock_guard lock(stripe.mutex());
  if (cursors_ != 0) return false;
  stripe.Compact();
  return true;
}

bool HostCache::Compact() {
  return std::ranges::all_of(stripes_, [this](const auto& stripe) { return Compact(*stripe); });
}

void HostCache::ListDirty(KeyList& keys) {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    for (uint32_t at = stripe->NextDirty(0); at != kNoSlot; at = stripe->NextDirty(at + 1)) {
      keys.push_back(stripe->slot(at).key, stripe->slot(at).table);
    }
  }
}

std::optional<bool> HostCache::Peek(Key key, TableId table, std::byte* row) {
  const uint64_t hash = IndexHash(key, table);
  Stripe& stripe = *stripes_[StripeOf(hash, stripes_.size())];
  const std::lock_guard lock(stripe.mutex());
  const uint32_t at = stripe.Find(key, table, hash);
  const SlotState state = at != kNoSlot ? stripe.slot(at).state : SlotState::kUnknown;
  if (state == SlotState::kLive) {
    std::memcpy(row, stripe.slot(at).row(), options_.row_bytes);
    return true;
  }
  if (state == SlotState::kAbsent || options_.role != Role::kCache) return false;
  return std::nullopt;
}

void HostCache::MarkAbsent(KeySpan keys) {
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint64_t hash = IndexHash(keys[i], keys.table(i));
    Stripe& stripe = *stripes_[StripeOf(hash, stripes_.size())];
    const std::lock_guard lock(stripe.mutex());
    const uint32_t at = stripe.Find(keys[i], keys.table(i), hash);
    if (at == kNoSlot) continue;
    stripe.MarkClean(at);
    stripe.MarkAbsent(at);
  }
}

absl::Status HostCache::DrainWritten(const std::function<void(KeySpan)>& report) {
  return Parallel(options_.threads, stripes_.size(), [&](size_t number) {
    constexpr size_t kBatch = 256;  // Lookups may be waiting for the stripe.
    Stripe& stripe = *stripes_[number];
    std::vector<uint32_t> slots;
    KeyList keys;
    for (uint32_t at = 0; at != kNoSlot; slots.clear(), keys.clear()) {
      const std::lock_guard lock(stripe.mutex());
      for (at = stripe.NextDirty(at); at != kNoSlot && slots.size() < kBatch;
           at = stripe.NextDirty(at + 1)) {
        slots.push_back(at);
      }
      for (const uint32_t slot : slots)
        keys.push_back(stripe.slot(slot).key, stripe.slot(slot).table);
      for (const uint32_t slot : slots) stripe.MarkClean(slot);
      if (!keys.empty()) report(keys);
    }
    return absl::OkStatus();
  });
}

std::unique_ptr<RowScan> HostCache::Scan(std::vector<TableId> sorted_tables) {
  return std::make_unique<SlotScan>(*this, scans_begun_++, std::move(sorted_tables));
}

void HostCache::Clear() {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->Clear();
  }
}

void HostCache::Drop(std::span<const TableId> sorted_tables) {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->Drop(sorted_tables);
  }
}

void HostCache::AddTo(TierStats& stats) {
  for (const auto& stripe : stripes_) {
    const std::lock_guard lock(stripe->mutex());
    stripe->AddTo(stats);
  }
}

}  // namespace embertier
