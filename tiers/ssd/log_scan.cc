// The log engine's scans. Each notes where the rows are, and pins their segments, when it opens.
#include <algorithm>
#include <cstring>

#include "base/guarded.h"
#include "base/status.h"
#include "tiers/ssd/log_engine.h"

namespace embertier::ssd {

class LogEngine::Pins {
 public:
  explicit Pins(LogEngine& log) : log_(log) {
    const std::lock_guard lock(log_.mutex_);
    segments_ = log_.segments_.InUse();
    log_.segments_.Pin(segments_);
  }
  ~Pins() { ReleaseFirst(segments_.size()); }
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  const std::vector<uint32_t>& segments() const { return segments_; }

  void ReleaseFirst(size_t count) {
    const std::lock_guard lock(log_.mutex_);
    log_.segments_.Unpin(std::span(segments_).first(count).subspan(released_));
    released_ = count;
  }

 private:
  LogEngine& log_;
  std::vector<uint32_t> segments_;
  size_t released_ = 0;
};

// Reads the file from front to back.
class LogEngine::FullScan final : public RowScan {
 public:
  explicit FullScan(LogEngine& log) : log_(log), pins_(log), reader_(log.data_, log.geometry_) {
    const std::shared_lock lock(log.mutex_);
    for (const uint32_t segment : pins_.segments()) states_.push_back(log.segments_.state(segment));
    for (const Head* head : {&log.write_head_, &log.compaction_head_}) {
      if (head->segment) unsealed_keys_[*head->segment] = head->keys;
    }
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    // Rows were dropped with the error, so going on would skip them.
    RETURN_IF_ERROR(status_);
    absl::StatusOr<size_t> count = Guarded([&] { return Fill(keys, rows); });
    status_ = count.status();
    return count;
  }

 private:
  absl::StatusOr<size_t> Fill(std::span<Key> keys, std::byte* rows) {
    const size_t row_bytes = log_.options_.row_bytes;
    size_t count = 0;
    while (count < keys.size() && current_ < states_.size()) {
      const uint32_t segment = pins_.segments()[current_];
      const SegmentState& state = states_[current_];
      if (!std::exchange(started_, true)) {
        const auto unsealed = unsealed_keys_.extract(segment);
        RETURN_IF_ERROR(
            reader_
                .StartMending(segment, state, unsealed ? unsealed.mapped() : std::span<const Key>())
                .status());
      }
      ASSIGN_OR_RETURN(const std::byte* record, reader_.Next());
      if (record == nullptr) {
        started_ = false;
        pins_.ReleaseFirst(++current_);
        continue;
      }
      const uint32_t number = reader_.record();
      const Key key = reader_.keys()[number];
      if (!RecordIsIntact(log_.geometry_, record, Stamp(state.serial, number, key))) {
        return DamagedRecord(log_.data_, log_.geometry_.Offset(segment, number), key);
      }
      std::memcpy(rows + count * row_bytes, record, row_bytes);
      keys[count++] = key;
    }
    return count;
  }

  LogEngine& log_;
  Pins pins_;
  std::vector<SegmentState> states_;  // Beside pins_.segments().
  std::map<uint32_t, std::vector<Key>> unsealed_keys_;
  SegmentReader reader_;
  size_t current_ = 0;
  bool started_ = false;
  absl::Status status_;
};

class LogEngine::KeyScan final : public RowScan {
 public:
  KeyScan(LogEngine& log, std::vector<Key> keys)
      : log_(log), pins_(log), keys_(std::move(keys)), places_(keys_.size()) {
    const std::shared_lock lock(log.mutex_);
    log.index_.Find(keys_, places_.data());
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    std::vector<uint64_t> offsets;
    std::vector<uint64_t> stamps;
    size_t next = next_;
    for (const std::shared_lock lock(log_.mutex_);
         next < keys_.size() && offsets.size() < keys.size(); ++next) {
      if (places_[next] == kNowhere) continue;
      keys[offsets.size()] = keys_[next];
      offsets.push_back(log_.OffsetOf(places_[next]));
      stamps.push_back(log_.StampOf(places_[next], keys_[next]));
    }
    const size_t row_bytes = log_.options_.row_bytes;
    absl::Status damage;
    RETURN_IF_ERROR(log_.reader_.Read(offsets, [&](size_t i, const std::byte* record) {
      if (record != nullptr && RecordIsIntact(log_.geometry_, record, stamps[i])) {
        std::memcpy(rows + i * row_bytes, record, row_bytes);
      } else {
        damage = DamagedRecord(log_.data_, offsets[i], keys[i]);
      }
    }));
    RETURN_IF_ERROR(damage);
    next_ = next;
    return offsets.size();
  }

 private:
  LogEngine& log_;
  const Pins pins_;
  const std::vector<Key> keys_;
  std::vector<Location> places_;
  size_t next_ = 0;
};

absl::StatusOr<std::unique_ptr<RowScan>> LogEngine::OldScan(std::optional<std::vector<Key>> only) {
  const Exclusive exclusive(*this);
  if (!options_.read_only) TidyAfterChange();
  {
    const std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckReadable());
  }
  if (only) return std::make_unique<KeyScan>(*this, *std::move(only));
  return std::make_unique<FullScan>(*this);
}

}  // namespace embertier::ssd
