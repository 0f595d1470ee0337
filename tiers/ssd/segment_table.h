// The log's account of its data file: which records are live, and which segments can be reused.
#ifndef EMBERTIER_TIERS_SSD_SEGMENT_TABLE_H_
#define EMBERTIER_TIERS_SSD_SEGMENT_TABLE_H_

#include <cstdint>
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
  uint64_t backed_bytes() const;

  // Takes note of a file of that many segments; the new ones are spare.
  void Extend(uint32_t count);
  // Kills every record, then revives those of `states`.
  void Reset(std::map<uint32_t, SegmentState>&& states);

  // An empty segment with a new serial, pinned until Seal. Nothing if the file can grow no more.
  std::optional<uint32_t> Allocate();
  void Appended(uint32_t segment, uint32_t records) { segments_[segment].state.records = records; }
  void Seal(uint32_t segment);
  void Revive(Location location);
  void Kill(Location location);
  void Pin(std::span<const uint32_t> segments);
  void Unpin(std::span<const uint32_t> segments);

  // What a commit stores: the segments that changed since MarkCommitted, or all that are in use.
  CommitEntries Entries(bool all) const;
  void MarkCommitted();

  // Compaction is due a little before it is urgent; writers wait while it is urgent.
  enum class Need { kDue, kUrgent };
  bool Needs(Need need) const { return in_use_ > Limit(need) + set_aside_; }
  // A sealed segment with about the fewest live records, unless all are full.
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
  struct Segment {
    SegmentState state;
    uint32_t live = 0;
    uint32_t pins = 0;
    bool filling = false;
    bool changed = false;
    bool set_aside = false;
    std::set<uint32_t>::node_type entry;  // For `spare_` or `holes_`, while it is in neither.
  };

  uint64_t Limit(Need need) const;
  size_t Excess() const;
  void Emptied(uint32_t segment);
  void Claim(uint32_t segment);

  const Geometry& geometry_;
  std::vector<Segment> segments_;
  std::set<uint32_t> spare_;
  std::set<uint32_t> holes_;
  std::vector<std::pair<uint32_t, uint64_t>> victims_;  // With their serials; the best is last.
  uint64_t next_serial_;
  uint64_t live_ = 0;
  uint64_t in_use_ = 0;
  uint64_t pinned_ = 0;
  uint64_t set_aside_ = 0;
};

inline void SegmentTable::Revive(Location location) {
  Segment& segment = segments_[geometry_.SegmentOf(location)];
  const uint32_t record = geometry_.RecordOf(location);
  segment.state.live[record / 64] |= uint64_t{1} << (record % 64);
  segment.changed = true;
  ++live_;
  if (segment.live++ == 0) ++in_use_;
}

inline void SegmentTable::Kill(Location location) {
  Segment& segment = segments_[geometry_.SegmentOf(location)];
  const uint32_t record = geometry_.RecordOf(location);
  segment.state.live[record / 64] &= ~(uint64_t{1} << (record % 64));
  segment.changed = true;
  --live_;
  if (--segment.live != 0) return;
  --in_use_;
  Emptied(geometry_.SegmentOf(location));
}

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_SEGMENT_TABLE_H_
