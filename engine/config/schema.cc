#include "engine/config/schema.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/names.h"
#include "base/status.h"
#include "engine/config/values.h"

namespace embertier::settings {
namespace {

constexpr size_t kMaxSlots = 16;

template <typename Enum>
struct OneOf {
  static constexpr Choice kChoice{kNames<Enum>};

  static absl::StatusOr<Enum> Read(const Value& value) {
    ASSIGN_OR_RETURN(const size_t index, kChoice.Read(value));
    return static_cast<Enum>(index);
  }
  static absl::Status Check(Enum value) { return kChoice.Check(static_cast<size_t>(value)); }
  static std::string Write(Enum value) { return kChoice.Write(static_cast<size_t>(value)); }
};

template <typename T, typename Type>
absl::Status ReadInto(T& member, const Type& type, const Value& value) {
  ASSIGN_OR_RETURN(member, type.Read(value));
  return absl::OkStatus();
}

class Builder {
 public:
  void Section(const char* section) { section_ = section; }

  template <typename T, typename Type>
  Field& Add(const char* key, T& member, Type type) {
    return fields_.emplace_back(
        Field{section_, key, [&member, type](const Value& v) { return ReadInto(member, type, v); },
              [&member, type] { return type.Check(member); },
              [&member, type] { return type.Write(member); }});
  }

  template <typename T, typename Type>
  Field& Add(const char* key, std::optional<T>& member, Type type) {
    return fields_.emplace_back(
        Field{section_, key, [&member, type](const Value& v) { return ReadInto(member, type, v); },
              [&member, type] { return member ? type.Check(*member) : absl::OkStatus(); },
              [&member, type] { return member ? type.Write(*member) : std::string(); }});
  }

  // A list with an item for each slot.
  template <typename T, typename Type>
  Field& Add(const char* key, std::vector<T>& member, Type type) {
    const auto read = [&member, type](const Value& list) {
      if (list.type != Value::Type::kList) return absl::InvalidArgumentError("must be a list");
      for (const Value& item : list.items) {
        RETURN_IF_ERROR(ReadInto(member.emplace_back(), type, item));
      }
      return absl::OkStatus();
    };
    const auto check = [&member, type] {
      if (member.size() > kMaxSlots) {
        return absl::InvalidArgumentError(absl::StrCat("has more than ", kMaxSlots, " items"));
      }
      for (const T& item : member) RETURN_IF_ERROR(type.Check(item));
      return absl::OkStatus();
    };
    const auto write = [&member, type] {
      std::string items;
      for (const T& item : member) {
        absl::StrAppend(&items, items.empty() ? "[" : ", ", type.Write(item));
      }
      return items.empty() ? items : items + "]";
    };
    return fields_.emplace_back(Field{section_, key, read, check, write});
  }

  void AddPath(const char* key, std::filesystem::path& member) {
    Add(key, member, Path{}).path = &member;
  }

  template <typename Tier>
  void AddBounds(Tier& tier) {
    Add("capacity", tier.capacity, Capacity{});
    Add("rows", tier.rows, Rows{});
  }

  std::vector<Field> Take() { return std::move(fields_); }

 private:
  const char* section_ = "";
  std::vector<Field> fields_;
};

// Makes `field` apply only while `kind` is one of `kinds`.
template <typename Kind>
void Limit(Field& field, const Kind& kind, const std::vector<Kind>& kinds) {
  field.misfit = [&kind, kinds] {
    if (std::ranges::find(kinds, kind) != kinds.end()) return std::string();
    const auto name = [](std::string* out, Kind each) { out->append(NameOf(each)); };
    return absl::StrCat("does not apply to kind = \"", NameOf(kind),
                        "\"; remove it, or set kind to ", kinds.size() > 1 ? "one of " : "",
                        absl::StrJoin(kinds, ", ", name));
  };
}

template <typename ConfigOrTable>
void AddRowKeys(Builder& keys, ConfigOrTable& config) {
  keys.Add("dim", config.dim, Dim{});
  keys.Add("dtype", config.dtype, OneOf<DType>{});
  keys.Add("seed", config.seed, Seed{});
}

void AddInitializer(Builder& keys, InitializerConfig& config) {
  using enum InitializerKind;
  const auto add = [&](const char* key, double& member, Real::Range range,
                       const std::vector<InitializerKind>& kinds) {
    Limit(keys.Add(key, member, Real{range}), config.kind, kinds);
  };
  keys.Section("initializer");
  keys.Add("kind", config.kind, OneOf<InitializerKind>{});
  add("value", config.value, Real::kAny, {kConstant});
  add("low", config.low, Real::kAny, {kUniform});
  add("high", config.high, Real::kAny, {kUniform});
  add("mean", config.mean, Real::kAny, {kNormal, kTruncatedNormal});
  add("stddev", config.stddev, Real::kNotNegative, {kNormal, kTruncatedNormal});
}

void AddOptimizer(Builder& keys, OptimizerConfig& config) {
  using enum OptimizerKind;
  const auto add = [&](const char* key, auto& member, auto type,
                       const std::vector<OptimizerKind>& kinds) {
    Limit(keys.Add(key, member, type), config.kind, kinds);
  };
  constexpr Real kAmount{Real::kNotNegative};
  keys.Section("optimizer");
  keys.Add("kind", config.kind, OneOf<OptimizerKind>{});
  add("lr", config.lr, kAmount, {kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kAdamW, kFtrl});
  add("momentum", config.momentum, kAmount, {kSgd});
  add("weight_decay", config.weight_decay, kAmount, {kSgd, kAdamW});
  add("eps", config.eps, kAmount, {kAdagrad, kRowwiseAdagrad, kAdam, kAdamW});
  add("eps_inside_sqrt", config.eps_inside_sqrt, Flag{}, {kAdagrad});
  add("initial_accumulator", config.initial_accumulator, kAmount,
      {kAdagrad, kRowwiseAdagrad, kFtrl});
  add("beta1", config.beta1, Real{Real::kBelowOne}, {kAdam, kAdamW});
  add("beta2", config.beta2, Real{Real::kBelowOne}, {kAdam, kAdamW});
  add("l1", config.l1, kAmount, {kFtrl});
  add("l2", config.l2, kAmount, {kFtrl});
  add("beta", config.beta, kAmount, {kFtrl});
  add("slots", config.slots, Text{128}, {kExternal});
  add("slot_values", config.slot_values, Real{Real::kAny}, {kExternal});
}

void AddAdmission(Builder& keys, AdmissionConfig& config) {
  keys.Section("admission");
  // Counts are stored as float32, which is exact far beyond that.
  keys.Add("min_count", config.min_count, Integer{1, 1'000'000});
}

void AddExpiry(Builder& keys, ExpiryConfig& config) {
  constexpr Integer kSteps{0, int64_t{1} << 62};
  keys.Section("expiry");
  keys.Add("after_steps", config.after_steps, kSteps);
  keys.Add("every_steps", config.every_steps, kSteps);
}

void AddTiers(Builder& keys, Config& config) {
  if (config.gpu) {
    keys.Section("gpu");
    keys.AddBounds(*config.gpu);
    keys.Add("device", config.gpu->device, Device{});
    keys.Add("optional", config.gpu->optional, Flag{});
  }
  keys.Section("host");
  keys.AddBounds(config.host);
  keys.Add("when_full", config.host.when_full, OneOf<WhenFull>{});
  if (config.redis) {
    keys.Section("redis");
    keys.Add("url", config.redis->url, Text{65536}).secret = true;
    keys.AddBounds(*config.redis);
    keys.Add("timeout", config.redis->timeout, Duration{std::chrono::milliseconds(1)});
    keys.AddPath("tls_ca", config.redis->tls_ca);
    keys.AddPath("tls_cert", config.redis->tls_cert);
    keys.AddPath("tls_key", config.redis->tls_key);
  }
  if (config.ssd) {
    keys.Section("ssd");
    keys.AddPath("path", config.ssd->path);
    keys.Add("engine", config.ssd->engine, OneOf<SsdEngine>{});
    keys.AddBounds(*config.ssd);
    keys.Add("direct_io", config.ssd->direct_io, Flag{});
    keys.Add("keep_commits", config.ssd->keep_commits, Integer{1, 1000});
  }
}

// `prefix` goes before the name of each section.
void Write(const std::vector<Field>& fields, const std::string& prefix, std::string& text) {
  std::string_view section;
  for (const Field& field : fields) {
    if (section != field.section) absl::StrAppend(&text, "\n[", prefix, field.section, "]\n");
    section = field.section;
    if (!field.misfit().empty()) continue;
    const std::string value = field.write();
    if (!value.empty()) absl::StrAppend(&text, field.key, " = ", value, "\n");
  }
}

}  // namespace

std::string Field::Name() const {
  return *section == '\0' ? key : absl::StrCat("[", section, "] ", key);
}

std::string Field::Describe(const std::string& value, absl::string_view problem) const {
  // A URL under the wrong key still holds its password.
  const bool hidden = secret || value.size() > 200 || value.find("://") != std::string::npos;
  if (hidden || value.empty()) return absl::StrCat(Name(), " ", problem);
  return absl::StrCat(Name(), " = ", value, " ", problem);
}

std::vector<Field> FieldsOf(Config& config) {
  constexpr int kMaxShards = 65536;
  Builder keys;
  keys.Add("name", config.name, Text{1024});
  AddRowKeys(keys, config);
  keys.Add("read_only", config.read_only, Flag{});
  keys.Add("max_staleness", config.max_staleness, Duration{});
  keys.Add("stale_if_error", config.stale_if_error, Duration{});
  keys.Add("threads", config.threads, Integer{0, 1024});
  AddInitializer(keys, config.initializer);
  AddOptimizer(keys, config.optimizer);
  AddAdmission(keys, config.admission);
  AddExpiry(keys, config.expiry);
  keys.Section("eviction");
  keys.Add("policy", config.eviction.policy, OneOf<EvictionPolicy>{});
  keys.Add("threads", config.eviction.threads, Integer{0, 64});
  keys.Section("shard");
  keys.Add("rank", config.shard.rank, Integer{0, kMaxShards - 1});
  keys.Add("count", config.shard.count, Integer{1, kMaxShards});
  // Saved models hold configs, and earlier releases do not know this key.
  keys.Add("by", config.shard.by, OneOf<ShardBy>{}).write = [&by = config.shard.by] {
    return by == ShardBy::kKey ? std::string() : OneOf<ShardBy>::Write(by);
  };
  AddTiers(keys, config);
  return keys.Take();
}

std::vector<Field> FieldsOf(TableConfig& table) {
  Builder keys;
  AddRowKeys(keys, table);
  if (table.initializer) AddInitializer(keys, *table.initializer);
  if (table.optimizer) AddOptimizer(keys, *table.optimizer);
  if (table.admission) AddAdmission(keys, *table.admission);
  if (table.expiry) AddExpiry(keys, *table.expiry);
  return keys.Take();
}

Config WithEveryTier() { return {.gpu = GpuConfig(), .redis = RedisConfig(), .ssd = SsdConfig()}; }

TableConfig WithEverySection() {
  return {.initializer = InitializerConfig(),
          .optimizer = OptimizerConfig(),
          .admission = AdmissionConfig(),
          .expiry = ExpiryConfig()};
}

std::string InTable(std::string_view name, absl::string_view message) {
  return absl::StrCat("table \"", Printable(name), "\": ", message);
}

}  // namespace embertier::settings

namespace embertier {

std::string FormatConfig(const Config& config) {
  Config copy = config;
  std::string text;
  settings::Write(settings::FieldsOf(copy), "", text);
  for (TableConfig& table : copy.tables) {
    const std::string header = "tables." + settings::WriteKey(table.name);
    absl::StrAppend(&text, "\n[", header, "]\n");
    settings::Write(settings::FieldsOf(table), header + ".", text);
  }
  return text;
}

}  // namespace embertier
