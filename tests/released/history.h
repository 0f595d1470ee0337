// What the tables in tests/fixtures/released went through. The release compiles this too, so it
// uses only the public API of that time, and it never changes. Failures throw.
#ifndef EMBERTIER_TESTS_RELEASED_HISTORY_H_
#define EMBERTIER_TESTS_RELEASED_HISTORY_H_

#include <limits>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "embertier/table.h"

namespace embertier::released {

inline constexpr size_t kDim = 3;

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// The seed comes from the name.
inline Config ItemsConfig(DType dtype) {
  Config config;
  config.name = "items";
  config.dim = kDim;
  config.dtype = dtype;
  config.initializer.kind = InitializerKind::kNormal;
  config.optimizer.kind = OptimizerKind::kAdam;
  config.optimizer.lr = 0.01;
  return config;
}

// Those of `keys` that the table's shard owns.
inline std::vector<Key> Own(const Table& table, std::vector<Key> keys) {
  const ShardConfig shard = table.config().shard;
  std::erase_if(keys, [&](Key key) { return ShardOf(key, shard.count) != shard.rank; });
  return keys;
}

// Each step pulls a few rows towards 1, and accumulates into two.
inline void Train(Table& table, int steps) {
  using Limits = std::numeric_limits<Key>;
  for (int i = 0; i < steps; ++i) {
    const Key step = table.step();
    const Key extreme = step % 2 == 0 ? Limits::min() : Limits::max();
    const std::vector<Key> keys = Own(table, {0, step, step, step + 1, -step, step << 40, extreme});
    std::vector<float> grads(keys.size() * kDim);
    Must(table.Lookup(keys, grads));
    for (float& grad : grads) grad -= 1;
    Must(table.ApplyGradients(keys, grads));
    const std::vector<Key> nudged = Own(table, {0, -step - 1});
    Must(table.Accumulate(nudged, std::vector<float>(nudged.size() * kDim, 0.001F)));
  }
}

// The stages, each of which follows the one before.

inline void UpToFirst(Table& table) { Train(table, 3); }

inline void UpToSaved(Table& table) {
  Must(table.Erase(Own(table, {1, -2})));
  Train(table, 3);
}

inline void UpToLast(Table& table) {
  Must(table.Erase(Own(table, {2, -4, 6, Key{3} << 40})));
  Train(table, 2);
}

inline void UpToTrained(Table& table) { Train(table, 4); }

// The table's step, then a line for each row: its key, step, weights and state, all exact.
inline std::string Listing(Table& table) {
  const auto exporter = table.Export();
  Must(exporter.status());
  std::multimap<Key, std::string> lines;
  for (ExportBatch batch;;) {
    const absl::StatusOr<bool> more = (*exporter)->Next(batch);
    Must(more.status());
    if (!*more) break;
    for (size_t i = 0; i < batch.keys.size(); ++i) {
      std::ostringstream line;
      line << batch.keys[i] << ' ' << batch.steps[i] << std::hexfloat;
      for (const std::vector<float>* values : {&batch.weights, &batch.state}) {
        const size_t width = values->size() / batch.keys.size();
        for (size_t j = 0; j < width; ++j) line << ' ' << (*values)[i * width + j];
      }
      lines.emplace(batch.keys[i], line.str());
    }
  }
  std::string text = "step " + std::to_string(table.step()) + "\n";
  for (const auto& [key, line] : lines) text += line + "\n";
  return text;
}

}  // namespace embertier::released

#endif  // EMBERTIER_TESTS_RELEASED_HISTORY_H_
