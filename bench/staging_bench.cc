// The host's share of a GPU step: rows read for the GPU and as many written back, in a host tier of
// 20M rows of dim 64 with Adagrad state. Times are in milliseconds.
//
// The peer copies the same rows from and to their addresses, which it knows beforehand.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "api/cli/workload.h"
#include "base/cores.h"
#include "base/pages.h"
#include "base/parallel.h"
#include "bench/cases.h"
#include "engine/core.h"
#include "engine/host/host_tiers.h"

namespace embertier::bench {
namespace {

constexpr size_t kDim = 64;
constexpr int kRounds = 21;

class StagingBench {
 public:
  explicit StagingBench(double scale)
      : ranks_(static_cast<size_t>(20'000'000 * scale)),
        moved_(static_cast<size_t>(116'000 * scale)),
        table_(Must(Table::Open({.dim = kDim,
                                 .optimizer = {.kind = OptimizerKind::kAdagrad},
                                 .host = {.rows = ranks_.size() + ranks_.size() / 16}}))),
        addresses_(ranks_.size()) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    std::vector<float> rows(moved_ * kDim);
    for (size_t first = 0; first < ranks_.size(); first += moved_) {
      std::vector<Key> keys(std::min(moved_, ranks_.size() - first));
      for (size_t i = 0; i < keys.size(); ++i) keys[i] = KeyOfRank(first + i);
      Must(table_->Upsert(keys, std::span(rows).first(keys.size() * kDim)));
      AddressVisitor visitor(&addresses_[first]);
      Must(host_.Run({.keys = keys, .visitor = &visitor}));
    }
  }

  std::vector<Figures> Measure(State& state, const std::vector<int>& threads) {
    std::vector<Contender> contenders = {{[&] { Plain(); }, [&] { Draw(); }}};
    std::vector<double> serial(threads.size());
    for (size_t i = 0; i < threads.size(); ++i) {
      const auto run = [&, i] {
        const std::chrono::nanoseconds before = TimeInParallel();
        serial[i] += Seconds([&] { Ours(); });
        serial[i] -= std::chrono::duration<double>(TimeInParallel() - before).count();
      };
      const auto prepare = [&, i] {
        Draw();
        HostCache::Options options = host_.cache().options();
        options.threads = threads[i];
        host_.set_spread(Spread(options));
      };
      contenders.push_back({run, prepare});
    }
    Interleave(/*rounds=*/0, contenders);
    std::ranges::fill(serial, 0);
    const Timings timings = Interleave(state, contenders, /*warm_ups=*/0);
    std::vector<Figures> all;
    for (size_t i = 0; i < threads.size(); ++i) {
      // One thread's call is one task, so only the others' show what lies outside the tasks.
      const double outside = serial[std::clamp<size_t>(i, 1, threads.size() - 1)];
      all.push_back({{"ms", timings.Median(i + 1) * 1e3},
                     {"times_plain", timings.Speedup(0, i + 1)},
                     {"speedup", timings.Speedup(i + 1, 1)},
                     {"serial_percent", 100 * outside / timings.Total(1)}});
    }
    return all;
  }

 private:
  struct AddressVisitor : RowVisitor {
    explicit AddressVisitor(std::byte** to) : addresses(to) {}
    void Present(RowRefs rows) override {
      for (const RowRef ref : rows) addresses[ref.at] = ref.row;
    }

    std::byte** addresses;
  };

  // The first half are read, and the second written.
  void Draw() {
    for (size_t i = 0; i < 2 * moved_; ++i) {
      std::swap(ranks_[i], ranks_[i + random_() % (ranks_.size() - i)]);
      keys_[i] = KeyOfRank(ranks_[i]);
      rows_[i] = addresses_[ranks_[i]];
    }
  }

  std::byte* Staged(size_t i) const { return staging_.data() + i * row_bytes_; }

  void Ours() {
    const std::span<const Key> keys = keys_;
    Must(host_.ReadRows(keys.first(moved_), Staged(0), found_.data(), [](size_t, size_t) {}));
    Must(host_.WriteRows(keys.last(moved_), Staged(moved_)));
  }

  void Plain() {
    constexpr size_t kAhead = 8;
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (i + kAhead < rows_.size()) PrefetchRange(rows_[i + kAhead], row_bytes_);
      i < moved_ ? memcpy(Staged(i), rows_[i], row_bytes_)
                 : memcpy(rows_[i], Staged(i), row_bytes_);
    }
  }

  std::vector<uint32_t> ranks_;
  const size_t moved_;
  const std::unique_ptr<Table> table_;
  HostTiers& host_ = dynamic_cast<HostTiers&>(Internals::CoreOf(*table_).tiers(0));
  const size_t row_bytes_ = host_.cache().options().row_bytes;
  std::vector<std::byte*> addresses_;  // By rank.
  const Pages staging_ = [this] {
    Pages pages = Must(Pages::Map(2 * moved_ * row_bytes_));
    memset(pages.data(), 0, pages.size());
    return pages;
  }();
  std::vector<Key> keys_ = std::vector<Key>(2 * moved_);
  std::vector<std::byte*> rows_ = std::vector<std::byte*>(2 * moved_);
  std::vector<uint8_t> found_ = std::vector<uint8_t>(moved_);
  std::mt19937_64 random_{1};
};

}  // namespace

void AddCases() {
  const char* given = std::getenv("EMBERTIER_BENCH_SCALE");
  const double scale = given != nullptr ? std::stod(given) : 1;
  std::vector<int> threads = {1};
  for (int count = 2; count < ShareOfCores(); count *= 2) threads.push_back(count);
  threads.push_back(std::max(ShareOfCores(), 2));
  std::vector<std::string> names;
  names.reserve(threads.size());
  for (const int count : threads) names.push_back(absl::StrCat("host/staging/threads", count));
  AddJointCases(names, kRounds,
                [=](State& state) { return StagingBench(scale).Measure(state, threads); });
}

}  // namespace embertier::bench
