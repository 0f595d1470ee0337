#include "engine/stores.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/guarded.h"
#include "base/status.h"
#include "kernels/row_layout.h"

namespace embertier {

absl::Status Stores::Meter::Counted(absl::Status status) {
  if (!status.ok()) ++errors_;
  return status;
}

absl::Status Stores::Meter::Read(std::span<const Key> keys, std::byte* rows, uint8_t* found) {
  if (keys.empty()) return absl::OkStatus();
  const Timed timed(read_latency_);
  RETURN_IF_ERROR(Counted(store_->Read(keys, rows, found)));
  const size_t missing = std::count(found, found + keys.size(), 0);
  hits_ += keys.size() - missing;
  misses_ += missing;
  return absl::OkStatus();
}

absl::Status Stores::Meter::Write(std::span<const Key> keys, const std::byte* rows) {
  if (keys.empty()) return absl::OkStatus();
  const Timed timed(write_latency_);
  RETURN_IF_ERROR(Counted(store_->Write(keys, rows)));
  written_ += keys.size();
  return absl::OkStatus();
}

absl::Status Stores::Meter::Erase(std::span<const Key> keys) {
  return keys.empty() ? absl::OkStatus() : Counted(store_->Erase(keys));
}

TierStats Stores::Meter::Describe(const char* name) {
  TierStats stats;
  store_->Describe(stats);
  stats.name = name;
  stats.hits = hits_;
  stats.misses = misses_;
  stats.bytes_read = stats.hits * row_bytes_;
  stats.bytes_written = written_ * row_bytes_;
  stats.errors = errors_;
  stats.read_latency = read_latency_.Summary();
  stats.write_latency = write_latency_.Summary();
  return stats;
}

Stores::Stores(std::unique_ptr<CopyStore> copies, std::unique_ptr<Home> home, size_t row_bytes,
               ChangeLog& changes)
    : copies_(std::move(copies)),
      home_(std::move(home)),
      row_bytes_(row_bytes),
      changes_(changes),
      metered_copies_(copies_.get(), row_bytes),
      metered_home_(home_.get(), row_bytes) {}

absl::Status Stores::Read(std::span<const Key> keys, std::byte* rows, uint8_t* found,
                          bool promote) {
  if (!copies_ || !metered_copies_.Read(keys, rows, found).ok()) {
    return metered_home_.Read(keys, rows, found);
  }
  std::vector<Key> rest;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == 0) rest.push_back(keys[i]);
  }
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(rest.size() * row_bytes_);
  std::vector<uint8_t> at_home(rest.size());
  RETURN_IF_ERROR(metered_home_.Read(rest, buffer.get(), at_home.data()));

  size_t kept = 0;
  for (size_t i = 0, next = 0; next < rest.size(); ++i) {
    if (found[i] != 0 || at_home[next++] == 0) continue;
    const std::byte* const row = buffer.get() + (next - 1) * row_bytes_;
    std::memcpy(rows + i * row_bytes_, row, row_bytes_);
    std::memmove(buffer.get() + kept * row_bytes_, row, row_bytes_);
    found[i] = 1;
    rest[kept++] = keys[i];
  }
  if (promote) metered_copies_.Write(std::span(rest).first(kept), buffer.get()).IgnoreError();
  return absl::OkStatus();
}

absl::Status Stores::Peek(std::span<const Key> keys, std::span<const size_t> positions,
                          std::byte* rows, uint8_t* found) {
  std::vector<Key> wanted;
  wanted.reserve(positions.size());
  for (const size_t at : positions) wanted.push_back(keys[at]);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(wanted.size() * row_bytes_);
  std::vector<uint8_t> at_home(wanted.size());
  const absl::Status status = metered_home_.Read(wanted, buffer.get(), at_home.data());
  if (std::ranges::count(at_home, kDamagedRow) == 0) RETURN_IF_ERROR(status);
  for (size_t i = 0; i < positions.size(); ++i) {
    found[positions[i]] = at_home[i];
    if (at_home[i] != 1) continue;
    std::memcpy(rows + positions[i] * row_bytes_, buffer.get() + i * row_bytes_, row_bytes_);
  }
  return absl::OkStatus();
}

// If the home fails, the rows stay dirty in the host tier, which hides the older copies in Redis.
absl::Status Stores::Write(Outgoing& batch) {
  RETURN_IF_ERROR(Erase(batch.erased));  // First, since it may make the room for the rest.
  const uint32_t epoch = changes_.epoch();
  for (size_t i = 0; i < batch.keys.size(); ++i) {
    RowLayout::Meta(batch.rows + i * row_bytes_).epoch = epoch;
  }
  RETURN_IF_ERROR(metered_home_.Write(batch.keys, batch.rows));
  changes_.NoteWritten(batch.keys);
  if (copies_) metered_copies_.Write(batch.keys, batch.rows).IgnoreError();
  return absl::OkStatus();
}

absl::Status Stores::Erase(std::span<const Key> keys) {
  RETURN_IF_ERROR(metered_home_.Erase(keys));
  changes_.NoteErased(keys);
  if (copies_) Attempt([&] { metered_copies_.Erase(keys).IgnoreError(); });
  return absl::OkStatus();
}

void Stores::ForgetCopies() {
  if (copies_) copies_->Clear().IgnoreError();
}

void Stores::Describe(std::vector<TierStats>& tiers) {
  if (copies_) tiers.push_back(metered_copies_.Describe("redis"));
  tiers.push_back(metered_home_.Describe(home_->versioned() ? "ssd" : "redis"));
}

}  // namespace embertier
