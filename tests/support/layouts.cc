#include "tests/support/layouts.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "absl/strings/match.h"
#include "api/cli/workload.h"
#include "engine/gpu/gpu_pipeline.h"
#include "tests/support/redis_server.h"

namespace embertier::test {
namespace {

void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

std::vector<uint32_t> Bits(const std::vector<float>& values, size_t row, size_t width) {
  std::vector<uint32_t> bits(width);
  for (size_t i = 0; i < width; ++i) bits[i] = std::bit_cast<uint32_t>(values[row * width + i]);
  return bits;
}

Layouts Having(const std::vector<std::string>& any) {
  Layouts layouts = AllLayouts();
  std::erase_if(layouts, [&](const std::string& layout) {
    return std::ranges::none_of(any,
                                [&](const auto& tier) { return absl::StrContains(layout, tier); });
  });
  return layouts;
}

}  // namespace

Layouts AllLayouts() {
  Layouts layouts;
  for (const std::string top : {"", "gpu_", "cuda_"}) {
    for (const char* rest : {"host", "host_redis", "host_ssd", "host_redis_ssd"}) {
      layouts.push_back(top + rest);
    }
  }
  layouts.emplace_back("host_rocksdb");
  return layouts;
}

Layouts StoreLayouts() { return Having({"redis", "ssd", "rocksdb"}); }
Layouts SsdLayouts() { return Having({std::string("ssd"), std::string("rocksdb")}); }

Tiers::Tiers(std::string layout) : layout_(std::move(layout)) {}
Tiers::~Tiers() = default;

bool Tiers::has(const std::string& tier) const {
  return absl::StrContains(layout_, tier) || (tier == "ssd" && has("rocksdb"));
}

RedisServer& Tiers::redis() {
  if (!redis_) redis_ = std::make_unique<RedisServer>();
  return *redis_;
}

Config Tiers::MakeConfig(size_t dim, uint64_t cache_rows, const std::string& name) {
  Config config{.name = name, .dim = dim, .seed = 7};
  config.initializer.kind = InitializerKind::kNormal;
  if (const char* threads = std::getenv("EMBERTIER_TEST_THREADS"))
    config.threads = std::stoi(threads);
  if (has("gpu") || has("cuda")) {
    config.gpu = GpuConfig{.rows = cache_rows, .device = has("gpu") ? GpuConfig::kEmulated : 0};
  }
  if (has("redis")) {
    // A loaded machine must not look like a stalled server.
    config.redis = RedisConfig{.url = redis().url(), .timeout = std::chrono::seconds(30)};
  }
  if (has("ssd")) {
    config.ssd =
        SsdConfig{.path = folder_ / ("ssd-" + std::to_string(std::hash<std::string>()(name))),
                  .engine = has("rocksdb") ? SsdEngine::kRocksDb : SsdEngine::kLog};
  }
  if (config.redis || config.ssd) config.host.rows = cache_rows;
  return config;
}

void LayoutTest::SetUp() {
  if (!has("cuda")) return;
  const absl::Status gpu = ProbeGpu({.rows = 1}).status();
  if (!gpu.ok()) GTEST_SKIP() << gpu.message();
}

std::unique_ptr<Table> Open(const Config& config) { return Value(Table::Open(config)); }

Config InMemory(Config config) {
  config.gpu.reset();
  config.host = {};
  config.redis.reset();
  config.ssd.reset();
  return config;
}

std::vector<Key> Range(Key first, size_t count) {
  std::vector<Key> keys(count);
  for (Key& key : keys) key = first++;
  return keys;
}

std::vector<float> RandomFloats(size_t count, uint64_t seed) {
  std::vector<float> values(count);
  uint64_t state = Mix64(seed + 1);
  for (float& value : values) {
    value = static_cast<float>(Mix64(state += kGoldenRatio) >> 40) * 0x1p-23F - 1;
  }
  return values;
}

std::vector<float> Rows(Table& table, const std::vector<Key>& keys) {
  std::vector<float> rows(keys.size() * table.dim());
  Must(table.Lookup(keys, rows));
  return rows;
}

void TrainStep(Table& table, size_t keys, size_t batch) {
  const int64_t step = table.step();
  std::vector<Key> ids(batch);
  KeySampler(keys, 0.7, step).Fill(ids);
  std::vector<float> grads = Rows(table, ids);
  const std::vector<float> targets = RandomFloats(grads.size(), step);
  for (size_t i = 0; i < grads.size(); ++i) grads[i] -= targets[i];
  Must(table.ApplyGradients(ids, grads));
}

Contents ContentsOf(Table& table) {
  Contents contents{.step = table.step()};
  const std::unique_ptr<Exporter> exporter = Value(table.Export());
  for (ExportBatch batch; Value(exporter->Next(batch));) {
    for (size_t i = 0; i < batch.keys.size(); ++i) {
      const Contents::Row row{Bits(batch.weights, i, table.dim()),
                              Bits(batch.state, i, table.state_dim()), batch.steps[i]};
      if (!contents.rows.emplace(batch.keys[i], row).second) {
        throw std::runtime_error("exported twice: key " + std::to_string(batch.keys[i]));
      }
    }
  }
  if (const uint64_t size = Value(table.Size()); size != contents.rows.size()) {
    throw std::runtime_error("the size is " + std::to_string(size) + ", but the export has " +
                             std::to_string(contents.rows.size()));
  }
  return contents;
}

testing::AssertionResult Same(const Contents& actual, const Contents& expected) {
  if (actual.step != expected.step || actual.rows.size() != expected.rows.size()) {
    return testing::AssertionFailure()
           << actual.rows.size() << " rows at step " << actual.step << ", not "
           << expected.rows.size() << " at step " << expected.step;
  }
  for (const auto& [key, row] : expected.rows) {
    const auto found = actual.rows.find(key);
    if (found == actual.rows.end()) return testing::AssertionFailure() << "no key " << key;
    if (found->second == row) continue;
    return testing::AssertionFailure() << "key " << key << " differs in its "
                                       << (found->second.weights != row.weights ? "weights"
                                           : found->second.state != row.state   ? "state"
                                                                                : "step");
  }
  return testing::AssertionSuccess();
}

}  // namespace embertier::test
