// int8 rows. tests/api/python/torch/test_torch_int8.py compares their bytes with PyTorch's.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "kernels/convert_rows.h"
#include "kernels/cpu_rows.h"
#include "tests/support/collections.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

Config AsInt8(Config config) {
  config.dtype = DType::kInt8;
  return config;
}

// Every way to read `keys`, end to end. Each pooled row is checked against the rows themselves.
std::vector<float> ReadEveryWay(Table& table, const std::vector<Key>& keys) {
  const size_t dim = table.dim();
  std::vector<float> all = Rows(table, keys);
  const std::vector<int64_t> offsets = {0, 1, 1, 8, std::ssize(keys)};
  const std::vector<float> weights = RandomFloats(keys.size(), 5);
  std::vector<float> pooled(4 * dim);
  EXPECT_OK(table.LookupPooled({keys, offsets, Combiner::kSum, weights}, pooled));
  std::vector<float> sums(4 * dim);
  for (size_t bag = 0; bag < 4; ++bag) {
    for (size_t i = offsets[bag] * dim; i < offsets[bag + 1] * dim; ++i)
      sums[bag * dim + i % dim] += weights[i / dim] * all[i];
  }
  EXPECT_EQ(pooled, sums);
  EXPECT_OK(table.LookupPooled({keys, offsets, Combiner::kMean}, pooled));
  all.insert(all.end(), pooled.begin(), pooled.end());
  return all;
}

// Stores given, initial and default rows, and reads those and absent ones.
std::vector<float> Exercise(Table& table) {
  const size_t dim = table.dim();
  std::vector<float> rows = RandomFloats(60 * dim, dim);
  EXPECT_OK(table.Upsert(Range(0, 60), rows));
  const std::vector<float> absent = Rows(table, Range(60, 10));
  std::vector<float> out(10 * dim);
  EXPECT_OK(table.Lookup(Range(60, 10), out, {.insert = true}));
  EXPECT_EQ(out, absent);
  const std::span<const float> given(rows);
  EXPECT_OK(table.Lookup(Range(70, 10), out, {.defaults = given.first(10 * dim), .insert = true}));
  EXPECT_EQ(out, Rows(table, Range(0, 10)));
  EXPECT_OK(table.Lookup(Range(80, 10), out, {.defaults = given.first(dim), .insert = true}));
  EXPECT_EQ(out, Rows(table, std::vector<Key>(10, 0)));

  const std::vector<float> stored = Rows(table, Range(0, 60));
  for (size_t i = 0; i < rows.size(); ++i) EXPECT_NEAR(stored[i], rows[i], 1.001 / 255);
  return ReadEveryWay(table, Range(0, 100));
}

class Int8Test : public LayoutTest {};
INSTANTIATE_LAYOUTS(Int8Test, AllLayouts());

TEST_P(Int8Test, EveryTierGivesTheSameBits) {
  for (const size_t dim : {1, 7, 10, 64}) {
    const Config config = AsInt8(MakeConfig(dim, 32, std::to_string(dim)));
    const auto table = Open(config);
    const auto reference = Open(InMemory(config));
    EXPECT_EQ(Exercise(*table), Exercise(*reference)) << dim;
    EXPECT_TRUE(Same(ContentsOf(*table), ContentsOf(*reference))) << dim;
  }
}

// With a large offset, rounding a row a second time would change it.
TEST_P(Int8Test, ALoadKeepsTheBytesOfInt8AndRoundsOtherRowsAsAnUpsertDoes) {
  const Config wide = MakeConfig(/*dim=*/7);
  std::vector<float> rows = RandomFloats(100 * wide.dim, 1);
  for (float& value : rows) value = 1000 + value / 100;
  const auto source = Open(AsInt8(InMemory(wide)));
  const auto floats = Open(InMemory(wide));
  ASSERT_OK(source->Upsert(Range(0, 90), std::span(rows).first(90 * wide.dim)));
  ASSERT_OK(source->Save(folder() / "full"));
  ASSERT_OK(source->Upsert(Range(50, 100), rows));
  ASSERT_OK(source->Save(folder() / "delta", {.delta = true}));

  const auto table = Open(AsInt8(wide));
  for (const char* name : {"full", "delta"}) {
    ASSERT_OK(table->Load(folder() / name));
    ASSERT_OK(floats->Load(folder() / name));
  }
  EXPECT_TRUE(Same(ContentsOf(*table), ContentsOf(*source)));
  EXPECT_TRUE(Same(ContentsOf(*floats), ContentsOf(*source)));
  ASSERT_OK(table->Save(folder() / "again"));
  EXPECT_TRUE(Same(Loaded(wide, {folder() / "again"}), ContentsOf(*source)));

  ASSERT_OK(floats->Upsert(Range(50, 100), rows));
  ASSERT_OK(floats->Save(folder() / "floats"));
  ASSERT_OK(table->Load(folder() / "floats"));
  EXPECT_EQ(Rows(*table, Range(50, 100)), Rows(*source, Range(50, 100)));
}

TEST_P(Int8Test, ARowThatIsNotFiniteIsRefusedByKeyAndChangesNothing) {
  const auto table = Open(AsInt8(MakeConfig(/*dim=*/2)));
  ASSERT_OK(Put(*table, {1, 2}, 5));
  const Contents before = ContentsOf(*table);
  const std::vector<Key> keys = {1, -77, 3};
  std::vector<float> out(6);
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY, FLT_MAX}) {
    const std::vector<float> rows = {0, 1, -FLT_MAX, bad, NAN, 0};
    EXPECT_TRUE(Fails(table->Upsert(keys, rows), Code::kInvalidArgument, "key -77 "));
    EXPECT_TRUE(Fails(table->Lookup(keys, out, {.defaults = rows, .insert = true}),
                      Code::kInvalidArgument, "key -77 "));
  }
  EXPECT_TRUE(Fails(table->Accumulate(keys, out), Code::kFailedPrecondition, "int8"));
  EXPECT_TRUE(Same(ContentsOf(*table), before));
}

TEST(Int8, ASnapshotWithARowThatIsNotFiniteLeavesTheTableAsItWas) {
  const TempDir folder;
  const auto trainer = Open(HostOnly(3));
  ASSERT_OK(Put(*trainer, Range(0, 10), 1));
  ASSERT_OK(trainer->Save(folder / "good"));
  ASSERT_OK(Put(*trainer, Range(0, 20), 2));
  ASSERT_OK(Put(*trainer, {13}, NAN));
  ASSERT_OK(trainer->Save(folder / "delta", {.delta = true}));
  ASSERT_OK(trainer->Save(folder / "full"));

  const auto table = Open(AsInt8(HostOnly(3)));
  EXPECT_TRUE(Fails(table->Load(folder / "full"), Code::kInvalidArgument, "key 13 "));
  EXPECT_EQ(Value(table->Size()), 0);
  ASSERT_OK(table->Load(folder / "good"));
  const Contents before = ContentsOf(*table);
  for (const char* name : {"delta", "full"}) {
    EXPECT_TRUE(Fails(table->Load(folder / name), Code::kInvalidArgument, "key 13 "));
    EXPECT_TRUE(Same(ContentsOf(*table), before));
  }
}

TEST(Int8, EveryInstructionSetGivesTheSameBits) {
  const auto run = [](InstructionSet limit) {
    LimitInstructionSet(limit);
    return Exercise(*Open(AsInt8(Tiers("host").MakeConfig(/*dim=*/64 + 32 + 16 + 3))));
  };
  const std::vector<float> baseline = run(InstructionSet::kBaseline);
  EXPECT_EQ(run(InstructionSet::kAvx2), baseline);
  EXPECT_EQ(run(InstructionSet::kAvx512), baseline);
}

TEST_P(Int8Test, TablesOfEveryDtypeInOneSizeClassPoolAsTheyDoAlone) {
  Config config = MakeConfig(/*dim=*/0);
  config.seed.reset();
  config.tables = {{.name = "even", .dim = 24, .dtype = DType::kInt8},
                   {.name = "odd", .dim = 13, .dtype = DType::kInt8},
                   {.name = "wide", .dim = 8},
                   {.name = "half", .dim = 16, .dtype = DType::kFloat16}};
  const auto group = OpenCollection(config);
  Alone alone(config);
  for (size_t i = 0; i < config.tables.size(); ++i) {
    const std::vector<float> rows = RandomFloats(100 * config.tables[i].dim, i);
    ASSERT_OK(group->table(i).Upsert(Range(0, 100), rows));
    ASSERT_OK(alone.table(i).Upsert(Range(0, 100), rows));
  }
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const RandomBatch batch(group->config(), seed, /*distinct_keys=*/150);
    EXPECT_EQ(Value(Lookup(*group, batch)), Value(Lookup(alone, batch))) << seed;
  }
}

TEST(Int8, TakesNoOptimizerEvenAnInheritedOne) {
  const char* const why = "no [optimizer]";
  EXPECT_TRUE(Fails(ParseConfig("dim = 4\ndtype = 'int8'\n[optimizer]\nkind = 'sgd'"),
                    Code::kInvalidArgument, why));
  const std::string shared = "dim = 4\n[optimizer]\nkind = 'sgd'\n[tables.a]\ndtype = 'int8'\n";
  EXPECT_TRUE(Fails(ParseConfig(shared), Code::kInvalidArgument, why));
  EXPECT_OK(ParseConfig(shared + "optimizer = { kind = 'none' }"));
}

TEST(ConvertRows, GivesWhatATableOfThatDtypeStores) {
  constexpr uint32_t kDim = 7;
  const std::vector<Key> keys = {4, 9};
  const std::vector<DType> dtypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                     DType::kInt8};
  const auto stored_as = [&](DType dtype, const std::vector<float>& rows) {
    const auto table = Open({.dim = kDim, .dtype = dtype, .host = {.rows = 64}});
    EXPECT_OK(table->Upsert(keys, rows));
    return Rows(*table, keys);
  };
  const std::vector<float> given = RandomFloats(2 * kDim, 1);
  for (const DType source : dtypes) {
    const RowLayout from{kDim, /*state_dim=*/3, source};
    std::vector<std::byte> rows(2 * from.row_bytes(), std::byte{1});
    for (size_t i = 0; i < 2; ++i)
      EncodeWeights(from, &given[i * kDim], RowLayout::Weights(&rows[i * from.row_bytes()]));
    for (const DType target : dtypes) {
      const RowLayout to{kDim, 0, target};
      std::vector<std::byte> out(2 * to.row_bytes(), std::byte{2});
      ASSERT_OK(ConvertRows(keys, from, rows.data(), to, out.data()));
      std::vector<float> read(2 * kDim);
      for (size_t i = 0; i < 2; ++i)
        DecodeWeights(to, RowLayout::Weights(&out[i * to.row_bytes()]), &read[i * kDim]);
      const std::vector<float> once = stored_as(source, given);
      EXPECT_EQ(read, source == target ? once : stored_as(target, once));
      EXPECT_EQ(std::memcmp(&out[to.row_bytes()], rows.data(), sizeof(RowMeta)), 0);
      EXPECT_EQ(out.back(), std::byte{0});
    }
  }
}

TEST(ConvertRows, RefusesByKeyWhatWouldNotBeFinite) {
  const RowLayout from{.dim = 1};
  const auto convert = [&](float weight, DType dtype) {
    std::vector<std::byte> rows(2 * from.row_bytes());
    EncodeWeights(from, &weight, RowLayout::Weights(&rows[from.row_bytes()]));
    std::vector<std::byte> out(rows.size());
    return ConvertRows(Range(41, 2), from, rows.data(), {1, 0, dtype}, out.data());
  };
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kInt8})
    EXPECT_TRUE(Fails(convert(NAN, dtype), Code::kInvalidArgument, "key 42 "));
  EXPECT_TRUE(Fails(convert(1e5, DType::kFloat16), Code::kInvalidArgument, "key 42 "));
  EXPECT_OK(convert(1e5, DType::kInt8));
  EXPECT_OK(convert(NAN, DType::kFloat32));
}

}  // namespace
}  // namespace embertier::test
