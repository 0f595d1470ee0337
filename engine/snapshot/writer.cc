#include "engine/snapshot/writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"

namespace embertier::snapshot {
namespace {

Manifest WithShare(Manifest manifest, const WriteOptions& options) {
  manifest.shares = {{.rank = options.rank,
                      .id = NewShareId(manifest.parent, options.rank),
                      .step = manifest.step,
                      .save = options.save,
                      .time_ms = options.time_ms}};
  return manifest;
}

}  // namespace

absl::Status OrElsewhere(const absl::Status& status) {
  if (!absl::IsResourceExhausted(status)) return status;
  return {status.code(),
          absl::StrCat(status.message(), "; make room, or name a folder on another disk")};
}

Writer::Writer(const std::filesystem::path& folder, Manifest manifest, WriteOptions options)
    : manifest_(WithShare(std::move(manifest), options)),
      options_(std::move(options)),
      shape_(manifest_.schema, 0, 0),
      buffer_rows_(std::max<size_t>(1, options_.buffer_bytes / shape_.row_bytes())),
      pending_(folder, manifest_, options_.run_id),
      background_([this] { return Write(buffers_[filling_ ^ 1]); }) {
  for (Buffer& buffer : buffers_) buffer.columns.resize(shape_.columns().size());
}

absl::StatusOr<std::unique_ptr<Writer>> Writer::Begin(const std::filesystem::path& folder,
                                                      Manifest manifest, WriteOptions options) {
  std::unique_ptr<Writer> writer(new Writer(folder, std::move(manifest), std::move(options)));
  RETURN_IF_ERROR(OrElsewhere(writer->pending_.Begin()));
  return writer;
}

absl::Status Writer::Append(std::span<const Key> keys, const std::byte* rows) {
  const RowLayout layout = manifest_.schema.layout();
  const size_t stride = layout.row_bytes();
  while (!keys.empty()) {
    Buffer& buffer = buffers_[filling_];
    const size_t count = std::min(keys.size(), buffer_rows_ - buffer.rows);
    size_t next = 0;
    const auto fill_column = [&](const std::byte* from, size_t from_stride) {
      const size_t width = shape_.columns()[next].entry_bytes;
      std::vector<std::byte>& column = buffer.columns[next++];
      column.resize(std::max(column.size(), (buffer.rows + count) * width));
      std::byte* to = column.data() + buffer.rows * width;
      for (size_t i = 0; i < count; ++i) std::memcpy(to + i * width, from + i * from_stride, width);
    };
    fill_column(std::as_bytes(keys).data(), sizeof(Key));
    fill_column(rows + offsetof(RowMeta, step), stride);
    for (const Slot& slot : manifest_.schema.slots) {
      fill_column(rows + layout.state_offset() + slot.offset * sizeof(float), stride);
    }
    fill_column(RowLayout::Weights(rows), stride);
    buffer.rows += count;
    keys = keys.subspan(count);
    rows += count * stride;
    if (buffer.rows == buffer_rows_) RETURN_IF_ERROR(OrElsewhere(HandOver()));
  }
  return absl::OkStatus();
}

absl::Status Writer::HandOver() {
  if (options_.among_many) {
    RETURN_IF_ERROR(Write(buffers_[filling_]));
    if (part_) part_->Pause();
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(background_.Wait());
  filling_ ^= 1;
  background_.Start();
  return absl::OkStatus();
}

absl::Status Writer::Write(Buffer& buffer) {
  std::vector<const std::byte*> columns(buffer.columns.size());
  for (size_t done = 0; done < buffer.rows;) {
    if (!part_) RETURN_IF_ERROR(BeginPart(buffer.rows - done));
    const size_t count = std::min<uint64_t>(buffer.rows - done, part_->room());
    for (size_t i = 0; i < columns.size(); ++i) {
      columns[i] = buffer.columns[i].data() + done * shape_.columns()[i].entry_bytes;
    }
    RETURN_IF_ERROR(part_->Append(columns, count));
    done += count;
    rows_written_ += count;
    if (part_->room() == 0) RETURN_IF_ERROR(FinishPart());
  }
  buffer.rows = 0;
  return absl::OkStatus();
}

absl::Status Writer::BeginPart(uint64_t rows_at_hand) {
  uint64_t capacity = std::max<uint64_t>(1, options_.part_bytes / shape_.row_bytes());
  if (const uint64_t expected = options_.expected_rows.value_or(0); expected > rows_written_) {
    capacity = std::min(capacity, expected - rows_written_);
  } else if (rows_written_ == 0 && rows_at_hand < buffer_rows_) {
    capacity = std::min(capacity, rows_at_hand);  // Only the last buffer is not full.
  }
  const size_t index = manifest_.shares[0].parts.size();
  const std::span<const Key> erased = index == 0 ? options_.erased : std::span<const Key>();
  part_ = std::make_unique<PartWriter>(manifest_.schema, capacity, erased.size());
  return part_->Create(pending_.PartPath(index), erased);
}

absl::Status Writer::FinishPart() {
  ASSIGN_OR_RETURN(manifest_.shares[0].parts.emplace_back(), part_->Finish());
  part_.reset();
  return absl::OkStatus();
}

absl::Status Writer::WriteRest() {
  RETURN_IF_ERROR(background_.Wait());
  RETURN_IF_ERROR(Write(buffers_[filling_]));
  if (rows_written_ == 0) RETURN_IF_ERROR(BeginPart(0));
  buffers_ = {};
  return part_ ? FinishPart() : absl::OkStatus();
}

absl::Status Writer::FinishRows() {
  return std::exchange(rows_finished_, true) ? absl::OkStatus() : OrElsewhere(WriteRest());
}

absl::StatusOr<Identity> Writer::Finish() {
  RETURN_IF_ERROR(FinishRows());
  RETURN_IF_ERROR(OrElsewhere(pending_.Finish()));
  return manifest_.identity();
}

}  // namespace embertier::snapshot
