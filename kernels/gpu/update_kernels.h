// Kernels that sum a batch's gradients and apply the optimizer, in the order that
// kernels/optimizer.h gives, whatever the number of lanes.
#ifndef EMBERTIER_KERNELS_GPU_UPDATE_KERNELS_H_
#define EMBERTIER_KERNELS_GPU_UPDATE_KERNELS_H_

#include <cstdint>

#include "kernels/gpu/row_kernels.h"
#include "kernels/optimizer.h"

namespace embertier::gpu {

// One key's stretch of the sorted terms.
struct Span {
  uint32_t begin;
  uint32_t end;
  uint32_t counted;  // As not finite.
};

// A batch's terms, sorted by place and within a place by position.
struct Terms {
  // How many terms have j's place, from j up or down. It gallops, since most keys have few.
  EMBERTIER_DEVICE uint32_t Extent(uint32_t j, bool up) const {
    const uint32_t place = places[j];
    const uint32_t limit = up ? size - j : j + 1;
    const auto same = [&](uint32_t far) {
      return far < limit && places[up ? j + far : j - far] == place;
    };
    uint32_t last = 0;
    uint32_t jump = 1;
    for (; same(last + jump); jump *= 2) last += jump;
    for (jump /= 2; jump > 0; jump /= 2) last += same(last + jump) ? jump : 0;
    return last + 1;
  }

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

  template <int N, int kInFlight, typename Features>
  EMBERTIER_DEVICE Floats<N> SumOfRun(const Features& features, uint32_t begin, uint32_t end,
                                      uint32_t column) const {
    return AddInOrder<kInFlight>(Term<N>(features, begin, column), begin + 1, end,
                                 [&](uint32_t j) { return Term<N>(features, j, column); });
  }

  template <int N, typename Features>
  EMBERTIER_DEVICE Floats<N> Gradient(const Features& features, uint32_t begin, uint32_t end,
                                      uint32_t column) const {
    // Most keys have few terms, and gain more from registers left for other tiles.
    if (end - begin <= kSumRun) return SumOfRun<N, kRowsInFlight>(features, begin, end, column);
    const auto run = [&](uint32_t number) {
      return LoadPack<N>(RunSum(begin + number * kSumRun, begin) + column);
    };
    return AddInOrder<kRowsInFlight>(run(0), 1, DivideRoundingUp(end - begin, kSumRun), run);
  }

  const float* values;
  const float* scales;  // Null unless pooled, as is `bag_of`.
  const uint32_t* bag_of;
  uint32_t* order;   // [size]: positions.
  uint32_t* places;  // [size]: theirs.
  Span* spans;       // [size], in no order.
  float* run_sums;   // [2 * blocks, sum_stride]
  uint32_t size;
  uint32_t sum_stride;
  bool wide;
};

// For each sorted term: lists the span that it starts, and counts `spans`.
struct ListSpans {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t j) const {
    const uint32_t place = terms.places[j];
    if (batch.Blocked() || (j > 0 && terms.places[j - 1] == place)) return;
    if (batch.Skips(terms.order[j])) return;
    terms.spans[AtomicAdd(batch.counters->spans, 1)] = {j, j + terms.Extent(j, /*up=*/true), 0};
  }

  BatchView batch;
  Terms terms;
};

// For each row of `run_sums`. This spreads a key that is repeated very often over the whole GPU.
template <typename Features>
struct SumRuns {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t item) const {
    if (batch.Blocked()) return;
    const uint32_t block = item / 2 * kSumRun;
    const bool inside = item % 2 != 0;
    const uint32_t witness = inside ? block + kSumRun - 1 : block;
    // The skipped positions may be of several dims.
    if (witness >= terms.size || terms.places[witness] == kSkipped) return;
    const uint32_t begin = witness + 1 - terms.Extent(witness, /*up=*/false);
    const uint32_t end = witness + terms.Extent(witness, /*up=*/true);
    if (end - begin <= kSumRun || (inside && begin <= block)) return;
    const uint32_t run = inside ? begin : begin + RoundUp(block - begin, kSumRun);
    if (run >= end) return;
    const uint32_t run_end = end - run < kSumRun ? end : run + kSumRun;
    const Feature& own = features.OfPosition(terms.order[begin]);
    ForColumns(tile, own.layout.dim, Features::Wide(own, terms.wide), [&]<int N>(uint32_t column) {
      StorePack(terms.RunSum(run, begin) + column,
                terms.SumOfRun<N, kTermsInFlight>(features, run, run_end, column));
    });
  }

  BatchView batch;
  Terms terms;
  Features features;
};

// For each span that there may be: sums a key's gradient and applies the optimizer, in one pass
// over the row. Row-wise Adagrad needs whole warps.
template <typename Features>
struct Optimize {
  EMBERTIER_DEVICE float RowRate(Tile tile, const Feature& own, uint32_t begin, uint32_t end,
                                 float* state) const {
    float accumulator = *state;
    const float squares = tile.SumLanes([&](uint32_t lane) {
      float sum = 0;
      for (uint32_t column = lane; column < own.layout.dim; column += kReduceLanes) {
        const float g = terms.Gradient<1>(features, begin, end, column).at[0];
        sum += g * g;
      }
      return sum;
    });
    const float rate = RowwiseRate(own.params, squares, own.layout.dim, accumulator);
    tile.Once([&] { *state = accumulator; });
    return rate;
  }

  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t item) const {
    if (item >= batch.counters->spans) return;
    Span& span = terms.spans[item];
    const uint32_t begin = span.begin;
    const uint32_t end = span.end;
    const uint32_t i = terms.order[begin];
    const uint32_t place = terms.places[begin];
    const Feature& own = features.OfPosition(i);
    const UpdateParams& params = own.params;
    const uint32_t dim = own.layout.dim;
    const DType dtype = own.layout.dtype;
    std::byte* row = table.Row(place);
    float* state = own.layout.State(row);
    const int slots = ElementSlots(params.rule);
    const float rate =
        params.rule == Rule::kRowwiseAdagrad ? RowRate(tile, own, begin, end, state) : 0;
    ForColumns(tile, dim, Features::Wide(own, terms.wide), [&]<int N>(uint32_t column) {
      Floats<N> w = LoadWeights<N>(dtype, row, column);
      Floats<N> s0;
      Floats<N> s1{};
      for (int c = 0; c < N; ++c) s0.at[c] = rate;
      if (slots > 0) s0 = LoadPack<N>(state + column);
      if (slots > 1) s1 = LoadPack<N>(state + dim + column);
      const Floats<N> g = terms.Gradient<N>(features, begin, end, column);
      uint32_t marks = 0;
      for (int c = 0; c < N; ++c) marks |= NonFiniteMark(g.at[c]);
      if (HasNonFiniteMark(marks) && AtomicExchange(span.counted, 1) == 0) batch.CountNonfinite(i);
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
    tile.Once([&] { table.MarkWritten(place, params.step); });
  }

  TableView table;
  BatchView batch;
  Terms terms;
  Features features;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_UPDATE_KERNELS_H_
