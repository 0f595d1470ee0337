// Kernels that read and update the rows that Find located. Every sum keeps the order that
// kernels/optimizer.h and kernels/pooling.h give, whatever the number of lanes.
#ifndef EMBERTIER_KERNELS_GPU_ROW_KERNELS_H_
#define EMBERTIER_KERNELS_GPU_ROW_KERNELS_H_

#include <cstdint>

#include "kernels/gpu/features.h"
#include "kernels/gpu/views.h"
#include "kernels/half.h"
#include "kernels/optimizer.h"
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

// For each position. A missing key's output is left alone.
template <typename Features>
struct Gather {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t i) const {
    const uint32_t place = batch.places[i];
    if (batch.Blocked() || place == kMissing) return;
    const Feature& own = features.OfPosition(i);
    const RowLayout layout = own.layout;
    float* out = rows + Features::Start(own, i);
    const std::byte* row = table.Row(place);
    const bool use_default = defaults != nullptr && (table.EntryAt(place).marks & kAbsent) != 0;
    ForColumns(tile, layout.dim, Features::Wide(own, wide), [&]<int N>(uint32_t column) {
      StorePack(out + column, use_default
                                  ? LoadPack<N>(defaults + size_t{i} * default_stride + column)
                                  : LoadWeights<N>(layout.dtype, row, column));
    });
    if (state == nullptr) return;
    tile.ForEach(layout.state_dim, [&](uint32_t j) {
      state[size_t{i} * layout.state_dim + j] = layout.State(row)[j];
    });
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

// For each position: an upsert, or with `only_absent` the insert of a lookup.
struct Assign {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t i) const {
    const uint32_t place = batch.places[i];
    if (!batch.Writes(i) || (only_absent && batch.found[i] != 0)) return;
    std::byte* row = table.Row(place);
    if (rows != nullptr) {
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
      Floats<N> sum{};
      for (uint32_t i = begin; i < end; ++i) {
        const Floats<N> row = LoadWeights<N>(layout.dtype, table.Row(batch.places[i]), column);
        for (int c = 0; c < N; ++c) sum.at[c] += scales[i] * row.at[c];
      }
      StorePack(out + column, sum);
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

// A batch's terms, sorted by leader and within a leader by position.
struct Terms {
  // Where the sum of the run from `run` is kept, for a key with several runs whose terms start at
  // `begin`. At most two such runs start in an aligned block of kSumRun terms: one of the key that
  // covers the block's start, and the first of a key that begins inside it.
  EMBERTIER_DEVICE float* RunSum(uint32_t run, uint32_t begin) const {
    return run_sums +
           (size_t{run / kSumRun} * 2 + (run == begin && run % kSumRun != 0)) * sum_stride;
  }

  // The terms of one key may come from several features of its table.
  template <int N, typename Features>
  EMBERTIER_DEVICE Floats<N> Term(const Features& features, uint32_t j, uint32_t column) const {
    const uint32_t i = order[j];
    const Feature& own = features.OfPosition(i);
    if (scales == nullptr) return LoadPack<N>(values + Features::Start(own, i) + column);
    Floats<N> term = LoadPack<N>(values + Features::Start(own, bag_of[i]) + column);
    for (int c = 0; c < N; ++c) term.at[c] = scales[i] * term.at[c];
    return term;
  }

  template <int N, typename Features>
  EMBERTIER_DEVICE Floats<N> SumOfRun(const Features& features, uint32_t begin, uint32_t end,
                                      uint32_t column) const {
    Floats<N> sum = Term<N>(features, begin, column);
    for (uint32_t j = begin + 1; j < end; ++j) {
      const Floats<N> term = Term<N>(features, j, column);
      for (int c = 0; c < N; ++c) sum.at[c] += term.at[c];
    }
    return sum;
  }

  template <int N, typename Features>
  EMBERTIER_DEVICE Floats<N> Gradient(const Features& features, uint32_t leader,
                                      uint32_t column) const {
    const uint32_t begin = begins[leader];
    const uint32_t end = ends[leader];
    if (end - begin <= kSumRun) return SumOfRun<N>(features, begin, end, column);
    Floats<N> sum = LoadPack<N>(RunSum(begin, begin) + column);
    for (uint32_t run = begin + kSumRun; run < end; run += kSumRun) {
      const Floats<N> part = LoadPack<N>(RunSum(run, begin) + column);
      for (int c = 0; c < N; ++c) sum.at[c] += part.at[c];
    }
    return sum;
  }

  const float* values;
  const float* scales;  // Null unless pooled, as is `bag_of`.
  const uint32_t* bag_of;
  uint32_t* order;    // [size]: positions.
  uint32_t* leaders;  // [size]: their leaders.
  uint32_t* begins;   // [size + 1], by leader.
  uint32_t* ends;
  float* run_sums;  // [2 * blocks, sum_stride]
  uint32_t size;
  uint32_t sum_stride;
  bool wide;
};

// For each sorted term: sets `begins` and `ends`.
struct BoundTerms {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t j) const {
    const uint32_t leader = terms.leaders[j];
    if (j == 0 || terms.leaders[j - 1] != leader) terms.begins[leader] = j;
    if (j + 1 == terms.size || terms.leaders[j + 1] != leader) terms.ends[leader] = j + 1;
  }

  Terms terms;
};

// For each row of `run_sums`. This spreads a key that is repeated very often over the whole GPU.
template <typename Features>
struct SumRuns {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t item) const {
    if (counters->bad_offsets != 0) return;
    const uint32_t block = item / 2 * kSumRun;
    const bool inside = item % 2 != 0;
    const uint32_t witness = inside ? block + kSumRun - 1 : block;
    if (witness >= terms.size) return;
    const uint32_t leader = terms.leaders[witness];
    if (leader == terms.size) return;  // The skipped positions, which may be of several dims.
    const uint32_t begin = terms.begins[leader];
    const uint32_t end = terms.ends[leader];
    if (end - begin <= kSumRun || (inside && begin <= block)) return;
    const uint32_t run = inside ? begin : begin + RoundUp(block - begin, kSumRun);
    if (run >= end) return;
    const uint32_t run_end = end - run < kSumRun ? end : run + kSumRun;
    const Feature& own = features.OfPosition(leader);
    ForColumns(tile, own.layout.dim, Features::Wide(own, terms.wide), [&]<int N>(uint32_t column) {
      StorePack(terms.RunSum(run, begin) + column,
                terms.SumOfRun<N>(features, run, run_end, column));
    });
  }

  Terms terms;
  Features features;
  const Counters* counters;
};

// For each position: sums a key's gradient and applies the optimizer, in one pass over the row.
// Row-wise Adagrad needs whole warps.
template <typename Features>
struct Optimize {
  EMBERTIER_DEVICE float RowRate(Tile tile, const Feature& own, uint32_t i, float* state) const {
    float accumulator = *state;
    const float squares = tile.SumLanes([&](uint32_t lane) {
      float sum = 0;
      for (uint32_t column = lane; column < own.layout.dim; column += kReduceLanes) {
        const float g = terms.Gradient<1>(features, i, column).at[0];
        sum += g * g;
      }
      return sum;
    });
    const float rate = RowwiseRate(own.params, squares, own.layout.dim, accumulator);
    tile.Once([&] { *state = accumulator; });
    return rate;
  }

  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t i) const {
    if (!batch.Writes(i)) return;
    const Feature& own = features.OfPosition(i);
    const UpdateParams& params = own.params;
    const uint32_t dim = own.layout.dim;
    const DType dtype = own.layout.dtype;
    std::byte* row = table.Row(batch.places[i]);
    float* state = own.layout.State(row);
    const int slots = ElementSlots(params.rule);
    const float rate = params.rule == Rule::kRowwiseAdagrad ? RowRate(tile, own, i, state) : 0;
    ForColumns(tile, dim, Features::Wide(own, terms.wide), [&]<int N>(uint32_t column) {
      Floats<N> w = LoadWeights<N>(dtype, row, column);
      Floats<N> s0;
      Floats<N> s1{};
      for (int c = 0; c < N; ++c) s0.at[c] = rate;
      if (slots > 0) s0 = LoadPack<N>(state + column);
      if (slots > 1) s1 = LoadPack<N>(state + dim + column);
      const Floats<N> g = terms.Gradient<N>(features, i, column);
      uint32_t marks = 0;
      for (int c = 0; c < N; ++c) marks |= NonFiniteMark(g.at[c]);
      // The sorted leaders have done their job, so one of them records that the row was counted.
      if (HasNonFiniteMark(marks) && AtomicExchange(terms.leaders[i], kMissing) != kMissing) {
        batch.CountNonfinite(i);
      }
      VisitRule(params.rule, [&]<Rule kRule>() {
        for (int c = 0; c < N; ++c) {
          w.at[c] = UpdateElement<kRule>(params, w.at[c], g.at[c], s0.at[c], s1.at[c]);
        }
      });
      if (slots > 0) StorePack(state + column, s0);
      if (slots > 1) StorePack(state + dim + column, s1);
      StoreWeights(dtype, row, column, w, [&](float value, uint32_t at) {
        return NarrowStochastic(dtype, value, RoundingNoise(params.noise, batch.keys[i], at));
      });
    });
    tile.Once([&] { table.MarkWritten(batch.places[i], params.step); });
  }

  TableView table;
  BatchView batch;
  Terms terms;
  Features features;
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
