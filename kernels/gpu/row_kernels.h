// Kernels that read and assign the rows that Find located. Every sum keeps the order that
// kernels/pooling.h gives, whatever the number of lanes.
#ifndef EMBERTIER_KERNELS_GPU_ROW_KERNELS_H_
#define EMBERTIER_KERNELS_GPU_ROW_KERNELS_H_

#include <cstdint>

#include "kernels/gpu/features.h"
#include "kernels/gpu/store_int8.h"
#include "kernels/gpu/views.h"
#include "kernels/half.h"
#include "kernels/pooling.h"

namespace embertier::gpu {

template <int N>
using Floats = Pack<float, N>;

// Calls body<N>(column) for each N columns: 4 if `wide`, which promises 16-byte alignment, else 1.
template <typename Body>
EMBERTIER_DEVICE void ForColumns(Tile tile, uint32_t dim, bool wide, Body body) {
  if (wide) {
    tile.ForEach(dim / 4, [&](uint32_t i) { body.template operator()<4>(i * 4); });
  } else {
    tile.ForEach(dim, [&](uint32_t i) { body.template operator()<1>(i); });
  }
}

template <int N>
EMBERTIER_DEVICE Floats<N> LoadWeights(DType dtype, const std::byte* row, uint32_t column) {
  const std::byte* weights = RowLayout::Weights(row);
  if (dtype == DType::kFloat32)
    return LoadPack<N>(reinterpret_cast<const float*>(weights) + column);
  const Pack<uint16_t, N> halves = LoadPack<N>(reinterpret_cast<const uint16_t*>(weights) + column);
  Floats<N> values;
  for (int i = 0; i < N; ++i) values.at[i] = Widen(dtype, halves.at[i]);
  return values;
}

// The same for any dtype. Only rows that are never updated can be int8.
template <int N>
EMBERTIER_DEVICE Floats<N> ReadWeights(const RowLayout& layout, const std::byte* row,
                                       uint32_t column) {
  if (layout.dtype != DType::kInt8) return LoadWeights<N>(layout.dtype, row, column);
  const auto* const bytes = reinterpret_cast<const uint8_t*>(RowLayout::Weights(row));
  // The scale is aligned only as well as the columns are.
  Pack<uint8_t, N> pieces[sizeof(Int8Scale) / N];
  EMBERTIER_UNROLL
  for (uint32_t i = 0; i < sizeof(Int8Scale) / N; ++i)
    pieces[i] = LoadPack<N>(bytes + layout.dim + i * N);
  Int8Scale scale;
  memcpy(&scale, pieces, sizeof(scale));
  const Pack<uint8_t, N> codes = LoadPack<N>(bytes + column);
  Floats<N> values;
  for (int i = 0; i < N; ++i) values.at[i] = scale.Value(codes.at[i]);
  return values;
}

// narrow(value, column) rounds for a 16-bit table.
template <int N, typename Narrow>
EMBERTIER_DEVICE void StoreWeights(DType dtype, std::byte* row, uint32_t column,
                                   const Floats<N>& values, Narrow narrow) {
  std::byte* weights = RowLayout::Weights(row);
  if (dtype == DType::kFloat32)
    return StorePack(reinterpret_cast<float*>(weights) + column, values);
  Pack<uint16_t, N> halves;
  for (int i = 0; i < N; ++i) halves.at[i] = narrow(values.at[i], column + i);
  StorePack(reinterpret_cast<uint16_t*>(weights) + column, halves);
}

// Adds load(begin) to load(end - 1) to `sum`, in that order, with kInFlight loads under way.
template <int kInFlight, int N, typename Load>
EMBERTIER_DEVICE Floats<N> AddInOrder(Floats<N> sum, uint32_t begin, uint32_t end, Load load) {
  for (uint32_t first = begin; first < end; first += kInFlight) {
    Floats<N> terms[kInFlight] = {};
    EMBERTIER_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k < end) terms[k] = load(first + k);
    }
    EMBERTIER_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      for (int c = 0; c < N && first + k < end; ++c) sum.at[c] += terms[k].at[c];
    }
  }
  return sum;
}

inline constexpr int kRowsInFlight = 4;
inline constexpr int kTermsInFlight = 8;

// For each kRowsInFlight positions. A missing key's output is left alone.
template <typename Features>
struct Gather {
  EMBERTIER_DEVICE void Together(Tile tile, const Feature& own, uint32_t first) const {
    const Pack<uint32_t, kRowsInFlight> places = LoadPack<kRowsInFlight>(batch.places + first);
    const RowLayout layout = own.layout;
    ForColumns(tile, layout.dim, Features::Wide(own, wide), [&]<int N>(uint32_t column) {
      Floats<N> values[kRowsInFlight] = {};
      EMBERTIER_UNROLL
      for (int k = 0; k < kRowsInFlight; ++k) {
        if (places.at[k] != kMissing)
          values[k] = ReadWeights<N>(layout, table.Row(places.at[k]), column);
      }
      EMBERTIER_UNROLL
      for (int k = 0; k < kRowsInFlight; ++k) {
        if (places.at[k] != kMissing)
          StorePack(rows + Features::Start(own, first + k) + column, values[k]);
      }
    });
  }

  EMBERTIER_DEVICE void Alone(Tile tile, uint32_t i) const {
    const uint32_t place = batch.places[i];
    if (place == kMissing) return;
    const Feature& own = features.OfPosition(i);
    const RowLayout layout = own.layout;
    float* out = rows + Features::Start(own, i);
    const std::byte* row = table.Row(place);
    const bool use_default = defaults != nullptr && (table.EntryAt(place).marks & kAbsent) != 0;
    ForColumns(tile, layout.dim, Features::Wide(own, wide), [&]<int N>(uint32_t column) {
      StorePack(out + column, use_default
                                  ? LoadPack<N>(defaults + size_t{i} * default_stride + column)
                                  : ReadWeights<N>(layout, row, column));
    });
    if (state == nullptr) return;
    tile.ForEach(layout.state_dim, [&](uint32_t j) {
      state[size_t{i} * layout.state_dim + j] = layout.State(row)[j];
    });
  }

  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t group) const {
    if (batch.Blocked()) return;
    const uint32_t first = group * kRowsInFlight;
    const uint32_t last = first + kRowsInFlight - 1;
    const Feature& own = features.OfPosition(first);
    if (last < batch.size && defaults == nullptr && state == nullptr &&
        &features.OfPosition(last) == &own) {
      return Together(tile, own, first);
    }
    for (uint32_t i = first; i <= last && i < batch.size; ++i) Alone(tile, i);
  }

  TableView table;
  BatchView batch;
  Features features;
  float* rows;
  float* state;           // May be null.
  const float* defaults;  // May be null.
  uint32_t default_stride;
  bool wide;
};

// For each row: its int8 weights. Lowers `first_unfit` to a row that has none.
struct Quantize {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    const float* const row = rows + size_t{i} * layout.dim;
    if (!StoreInt8(layout.dim, stored + i * layout.weight_bytes(),
                   [&](uint32_t c) { return row[c]; }))
      AtomicMin(*first_unfit, i);
  }

  RowLayout layout;
  const float* rows;
  std::byte* stored;
  uint32_t* first_unfit;
};

// For each position: an upsert, or with `only_absent` the insert of a lookup.
struct Assign {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t i) const {
    const uint32_t place = batch.places[i];
    if (!batch.Writes(i) || (only_absent && batch.found[i] != 0)) return;
    std::byte* row = table.Row(place);
    if (stored != nullptr) {
      const std::byte* const from = stored + (row_stride != 0 ? i * layout.weight_bytes() : 0);
      const auto bytes = static_cast<uint32_t>(layout.weight_bytes());
      ForColumns(tile, bytes, bytes % 4 == 0, [&]<int N>(uint32_t at) {
        StorePack(RowLayout::Weights(row) + at, LoadPack<N>(from + at));
      });
    } else if (rows != nullptr) {
      ForColumns(tile, layout.dim, wide, [&]<int N>(uint32_t column) {
        StoreWeights(layout.dtype, row, column, LoadPack<N>(rows + size_t{i} * row_stride + column),
                     [&](float value, uint32_t) { return NarrowNearest(layout.dtype, value); });
      });
    }
    if (state != nullptr) {
      tile.ForEach(layout.state_dim, [&](uint32_t j) {
        layout.State(row)[j] = state[size_t{i} * layout.state_dim + j];
      });
    }
    tile.Once([&] {
      table.MarkWritten(place, steps != nullptr ? steps[i] : step);
      if (scores == nullptr) return;
      const auto score = static_cast<float>(scores[i]);
      RowLayout::Meta(row).score = score;
      table.EntryAt(place).marks = table.WithScore(table.EntryAt(place).marks, score);
    });
  }

  TableView table;
  BatchView batch;
  RowLayout layout;
  // Each of these may be null.
  const float* rows;
  const std::byte* stored;  // In place of `rows`: the weights as the table stores them.
  const float* state;
  const int64_t* steps;
  const uint64_t* scores;
  int64_t step;
  uint32_t row_stride;
  bool only_absent;
  bool wide;
};

// For each offset: counts `bad_offsets`.
struct CheckBags {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    const bool rises = i == 0 ? offsets[0] == 0 : offsets[i] >= offsets[i - 1];
    if (!rises || (i == bags && offsets[i] != keys)) AtomicAdd(counters->bad_offsets, 1);
  }

  const int64_t* offsets;
  Counters* counters;
  uint32_t bags;
  uint32_t keys;
};

// For each bag: gives each of its positions the bag's number and a TermScale.
struct ScaleTerms {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t bag) const {
    if (counters->bad_offsets != 0) return;
    const int64_t begin = offsets[bag];
    const float divisor = BagDivisor(combiner, weights, begin, offsets[bag + 1]);
    tile.ForEach(static_cast<uint32_t>(offsets[bag + 1] - begin), [&](uint32_t i) {
      scales[begin + i] = TermScale(weights, begin + i, divisor);
      bag_of[begin + i] = bag;
    });
  }

  const int64_t* offsets;
  const float* weights;  // May be null.
  const Counters* counters;
  float* scales;
  uint32_t* bag_of;
  Combiner combiner;
};

// For each bag.
template <typename Features>
struct Pool {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t bag) const {
    if (batch.Blocked()) return;
    const auto begin = static_cast<uint32_t>(offsets[bag]);
    const auto end = static_cast<uint32_t>(offsets[bag + 1]);
    const Feature& own = features.OfBag(bag);
    const RowLayout layout = own.layout;
    float* out = pooled + Features::Start(own, bag);
    ForColumns(tile, layout.dim, Features::Wide(own, wide), [&]<int N>(uint32_t column) {
      const auto term = [&](uint32_t i) {
        Floats<N> row = ReadWeights<N>(layout, table.Row(batch.places[i]), column);
        for (int c = 0; c < N; ++c) row.at[c] = scales[i] * row.at[c];
        return row;
      };
      StorePack(out + column, AddInOrder<kRowsInFlight>(Floats<N>{}, begin, end, term));
    });
  }

  TableView table;
  BatchView batch;
  Features features;
  const int64_t* offsets;
  const float* scales;
  float* pooled;
  bool wide;
};

// For each position: rows[i] = dense[indices[i]]. No table can beat it, so benchmarks compare.
struct DenseGather {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t i) const {
    tile.ForEach(dim / 4, [&](uint32_t j) {
      StorePack(rows + size_t{i} * dim + j * 4,
                LoadPack<4>(dense + size_t{indices[i]} * dim + j * 4));
    });
  }

  const float* dense;
  const uint32_t* indices;
  float* rows;
  uint32_t dim;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_ROW_KERNELS_H_
