#include "tiers/ssd/segment_table.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "kernels/portable.h"

namespace embertier::ssd {

// Serials start anywhere, so that they also differ from those of a run that crashed uncommitted.
SegmentTable::SegmentTable(const Geometry& geometry)
    : geometry_(geometry),
      next_serial_(Mix64(std::chrono::system_clock::now().time_since_epoch().count()) ^
                   Mix64(getpid())) {}

std::vector<uint32_t> SegmentTable::InUse() const {
  std::vector<uint32_t> in_use;
  for (uint32_t segment = 0; segment < segments_.size(); ++segment) {
    if (segments_[segment].live != 0) in_use.push_back(segment);
  }
  return in_use;
}

uint64_t SegmentTable::LiveRecords(uint64_t row_bytes) const {
  const auto size = sizes_.find(row_bytes);
  return size != sizes_.end() ? size->second.live : 0;
}

uint64_t SegmentTable::MeanEntryBytes() const {
  if (in_use_ == 0) return geometry_.entry_bytes();
  uint64_t total = 0;
  for (const auto& [row_bytes, size] : sizes_) total += size.in_use * size.entry_bytes;
  return DivideRoundingUp(total, in_use_);
}

uint64_t SegmentTable::backed_bytes() const {
  return (segments_.size() - holes_.size()) * geometry_.segment_bytes;
}

void SegmentTable::Extend(uint32_t count) {
  while (segments_.size() < count) {
    auto entry =
        std::set<uint32_t>{static_cast<uint32_t>(segments_.size())}.extract(segments_.size());
    segments_.emplace_back();
    spare_.insert(spare_.end(), std::move(entry));
  }
}

void SegmentTable::Claim(uint32_t segment) {
  Extend(segment + 1);
  for (std::set<uint32_t>* free : {&spare_, &holes_}) {
    if (auto entry = free->extract(segment)) segments_[segment].entry = std::move(entry);
  }
}

void SegmentTable::Reset(std::map<uint32_t, SegmentState>&& states) {
  for (uint32_t segment = 0; segment < segments_.size(); ++segment) {
    if (segments_[segment].live == 0) continue;
    std::ranges::fill(segments_[segment].state.live, 0);
    segments_[segment].live = 0;
    segments_[segment].changed = true;
    Emptied(segment);
  }
  for (auto& [row_bytes, size] : sizes_) size.live = size.in_use = 0;
  allowance_ = {};
  in_use_ = sizes_in_use_ = 0;
  victims_.clear();
  for (auto& [number, loaded] : states) {
    Claim(number);
    Segment& segment = segments_[number];
    segment.size = &SizeOf(loaded.geometry);
    segment.state = std::move(loaded);
    AddLive(segment, segment.state.CountLive());
  }
}

void SegmentTable::Emptied(uint32_t segment) {
  // The serial stays, for a scan that still reads the segment.
  if (!segments_[segment].filling) segments_[segment].state.live = std::vector<uint64_t>();
  if (segments_[segment].pins == 0) spare_.insert(std::move(segments_[segment].entry));
  if (std::exchange(segments_[segment].set_aside, false)) --set_aside_;
}

std::optional<uint32_t> SegmentTable::Allocate(const Geometry& geometry) {
  const uint32_t number = !spare_.empty()   ? *spare_.begin()
                          : !holes_.empty() ? *holes_.begin()
                                            : static_cast<uint32_t>(segments_.size());
  if (number >= geometry.unused_segment()) return std::nullopt;
  std::vector<uint64_t> live((geometry.records + 63) / 64);
  Size& size = SizeOf(geometry);
  Pin({&number, 1});
  Segment& segment = segments_[number];
  segment.size = &size;
  segment.state = {geometry, next_serial_++, 0, std::move(live)};
  segment.filling = true;
  return number;
}

void SegmentTable::Seal(uint32_t segment) {
  segments_[segment].filling = false;
  Unpin({&segment, 1});
}

void SegmentTable::Pin(std::span<const uint32_t> segments) {
  for (const uint32_t segment : segments) {
    if (segment >= segments_.size() || segments_[segment].live == 0) Claim(segment);
    if (segments_[segment].pins++ == 0) ++pinned_;
  }
}

void SegmentTable::Unpin(std::span<const uint32_t> segments) {
  for (const uint32_t segment : segments) {
    if (--segments_[segment].pins == 0) --pinned_;
    if (segments_[segment].live == 0) Emptied(segment);
  }
}

CommitEntries SegmentTable::Entries(bool all) const {
  CommitEntries entries;
  for (uint32_t number = 0; number < segments_.size(); ++number) {
    const Segment& segment = segments_[number];
    if (all ? segment.live == 0 : !segment.changed) continue;
    entries.emplace_back(number, segment.live != 0 ? &segment.state : nullptr);
  }
  return entries;
}

void SegmentTable::MarkCommitted() {
  for (Segment& segment : segments_) segment.changed = segment.set_aside = false;
  set_aside_ = 0;
}

// A record may take just under twice its row's bytes. The narrowest rows, whose overhead nearly
// uses that up, get what leaves compaction something to gain.
SegmentTable::Size& SegmentTable::SizeOf(const Geometry& geometry) {
  const auto allow = [&](uint64_t of_row, uint64_t of_place) {
    return std::max(
        of_row * geometry.row_bytes,
        DivideRoundingUp<uint64_t>(of_place * geometry.segment_bytes, geometry.records));
  };
  const Size size = {{allow(187, 120), allow(195, 125)}, geometry.entry_bytes()};
  return sizes_.try_emplace(geometry.row_bytes, size).first->second;
}

// Each size has two heads, which are no victims.
uint64_t SegmentTable::Limit(Need need) const {
  return allowance_[static_cast<size_t>(need)] / 100 / geometry_.segment_bytes +
         2 * std::max<uint64_t>(sizes_in_use_, 1) + (need == Need::kUrgent ? 2 : 1);
}

std::optional<uint32_t> SegmentTable::PickVictim() {
  const auto eligible = [&](uint32_t number) {
    const Segment& segment = segments_[number];
    return !segment.filling && !segment.set_aside && segment.live != 0 &&
           segment.live < segment.state.geometry.records;
  };
  for (; !victims_.empty(); victims_.pop_back()) {
    const auto [number, serial] = victims_.back();
    if (number < segments_.size() && eligible(number) && state(number).serial == serial) {
      return number;
    }
  }
  // One pass finds several, so that the cost for each does not grow with the table.
  std::vector<uint32_t> all = InUse();
  std::erase_if(all, [&](uint32_t number) { return !eligible(number); });
  if (all.empty()) return std::nullopt;
  const size_t count = 1 + all.size() / 128;
  std::partial_sort(all.begin(), all.begin() + count, all.end(), [&](uint32_t a, uint32_t b) {
    return uint64_t{segments_[a].live} * state(b).geometry.records <
           uint64_t{segments_[b].live} * state(a).geometry.records;
  });
  for (size_t i = count; i-- > 0;) victims_.emplace_back(all[i], state(all[i]).serial);
  return all.front();
}

void SegmentTable::SetAside(uint32_t segment) {
  if (segments_[segment].live != 0 && !std::exchange(segments_[segment].set_aside, true))
    ++set_aside_;
}

size_t SegmentTable::Excess() const {
  const size_t backed = segments_.size() - holes_.size();
  return backed - std::min<size_t>(backed, Limit(Need::kUrgent) + 2 + pinned_);
}

std::vector<uint32_t> SegmentTable::TakeExcess(size_t at_least) {
  std::vector<uint32_t> taken(std::min(spare_.size(), std::max(at_least, Excess())));
  for (uint32_t& segment : taken) Claim(segment = *spare_.rbegin());
  return taken;
}

std::optional<uint32_t> SegmentTable::TrimEnd() {
  const size_t before = segments_.size();
  // The next commit has yet to say that a changed segment is gone.
  while (!segments_.empty() && !segments_.back().changed &&
         holes_.erase(segments_.size() - 1) != 0) {
    segments_.pop_back();
  }
  if (segments_.size() == before) return std::nullopt;
  return segments_.size();
}

}  // namespace embertier::ssd
