// The log engine. log_format.h says what is on the disk; this is who may touch it when.
//
// Reads hold no lock during I/O and pin nothing. A record that was replaced, and whose segment was
// reused, while it was being read fails its check; the reader then asks the index again, and calls
// it damage only if the answer is the same.
//
// Compaction copies records beside the writer, and moves a key in the index only if the record that
// it copied is still live. So an old row never replaces its successor.
#ifndef EMBERTIER_TIERS_SSD_LOG_ENGINE_H_
#define EMBERTIER_TIERS_SSD_LOG_ENGINE_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "base/workers.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/key_index.h"
#include "tiers/ssd/log_format.h"
#include "tiers/ssd/record_reader.h"
#include "tiers/ssd/reserve.h"
#include "tiers/ssd/segment_table.h"
#include "tiers/ssd/table_sizes.h"

namespace embertier::ssd {

absl::Status RowsDoNotFit(const Directory& directory, size_t row_bytes);

class LogEngine final : public Engine {
 public:
  LogEngine(std::unique_ptr<Directory> directory, const EngineOptions& options,
            const Geometry& geometry, File data);

  // Loads the newest commit.
  absl::Status Recover();

  absl::Status SetTables(std::span<const StoredTable> tables) override;
  absl::Status Read(KeySpan keys, std::byte* rows, uint8_t* found) override;
  absl::Status Write(KeySpan keys, const std::byte* rows) override;
  absl::Status Erase(KeySpan keys) override;
  absl::Status Clear() override;
  void Describe(TierStats& stats) override;
  absl::Status ClearTables(std::span<const TableId> tables) override;
  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::vector<TableId> tables) override;
  absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(KeyList keys) override;
  absl::StatusOr<HomeState> State() override;
  absl::Status Sync() override;
  absl::StatusOr<uint64_t> Commit(const HomeState& state, std::string_view tag) override;
  std::vector<CommitInfo> Commits() override { return directory_->Commits(); }
  absl::Status Rollback(uint64_t commit_id) override;
  absl::Status Close() override { return absl::OkStatus(); }
  absl::Status Settle() override;

 private:
  class Sweep;
  class KeyScan;
  class Pins;
  struct Place;
  using Need = SegmentTable::Need;

  // A segment that is being filled.
  struct Head {
    const Geometry& geometry;
    Pages& image;  // Where a write is put together. The heads under one mutex share it.
    std::optional<uint32_t> segment;
    uint64_t serial = 0;
    KeyList keys;                 // Of the records written.
    std::vector<std::byte> tail;  // What they have in their last block.
  };

  // For rows of one size. Those that outlive a compaction have a head of their own, since they are
  // likely to outlive the next.
  struct Shelf {
    Shelf(LogEngine& log, const Geometry& own)
        : geometry(own),
          writing{geometry, log.write_image_},
          compacting{geometry, log.compaction_image_} {}

    const Geometry geometry;
    Head writing;
    Head compacting;
  };

  // A commit whose segments are pinned: one that the manifest lists or may list, or that a reader
  // holds.
  struct Kept {
    Chain chain;
    std::vector<uint32_t> segments;
  };

  // An error that stays until a rollback succeeds.
  struct Fault {
    absl::StatusCode code = absl::StatusCode::kOk;
    std::string message;
    bool stops_reads = false;
  };

  // Keeps the writer and compaction out.
  struct Exclusive {
    explicit Exclusive(LogEngine& log)
        : writing(log.write_mutex_), compacting(log.LockCompaction()) {}

    std::lock_guard<std::mutex> writing;
    std::unique_lock<std::mutex> compacting;
  };

  // These need `mutex_`.
  absl::Status CheckReadable() const;
  absl::Status CheckWritable() const;
  uint64_t StampOf(const Geometry& geometry, Location location, Key key) const;

  // Of a table that has rows, or that a writer has named.
  const Geometry& GeometryOf(TableId table) const { return shelf_of_[table]->geometry; }
  static RecordReader::Range RangeOf(const Geometry& geometry, Location location) {
    return {geometry.Offset(geometry.SegmentOf(location), geometry.RecordOf(location)),
            static_cast<uint32_t>(geometry.record_bytes)};
  }

  // These need the head's mutex.
  absl::Status MakeRoom(Head& head);
  static std::byte* StartImage(Head& head);
  absl::Status WriteImage(Head& head, size_t bytes);
  absl::Status Seal(Head& head);
  void Abandon(Head& head);
  absl::Status AppendRows(Head& head, KeySpan keys, const std::byte* rows);
  absl::Status Append(Head& head, KeySpan keys, std::span<const Location> from = {});

  // Locks `compaction_mutex_` ahead of the background.
  std::unique_lock<std::mutex> LockCompaction();
  bool Needs(Need need) const;
  // These two need `compaction_mutex_`.
  absl::Status CompactOne();
  absl::Status MoveRows(uint32_t victim, const SegmentState& state);
  absl::Status CompactWhile(Need need);
  void CompactInBackground();
  void ReleaseExcess(size_t at_least = 0);
  void TidyAfterChange();
  void TidyAfterErasing();

  void Stick(const absl::Status& cause, bool stops_reads);

  // These need an Exclusive.
  Shelf& MakeShelf(const Geometry& geometry);
  absl::Status PrepareToScan();
  void DropRows();
  absl::Status Install(LoadedCommit commit);
  absl::Status CheckOwned() const;
  uint64_t ReserveBytes() const;
  absl::Status CompactIntoReserve();
  bool IsWhole(const Chain& chain) const;
  absl::Status TryCommit(const HomeState& state, std::string_view tag);
  absl::Status WriteCommitFile(uint64_t id, std::string_view notes, Kept& kept);
  void ForgetUnlisted();

  const std::unique_ptr<Directory> directory_;
  const Geometry geometry_;  // The file's; each shelf has its own.
  const File data_;
  std::atomic<uint64_t> data_bytes_{0};  // The size that we gave it.
  RecordReader reader_;

  // These change only under an Exclusive, with no read in flight.
  TableSizes sizes_;
  std::map<uint64_t, Shelf> shelves_;  // By the bytes of a row.
  std::vector<Shelf*> shelf_of_;       // By table.

  // The mutexes are locked in this order.
  std::mutex write_mutex_;
  Pages write_image_;

  std::mutex compaction_mutex_;
  std::atomic<int> awaiting_compaction_lock_{0};
  Pages compaction_image_;
  SegmentReader victim_reader_;
  bool warned_of_compaction_ = false;

  // Guarded by the two above together.
  std::map<uint64_t, Kept> kept_;
  std::string notes_;
  Reserve reserve_{directory_->path()};

  std::mutex sync_mutex_;  // The kernel tells only one caller that a sync failed.

  mutable std::shared_mutex mutex_;  // Held across I/O only to load a commit.
  KeyIndex index_;
  SegmentTable segments_;
  Fault fault_;
  uint64_t compactions_ = 0;
  uint64_t compaction_bytes_ = 0;

  Job compactor_{[this] { CompactInBackground(); }};  // Last, so that it stops first.
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_LOG_ENGINE_H_
