// Usage: collection FOLDER
//
// Fits ratings with a table of vectors and a table of biases, which share 1 MiB of memory and one
// directory. Run it again, and it goes on from the last commit.
#include <embertier/collection.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <numeric>
#include <vector>

namespace {

constexpr size_t kDim = 16;
constexpr size_t kBatch = 500;
constexpr embertier::Key kUsers = 20'000;
constexpr embertier::Key kShops = 7;
constexpr int kEpochs = 3;

constexpr const char* kConfig = R"(
name = "ratings"
optimizer = { kind = "sgd", lr = 0.02 }
host.capacity = "1MiB"

[tables.user]
dim = 16

[tables.shop]
dim = 1
optimizer = { kind = "adagrad", lr = 0.1 }
)";

// One pass over the users. Gives the mean squared error.
absl::StatusOr<double> Epoch(embertier::Collection& tables) {
  // One bag for each sample and table: the users' bags, then the shops'.
  std::vector<embertier::Key> keys(2 * kBatch);
  std::vector<int64_t> offsets(keys.size() + 1);
  std::iota(offsets.begin(), offsets.end(), 0);
  const embertier::Bags bags{.keys = keys, .offsets = offsets};
  // For each sample, the user's vector and then the shop's bias.
  constexpr size_t kWidth = kDim + 1;
  std::vector<float> pooled(kBatch * kWidth);
  std::vector<float> grads(pooled.size());

  double loss = 0;
  for (embertier::Key first = 0; first < kUsers; first += kBatch) {
    std::iota(keys.begin(), keys.begin() + kBatch, first);
    for (size_t i = 0; i < kBatch; ++i) keys[kBatch + i] = keys[i] % kShops;
    if (absl::Status status = tables.LookupPooled({}, bags, pooled); !status.ok()) return status;
    for (size_t i = 0; i < kBatch; ++i) {
      const auto rating = static_cast<float>(keys[i] % 3 + keys[kBatch + i] % 2);
      const float* row = &pooled[i * kWidth];
      const float error = std::accumulate(row, row + kWidth, -rating);
      std::fill_n(&grads[i * kWidth], kWidth, error);
      loss += static_cast<double>(error) * error;
    }
    if (absl::Status status = tables.ApplyPooledGradients({}, bags, grads); !status.ok()) {
      return status;
    }
  }
  return loss / kUsers;
}

absl::Status Train(const char* folder) {
  absl::StatusOr<embertier::Config> config = embertier::ParseConfig(kConfig);
  if (!config.ok()) return config.status();
  config->ssd.emplace().path = folder;
  const auto opened = embertier::Collection::Open(*config);
  if (!opened.ok()) return opened.status();
  embertier::Collection& tables = **opened;

  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const absl::StatusOr<double> loss = Epoch(tables);
    if (!loss.ok()) return loss.status();
    if (const auto commit = tables.Commit(); !commit.ok()) return commit.status();
    std::printf("step %" PRId64 ": loss %.6f\n", tables.table(0).step(), *loss);
  }

  const absl::StatusOr<embertier::Stats> stats = tables.GetStats();
  if (!stats.ok()) return stats.status();
  for (const embertier::TableStats& table : stats->tables) {
    std::printf("%s: %" PRIu64 " rows\n", table.name.c_str(), table.rows);
  }
  return tables.Close();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s FOLDER\n", argv[0]);
    return 2;
  }
  const absl::Status status = Train(argv[1]);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
