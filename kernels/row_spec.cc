#include "kernels/row_spec.h"

#include <cmath>

namespace embertier {
namespace {

struct OptimizerDefaults {
  double lr = 0.001;
  double eps = 1e-8;
  double weight_decay = 0;
  double initial_accumulator = 0;
};

OptimizerDefaults DefaultsOf(OptimizerKind kind) {
  switch (kind) {
    case OptimizerKind::kAdagrad:
      return {.lr = 0.01, .eps = 1e-10};
    case OptimizerKind::kRowwiseAdagrad:
      return {.lr = 0.01};
    case OptimizerKind::kAdamW:
      return {.weight_decay = 0.01};
    case OptimizerKind::kFtrl:
      return {.initial_accumulator = 0.1};
    default:
      return {};
  }
}

// Stored data depends on this function.
uint64_t SeedOf(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) {
    seed = Mix64(seed + kGoldenRatio + static_cast<unsigned char>(letter));
  }
  return seed >> 1;  // Fits a TOML integer.
}

Initializer MakeInitializer(const InitializerConfig& config, uint64_t seed) {
  using Shape = Initializer::Shape;
  const auto make = [&](Shape shape, double offset, double scale) {
    return Initializer{shape, static_cast<float>(offset), static_cast<float>(scale), seed};
  };
  switch (config.kind) {
    case InitializerKind::kConstant:
      return make(Shape::kConstant, config.value, 0);
    case InitializerKind::kUniform:
      return make(Shape::kUniform, config.low, config.high - config.low);
    case InitializerKind::kNormal:
      return make(Shape::kNormal, config.mean, config.stddev);
    case InitializerKind::kTruncatedNormal:
      return make(Shape::kTruncatedNormal, config.mean, config.stddev);
    default:
      return make(Shape::kConstant, 0, 0);
  }
}

// By squaring, because libm's pow differs between machines.
double Power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) result *= base;
  }
  return result;
}

uint64_t CallNoise(uint64_t seed, int64_t step, uint64_t count) {
  return Mix64(Mix64(~seed + static_cast<uint64_t>(step) * kGoldenRatio) + count);
}

}  // namespace

Config WithDefaults(Config config) {
  if (!config.seed) config.seed = SeedOf(config.name);
  if (config.host.capacity == 0 && config.host.rows == 0) config.host.capacity = uint64_t{1} << 30;
  if (ExpiryConfig& expiry = config.expiry; expiry.after_steps > 0 && expiry.every_steps == 0)
    expiry.every_steps = std::max<int64_t>(expiry.after_steps / 10, 1);
  OptimizerConfig& optimizer = config.optimizer;
  const OptimizerDefaults defaults = DefaultsOf(optimizer.kind);
  optimizer.lr = optimizer.lr.value_or(defaults.lr);
  optimizer.eps = optimizer.eps.value_or(defaults.eps);
  optimizer.weight_decay = optimizer.weight_decay.value_or(defaults.weight_decay);
  optimizer.initial_accumulator =
      optimizer.initial_accumulator.value_or(defaults.initial_accumulator);
  return config;
}

std::vector<Slot> SlotsOf(const OptimizerConfig& optimizer, size_t dim) {
  const auto full_width = [dim](const std::vector<std::string>& names) {
    std::vector<Slot> slots;
    slots.reserve(names.size());
    for (const std::string& name : names) slots.push_back({name, slots.size() * dim, dim});
    return slots;
  };
  switch (optimizer.kind) {
    case OptimizerKind::kSgd:
      return optimizer.momentum != 0 ? full_width({"momentum"}) : std::vector<Slot>{};
    case OptimizerKind::kAdagrad:
      return full_width({"accumulator"});
    case OptimizerKind::kRowwiseAdagrad:
      return {{"accumulator", 0, 1}};
    case OptimizerKind::kAdam:
    case OptimizerKind::kAdamW:
      return full_width({std::string("m"), std::string("v")});
    case OptimizerKind::kFtrl:
      return full_width({std::string("accumulator"), std::string("linear")});
    case OptimizerKind::kExternal:
      return full_width(optimizer.slots);
    default:
      return {};
  }
}

RowSpec::RowSpec(const Config& config) {
  const Config full = WithDefaults(config);
  optimizer = full.optimizer;
  initializer = MakeInitializer(full.initializer, *full.seed);
  if (!full.read_only) slots = SlotsOf(optimizer, full.dim);
  for (size_t i = 0; i < slots.size(); ++i) {
    double value = slots[i].name == "accumulator" ? *optimizer.initial_accumulator : 0;
    if (optimizer.kind == OptimizerKind::kExternal) {
      value = i < optimizer.slot_values.size() ? optimizer.slot_values[i] : 0;
    }
    initial_state.insert(initial_state.end(), slots[i].width, static_cast<float>(value));
  }
  layout = {static_cast<uint32_t>(full.dim), static_cast<uint32_t>(initial_state.size()),
            full.dtype};
}

UpdateParams RowSpec::GradientParams(std::optional<double> lr, int64_t step) const {
  const double rate = lr.value_or(*optimizer.lr);
  const double correction1 = 1 - Power(optimizer.beta1, step);
  const double root_correction2 = std::sqrt(1 - Power(optimizer.beta2, step));
  UpdateParams p{.lr = static_cast<float>(rate),
                 .eps = static_cast<float>(*optimizer.eps),
                 .weight_decay = static_cast<float>(*optimizer.weight_decay),
                 .momentum = static_cast<float>(optimizer.momentum),
                 .one_minus_beta1 = static_cast<float>(1 - optimizer.beta1),
                 .one_minus_beta2 = static_cast<float>(1 - optimizer.beta2),
                 .step = step,
                 .noise = CallNoise(initializer.seed, step, 0)};
  switch (optimizer.kind) {
    case OptimizerKind::kAdagrad:
      p.rule = optimizer.eps_inside_sqrt ? Rule::kAdagradEpsInside : Rule::kAdagrad;
      break;
    case OptimizerKind::kRowwiseAdagrad:
      p.rule = Rule::kRowwiseAdagrad;
      break;
    case OptimizerKind::kAdam:
      p.rule = Rule::kAdam;
      p.lr = static_cast<float>(rate * root_correction2 / correction1);
      break;
    case OptimizerKind::kAdamW:
      p.rule = Rule::kAdamW;
      p.lr = static_cast<float>(rate / correction1);
      p.weight_decay = static_cast<float>(1 - rate * *optimizer.weight_decay);
      p.root_correction2 = static_cast<float>(root_correction2);
      break;
    case OptimizerKind::kFtrl:
      p.rule = Rule::kFtrl;
      p.l1 = static_cast<float>(optimizer.l1);
      p.l2 = static_cast<float>(2 * optimizer.l2 + optimizer.beta / rate);
      break;
    default:
      p.rule = optimizer.momentum != 0 ? Rule::kMomentum : Rule::kSgd;
  }
  return p;
}

UpdateParams RowSpec::AccumulateParams(int64_t step, uint64_t count) const {
  return {.rule = Rule::kAdd, .step = step, .noise = CallNoise(initializer.seed, step, count + 1)};
}

}  // namespace embertier
