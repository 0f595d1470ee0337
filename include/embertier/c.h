// Embertier through a C ABI. Each function does what its namesake in table.h or collection.h does.
//
// - A function that returns embertier_error* gives NULL on success. The caller frees an error.
// - Each array is a pointer and a count of elements. An optional one has a count of 0 when absent.
// - Text is NUL-terminated. Text that comes back through a char** is freed with
//   embertier_text_free.
// - Set `struct_size` to the sizeof of its struct, and zero the fields you do not use. NULL options
//   are the defaults. Structs only grow, so a program keeps working with later libraries.
// - Threads may share a table or a collection. The other handles are for one thread at a time.
#ifndef EMBERTIER_C_H_
#define EMBERTIER_C_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EMBERTIER_C_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct embertier_table embertier_table;
typedef struct embertier_collection embertier_collection;
typedef struct embertier_error embertier_error;
typedef struct embertier_exporter embertier_exporter;
typedef struct embertier_pending_prefetch embertier_pending_prefetch;
typedef struct embertier_commit_list embertier_commit_list;

// A bool in a struct. It is this wide so that no struct has padding.
typedef int64_t embertier_flag;

// Errors.

// The numbers are those of Abseil, gRPC and TensorFlow.
enum {
  EMBERTIER_OK = 0,
  EMBERTIER_CANCELLED = 1,
  EMBERTIER_UNKNOWN = 2,
  EMBERTIER_INVALID_ARGUMENT = 3,
  EMBERTIER_DEADLINE_EXCEEDED = 4,
  EMBERTIER_NOT_FOUND = 5,
  EMBERTIER_ALREADY_EXISTS = 6,
  EMBERTIER_PERMISSION_DENIED = 7,
  EMBERTIER_RESOURCE_EXHAUSTED = 8,
  EMBERTIER_FAILED_PRECONDITION = 9,
  EMBERTIER_ABORTED = 10,
  EMBERTIER_OUT_OF_RANGE = 11,
  EMBERTIER_UNIMPLEMENTED = 12,
  EMBERTIER_INTERNAL = 13,
  EMBERTIER_UNAVAILABLE = 14,
  EMBERTIER_DATA_LOSS = 15,
  EMBERTIER_UNAUTHENTICATED = 16
};

// These four take NULL too. What they return lives as long as the error.
EMBERTIER_C_API int embertier_error_code(const embertier_error* error);
EMBERTIER_C_API const char* embertier_error_message(const embertier_error* error);
// For a write that failed part-way, 1 for each of its `*n` keys that was applied. Otherwise NULL.
EMBERTIER_C_API const uint8_t* embertier_error_applied(const embertier_error* error, size_t* n);
EMBERTIER_C_API void embertier_error_free(embertier_error* error);

// The library.

EMBERTIER_C_API const char* embertier_version(void);
EMBERTIER_C_API void embertier_text_free(char* text);

// Writes the owner of each key among `shards` workers to owners[n].
EMBERTIER_C_API embertier_error* embertier_shard_of(const int64_t* keys, size_t n, int32_t shards,
                                                    int32_t* owners);

// Writes the key of each text to keys[n], as in hash_ids.h. Text i has lengths[i] bytes, of any
// value; if `lengths` is NULL, each ends at its NUL.
EMBERTIER_C_API embertier_error* embertier_hash_ids(const char* const* texts, const size_t* lengths,
                                                    size_t n, int64_t* keys);

enum { EMBERTIER_LOG_INFO = 0, EMBERTIER_LOG_WARNING = 1 };

// Called from any thread, background ones included. Must not call into a table.
typedef void (*embertier_log_sink)(void* context, int level, const char* message);

// Replaces the process's sink. NULL restores the default: warnings go to stderr.
EMBERTIER_C_API embertier_error* embertier_set_log_sink(embertier_log_sink sink, void* context);

// Configs.

// Checks a config file, and gives it as TOML text that holds in any working directory.
EMBERTIER_C_API embertier_error* embertier_load_config(const char* path, char** toml);
// {"row_bytes", "tiers": [{"name", "rows", "device_bytes", "host_bytes", "host_bytes_per_key"}]}
EMBERTIER_C_API embertier_error* embertier_footprint_json(const char* toml, char** json);

// Opening and closing.

typedef struct embertier_open_options {
  size_t struct_size;
  int32_t shard_rank;
  int32_t shard_count;  // If not 0, these two replace the config's [shard].
  // Polled by long calls on the caller's thread. True makes the call fail as cancelled.
  bool (*interrupted)(void* context);
  void* interrupted_context;
} embertier_open_options;

// Both give a table with one reference.
EMBERTIER_C_API embertier_error* embertier_open_file(const char* path,
                                                     const embertier_open_options* options,
                                                     embertier_table** table);
EMBERTIER_C_API embertier_error* embertier_open_toml(const char* toml,
                                                     const embertier_open_options* options,
                                                     embertier_table** table);

// After a failure the table stays open. Either way the handle stays valid until it is released.
EMBERTIER_C_API embertier_error* embertier_close(embertier_table* table, bool commit);

// The last release destroys the table, which never commits. Both take NULL. A reference to a table
// of a collection is one to the collection.
EMBERTIER_C_API void embertier_retain(embertier_table* table);
EMBERTIER_C_API void embertier_release(embertier_table* table);

// What a table is. These give 0 for a NULL table.

EMBERTIER_C_API size_t embertier_dim(const embertier_table* table);
EMBERTIER_C_API size_t embertier_state_dim(const embertier_table* table);
EMBERTIER_C_API size_t embertier_slot_count(const embertier_table* table);
EMBERTIER_C_API int64_t embertier_step(const embertier_table* table);

// One named part of a row's optimizer state. `*name` lives as long as the table. Any of the three
// results may be NULL.
EMBERTIER_C_API embertier_error* embertier_slot(const embertier_table* table, size_t index,
                                                const char** name, size_t* offset, size_t* width);
// As opened, with the seed and the optimizer's defaults filled in. Passwords are included.
EMBERTIER_C_API embertier_error* embertier_config_toml(const embertier_table* table, char** toml);
EMBERTIER_C_API embertier_error* embertier_set_step(embertier_table* table, int64_t step);
EMBERTIER_C_API embertier_error* embertier_size(embertier_table* table, uint64_t* rows);
EMBERTIER_C_API embertier_error* embertier_stats_json(embertier_table* table, char** json);
EMBERTIER_C_API embertier_error* embertier_stats_prometheus(embertier_table* const* tables,
                                                            size_t table_count, char** text);

// Batches.

// Where the arrays of a call are. NULL is host memory. Device memory is experimental.
typedef struct embertier_placement {
  size_t struct_size;
  embertier_flag on_device;
  void* stream;  // The cudaStream_t that the call is ordered on.
} embertier_placement;

typedef struct embertier_lookup_options {
  size_t struct_size;
  const float* defaults;  // [dim] or [n, dim]: replaces an absent key's initial row.
  size_t defaults_count;
  embertier_flag insert;  // Stores what an absent key read as.
  uint8_t* found;         // [n] out: 1 if the key was there before the call.
  size_t found_count;
  float* state;  // [n, state_dim] out.
  size_t state_count;
  const embertier_placement* placement;
} embertier_lookup_options;

typedef struct embertier_upsert_options {
  size_t struct_size;
  const float* state;  // [n, state_dim]; by default rows keep theirs.
  size_t state_count;
  const int64_t* steps;  // [n]; by default the table's step.
  size_t steps_count;
  const uint64_t* scores;  // [n]: under the "score" policy, low ones leave first.
  size_t scores_count;
  const embertier_placement* placement;
} embertier_upsert_options;

// In a call of a collection, replaces the options' `lr` or `step` for one table.
typedef struct embertier_table_schedule {
  size_t struct_size;  // The same in each element of an array.
  int64_t table;
  const double* lr;
  const int64_t* step;
} embertier_table_schedule;

typedef struct embertier_gradient_options {
  size_t struct_size;
  const double* lr;     // By default the config's.
  const int64_t* step;  // By default the table's step + 1. Becomes the table's step.
  const uint8_t* skip;  // [n], in host memory: the applied mask of a call that this one completes.
  size_t skip_count;
  const embertier_placement* placement;
  const embertier_table_schedule* by_table;
  size_t by_table_count;
} embertier_gradient_options;

enum { EMBERTIER_COMBINER_SUM = 0, EMBERTIER_COMBINER_MEAN = 1, EMBERTIER_COMBINER_SQRTN = 2 };

// Bag b holds keys[offsets[b]] up to keys[offsets[b + 1]].
typedef struct embertier_bags {
  size_t struct_size;
  const int64_t* keys;
  size_t keys_count;
  const int64_t* offsets;  // [bags + 1], rising from 0 to keys_count.
  size_t offsets_count;
  int64_t combiner;
  const float* weights;  // [keys_count], optional.
  size_t weights_count;
} embertier_bags;

// `rows`, `deltas` and `grads` are [n, dim]; with bags, `pooled` and `grads` are [bags, dim].
EMBERTIER_C_API embertier_error* embertier_lookup(embertier_table* table, const int64_t* keys,
                                                  size_t n, float* rows, size_t rows_count,
                                                  const embertier_lookup_options* options);
EMBERTIER_C_API embertier_error* embertier_lookup_pooled(embertier_table* table,
                                                         const embertier_bags* bags, float* pooled,
                                                         size_t pooled_count,
                                                         const embertier_placement* placement);
// `found` is [n].
EMBERTIER_C_API embertier_error* embertier_contains(embertier_table* table, const int64_t* keys,
                                                    size_t n, uint8_t* found,
                                                    const embertier_placement* placement);
EMBERTIER_C_API embertier_error* embertier_upsert(embertier_table* table, const int64_t* keys,
                                                  size_t n, const float* rows, size_t rows_count,
                                                  const embertier_upsert_options* options);
EMBERTIER_C_API embertier_error* embertier_accumulate(embertier_table* table, const int64_t* keys,
                                                      size_t n, const float* deltas,
                                                      size_t deltas_count,
                                                      const embertier_placement* placement);
EMBERTIER_C_API embertier_error* embertier_apply_gradients(
    embertier_table* table, const int64_t* keys, size_t n, const float* grads, size_t grads_count,
    const embertier_gradient_options* options);
EMBERTIER_C_API embertier_error* embertier_apply_pooled_gradients(
    embertier_table* table, const embertier_bags* bags, const float* grads, size_t grads_count,
    const embertier_gradient_options* options);
EMBERTIER_C_API embertier_error* embertier_erase(embertier_table* table, const int64_t* keys,
                                                 size_t n, const embertier_placement* placement);

EMBERTIER_C_API embertier_error* embertier_clear(embertier_table* table);
// `erased` may be NULL.
EMBERTIER_C_API embertier_error* embertier_erase_older_than(embertier_table* table, int64_t step,
                                                            uint64_t* erased);

// Prefetching.

// `keys` is in host memory, and is copied. `pending` may be NULL; it holds on to the table.
EMBERTIER_C_API embertier_error* embertier_prefetch(embertier_table* table, const int64_t* keys,
                                                    size_t n, embertier_pending_prefetch** pending);
// The same for keys that may be in device memory. They are copied before later work on the stream.
EMBERTIER_C_API embertier_error* embertier_prefetch_placed(embertier_table* table,
                                                           const int64_t* keys, size_t n,
                                                           const embertier_placement* placement,
                                                           embertier_pending_prefetch** pending);
EMBERTIER_C_API embertier_error* embertier_pending_prefetch_wait(
    embertier_pending_prefetch* pending);
// Does not cancel the prefetch. Takes NULL.
EMBERTIER_C_API void embertier_pending_prefetch_free(embertier_pending_prefetch* pending);

// Exporting.

typedef struct embertier_export_options {
  size_t struct_size;
  embertier_flag without_state;
  size_t batch_rows;  // At most; by default as many as fit in a few MiB.
} embertier_export_options;

// The caller sets `struct_size`. The arrays live until the exporter's next call.
typedef struct embertier_export_batch {
  size_t struct_size;
  size_t n;  // 0 at the end.
  const int64_t* keys;
  const float* weights;  // [n, dim]
  const float* state;    // [n, state_dim], or NULL if there is none.
  const int64_t* steps;  // [n]: the step of each row's last write.
} embertier_export_batch;

// The exporter holds on to the table.
EMBERTIER_C_API embertier_error* embertier_export(embertier_table* table,
                                                  const embertier_export_options* options,
                                                  embertier_exporter** exporter);
EMBERTIER_C_API embertier_error* embertier_exporter_next(embertier_exporter* exporter,
                                                         embertier_export_batch* batch);
// Takes NULL.
EMBERTIER_C_API void embertier_exporter_free(embertier_exporter* exporter);

// Commits and snapshots.

EMBERTIER_C_API embertier_error* embertier_flush(embertier_table* table);
// `tag` and `id` may be NULL.
EMBERTIER_C_API embertier_error* embertier_commit(embertier_table* table, const char* tag,
                                                  uint64_t* id);
EMBERTIER_C_API embertier_error* embertier_rollback(embertier_table* table, uint64_t id);

// Oldest first.
EMBERTIER_C_API embertier_error* embertier_commits(embertier_table* table,
                                                   embertier_commit_list** list);
EMBERTIER_C_API size_t embertier_commit_list_count(const embertier_commit_list* list);
// `*tag` lives as long as the list. Any of the three results may be NULL.
EMBERTIER_C_API embertier_error* embertier_commit_list_get(const embertier_commit_list* list,
                                                           size_t index, uint64_t* id,
                                                           int64_t* step, const char** tag);
// Takes NULL.
EMBERTIER_C_API void embertier_commit_list_free(embertier_commit_list* list);

typedef struct embertier_save_options {
  size_t struct_size;
  embertier_flag delta;  // Only what changed since the last save or load.
  const char* run_id;    // Optional: the same on every shard, and new after each restart.
} embertier_save_options;

EMBERTIER_C_API embertier_error* embertier_save(embertier_table* table, const char* folder,
                                                const embertier_save_options* options);

typedef struct embertier_load_options {
  size_t struct_size;
  embertier_flag without_state;  // Takes the weights alone, so the optimizer may differ.
  uint64_t version;              // Of a root; 0 for its newest.
} embertier_load_options;

EMBERTIER_C_API embertier_error* embertier_load(embertier_table* table, const char* folder);
EMBERTIER_C_API embertier_error* embertier_load_with_options(embertier_table* table,
                                                             const char* folder,
                                                             const embertier_load_options* options);

typedef struct embertier_publish_options {
  size_t struct_size;
  const char* dtype;    // Optional: as a config spells it.
  size_t keep;          // Full versions that stay, each with its deltas; 0 for 2.
  embertier_flag full;  // Even if a delta would do.
  const char* run_id;   // Optional: as for a save.
  const void* dense;    // Optional: the bytes of the version's file "dense.bin".
  size_t dense_count;
  const char* const* model_tables;  // Optional: as in PublishOptions of embertier/table.h.
  size_t model_tables_count;
} embertier_publish_options;

// Adds the weights to `root` as its next version. A load takes a root too. `version` may be NULL.
EMBERTIER_C_API embertier_error* embertier_publish(embertier_table* table, const char* root,
                                                   const embertier_publish_options* options,
                                                   uint64_t* version);
// The last one that was loaded whole, or 0.
EMBERTIER_C_API embertier_error* embertier_loaded_version(embertier_table* table,
                                                          uint64_t* version);

// Collections. Calls name a table by its index, which is its place in the config.

// Both give a collection with one reference.
EMBERTIER_C_API embertier_error* embertier_collection_open_file(
    const char* path, const embertier_open_options* options, embertier_collection** collection);
EMBERTIER_C_API embertier_error* embertier_collection_open_toml(
    const char* toml, const embertier_open_options* options, embertier_collection** collection);
EMBERTIER_C_API embertier_error* embertier_collection_close(embertier_collection* collection,
                                                            bool commit);
// These three take NULL.
EMBERTIER_C_API void embertier_collection_retain(embertier_collection* collection);
EMBERTIER_C_API void embertier_collection_release(embertier_collection* collection);
EMBERTIER_C_API size_t embertier_collection_table_count(const embertier_collection* collection);

// Both results are borrowed: they live as long as the collection. Either may be NULL. The table
// works in every function above but embertier_commit, embertier_rollback and embertier_close.
EMBERTIER_C_API embertier_error* embertier_collection_table(embertier_collection* collection,
                                                            size_t index, const char** name,
                                                            embertier_table** table);
EMBERTIER_C_API embertier_error* embertier_collection_index_of(
    const embertier_collection* collection, const char* name, size_t* index);
EMBERTIER_C_API embertier_error* embertier_collection_config_toml(
    const embertier_collection* collection, char** toml);
EMBERTIER_C_API embertier_error* embertier_collection_stats_json(embertier_collection* collection,
                                                                 char** json);
EMBERTIER_C_API embertier_error* embertier_collection_stats_prometheus(
    embertier_collection* const* collections, size_t collection_count, char** text);

// The keys of one feature after another. Several features may name one table.
typedef struct embertier_features {
  size_t struct_size;
  const int64_t* keys;
  size_t keys_count;
  const int64_t* tables;  // [features], in host memory: the table of each.
  size_t tables_count;
  const int64_t* counts;  // [features], in host memory: how many of the keys each has.
  size_t counts_count;
} embertier_features;

// `rows` and `grads` have each feature's [count, dim], one after another.
EMBERTIER_C_API embertier_error* embertier_collection_lookup(embertier_collection* collection,
                                                             const embertier_features* features,
                                                             float* rows, size_t rows_count,
                                                             const embertier_placement* placement);
EMBERTIER_C_API embertier_error* embertier_collection_apply_gradients(
    embertier_collection* collection, const embertier_features* features, const float* grads,
    size_t grads_count, const embertier_gradient_options* options);
// The keys are in host memory, and are copied. `pending` may be NULL; it holds on to the
// collection.
EMBERTIER_C_API embertier_error* embertier_collection_prefetch(
    embertier_collection* collection, const embertier_features* features,
    embertier_pending_prefetch** pending);
EMBERTIER_C_API embertier_error* embertier_collection_prefetch_placed(
    embertier_collection* collection, const embertier_features* features,
    const embertier_placement* placement, embertier_pending_prefetch** pending);

// `tables`, in host memory, has the table of each of F features; if absent, each table is one.
// `bags` has B bags for the first feature, then B for the next, and so F * B + 1 offsets.
// `pooled` and `grads` are [B, the sum of the features' dims].
EMBERTIER_C_API embertier_error* embertier_collection_lookup_pooled(
    embertier_collection* collection, const int64_t* tables, size_t tables_count,
    const embertier_bags* bags, float* pooled, size_t pooled_count,
    const embertier_placement* placement);
EMBERTIER_C_API embertier_error* embertier_collection_apply_pooled_gradients(
    embertier_collection* collection, const int64_t* tables, size_t tables_count,
    const embertier_bags* bags, const float* grads, size_t grads_count,
    const embertier_gradient_options* options);

// As for a table, and for all tables at one instant.
EMBERTIER_C_API embertier_error* embertier_collection_flush(embertier_collection* collection);
EMBERTIER_C_API embertier_error* embertier_collection_commit(embertier_collection* collection,
                                                             const char* tag, uint64_t* id);
EMBERTIER_C_API embertier_error* embertier_collection_rollback(embertier_collection* collection,
                                                               uint64_t id);
EMBERTIER_C_API embertier_error* embertier_collection_commits(embertier_collection* collection,
                                                              embertier_commit_list** list);
EMBERTIER_C_API embertier_error* embertier_collection_save(embertier_collection* collection,
                                                           const char* folder,
                                                           const embertier_save_options* options);
EMBERTIER_C_API embertier_error* embertier_collection_load(embertier_collection* collection,
                                                           const char* folder,
                                                           const embertier_load_options* options);
EMBERTIER_C_API embertier_error* embertier_collection_publish(
    embertier_collection* collection, const char* root, const embertier_publish_options* options,
    uint64_t* version);
EMBERTIER_C_API embertier_error* embertier_collection_loaded_version(
    embertier_collection* collection, uint64_t* version);

// Adds a table. `toml` has the keys of its [tables.NAME], with no header. It and `index` may be
// NULL.
EMBERTIER_C_API embertier_error* embertier_collection_add(embertier_collection* collection,
                                                          const char* name, const char* toml,
                                                          size_t* index);
// Removes a stored table that the config lacks.
EMBERTIER_C_API embertier_error* embertier_collection_drop(embertier_collection* collection,
                                                           const char* name);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // EMBERTIER_C_H_
