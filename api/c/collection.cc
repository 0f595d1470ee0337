// The functions of c.h that take a collection.
#include "embertier/collection.h"

#include <utility>

#include "api/c/arguments.h"
#include "api/c/calls.h"
#include "api/c/handle.h"
#include "base/status.h"
#include "embertier/c.h"
#include "engine/config/tables.h"

namespace {

using ::absl::OkStatus;
using ::absl::Status;
using ::embertier::CArguments;
using ::embertier::Collection;
using ::embertier::c::GiveIfWanted;
using ::embertier::c::With;
namespace c = ::embertier::c;

}  // namespace

embertier_error* embertier_collection_open_file(const char* path,
                                                const embertier_open_options* options,
                                                embertier_collection** collection) {
  return c::Open("path", path, options, collection, embertier::LoadConfig);
}

embertier_error* embertier_collection_open_toml(const char* toml,
                                                const embertier_open_options* options,
                                                embertier_collection** collection) {
  return c::Open("toml", toml, options, collection, embertier::ParseConfig);
}

embertier_error* embertier_collection_close(embertier_collection* collection, bool commit) {
  return c::Close(collection, commit);
}

void embertier_collection_retain(embertier_collection* collection) {
  if (collection != nullptr) ++collection->references;
}

void embertier_collection_release(embertier_collection* collection) {
  if (collection != nullptr && --collection->references == 0) delete collection;
}

size_t embertier_collection_table_count(const embertier_collection* collection) {
  return collection == nullptr ? 0 : collection->target->table_count();
}

embertier_error* embertier_collection_table(embertier_collection* collection, size_t index,
                                            const char** name, embertier_table** table) {
  GiveIfWanted<embertier_table*>(table, nullptr);
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    check.Index("table", index, self.table_count());
    RETURN_IF_ERROR(check.status());
    GiveIfWanted(name, self.table(index).config().name.c_str());
    GiveIfWanted(table, &collection->table(index));
    return OkStatus();
  });
}

embertier_error* embertier_collection_index_of(const embertier_collection* collection,
                                               const char* name, size_t* index) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    check.Need("name", name);
    check.Need("index", index);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(*index, self.IndexOf(name));
    return OkStatus();
  });
}

embertier_error* embertier_collection_config_toml(const embertier_collection* collection,
                                                  char** toml) {
  return c::ConfigToml(collection, toml);
}

embertier_error* embertier_collection_stats_json(embertier_collection* collection, char** json) {
  return c::StatsJson(collection, json);
}

embertier_error* embertier_collection_stats_prometheus(embertier_collection* const* collections,
                                                       size_t collection_count, char** text) {
  return c::StatsPrometheus("collections", collections, collection_count, text);
}

embertier_error* embertier_collection_lookup(embertier_collection* collection,
                                             const embertier_features* features, float* rows,
                                             size_t rows_count,
                                             const embertier_placement* placement) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    const auto batch = check.Features(features);
    const auto out = check.Array("rows", rows, rows_count);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    return self.Lookup(batch.features, batch.keys, out, where);
  });
}

embertier_error* embertier_collection_apply_gradients(embertier_collection* collection,
                                                      const embertier_features* features,
                                                      const float* grads, size_t grads_count,
                                                      const embertier_gradient_options* options) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    const auto batch = check.Features(features);
    const auto values = check.Array("grads", grads, grads_count);
    const auto converted = check.Gradient(options);
    RETURN_IF_ERROR(check.status());
    return self.ApplyGradients(batch.features, batch.keys, values, converted);
  });
}

embertier_error* embertier_collection_prefetch(embertier_collection* collection,
                                               const embertier_features* features,
                                               embertier_pending_prefetch** pending) {
  return embertier_collection_prefetch_placed(collection, features, nullptr, pending);
}

embertier_error* embertier_collection_prefetch_placed(embertier_collection* collection,
                                                      const embertier_features* features,
                                                      const embertier_placement* placement,
                                                      embertier_pending_prefetch** pending) {
  GiveIfWanted<embertier_pending_prefetch*>(pending, nullptr);
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    const auto batch = check.Features(features);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(auto prefetch, self.Prefetch(batch.features, batch.keys, where));
    if (pending != nullptr) {
      *pending = new embertier_pending_prefetch{collection->target, std::move(prefetch)};
    }
    return OkStatus();
  });
}

embertier_error* embertier_collection_lookup_pooled(embertier_collection* collection,
                                                    const int64_t* tables, size_t tables_count,
                                                    const embertier_bags* bags, float* pooled,
                                                    size_t pooled_count,
                                                    const embertier_placement* placement) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    const auto indexes = check.Sizes("tables", tables, tables_count);
    const auto batch = check.Bagged(bags);
    const auto out = check.Array("pooled", pooled, pooled_count);
    const auto where = check.Where(placement);
    RETURN_IF_ERROR(check.status());
    return self.LookupPooled(indexes, batch, out, where);
  });
}

embertier_error* embertier_collection_apply_pooled_gradients(
    embertier_collection* collection, const int64_t* tables, size_t tables_count,
    const embertier_bags* bags, const float* grads, size_t grads_count,
    const embertier_gradient_options* options) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    const auto indexes = check.Sizes("tables", tables, tables_count);
    const auto batch = check.Bagged(bags);
    const auto values = check.Array("grads", grads, grads_count);
    const auto converted = check.Gradient(options);
    RETURN_IF_ERROR(check.status());
    return self.ApplyPooledGradients(indexes, batch, values, converted);
  });
}

embertier_error* embertier_collection_flush(embertier_collection* collection) {
  return c::Flush(collection);
}

embertier_error* embertier_collection_commit(embertier_collection* collection, const char* tag,
                                             uint64_t* id) {
  return c::Commit(collection, tag, id);
}

embertier_error* embertier_collection_rollback(embertier_collection* collection, uint64_t id) {
  return c::Rollback(collection, id);
}

embertier_error* embertier_collection_commits(embertier_collection* collection,
                                              embertier_commit_list** list) {
  return c::Commits(collection, list);
}

embertier_error* embertier_collection_save(embertier_collection* collection, const char* folder,
                                           const embertier_save_options* options) {
  return c::Save(collection, folder, options);
}

embertier_error* embertier_collection_load(embertier_collection* collection, const char* folder,
                                           const embertier_load_options* options) {
  return c::Load(collection, folder, options);
}

embertier_error* embertier_collection_publish(embertier_collection* collection, const char* root,
                                              const embertier_publish_options* options,
                                              uint64_t* version) {
  return c::Publish(collection, root, options, version);
}

embertier_error* embertier_collection_loaded_version(embertier_collection* collection,
                                                     uint64_t* version) {
  return c::LoadedVersion(collection, version);
}

embertier_error* embertier_collection_add(embertier_collection* collection, const char* name,
                                          const char* toml, size_t* index) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    check.Need("name", name);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(const auto table, embertier::ParseTable(name, c::OrEmpty(toml)));
    ASSIGN_OR_RETURN(const size_t added, self.Add(table));
    GiveIfWanted(index, added);
    return OkStatus();
  });
}

embertier_error* embertier_collection_drop(embertier_collection* collection, const char* name) {
  return With(collection, [&](Collection& self, CArguments& check) -> Status {
    check.Need("name", name);
    RETURN_IF_ERROR(check.status());
    return self.Drop(name);
  });
}
