// The formulas against independent references, and their bits across tiers and instruction sets.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <map>

#include "api/cli/workload.h"
#include "kernels/cpu_rows.h"
#include "kernels/half.h"
#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

using Kind = OptimizerKind;

std::vector<OptimizerConfig> Optimizers() {
  return {
      {.kind = Kind::kSgd, .lr = 0.1, .weight_decay = 0.01},
      {.kind = Kind::kSgd, .lr = 0.1, .weight_decay = 0.01, .momentum = 0.9},
      {.kind = Kind::kAdagrad, .lr = 0.1, .eps = 0.01, .initial_accumulator = 0.2},
      {.kind = Kind::kAdagrad, .lr = 0.1, .eps = 0.01, .eps_inside_sqrt = true},
      {.kind = Kind::kRowwiseAdagrad, .lr = 0.1, .eps = 0.01},
      {.kind = Kind::kAdam, .lr = 0.1, .eps = 0.01, .beta1 = 0.8, .beta2 = 0.95},
      {.kind = Kind::kAdamW, .lr = 0.1, .eps = 0.01, .weight_decay = 0.1},
      {.kind = Kind::kFtrl,
       .lr = 0.1,
       .initial_accumulator = 0.1,
       .l1 = 0.05,
       .l2 = 0.2,
       .beta = 0.5},
  };
}

// One row, in double precision, as the frameworks' documents state the updates.
struct ReferenceRow {
  void Apply(const OptimizerConfig& o, const std::vector<double>& grad, int step) {
    const double lr = *o.lr;
    const double eps = o.eps.value_or(0);
    const double decay = o.weight_decay.value_or(0);
    double mean_square = 0;
    for (const double g : grad) mean_square += g * g / static_cast<double>(grad.size());
    for (size_t c = 0; c < w.size(); ++c) {
      const double g = grad[c];
      if (o.kind == Kind::kSgd) {
        a[c] = o.momentum * a[c] + g + decay * w[c];
        w[c] -= lr * a[c];
      } else if (o.kind == Kind::kAdagrad || o.kind == Kind::kRowwiseAdagrad) {
        a[c] += o.kind == Kind::kAdagrad ? g * g : mean_square;
        w[c] -= lr * g / (o.eps_inside_sqrt ? std::sqrt(a[c] + eps) : std::sqrt(a[c]) + eps);
      } else if (o.kind == Kind::kFtrl) {
        b[c] += g - (std::sqrt(a[c] + g * g) - std::sqrt(a[c])) / lr * w[c];
        a[c] += g * g;
        const double excess = std::copysign(std::max(std::abs(b[c]) - o.l1, 0.0), b[c]);
        w[c] = -excess / ((std::sqrt(a[c]) + o.beta) / lr + 2 * o.l2);
      } else {
        a[c] = o.beta1 * a[c] + (1 - o.beta1) * g;
        b[c] = o.beta2 * b[c] + (1 - o.beta2) * g * g;
        const double unbiased = a[c] / (1 - std::pow(o.beta1, step));
        const double root = std::sqrt(1 - std::pow(o.beta2, step));
        w[c] -= o.kind == Kind::kAdam
                    ? lr * unbiased * root / (std::sqrt(b[c]) + eps)
                    : lr * decay * w[c] + lr * unbiased / (std::sqrt(b[c]) / root + eps);
      }
    }
  }

  std::vector<double> w, a, b;
};

class OptimizerTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(OptimizerTest, (Layouts{"host", "host_ssd", "gpu_host", "cuda_host"}));

TEST_P(OptimizerTest, AgreesWithADoublePrecisionReference) {
  int number = 0;
  for (const OptimizerConfig& optimizer : Optimizers()) {
    for (const size_t dim : {1, 3, 17, 1025}) {
      SCOPED_TRACE("case " + std::to_string(number) + ", dim " + std::to_string(dim));
      Config config = MakeConfig(dim, 2, std::to_string(number++));
      config.optimizer = optimizer;
      const std::unique_ptr<Table> table = Open(config);
      std::map<Key, ReferenceRow> reference;
      for (const Key key : Range(0, 5)) {
        const std::vector<float> initial = Rows(*table, {key});
        reference[key] = {{initial.begin(), initial.end()},
                          std::vector<double>(dim, optimizer.initial_accumulator.value_or(0)),
                          std::vector<double>(dim)};
      }
      for (int step = 1; step <= 6; ++step) {
        const std::vector<Key> keys = {step % 4, 3, step % 4, 0};
        const std::vector<float> grads = RandomFloats(keys.size() * dim, step);
        ASSERT_OK(table->ApplyGradients(keys, grads));
        std::map<Key, std::vector<double>> sums;
        for (size_t i = 0; i < grads.size(); ++i) {
          sums.try_emplace(keys[i / dim], dim).first->second[i % dim] += grads[i];
        }
        for (const auto& [key, sum] : sums) reference[key].Apply(optimizer, sum, step);
      }
      for (const auto& [key, row] : reference) {
        const std::vector<float> actual = Rows(*table, {key});
        for (size_t c = 0; c < dim; ++c) ASSERT_NEAR(actual[c], row.w[c], 1e-5) << "key " << key;
      }
      ASSERT_OK(table->Close({.commit = false}));
    }
  }
}

TEST_P(OptimizerTest, PoolingFollowsTheCombiner) {
  Config config = MakeConfig(1, 2);
  config.optimizer = {.kind = Kind::kSgd, .lr = 1.0};
  const std::unique_ptr<Table> table = Open(config);
  const std::vector<Key> keys = {1, 2, 1, 2};
  const std::vector<int64_t> offsets = {0, 2, 2, 4};
  const std::vector<float> weights = {3, 4, 0, 0};
  for (const auto& [combiner, weighted, plain] : {std::tuple{Combiner::kSum, 1.0, 1.0},
                                                  {Combiner::kMean, 7, 2},
                                                  {Combiner::kSqrtn, 5, std::sqrt(2)}}) {
    ASSERT_OK(table->Upsert(Range(1, 2), std::vector<float>{10, 100}));
    std::vector<float> pooled(3, -1);
    ASSERT_OK(table->LookupPooled({keys, offsets, combiner}, pooled));
    EXPECT_NEAR(pooled[2], 110 / plain, 1e-4);
    const Bags bags{keys, offsets, combiner, weights};
    ASSERT_OK(table->LookupPooled(bags, pooled));
    EXPECT_NEAR(pooled[0], 430 / weighted, 1e-4);
    EXPECT_EQ(pooled[1], 0);
    EXPECT_EQ(pooled[2], 0);
    ASSERT_OK(table->ApplyPooledGradients(bags, std::vector<float>{1, 50, 50}));
    EXPECT_NEAR(Rows(*table, {1})[0], 10 - 3 / weighted, 1e-5);
    EXPECT_NEAR(Rows(*table, {2})[0], 100 - 4 / weighted, 1e-4);
  }
  ASSERT_OK(table->Close());
}

// Uses every kind of write, with a key that has several runs of gradients.
Contents Train(Config config, size_t variant) {
  config.optimizer = Optimizers()[variant];
  config.dtype = static_cast<DType>(variant % 3);
  config.initializer.kind = static_cast<InitializerKind>(2 + variant / 3 % 3);
  const std::unique_ptr<Table> table = Open(config);
  const size_t dim = table->dim();
  for (int round = 0; round < 2; ++round) {
    TrainStep(*table, 80, 50);
    std::vector<Key> keys(300, KeyOfRank(0));
    KeySampler(80, 0.5, round).Fill(std::span(keys).first(30));
    const std::vector<int64_t> offsets = {0, 7, 7, 120, 300};
    const std::vector<float> weights = RandomFloats(keys.size(), round);
    const Bags bags{keys, offsets, Combiner::kSqrtn, weights};
    std::vector<float> pooled(4 * dim);
    EXPECT_OK(table->LookupPooled(bags, pooled));
    EXPECT_OK(table->ApplyPooledGradients(bags, pooled));
    EXPECT_OK(table->Accumulate(keys, RandomFloats(keys.size() * dim, 9)));
    EXPECT_OK(table->Upsert(std::span(keys).first(3), RandomFloats(3 * dim, 10)));
    EXPECT_OK(table->Erase(std::span(keys).subspan(5, 2)));
  }
  Contents contents = ContentsOf(*table);
  EXPECT_OK(table->Close({.commit = false}));
  return contents;
}

class BitIdentityTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(BitIdentityTest, AllLayouts());

TEST_P(BitIdentityTest, TinyTiersTrainAsMemoryDoes) {
  for (size_t variant = 0; variant < Optimizers().size(); ++variant) {
    Config config =
        MakeConfig(variant % 2 == 0 ? 37 : 16, 2 + variant * 2, std::to_string(variant));
    config.eviction.policy = static_cast<EvictionPolicy>(variant % 4);
    EXPECT_TRUE(Same(Train(config, variant), Train(InMemory(config), variant))) << variant;
  }
}

TEST(CpuIdentityTest, InstructionSetsAndTheCallersRoundingChangeNothing) {
  const Config config{.dim = 53, .seed = 3};
  for (size_t variant = 0; variant < Optimizers().size(); ++variant) {
    const Contents best = Train(config, variant);
    for (const InstructionSet limit : {InstructionSet::kBaseline, InstructionSet::kAvx2}) {
      LimitInstructionSet(limit);
      EXPECT_TRUE(Same(Train(config, variant), best)) << variant;
    }
    LimitInstructionSet(InstructionSet::kAvx512);
  }

  const auto step_under = [](int rounding) {
    const auto table = Open({.dim = 20, .optimizer = {.kind = Kind::kAdam}});
    const std::vector<float> grads = RandomFloats(20, 1);
    std::fesetround(rounding);
    EXPECT_OK(table->ApplyGradients(Range(0, 1), grads));
    EXPECT_EQ(std::fegetround(), rounding);
    std::fesetround(FE_TONEAREST);
    return ContentsOf(*table);
  };
  EXPECT_TRUE(Same(step_under(FE_UPWARD), step_under(FE_TONEAREST)));
}

TEST(InitializerTest, HasTheStatedDistribution) {
  struct Case {
    InitializerConfig config;
    double mean, stddev, widest;
  };
  using Init = InitializerKind;
  for (const Case& each : std::vector<Case>{
           {{.kind = Init::kZeros}, 0, 0, 0},
           {{.kind = Init::kConstant, .value = 3}, 3, 0, 0},
           {{.kind = Init::kUniform, .low = 1, .high = 3}, 2, 0.5774, 1},
           {{.kind = Init::kNormal, .mean = 5, .stddev = 1}, 5, 1, 6},
           {{.kind = Init::kTruncatedNormal, .mean = -1, .stddev = 1}, -1, 0.8796, 2}}) {
    const std::vector<float> values =
        Rows(*Open({.dim = 100, .initializer = each.config}), Range(0, 2000));
    double sum = 0;
    double squares = 0;
    double widest = 0;
    for (const float value : values) {
      sum += value;
      squares += (value - each.mean) * (value - each.mean);
      widest = std::max(widest, std::abs(value - each.mean));
    }
    EXPECT_NEAR(sum / 200000, each.mean, 0.01);
    EXPECT_NEAR(std::sqrt(squares / 200000), each.stddev, 0.01);
    EXPECT_LE(widest, each.widest);
    EXPECT_GE(widest, each.widest / 2);
  }
}

// Stored tables depend on these values.
TEST(PinnedTest, InitialRowsOwnersAndRoundingNeverChange) {
  const auto row = [](InitializerKind kind, std::optional<uint64_t> seed) {
    const auto table =
        Open({.name = "items", .dim = 2, .seed = seed, .initializer = {.kind = kind}});
    return Rows(*table, {-5});
  };
  EXPECT_EQ(row(InitializerKind::kUniform, 7), (std::vector<float>{0.00366028398F, -0.032701809F}));
  EXPECT_EQ(row(InitializerKind::kNormal, 7), (std::vector<float>{0.00143832678F, -0.0609865598F}));
  EXPECT_EQ(row(InitializerKind::kTruncatedNormal, std::nullopt),
            (std::vector<float>{0.0414361805F, -0.00781740528F}));
  std::vector<int> owners;
  for (const Key key : {Key{0}, Key{1}, Key{-1}, INT64_MIN, INT64_MAX})
    owners.push_back(ShardOf(key, 1000));
  EXPECT_EQ(owners, (std::vector<int>{883, 566, 893, 281, 165}));
  EXPECT_EQ(RoundingNoise(RowSpec({.dim = 1, .seed = 7}).GradientParams({}, 3).noise, -5, 2),
            2495618941U);
}

TEST(HalfTest, EveryValueSurvivesAndMidpointsGoToEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const uint32_t infinity = dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
    for (uint32_t half = 0; half + 1 < infinity; ++half) {
      const float value = Widen(dtype, half);
      const float middle = value + (Widen(dtype, half + 1) - value) / 2;
      const bool right = NarrowNearest(dtype, -value) == (half | 0x8000) &&
                         NarrowStochastic(dtype, value, 0) == half &&
                         NarrowNearest(dtype, middle) == half + half % 2 &&
                         NarrowStochastic(dtype, middle, 0x7fffffff) == half + 1 &&
                         NarrowStochastic(dtype, middle, 0x80000000) == half;
      ASSERT_TRUE(right) << half;
    }
    EXPECT_EQ(NarrowNearest(dtype, INFINITY), infinity);
    EXPECT_TRUE(std::isnan(Widen(dtype, NarrowNearest(dtype, NAN))));
  }
  EXPECT_EQ(Widen(DType::kFloat16, 0x7bff), 65504);
  EXPECT_EQ(Widen(DType::kFloat16, 1), 0x1p-24F);
  EXPECT_EQ(NarrowNearest(DType::kFloat16, 65520), 0x7c00);
  EXPECT_EQ(NarrowNearest(DType::kBFloat16, 1), 0x3f80);
}

TEST(HalfTest, UpdatesFarBelowOneUnitAddUp) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const auto table = Open({.dim = 512,
                             .dtype = dtype,
                             .initializer = {.kind = InitializerKind::kConstant, .value = 1},
                             .optimizer = {.kind = Kind::kSgd, .lr = 1.0}});
    const std::vector<float> tiny(512, 1e-4F);
    for (int i = 0; i < 1000; ++i) ASSERT_OK(table->Accumulate(Range(1, 1), tiny));
    for (int i = 0; i < 1000; ++i) ASSERT_OK(table->ApplyGradients(Range(2, 1), tiny));
    for (const auto& [key, expected] : {std::pair{1, 1.1}, {2, 0.9}}) {
      double sum = 0;
      for (const float value : Rows(*table, {key})) sum += value;
      EXPECT_NEAR(sum / 512, expected, 0.005);
    }
  }
}

}  // namespace
}  // namespace embertier::test
