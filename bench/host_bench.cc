// The host tier through Table, against libcuckoo as TFRA uses it and against a dense array.
#include <array>
#include <cmath>
#include <cstring>
#include <libcuckoo/cuckoohash_map.hh>
#include <thread>

#include "api/cli/workload.h"
#include "base/pages.h"
#include "bench/cases.h"
#include "embertier/table.h"

// The peers get wide vectors too.
#ifdef __x86_64__
#define WIDE [[gnu::target("avx2"), gnu::flatten]]
#else
#define WIDE
#endif

namespace embertier::bench {
namespace {

constexpr size_t kKeys = 4 << 20;
constexpr size_t kBatch = 16384;
constexpr size_t kBatchesPerTurn = 24;
constexpr int kRounds = 7;
constexpr float kRate = 0.05F;

struct Batch {
  std::vector<Key> keys;
  std::vector<uint32_t> places;  // In the dense array.
};

// Ranks are scattered, so that no contender finds the hot rows side by side.
uint32_t PlaceOf(uint64_t rank) { return rank * 2654435761U % kKeys; }

// Every turn has batches of its own, or the processor's cache would remember them.
std::vector<Batch> MakeBatches(double exponent) {
  KeySampler sampler(kKeys, exponent, 1);
  std::vector<Batch> batches(2 * kBatchesPerTurn * (kRounds + 1));
  for (Batch& batch : batches) {
    for (size_t i = 0; i < kBatch; ++i) {
      batch.places.push_back(PlaceOf(sampler.NextRank()));
      batch.keys.push_back(KeyOfRank(batch.places.back()));
    }
  }
  return batches;
}

struct MixHash {
  size_t operator()(Key key) const { return Mix64(static_cast<uint64_t>(key)); }
};

template <size_t kDim>
class Comparison {
 public:
  using Row = std::array<float, kDim>;
  using Cuckoo = libcuckoo::cuckoohash_map<Key, Row, MixHash>;

  static void AddCases() {
    const std::string group = "host/dim" + std::to_string(kDim);
    for (const char* operation : {"lookup", "upsert", "adagrad"}) {
      for (const bool zipf : {false, true}) {
        for (const size_t threads : {1, 2}) {
          const std::string name = group + "/" + operation + (zipf ? "/zipf/" : "/uniform/") +
                                   std::to_string(threads) + "t";
          AddCase(name, kRounds, [=](State& state) {
            return Shared<Comparison>(group).Measure(state, operation, zipf, threads);
          });
        }
      }
    }
  }

 private:
  // One thread's arrays, aligned as a framework's tensors are.
  struct Buffers {
    Pages memory = Must(Pages::Map(4 * kBatch * sizeof(Row)));
    Row* rows = reinterpret_cast<Row*>(memory.data());
    Row* grads = rows + kBatch;
    Row* accumulators = grads + kBatch;

    Buffers() { std::fill_n(grads[0].data(), kBatch * kDim, 0.01F); }
    static std::span<float> Floats(Row* array) { return {array[0].data(), kBatch * kDim}; }
  };
  using Work = std::function<void(const Batch&, Buffers&)>;

  std::unique_ptr<Table> FilledTable(const OptimizerConfig& optimizer) {
    // The peer's calls use one core.
    auto table = Must(
        Table::Open({.dim = kDim, .optimizer = optimizer, .host = {.rows = kKeys}, .threads = 1}));
    std::vector<Key> keys(kBatch);
    for (size_t first = 0; first < kKeys; first += kBatch) {
      for (size_t i = 0; i < kBatch; ++i) keys[i] = KeyOfRank(first + i);
      Must(table->Upsert(keys, Buffers::Floats(buffers_[0].grads)));
    }
    return table;
  }

  static std::unique_ptr<Cuckoo> FilledCuckoo() {
    auto map = std::make_unique<Cuckoo>(kKeys + kKeys / 4);
    for (size_t place = 0; place < kKeys; ++place) map->insert(KeyOfRank(place), Row{});
    return map;
  }

  WIDE static void Find(const Cuckoo& map, const Batch& batch, Row* rows) {
    for (size_t i = 0; i < kBatch; ++i) map.find(batch.keys[i], rows[i]);
  }

  WIDE static void Insert(Cuckoo& map, const Batch& batch, const Row* rows) {
    for (size_t i = 0; i < kBatch; ++i) map.insert_or_assign(batch.keys[i], rows[i]);
  }

  WIDE static void Adagrad(Buffers& buffers) {
    for (size_t i = 0; i < kBatch; ++i) {
      const Row grad = buffers.grads[i];
      Row weights = buffers.rows[i];
      Row sums = buffers.accumulators[i];
      for (size_t c = 0; c < kDim; ++c) {
        sums[c] += grad[c] * grad[c];
        weights[c] -= kRate * grad[c] / (std::sqrt(sums[c]) + 1e-10F);
      }
      buffers.rows[i] = weights;
      buffers.accumulators[i] = sums;
    }
  }

  WIDE static void Gather(const Row* dense, const Batch& batch, Row* rows) {
    constexpr size_t kAhead = 16;
    for (size_t i = 0; i < kBatch; ++i) {
      const Row& later = dense[batch.places[std::min(i + kAhead, kBatch - 1)]];
      for (size_t c = 0; c < kDim; c += 16) __builtin_prefetch(&later[c]);
      std::memcpy(&rows[i], &dense[batch.places[i]], sizeof(Row));
    }
  }

  std::vector<Work> Contenders(const std::string& operation) {
    if (!weights_) weights_ = FilledCuckoo();
    if (operation == "adagrad") {
      if (!trained_) trained_ = FilledTable({.kind = OptimizerKind::kAdagrad, .lr = kRate});
      if (!accumulators_) accumulators_ = FilledCuckoo();
      return {[this](const Batch& batch, Buffers& own) {
                Must(trained_->ApplyGradients(batch.keys, Buffers::Floats(own.grads)));
              },
              [this](const Batch& batch, Buffers& own) {
                Find(*weights_, batch, own.rows);
                Find(*accumulators_, batch, own.accumulators);
                Adagrad(own);
                Insert(*weights_, batch, own.rows);
                Insert(*accumulators_, batch, own.accumulators);
              }};
    }
    if (!plain_) plain_ = FilledTable({});
    if (operation == "upsert") {
      return {[this](const Batch& batch, Buffers& own) {
                Must(plain_->Upsert(batch.keys, Buffers::Floats(own.grads)));
              },
              [this](const Batch& batch, Buffers& own) { Insert(*weights_, batch, own.grads); }};
    }
    if (dense_.data() == nullptr) {
      dense_ = Must(Pages::Map(kKeys * sizeof(Row)));
      std::memset(dense_.data(), 1, dense_.size());
    }
    return {[this](const Batch& batch, Buffers& own) {
              Must(plain_->Lookup(batch.keys, Buffers::Floats(own.rows)));
            },
            [this](const Batch& batch, Buffers& own) { Find(*weights_, batch, own.rows); },
            [this](const Batch& batch, Buffers& own) {
              Gather(reinterpret_cast<const Row*>(dense_.data()), batch, own.rows);
            }};
  }

  Figures Measure(State& state, const std::string& operation, bool zipf, size_t threads) {
    std::vector<Batch>& batches = zipf ? zipf_ : uniform_;
    if (batches.empty()) batches = MakeBatches(zipf ? 1.05 : 0);
    std::vector<Contender> contenders;
    for (const Work& work : Contenders(operation)) {
      contenders.push_back({.run = [&, work, next = size_t{0}]() mutable {
        const auto share = [&](size_t thread) {
          for (size_t i = 0; i < kBatchesPerTurn; ++i) {
            work(batches[next + thread * kBatchesPerTurn + i], buffers_[thread]);
          }
        };
        second_.Run(threads == 2 ? std::function<void()>([&] { share(1); }) : nullptr,
                    [&] { share(0); });
        next = (next + 2 * kBatchesPerTurn) % batches.size();
      }});
    }
    const Timings timings = Interleave(state, contenders);
    const double keys = static_cast<double>(threads * kBatchesPerTurn * kBatch) / 1e6;
    Figures figures = {{"Mkeys/s", keys / timings.Median(0)},
                       {"libcuckoo_Mkeys/s", keys / timings.Median(1)},
                       {"vs_libcuckoo", timings.Speedup(0, 1)}};
    if (contenders.size() > 2) figures["of_dense"] = timings.Speedup(0, 2);
    return figures;
  }

  // Lives as long as a trainer's threads do, so that no turn pays for starting one.
  class SecondThread {
   public:
    ~SecondThread() {
      Signal(kStop);
      thread_.join();
    }

    void Run(std::function<void()> there, const std::function<void()>& here) {
      work_ = std::move(there);
      if (work_) Signal(kBusy);
      here();
      phase_.wait(kBusy);
    }

   private:
    enum Phase { kIdle, kBusy, kStop };

    void Signal(Phase phase) {
      phase_ = phase;
      phase_.notify_all();
    }

    std::function<void()> work_;
    std::atomic<Phase> phase_{kIdle};
    std::thread thread_{[this] {
      for (phase_.wait(kIdle); phase_ != kStop; phase_.wait(kIdle)) {
        work_();
        Signal(kIdle);
      }
    }};
  };

  std::vector<Batch> uniform_;
  std::vector<Batch> zipf_;
  std::array<Buffers, 2> buffers_;
  std::unique_ptr<Table> plain_;
  std::unique_ptr<Table> trained_;
  std::unique_ptr<Cuckoo> weights_;
  std::unique_ptr<Cuckoo> accumulators_;
  Pages dense_;
  SecondThread second_;
};

}  // namespace

void AddCases() {
  Comparison<64>::AddCases();
  Comparison<16>::AddCases();
}

}  // namespace embertier::bench
