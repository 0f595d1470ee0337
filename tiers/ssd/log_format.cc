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

uint64_t KeyListCheck(const void* list, size_t size, uint64_t serial) {
  return Checksum(list, size) ^ Mix64(serial);
}

TableId LoadTable(const std::byte* at) {
  TableId table = 0;
  std::memcpy(&table, at, sizeof(table));
  return table;
}

// The only key for which a record passes its check.
Key KeyOf(const Geometry& geometry, const std::byte* record, uint64_t serial, uint32_t number) {
  const size_t checked = geometry.checked_bytes();
  const uint64_t stamp = Checksum(record, checked) ^ Load64(record + checked);
  return static_cast<Key>(Unmix64(stamp) ^ Mix64(serial + number * kGoldenRatio));
}

size_t BitmapBytes(uint64_t records) { return DivideRoundingUp<uint64_t>(records, 64) * 8; }

}  // namespace

uint64_t DefaultSegmentBytes(size_t row_bytes) {
  constexpr uint64_t kFewestRecords = 16;
  return std::max(kUsualSegmentBytes,
                  RoundUp(kFewestRecords * (row_bytes + RecordOverhead(false)) + 8, kBlockBytes));
}

absl::StatusOr<Geometry> Geometry::Of(const Directory& directory) {
  const Manifest& manifest = directory.manifest();
  const uint64_t bytes = manifest.segment_bytes;
  if (bytes != 0 && bytes % kBlockBytes == 0 && bytes <= kMaxSegmentBytes) {
    const Geometry file = {.segment_bytes = bytes,
                           .table_bytes = manifest.collection ? sizeof(TableId) : 0};
    if (manifest.collection) return file;
    if (const std::optional<Geometry> geometry = file.For(manifest.row_bytes)) return *geometry;
  }
  return Damaged(directory.path() / "MANIFEST", "its segment size is out of range");
}

std::optional<Geometry> Geometry::For(uint64_t size) const {
  if (size == 0 || size > kMaxRowBytes) return std::nullopt;
  uint64_t count = (segment_bytes - 8) / (size + RecordOverhead(has_tables()));
  // Segments that were made for very wide rows take narrow ones too.
  if (has_tables()) count = std::min(count, kMaxRecords);
  if (count == 0 || count > kMaxRecords) return std::nullopt;
  return Geometry{.segment_bytes = segment_bytes,
                  .table_bytes = table_bytes,
                  .row_bytes = size,
                  .record_bytes = size + table_bytes + 8,
                  .records = static_cast<uint32_t>(count),
                  .record_bits = std::max<int>(kFewestRecordBits, std::bit_width(count - 1))};
}

bool RecordIsIntact(const Geometry& geometry, const std::byte* record, uint64_t stamp) {
  const size_t checked = geometry.checked_bytes();
  return (Checksum(record, checked) ^ stamp) == Load64(record + checked);
}

absl::Status DamagedRecord(const File& data, const Geometry& geometry, uint64_t offset, Key key,
                           TableId table) {
  return Damaged(data.path(),
                 absl::StrCat("the record of key ", key,
                              geometry.has_tables() ? absl::StrCat(" of table number ", table) : "",
                              " at byte ", offset, " is missing or fails its checksum"));
}

uint32_t SegmentState::CountLive() const {
  uint32_t count = 0;
  for (const uint64_t word : live) count += std::popcount(word);
  return count;
}

size_t EncodeKeyList(const Geometry& geometry, const KeyList& keys, uint64_t serial,
                     std::byte* out) {
  const size_t key_bytes = keys.size() * sizeof(Key);
  const size_t size = geometry.ListBytes(keys.size());
  std::memcpy(out, keys.keys.data(), key_bytes);
  std::memcpy(out + key_bytes, keys.tables.data(), size - key_bytes);
  Store64(out + size, KeyListCheck(out, size, serial));
  return size + 8;
}

uint64_t SegmentReader::PieceRecords() const {
  return DivideRoundingUp(kPieceBytes, geometry().record_bytes);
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

absl::Status SegmentReader::Start(uint32_t segment, const SegmentState& state, KeyList keys) {
  segment_ = segment;
  state_ = &state;
  next_ = piece_begin_ = piece_end_ = 0;
  if (!keys.empty()) {
    keys_ = std::move(keys);
    return absl::OkStatus();
  }
  const uint64_t offset = geometry().Offset(segment, state.records);
  const size_t size = geometry().ListBytes(state.records);
  ASSIGN_OR_RETURN(const std::byte* list, ReadRange(offset, size + 8));
  if (KeyListCheck(list, size, state.serial) != Load64(list + size)) {
    return Damaged(data_.path(),
                   absl::StrCat("the key list at byte ", offset, " fails its checksum"));
  }
  keys_.resize(state.records);
  const size_t key_bytes = state.records * sizeof(Key);
  std::memcpy(keys_.keys.data(), list, key_bytes);
  std::memcpy(keys_.tables.data(), list + key_bytes, size - key_bytes);
  return absl::OkStatus();
}

absl::Status SegmentReader::WorkOutKeys() {
  const uint32_t records = state_->records;
  const uint64_t record_bytes = geometry().record_bytes;
  keys_.resize(records);
  for (uint32_t first = 0; first < records; first += PieceRecords()) {
    const uint32_t count = std::min<uint64_t>(PieceRecords(), records - first);
    ASSIGN_OR_RETURN(const std::byte* record,
                     ReadRange(geometry().Offset(segment_, first), count * record_bytes));
    for (uint32_t i = first; i < first + count; ++i, record += record_bytes) {
      keys_.keys[i] = KeyOf(geometry(), record, state_->serial, i);
      if (geometry().has_tables()) keys_.tables[i] = LoadTable(record + geometry().row_bytes);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SegmentReader::List> SegmentReader::StartMending(uint32_t segment,
                                                                const SegmentState& state,
                                                                KeyList keys) {
  absl::Status status = Start(segment, state, std::move(keys));
  if (status.ok()) return List::kSound;
  if (!absl::IsDataLoss(status)) return status;
  RETURN_IF_ERROR(WorkOutKeys());
  const uint32_t records = state.records;
  const size_t size = geometry().ListBytes(records);
  std::vector<std::byte> mended(size + 8);
  EncodeKeyList(geometry(), keys_, state.serial, mended.data());
  ASSIGN_OR_RETURN(const std::byte* list, ReadRange(geometry().Offset(segment, records), size + 8));
  if (Load64(&mended[size]) == Load64(list + size)) return List::kMended;
  bool certain = true;
  for (uint32_t i = 0; i < records; ++i) {
    // A damaged record gives a random key, which is not within a bit of the listed one.
    const uint64_t listed = Load64(list + i * sizeof(Key));
    if (std::popcount(listed ^ static_cast<uint64_t>(keys_.keys[i])) <= 1) continue;
    keys_.keys[i] = static_cast<Key>(listed);
    if (geometry().has_tables()) {
      keys_.tables[i] = LoadTable(list + records * sizeof(Key) + i * sizeof(TableId));
    }
    certain = certain && !state.IsLive(i);
  }
  return certain ? List::kMended : List::kInDoubt;
}

void SegmentReader::KeepOnly(std::span<const TableId> tables, SegmentState& state) const {
  for (uint32_t i = 0; geometry().has_tables() && i < state.records; ++i) {
    if (state.IsLive(i) && !std::ranges::binary_search(tables, keys_.tables[i])) state.Kill(i);
  }
}

absl::StatusOr<const std::byte*> SegmentReader::Next() {
  while (next_ < state_->records && !state_->IsLive(next_)) ++next_;
  if (next_ == state_->records) return nullptr;
  if (next_ >= piece_end_) {
    uint32_t end = std::min<uint64_t>(state_->records, next_ + PieceRecords());
    while (!state_->IsLive(end - 1)) --end;
    ASSIGN_OR_RETURN(piece_, ReadRange(geometry().Offset(segment_, next_),
                                       (end - next_) * geometry().record_bytes));
    piece_begin_ = next_;
    piece_end_ = end;
  }
  return piece_ + (next_++ - piece_begin_) * geometry().record_bytes;
}

std::string EncodeCommit(uint64_t id, uint64_t parent, std::string_view notes,
                         const CommitEntries& entries, const Geometry& geometry) {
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
    if (geometry.has_tables() && state.records != 0) out.Number(state.geometry.row_bytes);
  }
  // A reader takes this for the removal of a segment. A small file is mended quickly without it.
  if (out.size() > kMostBytesToTry / 8) {
    out.Number(geometry.unused_segment());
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
      const std::optional<Geometry> own =
          geometry.has_tables() && records != 0 ? geometry.For(in.Number()) : geometry;
      if (!in.ok() || !own || segment >= own->max_segments() || records > own->records ||
          live.size() != BitmapBytes(records) ||
          (records % 64 != 0 && Load64(&live[live.size() - 8]) >> (records % 64) != 0)) {
        return Damaged(path, "an entry is out of range");
      }
      // The newest entry for a segment counts.
      const auto [entry, first] = commit.segments.try_emplace(segment);
      if (!first || records == 0) continue;
      entry->second = {*own, serial, static_cast<uint32_t>(records),
                       std::vector<uint64_t>(live.size() / 8)};
      std::memcpy(entry->second.live.data(), live.data(), live.size());
    }
    commit.chain.ids.push_back(id);
    commit.chain.bytes += bytes.size();
    if (parent != 0) commit.chain.delta_bytes += bytes.size();
    id = parent;
  }
  std::erase_if(commit.segments, [](const auto& entry) { return entry.second.CountLive() == 0; });
  if (commit.segments.empty() || directory.rescuing()) return commit;
  ASSIGN_OR_RETURN(const uint64_t size, data.Size());
  const auto& [segment, state] = *commit.segments.rbegin();
  const uint64_t end =
      state.geometry.Offset(segment, state.records) + state.geometry.ListBytes(state.records) + 8;
  if (size < end) {
    return Damaged(data.path(), absl::StrCat("it has ", size, " bytes, and commit ",
                                             commit.chain.ids.front(), " needs ", end));
  }
  return commit;
}

}  // namespace embertier::ssd
