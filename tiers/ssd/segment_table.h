// The log's account of its data file: which records are live, and which segments can be reused.
#ifndef EMBERTIER_TIERS_SSD_SEGMENT_TABLE_H_
#define EMBERTIER_TIERS_SSD_SEGMENT_TABLE_H_

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "tiers/ssd/log_format.h"

namespace embertier::ssd {

// A segment is free when it has no live record and no pin. Commits, scans, a compaction and the
// appender that fills it each pin it. A free segment is spare, still with its disk blocks and
// cached pages, which makes it the cheapest to write; or a hole. The caller locks.
//
// Once a segment is known, nothing that changes it allocates, so no change stops half-way.
class SegmentTable {
 public:
  explicit SegmentTable(const Geometry& geometry);

  const SegmentState& state(uint32_t segment) const { return segments_[segment].state; }
  std::vector<uint32_t> InUse() const;  // Those with a live record.
  uint64_t LiveRecords(uint64_t row_bytes) const;
  uint64_t backed_bytes() const;
  uint64_t MeanEntryBytes() const;  // What one in use takes in a commit's file.

  // Takes note of a file of that many segments; the new ones are spare.
  void Extend(uint32_t count);
  // Kills every record, then revives those of `states`.
  void Reset(std::map<uint32_t, SegmentState>&& states);

  // An empty segment with a new serial, pinned until Seal. Nothing if the file can grow no more.
  std::optional<uint32_t> Allocate(const Geometry& geometry);
  void Appended(uint32_t segment, uint32_t records) { segments_[segment].state.records = records; }
  void Seal(uint32_t segment);
  void Revive(const Geometry& geometry, Location location);
  void Kill(const Geometry& geometry, Location location);
  void Pin(std::span<const uint32_t> segments);
  void Unpin(std::span<const uint32_t> segments);

  // What a commit stores: the segments that changed since MarkCommitted, or all that are in use.
  CommitEntries Entries(bool all) const;
  void MarkCommitted();

  // Compaction is due a little before it is urgent; writers wait while it is urgent.
  enum class Need { kDue, kUrgent };
  bool Needs(Need need) const { return in_use_ > Limit(need) + set_aside_; }
  // A sealed segment with about the smallest share of live records, unless all are full.
  std::optional<uint32_t> PickVictim();
  // Compaction passes over a segment that it could not read, until the next commit.
  void SetAside(uint32_t segment);

  // The spare segments beyond the file's bound, highest first. Each comes back through AddHole.
  bool HasExcess() const { return !spare_.empty() && Excess() != 0; }
  std::vector<uint32_t> TakeExcess(size_t at_least = 0);
  void AddHole(uint32_t segment) { holes_.insert(std::move(segments_[segment].entry)); }
  // Forgets the holes at the file's end, and counts the segments left if there were any.
  std::optional<uint32_t> TrimEnd();

 private:
  // For each Need, the part of the file that live records may take, in hundredths of a byte.
  using Allowance = std::array<uint64_t, 2>;

  // The segments with rows of one size.
  struct Size {
    Allowance for_a_record = {};
    uint64_t entry_bytes = 0;
    uint64_t live = 0;
    uint64_t in_use = 0;
  };

  struct Segment {
    SegmentState state;
    Size* size = nullptr;  // Set while it may have live records.
    uint32_t live = 0;
    uint32_t pins = 0;
    bool filling = false;
    bool changed = false;
    bool set_aside = false;
    std::set<uint32_t>::node_type entry;  // For `spare_` or `holes_`, while it is in neither.
  };

  Size& SizeOf(const Geometry& geometry);
  uint64_t Limit(Need need) const;
  size_t Excess() const;
  void AddLive(Segment& segment, uint32_t records);
  void Emptied(uint32_t segment);
  void Claim(uint32_t segment);

  const Geometry& geometry_;
  std::map<uint64_t, Size> sizes_;  // By the bytes of a row.
  std::vector<Segment> segments_;
  std::set<uint32_t> spare_;
  std::set<uint32_t> holes_;
  std::vector<std::pair<uint32_t, uint64_t>> victims_;  // With their serials; the best is last.
  uint64_t next_serial_;
  Allowance allowance_ = {};
  uint64_t in_use_ = 0;
  uint64_t sizes_in_use_ = 0;
  uint64_t pinned_ = 0;
  uint64_t set_aside_ = 0;
};

inline void SegmentTable::AddLive(Segment& segment, uint32_t records) {
  Size& size = *segment.size;
  if (segment.live == 0) {
    ++in_use_;
    if (size.in_use++ == 0) ++sizes_in_use_;
  }
  segment.live += records;
  size.live += records;
  for (size_t i = 0; i < allowance_.size(); ++i) allowance_[i] += records * size.for_a_record[i];
}

inline void SegmentTable::Revive(const Geometry& geometry, Location location) {
  Segment& segment = segments_[geometry.SegmentOf(location)];
  segment.state.Revive(geometry.RecordOf(location));
  segment.changed = true;
  AddLive(segment, 1);
}

inline void SegmentTable::Kill(const Geometry& geometry, Location location) {
  Segment& segment = segments_[geometry.SegmentOf(location)];
  Size& size = *segment.size;
  segment.state.Kill(geometry.RecordOf(location));
  segment.changed = true;
  --size.live;
  for (size_t i = 0; i < allowance_.size(); ++i) allowance_[i] -= size.for_a_record[i];
  if (--segment.live != 0) return;
  --in_use_;
  if (--size.in_use == 0) --sizes_in_use_;
  Emptied(geometry.SegmentOf(location));
}

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_SEGMENT_TABLE_H_
