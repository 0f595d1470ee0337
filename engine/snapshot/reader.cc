#include "engine/snapshot/reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/mirror.h"
#include "base/status.h"
#include "kernels/convert_rows.h"
#include "kernels/cpu_rows.h"
#include "kernels/float_mode.h"

namespace embertier::snapshot {
namespace {

// Shard r of n owns the r-th of n equal ranges of a hash, so most pairs of shards have no key in
// common, whatever their counts.
bool Overlap(const ShardConfig& a, const ShardConfig& b) {
  return int64_t{a.rank} * b.count < (int64_t{b.rank} + 1) * a.count &&
         int64_t{b.rank} * a.count < (int64_t{a.rank} + 1) * b.count;
}

bool MayHaveKeys(const Manifest& manifest, const Share& share, const ShardConfig& reader) {
  if (reader.by == ShardBy::kCaller) return reader.count == 1 || share.rank == reader.rank;
  return manifest.placed_by_caller() || Overlap({share.rank, manifest.shard_count}, reader);
}

template <typename T>
const T* As(const std::byte* column) {
  return reinterpret_cast<const T*>(column);
}

// Copies the `picked` entries of a column, each `width` wide, to every `stride` of `to`.
template <typename T>
void Gather(const T* column, size_t width, std::span<const uint32_t> picked, T* to, size_t stride) {
  for (size_t i = 0; i < picked.size(); ++i) {
    std::copy_n(column + picked[i] * width, width, to + i * stride);
  }
}

// The column itself if all of its `rows` are picked.
template <typename T>
std::span<const T> Pick(const T* column, size_t rows, size_t width,
                        std::span<const uint32_t> picked, std::vector<T>& storage) {
  if (picked.size() == rows) return {column, rows * width};
  storage.resize(picked.size() * width);
  Gather(column, width, picked, storage.data(), width);
  return storage;
}

}  // namespace

absl::Status CheckParts(const std::filesystem::path& folder, const Manifest& manifest,
                        const ShardConfig& reader) {
  for (const Share& share : manifest.shares) {
    if (!MayHaveKeys(manifest, share, reader) && MirrorOf(folder)) continue;
    for (const Part& part : share.parts) {
      RETURN_IF_ERROR(WithWayOut(PartReader::Open(folder, manifest.schema, part).status()));
    }
  }
  return absl::OkStatus();
}

uint64_t PartBytes(const Manifest& manifest) {
  uint64_t bytes = 0;
  for (const Share& share : manifest.shares) {
    for (const Part& part : share.parts) {
      bytes += PartLayout(manifest.schema, part.rows, part.erased).file_bytes();
    }
  }
  return bytes;
}

Reader::Reader(std::filesystem::path folder, const Manifest& manifest, ReadOptions options)
    : folder_(std::move(folder)),
      schema_(manifest.schema),
      options_(std::move(options)),
      background_([this] { return Fill(buffers_[filling_]); }) {
  for (const Slot& slot : options_.slots) {
    const auto stored = std::ranges::find(schema_.slots, slot.name, &Slot::name);
    slot_columns_.push_back(2 + (stored - schema_.slots.begin()));
  }
  for (const Share& share : manifest.shares) {
    if (!MayHaveKeys(manifest, share, options_.shard)) continue;
    for (const Part& part : share.parts) {
      parts_.push_back(&part);
      entries_ += part.rows + part.erased;
    }
  }
  if (options_.read_ahead) background_.Start();
}

absl::StatusOr<const Chunk*> Reader::Next() {
  RETURN_IF_ERROR(WithWayOut(options_.read_ahead ? background_.Wait() : Fill(buffers_[filling_])));
  const Buffer& ready = buffers_[filling_];
  if (ready.end) return nullptr;
  entries_given_ += ready.block.rows + ready.block.erased.size();
  if (options_.read_ahead) {
    filling_ ^= 1;
    background_.Start();
  }
  return &ready.batch;
}

double Reader::progress() const {
  return entries_ == 0 ? 1 : static_cast<double>(entries_given_) / static_cast<double>(entries_);
}

absl::Status Reader::Fill(Buffer& buffer) {
  buffer.batch = {};
  if (!part_ || part_->done()) {
    buffer.end = next_part_ == parts_.size();
    if (buffer.end) return absl::OkStatus();
    ASSIGN_OR_RETURN(part_, PartReader::Open(folder_, schema_, *parts_[next_part_++]));
  }
  RETURN_IF_ERROR(part_->Next(buffer.block));
  return Decode(buffer);
}

absl::Status Reader::DecodeWeightsOf(Buffer& buffer) const {
  const RowLayout layout = schema_.layout();
  const std::byte* const column = buffer.block.columns.back();
  const size_t rows = buffer.block.rows;
  Chunk& batch = buffer.batch;
  if (options_.keys_only && (!options_.for_int8 || layout.dtype == DType::kInt8))
    return absl::OkStatus();
  if (options_.for_int8 && layout.dtype == DType::kInt8) {
    batch.stored = Pick(column, rows, layout.weight_bytes(), buffer.picked, buffer.stored);
    return absl::OkStatus();
  }
  const DefaultFloatMode float_mode;
  if (layout.dtype == DType::kFloat32) {
    batch.weights = Pick(As<float>(column), rows, layout.dim, buffer.picked, buffer.weights);
  } else {
    buffer.weights.resize(buffer.picked.size() * layout.dim);
    for (size_t i = 0; i < buffer.picked.size(); ++i) {
      DecodeWeights(layout, column + buffer.picked[i] * layout.weight_bytes(),
                    &buffer.weights[i * layout.dim]);
    }
    batch.weights = buffer.weights;
  }
  if (!options_.for_int8 || options_.keys_only) return absl::OkStatus();
  return Within(folder_.native(),
                CheckStorable({layout.dim, 0, DType::kInt8}, batch.keys, batch.weights));
}

absl::Status Reader::Decode(Buffer& buffer) const {
  const Block& block = buffer.block;
  const std::span keys =
      block.rows == 0 ? block.erased : std::span(As<Key>(block.columns[0]), block.rows);
  std::vector<uint32_t>& picked = buffer.picked;
  picked.clear();
  const bool all = block.rows == 0 || !options_.wanted;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (Owns(options_.shard, keys[i]) && (all || options_.wanted(keys[i]))) picked.push_back(i);
  }
  if (picked.empty()) return absl::OkStatus();
  Chunk& batch = buffer.batch;
  (block.rows == 0 ? batch.erased : batch.keys) =
      Pick(keys.data(), keys.size(), 1, picked, buffer.keys);
  if (block.rows == 0) return absl::OkStatus();
  RETURN_IF_ERROR(DecodeWeightsOf(buffer));
  if (options_.keys_only) return absl::OkStatus();
  batch.steps = Pick(As<int64_t>(block.columns[1]), block.rows, 1, picked, buffer.steps);

  const std::vector<Slot>& slots = options_.slots;
  const auto column = [&](size_t slot) { return As<float>(block.columns[slot_columns_[slot]]); };
  if (slots.size() == 1) {
    batch.state = Pick(column(0), block.rows, slots[0].width, picked, buffer.state);
  } else if (!slots.empty()) {
    const size_t state_dim = slots.back().offset + slots.back().width;
    buffer.state.resize(picked.size() * state_dim);
    for (size_t i = 0; i < slots.size(); ++i) {
      Gather(column(i), slots[i].width, picked, buffer.state.data() + slots[i].offset, state_dim);
    }
    batch.state = buffer.state;
  }
  return absl::OkStatus();
}

}  // namespace embertier::snapshot
