#include "engine/calls.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "base/names.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/rules.h"
#include "kernels/hash.h"

namespace embertier {
namespace {

constexpr size_t kLongestTag = 1024;

// The first parts of `batch`: all those of one size class. It takes them away.
Batch TakeSizeClass(Batch& batch) {
  const size_t size_class = batch.parts[0].table->size_class;
  const size_t count =
      std::ranges::find_if(batch.parts,
                           [&](const Part& part) { return part.table->size_class != size_class; }) -
      batch.parts.begin();
  Batch taken = batch;
  taken.parts = batch.parts.first(count);
  batch.parts = batch.parts.subspan(count);
  return taken;
}

bool HasKeys(const Batch& batch) {
  return std::ranges::any_of(batch.parts, [](const Part& part) { return part.keys != 0; });
}

// The read that finds Redis gone gets a second try, in which stale rows will do.
template <typename Read>
absl::Status DespiteOutage(Stores* stores, Read read) {
  if (stores == nullptr) return read();
  const uint64_t changes = stores->outage().changes();
  absl::Status status = read();
  return status.ok() || stores->outage().changes() == changes ? status : read();
}

// Made of a sample of the keys, which are in host memory.
uint64_t MarkOf(const Batch& batch) {
  const std::span<const Key> keys = batch.bags.keys;
  uint64_t mark = keys.size();
  for (const Part& part : batch.parts) mark += Mix64(part.table->number);
  for (size_t i = 0; i < keys.size(); i += keys.size() / 64 + 1) mark = Mix64(mark + keys[i]);
  return mark;
}

absl::Status CheckSchedule(const TableState& table, const TableSchedule& schedule) {
  const OptimizerKind kind = table.config.optimizer.kind;
  const auto [number, lr, step] = schedule;
  if (kind == OptimizerKind::kNone || kind == OptimizerKind::kExternal) {
    return absl::FailedPreconditionError(
        absl::StrCat("gradients need a fused [optimizer], but its kind is \"", NameOf(kind), "\""));
  }
  if (lr && !(std::isfinite(*lr) && *lr >= 0)) {
    return absl::InvalidArgumentError(absl::StrCat("lr must be 0 or more, not ", *lr));
  }
  if (kind == OptimizerKind::kFtrl && lr == 0.0) {
    return absl::InvalidArgumentError("ftrl divides by lr, which must be above 0");
  }
  if (step && (*step < 1 || *step > kLastStep)) {
    return absl::InvalidArgumentError(absl::StrCat("step must be from 1 to 2^62, not ", *step));
  }
  return absl::OkStatus();
}

// Each table's lr and step in one call.
class Schedules {
 public:
  absl::Status Read(const GradientOptions& options, size_t tables) {
    usual_ = {.lr = options.lr, .step = options.step};
    own_.assign(options.by_table.empty() ? 0 : tables, usual_);
    for (const TableSchedule& given : options.by_table) {
      if (given.table >= tables) {
        return absl::InvalidArgumentError(
            absl::StrCat("by_table names table ", given.table, ", but there are ", tables));
      }
      if (given.lr) own_[given.table].lr = given.lr;
      if (given.step) own_[given.table].step = given.step;
    }
    return absl::OkStatus();
  }
  const TableSchedule& of(const TableState& table) const {
    return own_.empty() ? usual_ : own_[table.index];
  }

 private:
  TableSchedule usual_;
  std::vector<TableSchedule> own_;
};

}  // namespace

absl::Status CheckLength(const char* name, size_t length, size_t count, size_t width) {
  if (length == count * width) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " has ", length, " values, but needs ",
                                                 count,
                                                 width == 1 ? "" : absl::StrCat(" x ", width)));
}

absl::Status CheckBags(const Bags& bags, Placement placement) {
  if (static_cast<size_t>(bags.combiner) >= kNames<Combiner>.size()) {
    return absl::InvalidArgumentError("the combiner must be sum, mean or sqrtn");
  }
  if (bags.offsets.size() > kMostKeys) {
    return absl::InvalidArgumentError(absl::StrCat("a batch has at most ", kMostKeys, " bags"));
  }
  RETURN_IF_ERROR(CheckOptional("weights", bags.weights.size(), bags.keys.size()));
  if (placement.on_device && !bags.offsets.empty()) return absl::OkStatus();
  return CheckOffsets(bags.offsets, bags.keys.size());
}

absl::StatusOr<std::unique_ptr<Calls>> Calls::Open(const Config& config, const HomeWrapper& wrap) {
  RETURN_IF_ERROR(ValidateConfig(config));
  std::unique_ptr<Calls> calls(new Calls(config));
  RETURN_IF_ERROR(calls->core.Open(wrap));
  return calls;
}

void Calls::Destroy(std::unique_ptr<Calls> calls) {
  if (!calls->owner.is_current()) {
    [[maybe_unused]] const Calls* const parents = calls.release();
    return;
  }
  const Core& core = calls->core;
  if (!core.closed && core.uncommitted && core.config.ssd && !core.config.read_only) {
    LogWarning(core.title() + " was not closed, and will reopen at its last commit");
  }
  calls->Close(/*commit=*/false).IgnoreError();
}

absl::Status Calls::CheckWritable() const {
  if (!core.config.read_only) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the ", core.kind(), " was opened with read_only = true"));
}

absl::Status Calls::CheckVersioned() const {
  if (core.config.ssd) return absl::OkStatus();
  return absl::FailedPreconditionError("commits need an [ssd] tier; use a snapshot instead");
}

Gate::Pass Calls::Enter(Mode mode) {
  while (true) {
    Gate::Pass pass = core.gate.Enter(mode);
    if (!core.gpu_is_due) return pass;
    pass.Release();
    const std::lock_guard lock(core.maintenance);
    const Gate::Pass alone = core.gate.Enter(Mode::kExclusive);
    const DefaultFloatMode float_mode;
    core.ReopenGpu();
  }
}

absl::Status Calls::Begin(Mode mode, size_t keys, Placement placement) {
  if (keys > kMostKeys) {
    return absl::InvalidArgumentError(absl::StrCat("a batch has at most ", kMostKeys, " keys"));
  }
  if (placement.on_device && core.gpu() == nullptr) {
    return absl::InvalidArgumentError("a batch in device memory needs a [gpu] tier");
  }
  if (mode != Mode::kWrite) return absl::OkStatus();
  RETURN_IF_ERROR(CheckWritable());
  core.uncommitted.store(true, std::memory_order_relaxed);
  return absl::OkStatus();
}

absl::Status Calls::FindKeysOnDevice(Batch& batch) {
  if (!batch.placement.on_device || !batch.pooled()) return absl::OkStatus();
  const bool ruled = Rules::Apply(core, batch);
  if (batch.parts.size() <= 1 && !ruled) return absl::OkStatus();
  std::vector<int64_t> starts(batch.parts.size() + 1);
  const size_t keys = batch.bags.keys.size();
  // One pipeline can read the offsets along with its counters, which saves a wait.
  batch.uncut = !ruled && batch.samples > 0 && keys > 0 &&
                std::ranges::all_of(batch.parts, [&](const Part& part) {
                  return part.table->size_class == batch.parts[0].table->size_class;
                });
  if (batch.uncut) {
    std::fill(starts.begin() + 1, starts.end(), keys);
  } else if (batch.samples > 0) {
    ASSIGN_OR_RETURN(starts,
                     core.gpu()->ReadOffsets(batch.bags.offsets, batch.samples, batch.placement));
  }
  RETURN_IF_ERROR(Within("at the starts of the features", CheckOffsets(starts, keys)));
  CutAt(starts, batch.parts);
  return absl::OkStatus();
}

template <typename Call>
auto Calls::RunBatch(Mode mode, Batch& batch, Call call) -> decltype(call()) {
  return Run(mode, {}, Wholeness::kAny, batch.bags.keys.size(), batch.placement,
             [&]() -> decltype(call()) {
               for (const Part& part : batch.parts) {
                 RETURN_IF_ERROR(part.table->Check(mode == Mode::kWrite ? Wholeness::kWhole
                                                                        : Wholeness::kReadable));
               }
               RETURN_IF_ERROR(FindKeysOnDevice(batch));
               const auto place = [](const Part& part) {
                 return std::tuple(part.table->size_class, part.table->number, part.first_key,
                                   part.first_bag);
               };
               if (!batch.uncut && !std::ranges::is_sorted(batch.parts, {}, place))
                 std::ranges::sort(batch.parts, {}, place);
               return call();
             });
}

absl::Status Calls::Lookup(Batch batch, std::span<float> rows, const LookupOptions& options) {
  if (prefetcher_.busy() && owner.is_current() && !rows.empty() && !batch.placement.on_device)
    Attempt([&] { prefetcher_.Settle(MarkOf(batch)); });
  return RunBatch(options.insert ? Mode::kWrite : Mode::kRead, batch, [&] {
    Rules rules(core, batch);
    RETURN_IF_ERROR(options.insert ? rules.BeforeStoring() : rules.BeforeReading());
    while (!batch.parts.empty()) {
      const Batch some = TakeSizeClass(batch);
      Pipeline& pipeline = core.pipeline(some.parts[0].table->size_class);
      RETURN_IF_ERROR(DespiteOutage(core.stores(), [&] {
        if (some.pooled()) return pipeline.LookupPooled(some, rows);
        return HasKeys(some) ? pipeline.Lookup(some, rows, options) : absl::OkStatus();
      }));
      for (const Part& part : some.parts) {
        if (!rows.empty())
          part.table->keys_looked_up.fetch_add(part.keys, std::memory_order_relaxed);
      }
    }
    return absl::OkStatus();
  });
}

absl::Status Calls::ApplyGradients(Batch batch, std::span<const float> grads,
                                   const GradientOptions& options) {
  Schedules schedules;
  RETURN_IF_ERROR(Guarded([&] { return schedules.Read(options, core.named_tables().size()); }));
  for (const Part& part : batch.parts) {
    RETURN_IF_ERROR(part.table->Named(CheckSchedule(*part.table, schedules.of(*part.table))));
  }
  RETURN_IF_ERROR(CheckOptional("skip", options.skip.size(), batch.bags.keys.size()));
  return RunBatch(Mode::kWrite, batch, [&] {
    absl::InlinedVector<std::pair<const Part*, int64_t>, 1> steps_before;
    steps_before.reserve(batch.parts.size());
    absl::InlinedVector<Part*, 1> by_table;
    for (Part& part : batch.parts) by_table.push_back(&part);
    if (batch.uncut)
      std::ranges::sort(by_table, {}, [](Part* part) { return part->table->number; });
    for (Part* const each : by_table) {
      Part& part = *each;
      TableState& table = *part.table;
      if (!steps_before.empty() && steps_before.back().first->table == &table) {
        part.params = steps_before.back().first->params;
        continue;
      }
      const auto& [number, lr, step] = schedules.of(table);
      const int64_t before = step ? table.step.exchange(*step) : table.step++;
      part.params = table.spec.GradientParams(lr, step.value_or(before + 1));
      steps_before.emplace_back(&part, before);
    }
    Rules rules(core, batch);
    absl::Status status = Guarded([&] {
      return rules.AroundGradients(
          options.skip, [&](std::span<const uint8_t> skip) { return Update(batch, grads, skip); });
    });
    const bool stands = status.ok() || TriedKeys(status);
    for (const auto& [part, before] : steps_before) {
      int64_t raised = part->params.step;
      if (stands) {
        Rules::NoteStep(core, *part->table, before, raised, status.ok());
      } else {
        part->table->step.compare_exchange_strong(raised, before);
      }
    }
    return status;
  });
}

// A failure's mask is over the keys of the call.
absl::Status Calls::Update(const Batch& batch, std::span<const float> grads,
                           std::span<const uint8_t> skip) {
  bool changed = false;
  for (Batch rest = batch; !rest.parts.empty();) {
    const Batch some = TakeSizeClass(rest);
    if (!HasKeys(some)) continue;
    Pipeline& pipeline = core.pipeline(some.parts[0].table->size_class);
    absl::Status status = Guarded([&] { return pipeline.Update(some, grads, skip); });
    if (status.ok()) {
      changed = true;
      continue;
    }
    if (batch.parts.size() == 1 || (!changed && !TriedKeys(status))) return status;
    return WithAppliedParts(std::move(status), batch, some.parts, skip);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<PendingPrefetch>> Calls::Prefetch(Batch batch) {
  return RunBatch(Mode::kRead, batch, [&]() -> absl::StatusOr<std::shared_ptr<PendingPrefetch>> {
    if (!HasKeys(batch) || (core.gpu() == nullptr && core.home() == nullptr))
      return prefetcher_.Start(nullptr, 0);
    // Keys on the GPU give no mark. There the kernels find out if the lookup has come first.
    const uint64_t mark = batch.placement.on_device ? 0 : MarkOf(batch);
    std::shared_ptr<void> keys;
    if (batch.placement.on_device) {
      ASSIGN_OR_RETURN(keys, core.gpu()->CopyKeys(batch));
    } else {
      auto copy =
          std::make_shared<std::vector<Key>>(batch.bags.keys.begin(), batch.bags.keys.end());
      batch.bags.keys = *copy;
      keys = std::move(copy);
    }
    std::vector<uint32_t> asked_at;
    for (Batch rest = batch; !rest.parts.empty();)
      asked_at.push_back(core.pipeline(TakeSizeClass(rest).parts[0].table->size_class).clock());
    return prefetcher_.Start(
        [this, batch, keys, asked_at,
         parts = std::vector(batch.parts.begin(), batch.parts.end())]() mutable {
          batch.parts = parts;
          return RunPrefetch(batch, asked_at);
        },
        mark);
  });
}

// `asked_at` has the clock of each of the batch's size classes.
absl::Status Calls::RunPrefetch(Batch batch, std::span<const uint32_t> asked_at) {
  return RunBatch(Mode::kRead, batch, [&] {
    for (const uint32_t clock : asked_at) {
      Batch some = TakeSizeClass(batch);
      some.asked_at = clock;
      if (HasKeys(some))
        RETURN_IF_ERROR(core.pipeline(some.parts[0].table->size_class).Prefetch(some));
    }
    return absl::OkStatus();
  });
}

absl::Status Calls::Flush(Tables tables) {
  RETURN_IF_ERROR(
      Run(Mode::kRead, tables, Wholeness::kReadable, 0, {}, [&] { return core.Flush(); }));
  if (!core.config.redis || core.config.ssd || core.config.read_only) return absl::OkStatus();
  // Readers of a Redis home see the steps and the sizes too.
  return Maintain(tables, Wholeness::kReadable, [&] {
    const Gate::Pass pass = core.gate.Enter(Mode::kFreeze);
    return core.PublishState();
  });
}

absl::StatusOr<uint64_t> Calls::Commit(std::string_view tag) {
  RETURN_IF_ERROR(CheckVersioned());
  RETURN_IF_ERROR(CheckWritable());
  if (tag.size() > kLongestTag) {
    return absl::InvalidArgumentError(absl::StrCat("a tag has at most ", kLongestTag, " bytes"));
  }
  return Maintain({}, Wholeness::kWhole, [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(core.Check(core.tables(), Wholeness::kWhole));
    RETURN_IF_ERROR(core.FlushAhead(/*sync=*/true));
    const Gate::Pass pass = core.gate.Enter(Mode::kFreeze);
    return core.Commit(tag);
  });
}

absl::StatusOr<std::vector<CommitInfo>> Calls::Commits() {
  RETURN_IF_ERROR(CheckVersioned());
  return Maintain(core.tables(), Wholeness::kAny, [&]() -> absl::StatusOr<std::vector<CommitInfo>> {
    return core.home()->Commits();
  });
}

absl::Status Calls::Rollback(uint64_t commit_id) {
  return MaintainAlone([&](auto&) {
    RETURN_IF_ERROR(CheckVersioned());
    RETURN_IF_ERROR(CheckWritable());
    RETURN_IF_ERROR(core.Check({}, Wholeness::kAny));
    const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
    return core.Rollback(commit_id);
  });
}

absl::Status Calls::Close(bool commit) {
  return MaintainAlone([&](auto&) {
    if (core.closed) return absl::OkStatus();
    const Gate::Pass pass = core.gate.Enter(Mode::kExclusive);
    return core.Close(commit);
  });
}

}  // namespace embertier
