#include "tiers/ssd/log_format.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/status.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

constexpr uint64_t kUsualSegmentBytes = uint64_t{2} << 20;
constexpr uint64_t kMaxSegmentBytes = uint64_t{1} << 33;
constexpr uint64_t kMaxRecords = uint64_t{1} << 20;
constexpr uint64_t kPieceBytes = uint64_t{256} << 10;  // Stays in the processor's cache.

uint64_t KeyListCheck(const void* keys, size_t count, uint64_t serial) {
  return Checksum(keys, count * sizeof(Key)) ^ Mix64(serial);
}

// The inverse of Mix64.
uint64_t Unmix64(uint64_t x) {
  x = (x ^ (x >> 31) ^ (x >> 62)) * 0x319642b2d24d8ec3ULL;
  x = (x ^ (x >> 27) ^ (x >> 54)) * 0x96de1b173f119089ULL;
  return x ^ (x >> 30) ^ (x >> 60);
}

// The only key for which a record passes its check.
Key KeyOf(const Geometry& geometry, const std::byte* record, uint64_t serial, uint32_t number) {
  const uint64_t stamp = Checksum(record, geometry.row_bytes) ^ Load64(record + geometry.row_bytes);
  return static_cast<Key>(Unmix64(stamp) ^ Mix64(serial + number * kGoldenRatio));
}

size_t BitmapBytes(uint64_t records) { return DivideRoundingUp<uint64_t>(records, 64) * 8; }

}  // namespace

uint64_t DefaultSegmentBytes(size_t row_bytes) {
  constexpr uint64_t kFewestRecords = 16;
  return std::max(kUsualSegmentBytes,
                  RoundUp(kFewestRecords * (row_bytes + kRecordOverhead) + 8, kBlockBytes));
}

absl::StatusOr<Geometry> Geometry::Of(const Directory& directory) {
  const Manifest& manifest = directory.manifest();
  const uint64_t records = (manifest.segment_bytes - 8) / (manifest.row_bytes + kRecordOverhead);
  if (manifest.segment_bytes % kBlockBytes != 0 || manifest.segment_bytes > kMaxSegmentBytes ||
      records == 0 || records > kMaxRecords) {
    return Damaged(directory.path() / "MANIFEST", "its segment size is out of range");
  }
  return Geometry{.row_bytes = manifest.row_bytes,
                  .record_bytes = manifest.row_bytes + 8,
                  .segment_bytes = manifest.segment_bytes,
                  .records = static_cast<uint32_t>(records),
                  .record_bits = std::max(5, static_cast<int>(std::bit_width(records - 1)))};
}

bool RecordIsIntact(const Geometry& geometry, const std::byte* record, uint64_t stamp) {
  return (Checksum(record, geometry.row_bytes) ^ stamp) == Load64(record + geometry.row_bytes);
}

absl::Status DamagedRecord(const File& data, uint64_t offset, Key key) {
  return Damaged(data.path(), absl::StrCat("the record of key ", key, " at byte ", offset,
                                           " is missing or fails its checksum"));
}

size_t EncodeKeyList(std::span<const Key> keys, uint64_t serial, std::byte* out) {
  std::memcpy(out, keys.data(), keys.size_bytes());
  Store64(out + keys.size_bytes(), KeyListCheck(keys.data(), keys.size(), serial));
  return keys.size_bytes() + 8;
}

uint64_t SegmentReader::PieceRecords() const {
  return DivideRoundingUp(kPieceBytes, geometry_.record_bytes);
}

absl::StatusOr<const std::byte*> SegmentReader::ReadRange(uint64_t offset, size_t size) {
  const size_t lead = offset % kBlockBytes;
  const size_t length = RoundUp(lead + size, kBlockBytes);
  if (buffer_.size() < length) {
    ASSIGN_OR_RETURN(buffer_, Pages::Map(length));
  }
  const absl::Status status = data_.ReadAt(offset - lead, {buffer_.data(), length});
  if (!status.ok()) return absl::IsDataLoss(status) ? LossOf(Std(status.message())) : status;
  return buffer_.data() + lead;
}

absl::Status SegmentReader::Start(uint32_t segment, const SegmentState& state,
                                  std::span<const Key> keys) {
  segment_ = segment;
  state_ = &state;
  next_ = piece_begin_ = piece_end_ = 0;
  if (!keys.empty()) {
    keys_.assign(keys.begin(), keys.end());
    return absl::OkStatus();
  }
  const uint64_t offset = geometry_.Offset(segment, state.records);
  const size_t size = state.records * sizeof(Key);
  ASSIGN_OR_RETURN(const std::byte* list, ReadRange(offset, size + 8));
  if (KeyListCheck(list, state.records, state.serial) != Load64(list + size)) {
    return Damaged(data_.path(),
                   absl::StrCat("the key list at byte ", offset, " fails its checksum"));
  }
  keys_.resize(state.records);
  std::memcpy(keys_.data(), list, size);
  return absl::OkStatus();
}

absl::StatusOr<SegmentReader::List> SegmentReader::StartMending(uint32_t segment,
                                                                const SegmentState& state,
                                                                std::span<const Key> keys) {
  absl::Status status = Start(segment, state, keys);
  if (status.ok()) return List::kSound;
  if (!absl::IsDataLoss(status)) return status;
  const uint32_t records = state_->records;
  keys_.resize(records);
  for (uint32_t first = 0; first < records; first += PieceRecords()) {
    const uint32_t count = std::min<uint64_t>(PieceRecords(), records - first);
    ASSIGN_OR_RETURN(const std::byte* record,
                     ReadRange(geometry_.Offset(segment_, first), count * geometry_.record_bytes));
    for (uint32_t i = first; i < first + count; ++i, record += geometry_.record_bytes) {
      keys_[i] = KeyOf(geometry_, record, state_->serial, i);
    }
  }
  const size_t size = records * sizeof(Key);
  ASSIGN_OR_RETURN(const std::byte* list, ReadRange(geometry_.Offset(segment_, records), size + 8));
  if (KeyListCheck(keys_.data(), records, state_->serial) == Load64(list + size))
    return List::kMended;
  bool certain = true;
  for (uint32_t i = 0; i < records; ++i) {
    // A damaged record gives a random key, which is not within a bit of the listed one.
    const uint64_t listed = Load64(list + i * sizeof(Key));
    if (std::popcount(listed ^ static_cast<uint64_t>(keys_[i])) <= 1) continue;
    keys_[i] = static_cast<Key>(listed);
    certain = certain && !state_->IsLive(i);
  }
  return certain ? List::kMended : List::kInDoubt;
}

absl::StatusOr<const std::byte*> SegmentReader::Next() {
  while (next_ < state_->records && !state_->IsLive(next_)) ++next_;
  if (next_ == state_->records) return nullptr;
  if (next_ >= piece_end_) {
    uint32_t end = std::min<uint64_t>(state_->records, next_ + PieceRecords());
    while (!state_->IsLive(end - 1)) --end;
    ASSIGN_OR_RETURN(piece_, ReadRange(geometry_.Offset(segment_, next_),
                                       (end - next_) * geometry_.record_bytes));
    piece_begin_ = next_;
    piece_end_ = end;
  }
  return piece_ + (next_++ - piece_begin_) * geometry_.record_bytes;
}

std::string EncodeCommit(uint64_t id, uint64_t parent, std::string_view notes,
                         const CommitEntries& entries, uint32_t unused_segment) {
  const SegmentState gone;
  Encoder out;
  out.Number(id);
  out.Number(parent);
  out.Text(notes);
  for (const auto& [segment, given] : entries) {
    const SegmentState& state = given != nullptr ? *given : gone;
    out.Number(segment);
    out.Number(state.serial);
    out.Number(state.records);
    out.Text({reinterpret_cast<const char*>(state.live.data()), BitmapBytes(state.records)});
  }
  // A reader takes this for the removal of a segment. A small file is mended quickly without it.
  if (out.size() > kMostBytesToTry / 8) {
    out.Number(unused_segment);
    out.Locator();
  }
  return std::move(out).Seal();
}

absl::StatusOr<LoadedCommit> LoadCommit(const Directory& directory, const Geometry& geometry,
                                        const File& data, uint64_t id) {
  LoadedCommit commit;
  while (id != 0) {
    const std::filesystem::path path = directory.CommitPath(id);
    ASSIGN_OR_RETURN(const std::string bytes, directory.ReadSealed(path));
    ASSIGN_OR_RETURN(Decoder in, Decoder::Unseal(bytes, path));
    const uint64_t own_id = in.Number();
    const uint64_t parent = in.Number();
    const std::string_view notes = in.Text();
    if (!in.ok() || own_id != id || parent >= id) return Damaged(path, "it is another commit's");
    if (commit.chain.ids.empty()) commit.notes = notes;
    while (in.more()) {
      const uint64_t segment = in.Number();
      const uint64_t serial = in.Number();
      const uint64_t records = in.Number();
      const std::string_view live = in.Text();
      if (!in.ok() || segment >= geometry.max_segments() || records > geometry.records ||
          live.size() != BitmapBytes(records) ||
          (records % 64 != 0 && Load64(&live[live.size() - 8]) >> (records % 64) != 0)) {
        return Damaged(path, "an entry is out of range");
      }
      // The newest entry for a segment counts.
      const auto [entry, first] = commit.segments.try_emplace(segment);
      if (!first || records == 0) continue;
      entry->second = {serial, static_cast<uint32_t>(records),
                       std::vector<uint64_t>(live.size() / 8)};
      std::memcpy(entry->second.live.data(), live.data(), live.size());
    }
    commit.chain.ids.push_back(id);
    commit.chain.bytes += bytes.size();
    if (parent != 0) commit.chain.delta_bytes += bytes.size();
    id = parent;
  }
  std::erase_if(commit.segments, [](const auto& entry) {
    return std::ranges::all_of(entry.second.live, [](uint64_t word) { return word == 0; });
  });
  if (commit.segments.empty() || directory.rescuing()) return commit;
  ASSIGN_OR_RETURN(const uint64_t size, data.Size());
  const auto& [segment, state] = *commit.segments.rbegin();
  const uint64_t end = geometry.Offset(segment, state.records) + state.records * sizeof(Key) + 8;
  if (size < end) {
    return Damaged(data.path(), absl::StrCat("it has ", size, " bytes, and commit ",
                                             commit.chain.ids.front(), " needs ", end));
  }
  return commit;
}

}  // namespace embertier::ssd
