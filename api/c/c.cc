#include "embertier/c.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "api/c/arguments.h"
#include "api/c/calls.h"
#include "api/c/handle.h"
#include "base/status.h"
#include "embertier/hash_ids.h"
#include "embertier/table.h"

struct embertier_exporter {
  std::shared_ptr<embertier::Table> table;  // First, so that it is destroyed last.
  std::unique_ptr<embertier::Exporter> exporter;
  embertier::ExportBatch batch;
};

namespace {

using ::absl::OkStatus;
using ::absl::Status;
using ::embertier::CArguments;
using ::embertier::Config;
using ::embertier::Table;
using ::embertier::c::GiveIfWanted;
using ::embertier::c::Guarded;
using ::embertier::c::NewText;
using ::embertier::c::With;
namespace c = ::embertier::c;

std::string FootprintJson(const embertier::Footprint& footprint) {
  const auto tier_json = [](std::string* json, const embertier::Footprint::Tier& tier) {
    absl::StrAppend(json, R"({"name":")", tier.name, R"(","rows":)", tier.rows,
                    R"(,"device_bytes":)", tier.device_bytes, R"(,"host_bytes":)", tier.host_bytes,
                    R"(,"host_bytes_per_key":)", tier.host_bytes_per_key, "}");
  };
  return absl::StrCat(R"({"row_bytes":)", footprint.row_bytes, R"(,"tiers":[)",
                      absl::StrJoin(footprint.tiers, ",", tier_json), "]}");
}

}  // namespace

int embertier_error_code(const embertier_error* error) {
  return error == nullptr ? EMBERTIER_OK : error->code;
}

const char* embertier_error_message(const embertier_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}

const uint8_t* embertier_error_applied(const embertier_error* error, size_t* n) {
  GiveIfWanted<size_t>(n, 0);
  if (error == nullptr || !error->applied.has_value()) return nullptr;
  GiveIfWanted(n, error->applied->size());
  return error->applied->data();
}

void embertier_error_free(embertier_error* error) {
  if (error != c::OutOfMemory()) delete error;
}

// Version views a string literal.
const char* embertier_version() { return embertier::Version().data(); }

void embertier_text_free(char* text) { delete[] text; }

embertier_error* embertier_shard_of(const int64_t* keys, size_t n, int32_t shards,
                                    int32_t* owners) {
  return Guarded([&](CArguments& check) -> Status {
    check.Array("keys", keys, n);
    check.Array("owners", owners, n);
    if (shards < 1) check.Refuse(absl::StrCat("shards is ", shards, "; it must be at least 1"));
    RETURN_IF_ERROR(check.status());
    for (size_t i = 0; i < n; ++i) owners[i] = embertier::ShardOf(keys[i], shards);
    return OkStatus();
  });
}

embertier_error* embertier_hash_ids(const char* const* texts, const size_t* lengths, size_t n,
                                    int64_t* keys) {
  return Guarded([&](CArguments& check) -> Status {
    check.Array("texts", texts, n);
    check.Array("keys", keys, n);
    RETURN_IF_ERROR(check.status());
    for (size_t i = 0; i < n; ++i) {
      if (texts[i] == nullptr && (lengths == nullptr || lengths[i] != 0)) {
        return absl::InvalidArgumentError(absl::StrCat("texts[", i, "] is NULL"));
      }
      keys[i] = embertier::HashId({texts[i], lengths ? lengths[i] : std::strlen(texts[i])});
    }
    return OkStatus();
  });
}

embertier_error* embertier_set_log_sink(embertier_log_sink sink, void* context) {
  return Guarded([&](CArguments&) {
    embertier::LogSink adapter;
    if (sink != nullptr) {
      adapter = [sink, context](embertier::LogLevel level, std::string_view message) {
        const bool warning = level == embertier::LogLevel::kWarning;
        sink(context, warning ? EMBERTIER_LOG_WARNING : EMBERTIER_LOG_INFO,
             std::string(message).c_str());
      };
    }
    embertier::SetLogSink(std::move(adapter));
    return OkStatus();
  });
}

embertier_error* embertier_load_config(const char* path, char** toml) {
  return Guarded([&](CArguments& check) -> Status {
    check.Need("path", path);
    check.Result("toml", toml);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(const Config config, embertier::LoadConfig(path));
    *toml = NewText(embertier::FormatConfig(config));
    return OkStatus();
  });
}

embertier_error* embertier_footprint_json(const char* toml, char** json) {
  return Guarded([&](CArguments& check) -> Status {
    check.Need("toml", toml);
    check.Result("json", json);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(const Config config, embertier::ParseConfig(toml));
    ASSIGN_OR_RETURN(const auto footprint, embertier::EstimateFootprint(config));
    *json = NewText(FootprintJson(footprint));
    return OkStatus();
  });
}

embertier_error* embertier_open_file(const char* path, const embertier_open_options* options,
                                     embertier_table** table) {
  return c::Open("path", path, options, table, embertier::LoadConfig);
}

embertier_error* embertier_open_toml(const char* toml, const embertier_open_options* options,
                                     embertier_table** table) {
  return c::Open("toml", toml, options, table, embertier::ParseConfig);
}

embertier_error* embertier_close(embertier_table* table, bool commit) {
  return c::Close(table, commit);
}

void embertier_retain(embertier_table* table) {
  if (table == nullptr) return;
  if (table->collection != nullptr) return embertier_collection_retain(table->collection);
  ++table->references;
}

void embertier_release(embertier_table* table) {
  if (table == nullptr) return;
  if (table->collection != nullptr) return embertier_collection_release(table->collection);
  if (--table->references == 0) delete table;
}

size_t embertier_dim(const embertier_table* table) {
  return table == nullptr ? 0 : table->target->dim();
}

size_t embertier_state_dim(const embertier_table* table) {
  return table == nullptr ? 0 : table->target->state_dim();
}

size_t embertier_slot_count(const embertier_table* table) {
  return table == nullptr ? 0 : table->target->slots().size();
}

int64_t embertier_step(const embertier_table* table) {
  return table == nullptr ? 0 : table->target->step();
}

embertier_error* embertier_slot(const embertier_table* table, size_t index, const char** name,
                                size_t* offset, size_t* width) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    check.Index("slot", index, self.slots().size());
    RETURN_IF_ERROR(check.status());
    const embertier::Slot& slot = self.slots()[index];
    GiveIfWanted(name, slot.name.c_str());
    GiveIfWanted(offset, slot.offset);
    GiveIfWanted(width, slot.width);
    return OkStatus();
  });
}

embertier_error* embertier_config_toml(const embertier_table* table, char** toml) {
  return c::ConfigToml(table, toml);
}

embertier_error* embertier_set_step(embertier_table* table, int64_t step) {
  return With(table, [&](Table& self, CArguments&) { return self.SetStep(step); });
}

embertier_error* embertier_size(embertier_table* table, uint64_t* rows) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    check.Need("rows", rows);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(*rows, self.Size());
    return OkStatus();
  });
}

embertier_error* embertier_stats_json(embertier_table* table, char** json) {
  return c::StatsJson(table, json);
}

embertier_error* embertier_stats_prometheus(embertier_table* const* tables, size_t table_count,
                                            char** text) {
  return c::StatsPrometheus("tables", tables, table_count, text);
}

embertier_error* embertier_lookup(embertier_table* table, const int64_t* keys, size_t n,
                                  float* rows, size_t rows_count,
                                  const embertier_lookup_options* options) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto out = check.Array("rows", rows, rows_count);
    const auto given = check.Struct("options", options);
    const embertier::LookupOptions converted{
        .defaults = check.Array("defaults", given.defaults, given.defaults_count),
        .insert = given.insert != 0,
        .found = check.Array("found", given.found, given.found_count),
        .state = check.Array("state", given.state, given.state_count),
        .placement = check.Where(given.placement)};
    RETURN_IF_ERROR(check.status());
    return self.Lookup(batch, out, converted);
  });
}

embertier_error* embertier_lookup_pooled(embertier_table* table, const embertier_bags* bags,
                                         float* pooled, size_t pooled_count,
                                         const embertier_placement* placement) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Bagged(bags);
    const auto out = check.Array("pooled", pooled, pooled_count);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    return self.LookupPooled(batch, out, where);
  });
}

embertier_error* embertier_contains(embertier_table* table, const int64_t* keys, size_t n,
                                    uint8_t* found, const embertier_placement* placement) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto out = check.Array("found", found, n);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    return self.Contains(batch, out, where);
  });
}

embertier_error* embertier_upsert(embertier_table* table, const int64_t* keys, size_t n,
                                  const float* rows, size_t rows_count,
                                  const embertier_upsert_options* options) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto values = check.Array("rows", rows, rows_count);
    const auto given = check.Struct("options", options);
    const embertier::UpsertOptions converted{
        .state = check.Array("state", given.state, given.state_count),
        .steps = check.Array("steps", given.steps, given.steps_count),
        .scores = check.Array("scores", given.scores, given.scores_count),
        .placement = check.Where(given.placement)};
    RETURN_IF_ERROR(check.status());
    return self.Upsert(batch, values, converted);
  });
}

embertier_error* embertier_accumulate(embertier_table* table, const int64_t* keys, size_t n,
                                      const float* deltas, size_t deltas_count,
                                      const embertier_placement* placement) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto values = check.Array("deltas", deltas, deltas_count);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    return self.Accumulate(batch, values, where);
  });
}

embertier_error* embertier_apply_gradients(embertier_table* table, const int64_t* keys, size_t n,
                                           const float* grads, size_t grads_count,
                                           const embertier_gradient_options* options) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto values = check.Array("grads", grads, grads_count);
    const auto converted = check.Gradient(options);
    RETURN_IF_ERROR(check.status());
    return self.ApplyGradients(batch, values, converted);
  });
}

embertier_error* embertier_apply_pooled_gradients(embertier_table* table,
                                                  const embertier_bags* bags, const float* grads,
                                                  size_t grads_count,
                                                  const embertier_gradient_options* options) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Bagged(bags);
    const auto values = check.Array("grads", grads, grads_count);
    const auto converted = check.Gradient(options);
    RETURN_IF_ERROR(check.status());
    return self.ApplyPooledGradients(batch, values, converted);
  });
}

embertier_error* embertier_erase(embertier_table* table, const int64_t* keys, size_t n,
                                 const embertier_placement* placement) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    return self.Erase(batch, where);
  });
}

embertier_error* embertier_clear(embertier_table* table) {
  return With(table, [](Table& self, CArguments&) { return self.Clear(); });
}

embertier_error* embertier_erase_older_than(embertier_table* table, int64_t step,
                                            uint64_t* erased) {
  return With(table, [&](Table& self, CArguments&) -> Status {
    ASSIGN_OR_RETURN(const uint64_t count, self.EraseOlderThan(step));
    GiveIfWanted(erased, count);
    return OkStatus();
  });
}

embertier_error* embertier_prefetch(embertier_table* table, const int64_t* keys, size_t n,
                                    embertier_pending_prefetch** pending) {
  return embertier_prefetch_placed(table, keys, n, nullptr, pending);
}

embertier_error* embertier_prefetch_placed(embertier_table* table, const int64_t* keys, size_t n,
                                           const embertier_placement* placement,
                                           embertier_pending_prefetch** pending) {
  GiveIfWanted<embertier_pending_prefetch*>(pending, nullptr);
  return With(table, [&](Table& self, CArguments& check) -> Status {
    const auto batch = check.Array("keys", keys, n);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(auto prefetch, self.Prefetch(batch, where));
    if (pending != nullptr)
      *pending = new embertier_pending_prefetch{table->target, std::move(prefetch)};
    return OkStatus();
  });
}

embertier_error* embertier_pending_prefetch_wait(embertier_pending_prefetch* pending) {
  return Guarded([&](CArguments& check) {
    check.Need("pending", pending);
    return pending == nullptr ? check.status() : pending->prefetch->Wait();
  });
}

void embertier_pending_prefetch_free(embertier_pending_prefetch* pending) { delete pending; }

embertier_error* embertier_export(embertier_table* table, const embertier_export_options* options,
                                  embertier_exporter** exporter) {
  return With(table, [&](Table& self, CArguments& check) -> Status {
    check.Result("exporter", exporter);
    const auto given = check.Struct("options", options);
    RETURN_IF_ERROR(check.status());
    const embertier::ExportOptions converted{.state = given.without_state == 0,
                                             .batch_rows = given.batch_rows};
    ASSIGN_OR_RETURN(auto started, self.Export(converted));
    *exporter = new embertier_exporter{.table = table->target, .exporter = std::move(started)};
    return OkStatus();
  });
}

embertier_error* embertier_exporter_next(embertier_exporter* exporter,
                                         embertier_export_batch* batch) {
  return Guarded([&](CArguments& check) -> Status {
    check.Need("exporter", exporter);
    check.Need("batch", batch);
    RETURN_IF_ERROR(check.status());
    if (!check.Sized("batch", batch->struct_size)) return check.status();
    embertier::ExportBatch& rows = exporter->batch;
    ASSIGN_OR_RETURN(const bool more, exporter->exporter->Next(rows));
    if (!more) rows = {};
    const embertier_export_batch whole{.struct_size = batch->struct_size,
                                       .n = rows.keys.size(),
                                       .keys = rows.keys.data(),
                                       .weights = rows.weights.data(),
                                       .state = rows.state.empty() ? nullptr : rows.state.data(),
                                       .steps = rows.steps.data()};
    std::memset(batch, 0, whole.struct_size);
    std::memcpy(batch, &whole, std::min(whole.struct_size, sizeof(whole)));
    return OkStatus();
  });
}

void embertier_exporter_free(embertier_exporter* exporter) { delete exporter; }

embertier_error* embertier_flush(embertier_table* table) { return c::Flush(table); }

embertier_error* embertier_commit(embertier_table* table, const char* tag, uint64_t* id) {
  return c::Commit(table, tag, id);
}

embertier_error* embertier_rollback(embertier_table* table, uint64_t id) {
  return c::Rollback(table, id);
}

embertier_error* embertier_commits(embertier_table* table, embertier_commit_list** list) {
  return c::Commits(table, list);
}

size_t embertier_commit_list_count(const embertier_commit_list* list) {
  return list == nullptr ? 0 : list->commits.size();
}

embertier_error* embertier_commit_list_get(const embertier_commit_list* list, size_t index,
                                           uint64_t* id, int64_t* step, const char** tag) {
  return Guarded([&](CArguments& check) -> Status {
    check.Need("list", list);
    check.Index("commit", index, embertier_commit_list_count(list));
    RETURN_IF_ERROR(check.status());
    const embertier::CommitInfo& commit = list->commits[index];
    GiveIfWanted(id, commit.id);
    GiveIfWanted(step, commit.step);
    GiveIfWanted(tag, commit.tag.c_str());
    return OkStatus();
  });
}

void embertier_commit_list_free(embertier_commit_list* list) { delete list; }

embertier_error* embertier_save(embertier_table* table, const char* folder,
                                const embertier_save_options* options) {
  return c::Save(table, folder, options);
}

embertier_error* embertier_load(embertier_table* table, const char* folder) {
  return c::Load(table, folder, nullptr);
}

embertier_error* embertier_load_with_options(embertier_table* table, const char* folder,
                                             const embertier_load_options* options) {
  return c::Load(table, folder, options);
}

embertier_error* embertier_publish(embertier_table* table, const char* root,
                                   const embertier_publish_options* options, uint64_t* version) {
  return c::Publish(table, root, options, version);
}

embertier_error* embertier_loaded_version(embertier_table* table, uint64_t* version) {
  return c::LoadedVersion(table, version);
}
