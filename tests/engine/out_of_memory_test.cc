// Fails each allocation of each call in turn.
#include <future>

#include "tests/support/allocations.h"
#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

constexpr size_t kDim = 3;

// A write, which leaves out the keys that an earlier try has applied.
using Write = std::function<absl::Status(Table&, std::span<const Key> keys,
                                         std::span<const float> values, int64_t step)>;

const std::map<std::string, Write> kWrites = {
    {"upsert",
     [](Table& table, auto keys, auto values, int64_t) { return table.Upsert(keys, values); }},
    {"erase", [](Table& table, auto keys, auto, int64_t) { return table.Erase(keys); }},
    {"gradients", [](Table& table, auto keys, auto values,
                     int64_t step) { return table.ApplyGradients(keys, values, {.step = step}); }},
    {"insert", [](Table& table, auto keys, auto, int64_t) {
       std::vector<float> rows(keys.size() * kDim);
       return table.Lookup(keys, rows, {.insert = true});
     }}};

class OutOfMemoryModelTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(OutOfMemoryModelTest, (Layouts{"host", "host_ssd"}));

TEST_P(OutOfMemoryModelTest, AFailedWriteSaysWhatItDidAndTouchesNoOtherTable) {
  Config config = MakeConfig(kDim, 64);
  config.dtype = DType::kBFloat16;
  config.optimizer.kind = OptimizerKind::kAdagrad;
  config.eviction.threads = 0;
  const auto table = Open(config);
  const auto model = Open(InMemory(config));
  const auto bystander = Open(InMemory(config));
  const std::vector<Key> everywhere = Range(0, 300);
  ASSERT_OK(bystander->Upsert(everywhere, RandomFloats(everywhere.size() * kDim, 1)));
  const Contents untouched = ContentsOf(*bystander);
  ASSERT_OK(table->Save(folder() / "full"));

  int64_t step = 0;
  int failures = 0;
  for (const auto& named : kWrites) {
    const Write& write = named.second;
    bool happened = true;
    for (uint64_t grace = 0; happened; ++grace) {
      SCOPED_TRACE(named.first + " " + std::to_string(grace));
      std::vector<Key> keys = Range(++step * 37 % 200, 90);
      std::vector<float> values = RandomFloats(keys.size() * kDim, step);
      if (named.first == "erase") {
        for (Table* each : {table.get(), model.get()}) ASSERT_OK(each->Upsert(keys, values));
      }
      ASSERT_OK(write(*model, keys, values, step));
      // A new thread has no scratch yet.
      const absl::Status status = std::async(std::launch::async, [&] {
                                    absl::Status result;
                                    {
                                      const FailingAllocation failing(grace);
                                      try {
                                        result = write(*table, keys, values, step);
                                      } catch (const std::bad_alloc&) {
                                        result =
                                            absl::ResourceExhaustedError("the test's own rows");
                                      }
                                      happened = failing.happened();
                                    }
                                    Rows(*bystander, {0});
                                    return result;
                                  }).get();
      if (!status.ok()) {
        ++failures;
        ASSERT_EQ(status.code(), Code::kResourceExhausted) << status;
        const auto applied = AppliedMask(status).value_or(std::vector<uint8_t>(keys.size()));
        for (size_t i = keys.size(); i-- > 0;) {
          if (applied[i] == 0) continue;
          keys.erase(keys.begin() + i);
          values.erase(values.begin() + i * kDim, values.begin() + (i + 1) * kDim);
        }
        ASSERT_OK(write(*table, keys, values, step));
      }
      ASSERT_TRUE(Same(ContentsOf(*table), ContentsOf(*model)));
    }
  }
  EXPECT_GT(failures, 40);
  EXPECT_TRUE(Same(ContentsOf(*bystander), untouched));

  // The record of changes is right, or says that it is not.
  const absl::Status saved = table->Save(folder() / "delta", {.delta = true});
  if (saved.ok()) {
    ASSERT_OK(bystander->Load(folder() / "full"));
    ASSERT_OK(bystander->Load(folder() / "delta"));
    EXPECT_TRUE(Same(ContentsOf(*bystander), ContentsOf(*model)));
  } else {
    EXPECT_TRUE(Fails(saved, Code::kFailedPrecondition, "save a full snapshot"));
  }
  EXPECT_OK(table->Close());
}

}  // namespace
}  // namespace embertier::test
