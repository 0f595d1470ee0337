#include "tests/tiers/ssd/mixed_tables.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

#include "base/status.h"
#include "tests/support/stored_rows.h"

namespace embertier::test {
namespace {

constexpr Key kTables = kMixedTables.size();

// The part of a call that has one size of row.
struct Share {
  KeyList keys;
  std::vector<size_t> positions;
};

std::map<size_t, Share> Split(KeySpan keys) {
  std::map<size_t, Share> shares;
  for (size_t i = 0; i < keys.size(); ++i) {
    const StoredTable& table = kMixedTables.at(keys[i] % kTables);
    shares[table.row_bytes].keys.push_back(keys[i] / kTables, table.id);
    shares[table.row_bytes].positions.push_back(i);
  }
  return shares;
}

absl::Status Shorten(const std::byte* whole, size_t row_bytes, std::byte* row) {
  std::memcpy(row, whole, kStoreRowBytes);
  if (std::memcmp(whole, whole + kStoreRowBytes, row_bytes - kStoreRowBytes) == 0) {
    return absl::OkStatus();
  }
  return absl::InternalError("a row has a wrong end");
}

// One scan after another, each by the size of its rows.
class MixedScan final : public RowScan {
 public:
  using Opener = std::function<absl::StatusOr<std::unique_ptr<RowScan>>()>;

  void Add(size_t row_bytes, std::unique_ptr<RowScan> scan) {
    parts_.push_back({row_bytes, std::move(scan)});
  }
  void AddLater(size_t row_bytes, Opener open) {
    parts_.push_back({row_bytes, nullptr, std::move(open)});
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* plain) override {
    if (plain != nullptr) std::fill_n(plain, keys.size(), 0);
    for (; !parts_.empty(); parts_.pop_back()) {
      auto& [row_bytes, scan, open] = parts_.back();
      if (!scan) {
        ASSIGN_OR_RETURN(scan, open());
      }
      std::vector<std::byte> whole(keys.size() * row_bytes);
      std::vector<TableId> tables(keys.size());
      ASSIGN_OR_RETURN(const size_t count, scan->Next(keys, whole.data(), tables.data()));
      for (size_t i = 0; i < count; ++i) {
        keys[i] = MixedKey(keys[i], tables[i]);
        RETURN_IF_ERROR(Shorten(&whole[i * row_bytes], row_bytes, rows + i * kStoreRowBytes));
      }
      if (count != 0) return count;
    }
    return 0;
  }

 private:
  struct Part {
    size_t row_bytes;
    std::unique_ptr<RowScan> scan;
    Opener open;
  };

  std::vector<Part> parts_;
};

class MixedHome final : public ssd::Engine {
 public:
  explicit MixedHome(std::unique_ptr<ssd::Engine> home) : Engine({}), home_(std::move(home)) {}

  absl::Status Read(KeySpan keys, std::byte* rows, uint8_t* found) override {
    absl::Status damage;
    for (const auto& [row_bytes, share] : Split(keys)) {
      std::vector<std::byte> whole(share.keys.size() * row_bytes);
      std::vector<uint8_t> has(share.keys.size());
      absl::Status status = home_->Read(share.keys, whole.data(), has.data());
      if (!status.ok() && !absl::IsDataLoss(status)) return status;
      damage.Update(status);
      for (size_t i = 0; i < has.size(); ++i) {
        const size_t at = share.positions[i];
        found[at] = has[i];
        if (has[i] != 1) continue;
        RETURN_IF_ERROR(Shorten(&whole[i * row_bytes], row_bytes, rows + at * kStoreRowBytes));
      }
    }
    return damage;
  }

  absl::Status Write(KeySpan keys, const std::byte* rows) override {
    for (const auto& [row_bytes, share] : Split(keys)) {
      std::vector<std::byte> whole(share.keys.size() * row_bytes);
      for (size_t i = 0; i < whole.size(); ++i) {
        whole[i] =
            rows[share.positions[i / row_bytes] * kStoreRowBytes + i % row_bytes % kStoreRowBytes];
      }
      RETURN_IF_ERROR(home_->Write(share.keys, whole.data()));
    }
    return absl::OkStatus();
  }

  absl::Status Erase(KeySpan keys) override {
    for (const auto& [row_bytes, share] : Split(keys)) RETURN_IF_ERROR(home_->Erase(share.keys));
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::vector<TableId>) override {
    std::map<size_t, std::vector<TableId>> classes;
    for (const StoredTable& table : kMixedTables) classes[table.row_bytes].push_back(table.id);
    auto all = std::make_unique<MixedScan>();
    for (const auto& [row_bytes, tables] : classes) {
      ASSIGN_OR_RETURN(auto scan, home_->Scan(tables));
      all->Add(row_bytes, std::move(scan));
    }
    return all;
  }

  absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(KeyList keys) override {
    auto all = std::make_unique<MixedScan>();
    for (const auto& [row_bytes, share] : Split(keys)) {
      ASSIGN_OR_RETURN(auto scan, home_->ScanOnly(share.keys));
      all->Add(row_bytes, std::move(scan));
    }
    return all;
  }

  absl::Status Rollback(uint64_t commit_id) override {
    RETURN_IF_ERROR(home_->Rollback(commit_id));
    return home_->SetTables(kMixedTables);
  }

  absl::Status SetTables(std::span<const StoredTable> tables) override {
    return home_->SetTables(tables);
  }
  absl::Status ClearTables(std::span<const TableId> tables) override {
    return home_->ClearTables(tables);
  }
  absl::Status Clear() override { return home_->Clear(); }
  void Describe(TierStats& stats) override { home_->Describe(stats); }
  absl::StatusOr<HomeState> State() override { return home_->State(); }
  absl::Status Sync() override { return home_->Sync(); }
  absl::StatusOr<uint64_t> Commit(const HomeState& state, std::string_view tag) override {
    return home_->Commit(state, tag);
  }
  std::vector<CommitInfo> Commits() override { return home_->Commits(); }
  absl::Status Close() override { return home_->Close(); }
  absl::Status Settle() override { return home_->Settle(); }

 private:
  const std::unique_ptr<ssd::Engine> home_;
};

}  // namespace

TableId MixedTableOf(Key key) { return kMixedTables.at(key % kTables).id; }

Key MixedKey(Key own, TableId table) {
  const auto* found = std::ranges::find(kMixedTables, table, &StoredTable::id);
  return static_cast<Key>(static_cast<uint64_t>(own) * kTables + (found - kMixedTables.data()));
}

absl::StatusOr<std::unique_ptr<ssd::Engine>> MixTables(std::unique_ptr<ssd::Engine> collection) {
  RETURN_IF_ERROR(collection->SetTables(kMixedTables));
  return std::make_unique<MixedHome>(std::move(collection));
}

std::unique_ptr<RowScan> ScanMixed(StoredCommit& commit, std::span<const uint64_t> rows) {
  std::map<size_t, std::vector<CountedTable>> classes;
  for (size_t i = 0; i < kMixedTables.size(); ++i) {
    classes[kMixedTables[i].row_bytes].push_back({kMixedTables[i].id, rows[i]});
  }
  auto all = std::make_unique<MixedScan>();
  for (const auto& entry : classes) {
    all->AddLater(entry.first, [&commit, entry] { return commit.Scan(entry.first, entry.second); });
  }
  return all;
}

}  // namespace embertier::test
