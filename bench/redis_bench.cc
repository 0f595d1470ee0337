// The Redis home against the way TensorFlow Recommenders Addons uses Redis: HMGET and HMSET on
// eight hashes, 1,024 keys a command, through stock hiredis.
// Each side has a private server on loopback. EMBERTIER_BENCH_SCALE shrinks the table.
#include <hiredis.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "api/cli/workload.h"
#include "bench/cases.h"
#include "kernels/row_layout.h"
#include "tests/support/redis_server.h"
#include "tiers/redis/redis.h"

namespace embertier::bench {
namespace {

constexpr size_t kBatch = 16384;
constexpr size_t kBatchesPerTurn = 4;
constexpr int kRounds = 15;

void Require(bool condition, const char* what) {
  if (!condition) Must(absl::InternalError(what));
}

class Peer {
 public:
  using Chunk = std::span<const size_t>;

  Peer(int port, size_t row_bytes)
      : context_(redisConnect("127.0.0.1", port), redisFree), row_bytes_(row_bytes) {
    Require(context_ && context_->err == 0, "the peer cannot connect");
    for (size_t i = 0; i < kHashes; ++i) names_[i] = "items{" + std::to_string(i) + "}";
  }

  // Each of TFRA's threads waits for the reply to a command before it sends the next. `pipelined`
  // sends the whole batch first, which keeps the server as busy as many such threads would.
  void Write(std::span<const Key> keys, const std::byte* rows, bool pipelined) {
    Exchange("HMSET", keys, rows, pipelined, [&](Chunk) { Receive(); });
  }

  void Read(std::span<const Key> keys, std::byte* rows, uint8_t* found, bool pipelined) {
    Exchange("HMGET", keys, nullptr, pipelined, [&](Chunk chunk) {
      const ReplyPointer reply = Receive();
      for (size_t i = 0; i < chunk.size(); ++i) {
        const redisReply& row = *reply->element[i];
        found[chunk[i]] = row.type == REDIS_REPLY_STRING;
        if (found[chunk[i]] != 0) std::memcpy(rows + chunk[i] * row_bytes_, row.str, row_bytes_);
      }
    });
  }

 private:
  static constexpr size_t kHashes = 8;
  static constexpr size_t kKeysPerCommand = 1024;
  using ReplyPointer = std::unique_ptr<redisReply, void (*)(void*)>;

  void Exchange(const char* verb, std::span<const Key> keys, const std::byte* rows, bool pipelined,
                const std::function<void(Chunk)>& receive) {
    for (std::vector<size_t>& group : groups_) group.clear();
    for (size_t i = 0; i < keys.size(); ++i) {
      groups_[static_cast<uint64_t>(keys[i]) % kHashes].push_back(i);
    }
    std::vector<Chunk> chunks;
    for (size_t hash = 0; hash < kHashes; ++hash) {
      for (Chunk left = groups_[hash]; !left.empty();) {
        chunks.push_back(left.first(std::min(left.size(), kKeysPerCommand)));
        left = left.subspan(chunks.back().size());
        words_ = {verb, names_[hash].data()};
        sizes_ = {std::strlen(verb), names_[hash].size()};
        for (const size_t i : chunks.back()) {
          words_.push_back(reinterpret_cast<const char*>(&keys[i]));
          sizes_.push_back(sizeof(Key));
          if (rows == nullptr) continue;
          words_.push_back(reinterpret_cast<const char*>(rows + i * row_bytes_));
          sizes_.push_back(row_bytes_);
        }
        redisAppendCommandArgv(context_.get(), static_cast<int>(words_.size()), words_.data(),
                               sizes_.data());
        if (!pipelined) receive(chunks.back());
      }
    }
    if (pipelined) std::ranges::for_each(chunks, receive);
  }

  ReplyPointer Receive() {
    void* reply = nullptr;
    Require(redisGetReply(context_.get(), &reply) == REDIS_OK, "the peer lost its connection");
    ReplyPointer owner(static_cast<redisReply*>(reply), freeReplyObject);
    Require(owner->type != REDIS_REPLY_ERROR, "the peer's command failed");
    return owner;
  }

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  size_t row_bytes_;
  std::array<std::string, kHashes> names_;
  std::array<std::vector<size_t>, kHashes> groups_;
  std::vector<const char*> words_;
  std::vector<size_t> sizes_;
};

double CpuSeconds(const test::RedisServer& server) {
  return std::stod(server.Info("used_cpu_user")) + std::stod(server.Info("used_cpu_sys"));
}

class Comparison {
 public:
  Comparison(uint32_t dim, double scale)
      : layout_{.dim = dim},
        home_(Must(OpenRedisHome({.url = servers_[0].url(), .timeout = std::chrono::minutes(1)},
                                 {.name = "items", .row_bytes = layout_.row_bytes()}))),
        peer_(servers_[1].port(), layout_.weight_bytes()),
        keys_(std::max(kBatchesPerTurn, static_cast<size_t>(48 * scale)) * kBatch),
        rows_(kBatch * layout_.row_bytes(), std::byte{7}) {
    for (size_t i = 0; i < keys_.size(); ++i) keys_[i] = KeyOfRank(i);
    for (size_t first = 0; first < keys_.size(); first += kBatch) {
      Must(home_->Write(std::span(keys_).subspan(first, kBatch), rows_.data()));
      peer_.Write(std::span(keys_).subspan(first, kBatch), rows_.data(), true);
    }
  }

  Figures Read(State& state) {
    std::vector<uint8_t> found(kBatch);
    const auto all_found = [&] { Require(std::ranges::count(found, 0) == 0, "a key is missing"); };
    return Measure(
        state,
        [&](Keys batch) {
          Must(home_->Read(batch, rows_.data(), found.data()));
          all_found();
        },
        [&](Keys batch, bool pipelined) {
          peer_.Read(batch, rows_.data(), found.data(), pipelined);
          all_found();
        });
  }

  Figures Write(State& state) {
    return Measure(
        state, [&](Keys batch) { Must(home_->Write(batch, rows_.data())); },
        [&](Keys batch, bool pipelined) { peer_.Write(batch, rows_.data(), pipelined); });
  }

 private:
  using Keys = std::span<const Key>;

  Contender TurnOf(const std::function<void(Keys)>& call) {
    const auto run = [this, call] {
      for (size_t i = 0; i < kBatchesPerTurn; ++i) call(Keys(keys_).subspan(i * kBatch, kBatch));
    };
    const auto shuffle = [this] {
      for (size_t i = 0; i < kBatchesPerTurn * kBatch; ++i) {
        std::swap(keys_[i], keys_[i + random_() % (keys_.size() - i)]);
      }
    };
    return {run, shuffle};
  }

  Figures Measure(State& state, const std::function<void(Keys)>& ours,
                  const std::function<void(Keys, bool)>& theirs) {
    const std::array before = {CpuSeconds(servers_[0]), CpuSeconds(servers_[1])};
    const Timings timings =
        Interleave(state, {TurnOf(ours), TurnOf([&](Keys batch) { theirs(batch, false); }),
                           TurnOf([&](Keys batch) { theirs(batch, true); })});
    const double millions = kBatchesPerTurn * kBatch * 1e-6;
    const double our_cpu = CpuSeconds(servers_[0]) - before[0];
    const double their_cpu = (CpuSeconds(servers_[1]) - before[1]) / 2;
    return {{"Mkeys/s", millions / timings.Median(0)},
            {"tfra_Mkeys/s", millions / timings.Median(1)},
            {"speedup", timings.Speedup(0, 1)},
            {"speedup_over_pipelined", timings.Speedup(0, 2)},
            {"server_cpu_ratio", our_cpu / their_cpu}};
  }

  const RowLayout layout_;  // Our rows carry 16 bytes of metadata that the peer's do not.
  const std::array<test::RedisServer, 2> servers_;
  const std::unique_ptr<Home> home_;
  Peer peer_;
  std::vector<Key> keys_;
  std::vector<std::byte> rows_;
  std::mt19937_64 random_{1};
};

}  // namespace

void AddCases() {
  const char* const set = std::getenv("EMBERTIER_BENCH_SCALE");
  const double scale = set != nullptr ? std::strtod(set, nullptr) : 1;
  for (const uint32_t dim : {64, 16}) {
    const std::string name = "dim" + std::to_string(dim);
    const auto shared = [=]() -> Comparison& { return Shared<Comparison>(name, dim, scale); };
    AddCase("redis/read/" + name, kRounds, [=](State& state) { return shared().Read(state); });
    AddCase("redis/write/" + name, kRounds, [=](State& state) { return shared().Write(state); });
  }
}

}  // namespace embertier::bench
