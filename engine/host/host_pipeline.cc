// All the parts of a batch go through the tier in one pass, so a call costs by its keys and not by
// its tables, and their misses are read together.
#include "engine/host/host_pipeline.h"

#include <algorithm>
#include <utility>

#include "base/recycled.h"
#include "base/status.h"
#include "engine/host/visitors.h"

namespace embertier {
namespace {

struct CallMemory {
  static Recycled<CallMemory> For(size_t keys, size_t dim) {
    return Recycled<CallMemory>(/*keep=*/keys * (dim + 16) <= (size_t{16} << 20));
  }
  float* Floats(size_t count) {
    rows.resize(std::max(rows.size(), count));
    return rows.data();
  }
  // The values of `parts`, side by side. They are copied only if they are not so already.
  template <typename T>
  static std::span<const T> Join(std::span<const T> all, std::span<const Part> parts,
                                 std::vector<T>& copy) {
    if (all.empty()) return all;
    const auto apart = [](const Part& a, const Part& b) {
      return a.first_key + a.keys != b.first_key;
    };
    if (std::ranges::adjacent_find(parts, apart) == parts.end()) {
      return all.first(parts.back().first_key + parts.back().keys).subspan(parts[0].first_key);
    }
    copy.clear();
    for (const Part& part : parts) {
      copy.insert(copy.end(), all.begin() + part.first_key,
                  all.begin() + part.first_key + part.keys);
    }
    return copy;
  }
  KeySpan KeysOf(std::span<const Key> all, std::span<const Part> parts) {
    const std::span<const Key> side_by_side = Join(all, parts, joined.keys);
    if (parts.back().table->number == 0) return side_by_side;
    joined.tables.clear();
    for (const Part& part : parts)
      joined.tables.insert(joined.tables.end(), part.keys, part.table->number);
    return {side_by_side, joined.tables.data()};
  }

  KeyList joined;
  std::vector<uint8_t> skip;
  std::vector<Part> pieces;
  Dedup dedup;
  BagTerms pooling;
  std::vector<Gradient> terms;
  std::vector<uint32_t> dims;
  GradientSums sums;
  std::vector<float> rows;
  PartsVisitor<LookupVisitor> readers;
  PartsVisitor<UpdateVisitor> updaters;
};

size_t DimOf(const Part& part) { return part.table->spec.layout.dim; }

size_t WidestDim(std::span<const Part> parts) {
  return DimOf(*std::ranges::max_element(parts, {}, DimOf));
}

size_t BytesUsed(std::span<const Part> parts, bool with_state) {
  size_t bytes = 0;
  for (const Part& part : parts) {
    const RowLayout& layout = part.table->spec.layout;
    bytes = std::max<size_t>(bytes, with_state ? layout.used_bytes() : layout.state_offset());
  }
  return bytes;
}

// Nothing unless the parts' rows are one array.
CallerRows RowsOf(std::span<const Part> parts, const float* rows) {
  const auto apart = [](const Part& a, const Part& b) {
    return DimOf(a) != DimOf(b) || a.first_float + a.keys * DimOf(a) != b.first_float;
  };
  if (rows == nullptr || std::ranges::adjacent_find(parts, apart) != parts.end()) return {};
  return {rows + parts[0].first_float, DimOf(parts[0]) * sizeof(float)};
}

class HostPipeline final : public Pipeline {
 public:
  explicit HostPipeline(HostTiers& tiers)
      : tiers_(tiers), context_{tiers.tables(), tiers.is_home()} {}

  absl::Status Lookup(const Batch& batch, std::span<float> rows,
                      const LookupOptions& options) override {
    std::ranges::fill(options.found, 1);
    const auto memory = CallMemory::For(batch.bags.keys.size(), 0);
    if (options.insert) return LookupAndInsert(batch, rows, options, *memory);
    const PrefetchBudget::Outlook outlook =
        rows.empty() ? PrefetchBudget::Outlook() : tiers_.prefetches().NoteLookup(batch.bags.keys);
    return Read(batch.bags.keys, batch.parts, rows, options, outlook, *memory);
  }

  absl::Status LookupPooled(const Batch& batch, std::span<float> pooled) override {
    const Bags& bags = batch.bags;
    const auto memory = CallMemory::For(bags.keys.size(), 0);
    // The gathered rows should stay in the processor's cache, but the stores like long batches.
    const size_t dim = WidestDim(batch.parts);
    const size_t chunk = std::max<size_t>((context_.at_home ? 1 << 17 : 1 << 20) / dim, 1);
    const std::span rows(memory->Floats(std::min(chunk, bags.keys.size()) * dim),
                         std::min(chunk, bags.keys.size()) * dim);
    const PrefetchBudget::Outlook outlook = tiers_.prefetches().NoteLookup(bags.keys);

    // A piece is some of a part's keys, and its `first_float` is in `rows`.
    std::vector<Part>& pieces = memory->pieces;
    std::vector<float*> outputs;
    size_t keys = 0;
    const auto pool = [&] {
      RETURN_IF_ERROR(Read(bags.keys, pieces, rows, {}, outlook, *memory));
      for (size_t i = 0; i < pieces.size(); ++i) {
        const Part& piece = pieces[i];
        AddToBags(memory->pooling, &bags.offsets[piece.first_bag], piece.first_key, piece.keys,
                  &rows[piece.first_float], DimOf(piece), outputs[i], batch.pooled_dim);
      }
      pieces.clear();
      outputs.clear();
      keys = 0;
      return absl::OkStatus();
    };
    pieces.clear();
    for (const Part& part : batch.parts) {
      float* const output = pooled.data() + part.first_float;
      const std::span<const int64_t> offsets =
          bags.offsets.subspan(part.first_bag, batch.samples + 1);
      memory->pooling.Compute(offsets, bags.combiner, bags.weights);
      for (size_t bag = 0; bag < batch.samples; ++bag) {
        if (offsets[bag] == offsets[bag + 1])
          std::fill_n(output + bag * batch.pooled_dim, DimOf(part), 0.0F);
      }
      for (size_t done = 0; done < part.keys;) {
        const size_t count = std::min(part.keys - done, chunk - keys);
        pieces.push_back({part.table, part.first_key + done, count, part.first_bag, keys * dim});
        outputs.push_back(output);
        done += count;
        keys += count;
        if (keys == chunk) RETURN_IF_ERROR(pool());
      }
    }
    return pieces.empty() ? absl::OkStatus() : pool();
  }

  absl::Status Update(const Batch& batch, std::span<const float> terms,
                      std::span<const uint8_t> skip) override {
    const size_t dim = WidestDim(batch.parts);
    const auto memory = CallMemory::For(batch.bags.keys.size(), dim);
    Dedup& dedup = memory->dedup;
    dedup.Run(memory->KeysOf(batch.bags.keys, batch.parts),
              CallMemory::Join(skip, batch.parts, memory->skip));
    ListTerms(batch, terms.data(), *memory);
    memory->sums.Compute(dedup, memory->terms.data(), memory->dims.data());

    PartsVisitor<UpdateVisitor>& updaters = memory->updaters;
    updaters.Clear();
    float* const spare = memory->Floats(dim);
    const Part* part = batch.parts.data();
    size_t first = 0;
    for (const Dedup::Stretch& stretch : dedup.stretches()) {
      while (part->table->number != stretch.table) ++part;
      updaters.Add(stretch.distinct_end - first, context_, *part->table,
                   dedup.keys().keys.data() + first, memory->sums.gradients() + first, part->params,
                   spare);
      first = stretch.distinct_end;
    }
    const Use use = batch.parts[0].params.rule == Rule::kAdd ? Use::kWrite : Use::kGradient;
    const CallerRows sums{.row_bytes = dim * sizeof(float), .gradients = memory->sums.gradients()};
    absl::Status status = tiers_.RunWrite({dedup.keys(), Access::kWrite, use, &updaters.Visitor(),
                                           BytesUsed(batch.parts, use == Use::kGradient), sums},
                                          &dedup);
    tiers_.prefetches().NoteUpdate();
    return status;
  }

  absl::Status Upsert(TableState& table, std::span<const Key> keys, std::span<const float> rows,
                      const UpsertOptions& options, int64_t step) override {
    tiers_.prefetches().NoteUpdate();
    const auto memory = CallMemory::For(keys.size(), 0);
    const std::array all = {Part{.table = &table, .keys = keys.size()}};
    UpsertVisitor upserter(context_, table, rows.data(), options, step);
    return tiers_.RunWrite({memory->KeysOf(keys, all), Access::kWrite, Use::kWrite, &upserter,
                            BytesUsed(all, !options.state.empty()), RowsOf(all, rows.data())});
  }

  absl::Status Erase(TableState& table, std::span<const Key> keys, Placement) override {
    const auto memory = CallMemory::For(keys.size(), 0);
    const std::array all = {Part{.table = &table, .keys = keys.size()}};
    SizeKeepingVisitor eraser(context_, table);
    return tiers_.RunWrite({memory->KeysOf(keys, all), Access::kErase, Use::kNone, &eraser});
  }

 private:
  absl::Status Read(std::span<const Key> keys, std::span<const Part> parts, std::span<float> rows,
                    const LookupOptions& options, PrefetchBudget::Outlook outlook,
                    CallMemory& memory) {
    PartsVisitor<LookupVisitor>& readers = memory.readers;
    readers.Clear();
    for (const Part& part : parts) {
      readers.Add(part.keys, context_, *part.table, keys.data() + part.first_key, nullptr,
                  rows.empty() ? rows : rows.subspan(part.first_float), options);
    }
    const size_t bytes = rows.empty() ? 0 : BytesUsed(parts, !options.state.empty());
    return tiers_.Run({memory.KeysOf(keys, parts), Access::kRead,
                       rows.empty() ? Use::kNone : Use::kLookup, &readers.Visitor(), bytes,
                       RowsOf(parts, rows.data()), outlook});
  }

  // Duplicates copy the first one's answer, so that all say "not found" and read the same row.
  absl::Status LookupAndInsert(const Batch& batch, std::span<float> rows,
                               const LookupOptions& options, CallMemory& memory) {
    TableState& table = *batch.parts[0].table;
    const RowLayout& layout = table.spec.layout;
    Dedup& dedup = memory.dedup;
    dedup.Run(memory.KeysOf(batch.bags.keys, batch.parts));
    LookupVisitor reader(context_, table, dedup.keys().keys.data(), dedup.first().data(), rows,
                         options, memory.Floats(layout.dim));
    Request request{dedup.keys(), Access::kInsert, Use::kLookup, &reader,
                    BytesUsed(batch.parts, !options.state.empty())};
    request.outlook = tiers_.prefetches().NoteLookup(batch.bags.keys);
    RETURN_IF_ERROR(tiers_.RunWrite(request, &dedup));
    for (size_t at = 0; at < batch.bags.keys.size(); ++at) {
      const size_t first = dedup.first()[dedup.inverse()[at]];
      if (first == at) continue;
      const auto repeat = [&](auto array, size_t width) {
        if (!array.empty()) std::copy_n(&array[first * width], width, &array[at * width]);
      };
      repeat(rows, layout.dim);
      repeat(options.state, layout.state_dim);
      repeat(options.found, 1);
    }
    return absl::OkStatus();
  }

  // Where each key's gradient lies, in the order of the parts, and the dim of each table with keys.
  static void ListTerms(const Batch& batch, const float* values, CallMemory& memory) {
    memory.terms.resize(std::max(memory.terms.size(), batch.bags.keys.size()));
    memory.dims.clear();
    Gradient* term = memory.terms.data();
    const TableState* last = nullptr;
    for (const Part& part : batch.parts) {
      if (part.keys == 0) continue;
      if (std::exchange(last, part.table) != part.table) memory.dims.push_back(DimOf(part));
      const float* const first = values + part.first_float;
      const size_t stride = batch.stride(part);
      if (!batch.pooled()) {
        for (size_t i = 0; i < part.keys; ++i) *term++ = {first + i * stride, 1.0F};
        continue;
      }
      BagTerms& pooling = memory.pooling;
      pooling.Compute(batch.bags.offsets.subspan(part.first_bag, batch.samples + 1),
                      batch.bags.combiner, batch.bags.weights);
      for (size_t i = part.first_key; i < part.first_key + part.keys; ++i) {
        *term++ = {first + pooling.bags[i] * stride, pooling.scales[i]};
      }
    }
  }

  HostTiers& tiers_;
  const VisitorContext context_;
};

}  // namespace

std::unique_ptr<Pipeline> MakeHostPipeline(HostTiers& tiers) {
  return std::make_unique<HostPipeline>(tiers);
}

}  // namespace embertier
