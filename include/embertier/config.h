// The settings of a table or a collection: the config file as a plain struct. docs/config.md
// describes each one.
#ifndef EMBERTIER_CONFIG_H_
#define EMBERTIER_CONFIG_H_

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embertier/types.h"

namespace embertier {

enum class InitializerKind { kZeros, kConstant, kUniform, kNormal, kTruncatedNormal };

struct InitializerConfig {
  InitializerKind kind = InitializerKind::kZeros;
  double value = 0;
  double low = -0.05;
  double high = 0.05;
  double mean = 0;
  double stddev = 0.05;

  bool operator==(const InitializerConfig&) const = default;
};

enum class OptimizerKind {
  kNone,
  kSgd,
  kAdagrad,
  kRowwiseAdagrad,
  kAdam,
  kAdamW,
  kFtrl,
  kExternal
};

// An unset value takes the default of the optimizer's kind.
struct OptimizerConfig {
  OptimizerKind kind = OptimizerKind::kNone;
  std::optional<double> lr;
  std::optional<double> eps;
  std::optional<double> weight_decay;
  std::optional<double> initial_accumulator;
  double momentum = 0;
  bool eps_inside_sqrt = false;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double l1 = 0;
  double l2 = 0;
  double beta = 0;
  std::vector<std::string> slots;   // kExternal: each holds `dim` floats.
  std::vector<double> slot_values;  // kExternal: each slot's first value; zeros if empty.

  bool operator==(const OptimizerConfig&) const = default;
};

struct AdmissionConfig {
  int min_count = 1;  // A key gets its row with this many gradient calls that have it.

  bool operator==(const AdmissionConfig&) const = default;
};

// When a gradient call brings the step to or past a multiple of `every_steps`, the rows that were
// last written more than `after_steps` ago are erased.
struct ExpiryConfig {
  int64_t after_steps = 0;  // With 0, rows never expire.
  int64_t every_steps = 0;  // With 0, a tenth of `after_steps`.

  bool operator==(const ExpiryConfig&) const = default;
};

enum class EvictionPolicy { kAdaptive, kLru, kLfu, kScore };

struct EvictionConfig {
  EvictionPolicy policy = EvictionPolicy::kAdaptive;
  int threads = 1;  // With 0, callers write rows down when they need room.
};

// Who says which shard a key belongs to: ShardOf, or the caller.
enum class ShardBy { kKey, kCaller };

struct ShardConfig {
  int rank = 0;
  int count = 1;
  ShardBy by = ShardBy::kKey;

  bool operator==(const ShardConfig&) const = default;
};

// Each bounded tier takes `capacity` in bytes or `rows`, not both. 0 means unset.

struct GpuConfig {
  static constexpr int kLocalRank = -1;  // The device that LOCAL_RANK names.
  static constexpr int kEmulated = -2;   // The same kernels on the CPU, for tests.

  uint64_t capacity = 0;
  uint64_t rows = 0;
  int device = 0;
  bool optional = false;
};

enum class WhenFull { kRefuse, kDrop };

struct HostConfig {
  uint64_t capacity = 0;  // 1 GiB if neither is set.
  uint64_t rows = 0;
  WhenFull when_full = WhenFull::kRefuse;
};

struct RedisConfig {
  std::string url;
  uint64_t capacity = 0;  // Unbounded if neither is set.
  uint64_t rows = 0;
  std::chrono::milliseconds timeout{2000};
  std::filesystem::path tls_ca;  // The system's certificates if empty.
  std::filesystem::path tls_cert;
  std::filesystem::path tls_key;
};

enum class SsdEngine { kLog, kRocksDb };

struct SsdConfig {
  std::filesystem::path path;
  std::optional<SsdEngine> engine;  // Unset: the directory's own, or kLog for a new one.
  uint64_t capacity = 0;            // Unbounded if neither is set.
  uint64_t rows = 0;
  bool direct_io = false;
  int keep_commits = 2;
};

// One table of a collection. What is unset comes from the Config, except the seed.
struct TableConfig {
  std::string name;
  size_t dim = 0;
  std::optional<DType> dtype;
  std::optional<uint64_t> seed;  // Derived from `name` if unset.
  std::optional<InitializerConfig> initializer;
  std::optional<OptimizerConfig> optimizer;
  std::optional<AdmissionConfig> admission;
  std::optional<ExpiryConfig> expiry;
};

struct Config {
  std::string name;
  size_t dim = 0;
  DType dtype = DType::kFloat32;
  std::optional<uint64_t> seed;  // Derived from `name` if unset.
  bool read_only = false;
  // With `read_only` and a Redis home: a cached row older than this is read again.
  std::chrono::milliseconds max_staleness{10000};

  InitializerConfig initializer;
  OptimizerConfig optimizer;
  EvictionConfig eviction;
  ShardConfig shard;

  std::optional<GpuConfig> gpu;
  HostConfig host;
  std::optional<RedisConfig> redis;
  std::optional<SsdConfig> ssd;

  // Polled by long calls on the caller's thread. True makes the call return Cancelled.
  std::function<bool()> interrupted;

  // With any, this is the config of a Collection. A tier's `rows` then counts the widest rows.
  std::vector<TableConfig> tables;

  int threads = 0;  // The cores that one call may use. With 0, this process's share of them.

  AdmissionConfig admission;
  ExpiryConfig expiry;

  // While Redis is away, a cached row serves for this long past `max_staleness`.
  std::chrono::milliseconds stale_if_error{0};
};

// Reads a TOML file. Relative paths in it start at the file's folder.
EMBERTIER_API absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path);

// Reads TOML text. Relative paths in it start at the working directory.
EMBERTIER_API absl::StatusOr<Config> ParseConfig(std::string_view text);

// TOML that ParseConfig reads back as `config`, passwords included.
EMBERTIER_API std::string FormatConfig(const Config& config);

// The checks that Table::Open makes before it touches any tier.
EMBERTIER_API absl::Status ValidateConfig(const Config& config);

}  // namespace embertier

#endif  // EMBERTIER_CONFIG_H_
