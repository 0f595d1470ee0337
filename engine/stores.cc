#include "engine/stores.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/guarded.h"
#include "base/status.h"
#include "kernels/row_layout.h"

namespace embertier {
namespace {

class RenumberedScan final : public RowScan {
 public:
  RenumberedScan(std::unique_ptr<RowScan> scan, const std::vector<TableId>& numbers)
      : scan_(std::move(scan)), numbers_(numbers) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    ASSIGN_OR_RETURN(const size_t count, scan_->Next(keys, rows, tables));
    for (size_t i = 0; tables != nullptr && i < count; ++i) tables[i] = numbers_[tables[i]];
    return count;
  }

 private:
  std::unique_ptr<RowScan> scan_;
  const std::vector<TableId>& numbers_;
};

}  // namespace

absl::Status Stores::Meter::Counted(absl::Status status) {
  if (!status.ok()) ++errors_;
  return status;
}

absl::Status Stores::Meter::Read(KeySpan keys, std::byte* rows, size_t row_bytes, uint8_t* found) {
  if (keys.empty()) return absl::OkStatus();
  const Timed timed(read_latency_);
  RETURN_IF_ERROR(Counted(store_->Read(keys, rows, found)));
  const size_t missing = std::count(found, found + keys.size(), 0);
  hits_ += keys.size() - missing;
  bytes_read_ += (keys.size() - missing) * row_bytes;
  misses_ += missing;
  return absl::OkStatus();
}

absl::Status Stores::Meter::Write(KeySpan keys, const std::byte* rows, size_t row_bytes) {
  if (keys.empty()) return absl::OkStatus();
  const Timed timed(write_latency_);
  RETURN_IF_ERROR(Counted(store_->Write(keys, rows)));
  bytes_written_ += keys.size() * row_bytes;
  return absl::OkStatus();
}

absl::Status Stores::Meter::Erase(KeySpan keys) {
  return keys.empty() ? absl::OkStatus() : Counted(store_->Erase(keys));
}

TierStats Stores::Meter::Describe(const char* name) {
  TierStats stats;
  store_->Describe(stats);
  stats.name = name;
  stats.hits = hits_;
  stats.misses = misses_;
  stats.bytes_read = bytes_read_;
  stats.bytes_written = bytes_written_;
  stats.errors = errors_;
  stats.read_latency = read_latency_.Summary();
  stats.write_latency = write_latency_.Summary();
  return stats;
}

Stores::Stores(std::unique_ptr<CopyStore> copies, std::unique_ptr<Home> home, Tables tables,
               std::chrono::nanoseconds grace, std::string title)
    : copies_(std::move(copies)),
      home_(std::move(home)),
      tables_(tables),
      outage_(*home_, grace, std::move(title)) {}

absl::Status Stores::SetTables(Tables tables, std::span<const StoredTable> stored) {
  std::vector<TableId> ids(tables.size());
  std::vector<TableId> numbers(std::ranges::max(stored, {}, &StoredTable::id).id + 1);
  for (size_t number = 0; number < tables.size(); ++number) {
    ids[number] = stored[number].id;
    numbers[ids[number]] = number;
  }
  outage_.Forget();
  if (copies_) RETURN_IF_ERROR(copies_->SetTables(stored));
  RETURN_IF_ERROR(home_->SetTables(stored));
  tables_ = tables;
  ids_.swap(ids);
  numbers_.swap(numbers);
  has_others_ = stored.size() > tables.size();
  return absl::OkStatus();
}

KeySpan Stores::ByIds(KeySpan keys, std::vector<TableId>& ids) const {
  if (ids_.empty()) return keys.keys;
  ids.resize(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) ids[i] = ids_[keys.table(i)];
  return {keys.keys, ids.data()};
}

absl::StatusOr<std::unique_ptr<RowScan>> Stores::ByNumbers(
    absl::StatusOr<std::unique_ptr<RowScan>> scan) const {
  if (!scan.ok() || ids_.empty()) return scan;
  return std::make_unique<RenumberedScan>(*std::move(scan), numbers_);
}

absl::Status Stores::Read(KeySpan keys, std::byte* rows, uint8_t* found, bool promote) {
  const size_t row_bytes = RowBytes(keys);
  keys.ForRuns([&](TableId table, std::span<const Key> run, size_t) {
    tables_[table]->store_reads.fetch_add(run.size(), std::memory_order_relaxed);
  });
  std::vector<TableId> ids;
  keys = ByIds(keys, ids);
  if (!copies_ || !metered_copies_.Read(keys, rows, row_bytes, found).ok()) {
    absl::Status status = metered_home_.Read(keys, rows, row_bytes, found);
    if (!status.ok()) outage_.NoteFailure(status, keys, row_bytes);
    return status;
  }
  KeyList rest;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == 0) rest.push_back(keys[i], keys.table(i));
  }
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(rest.size() * row_bytes);
  std::vector<uint8_t> at_home(rest.size());
  RETURN_IF_ERROR(metered_home_.Read(rest, buffer.get(), row_bytes, at_home.data()));

  rest.clear();
  for (size_t i = 0, next = 0; next < at_home.size(); ++i) {
    if (found[i] != 0 || at_home[next++] == 0) continue;
    const std::byte* const row = buffer.get() + (next - 1) * row_bytes;
    std::memcpy(rows + i * row_bytes, row, row_bytes);
    std::memmove(buffer.get() + rest.size() * row_bytes, row, row_bytes);
    found[i] = 1;
    rest.push_back(keys[i], keys.table(i));
  }
  if (promote) metered_copies_.Write(rest, buffer.get(), row_bytes).IgnoreError();
  return absl::OkStatus();
}

absl::Status Stores::Peek(KeySpan keys, std::span<const size_t> positions, std::byte* rows,
                          uint8_t* found) {
  const size_t row_bytes = RowBytes(keys);
  KeyList wanted;
  wanted.reserve(positions.size());
  for (const size_t at : positions) wanted.push_back(keys[at], keys.table(at));
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(wanted.size() * row_bytes);
  std::vector<uint8_t> at_home(wanted.size());
  std::vector<TableId> ids;
  const absl::Status status =
      metered_home_.Read(ByIds(wanted, ids), buffer.get(), row_bytes, at_home.data());
  if (std::ranges::count(at_home, kDamagedRow) == 0) RETURN_IF_ERROR(status);
  for (size_t i = 0; i < positions.size(); ++i) {
    found[positions[i]] = at_home[i];
    if (at_home[i] != 1) continue;
    std::memcpy(rows + positions[i] * row_bytes, buffer.get() + i * row_bytes, row_bytes);
  }
  return absl::OkStatus();
}

// If the home fails, the rows stay dirty in the host tier, which hides the older copies in Redis.
absl::Status Stores::Write(Outgoing& batch) {
  RETURN_IF_ERROR(Erase(batch.erased));  // First, since it may make the room for the rest.
  const size_t row_bytes = RowBytes(batch.keys);
  batch.keys.span().ForRuns([&](TableId table, std::span<const Key> run, size_t first) {
    const uint32_t epoch = tables_[table]->changes.epoch();
    for (size_t i = first; i < first + run.size(); ++i) {
      RowLayout::Meta(batch.rows + i * row_bytes).epoch = epoch;
    }
  });
  std::vector<TableId> ids;
  const KeySpan keys = ByIds(batch.keys, ids);
  RETURN_IF_ERROR(metered_home_.Write(keys, batch.rows, row_bytes));
  NoteWritten(tables_, batch.keys);
  if (copies_) metered_copies_.Write(keys, batch.rows, row_bytes).IgnoreError();
  return absl::OkStatus();
}

absl::Status Stores::Erase(KeySpan keys) {
  std::vector<TableId> ids;
  const KeySpan stored = ByIds(keys, ids);
  RETURN_IF_ERROR(metered_home_.Erase(stored));
  NoteErased(tables_, keys);
  if (copies_) Attempt([&] { metered_copies_.Erase(stored).IgnoreError(); });
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<RowScan>> Stores::Scan(std::span<const TableId> tables) {
  std::vector<TableId> ids;
  ids.reserve(tables.size());
  for (const TableId number : tables) ids.push_back(ids_.empty() ? 0 : ids_[number]);
  std::ranges::sort(ids);
  return ByNumbers(home_->Scan(std::move(ids)));
}

absl::StatusOr<std::unique_ptr<RowScan>> Stores::ScanOnly(KeyList keys) {
  for (TableId& table : keys.tables) table = ids_.empty() ? 0 : ids_[table];
  return ByNumbers(home_->ScanOnly(std::move(keys)));
}

absl::Status Stores::Clear(Tables tables) {
  ForgetCopies();
  if (tables.size() == tables_.size() && !has_others_) return home_->Clear();
  std::vector<TableId> ids;
  for (const TableState* table : tables) ids.push_back(ids_[table->number]);
  std::ranges::sort(ids);
  return home_->ClearTables(ids);
}

void Stores::ForgetCopies() {
  if (copies_) copies_->Clear().IgnoreError();
}

void Stores::Describe(std::vector<TierStats>& tiers) {
  if (copies_) tiers.push_back(metered_copies_.Describe("redis"));
  tiers.push_back(metered_home_.Describe(home_->versioned() ? "ssd" : "redis"));
}

}  // namespace embertier
