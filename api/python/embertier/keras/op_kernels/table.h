// The kernels that work on one table, or on a collection as a whole.
#ifndef EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TABLE_H_
#define EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TABLE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <string>
#include <vector>

#include "embertier/c.h"
#include "resource.h"
#include "tensors.h"

namespace embertier_tensorflow {

// What an op works on: a table, or else a whole collection.
struct Target {
  const Resource& resource;
  embertier_table* table;

  absl::Status NeedTable() const {
    if (table != nullptr) return absl::OkStatus();
    return absl::InvalidArgumentError("this op takes one table of a collection, not the whole");
  }

  // Calls whichever of the two functions applies.
  template <typename OnTable, typename OnCollection, typename... Arguments>
  embertier_error* Call(OnTable on_table, OnCollection on_collection,
                        Arguments... arguments) const {
    return table ? on_table(table, arguments...)
                 : on_collection(resource.collection(), arguments...);
  }
};

// Runs `kBody` on the resource that input 0 names, or on the table of it that `member` names.
template <auto kBody>
class TableKernel : public tf::OpKernel {
 public:
  explicit TableKernel(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("member", &member_));
  }

  void Compute(OpKernelContext* c) override {
    ResourceReference resource;
    OP_REQUIRES_OK(c, FindResource(c, resource));
    Target target{*resource, resource->plain_table()};
    if (member_ != -1) {
      OP_REQUIRES_OK(c, resource->CheckIndex(member_));
      target.table = resource->tables()[member_];
    }
    OP_REQUIRES_OK(c, Run(kBody, c, target));
  }

 private:
  static absl::Status Run(absl::Status (*body)(OpKernelContext*, const Target&), OpKernelContext* c,
                          const Target& target) {
    return body(c, target);
  }

  static absl::Status Run(absl::Status (*body)(OpKernelContext*, embertier_table*),
                          OpKernelContext* c, const Target& target) {
    TF_RETURN_IF_ERROR(target.NeedTable());
    const std::shared_lock lock(target.resource.writers());
    return body(c, target.table);
  }

  int64_t member_ = -1;
};

// Each op that changes a table gives its step, so that a remote caller has something to wait for.
inline absl::Status Finish(OpKernelContext* c, embertier_table* table, embertier_error* error) {
  TF_RETURN_IF_ERROR(ToStatus(error));
  return ScalarOutput<int64_t>(c, 0, embertier_step(table));
}

inline absl::Status Finish(OpKernelContext* c, const Target& target, embertier_error* error) {
  if (target.table != nullptr) return Finish(c, target.table, error);
  TF_RETURN_IF_ERROR(ToStatus(error));
  return ScalarOutput(c, 0, target.resource.step());
}

template <bool kWithState>
absl::Status Lookup(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  Array<float> rows;
  Array<float> state;
  TF_RETURN_IF_ERROR(Output(c, 0, {keys.count, embertier_dim(table)}, rows));
  if (kWithState) TF_RETURN_IF_ERROR(Output(c, 1, {keys.count, embertier_state_dim(table)}, state));
  embertier_lookup_options options{};
  options.struct_size = sizeof options;
  options.state = state.data;
  options.state_count = state.count;
  return ToStatus(embertier_lookup(table, keys.data, keys.count, rows.data, rows.count, &options));
}

inline absl::Status LookupPooled(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  const auto offsets = Input<int64_t>(c, 2);
  if (offsets.count == 0) return absl::InvalidArgumentError("offsets must have bags + 1 entries");
  embertier_bags bags = Bags(keys, offsets);
  TF_RETURN_IF_ERROR(ScalarInput(c, 3, bags.combiner));
  Array<float> pooled;
  TF_RETURN_IF_ERROR(Output(c, 0, {offsets.count - 1, embertier_dim(table)}, pooled));
  return ToStatus(embertier_lookup_pooled(table, &bags, pooled.data, pooled.count, nullptr));
}

inline absl::Status ApplyGradients(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  const auto grads = Input<float>(c, 2);
  double lr = 0;
  TF_RETURN_IF_ERROR(ScalarInput(c, 3, lr));
  embertier_gradient_options options{};
  options.struct_size = sizeof options;
  options.lr = &lr;
  return Finish(
      c, table,
      embertier_apply_gradients(table, keys.data, keys.count, grads.data, grads.count, &options));
}

inline absl::Status Upsert(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  const auto rows = Input<float>(c, 2);
  return Finish(c, table,
                embertier_upsert(table, keys.data, keys.count, rows.data, rows.count, nullptr));
}

// Writes back what an optimizer that runs in TensorFlow has computed, as one step.
inline absl::Status StoreStep(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  const auto rows = Input<float>(c, 2);
  const auto state = Input<float>(c, 3);
  embertier_upsert_options options{};
  options.struct_size = sizeof options;
  options.state = state.data;
  options.state_count = state.count;
  TF_RETURN_IF_ERROR(ToStatus(embertier_set_step(table, embertier_step(table) + 1)));
  return Finish(c, table,
                embertier_upsert(table, keys.data, keys.count, rows.data, rows.count, &options));
}

inline absl::Status Erase(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  return Finish(c, table, embertier_erase(table, keys.data, keys.count, nullptr));
}

inline absl::Status Prefetch(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  return Finish(c, table, embertier_prefetch(table, keys.data, keys.count, nullptr));
}

// Gives `use` each embertier_export_batch, without the optimizer's state.
template <typename Use>
absl::Status ForEachBatch(embertier_table* table, Use use) {
  const std::shared_lock lock(Exporters());
  embertier_export_options options{};
  options.struct_size = sizeof options;
  options.without_state = 1;
  embertier_exporter* exporter = nullptr;
  TF_RETURN_IF_ERROR(ToStatus(embertier_export(table, &options, &exporter)));
  const std::unique_ptr<embertier_exporter, Deleter<embertier_exporter_free>> owner(exporter);
  embertier_export_batch batch{};
  batch.struct_size = sizeof batch;
  while (true) {
    TF_RETURN_IF_ERROR(ToStatus(embertier_exporter_next(exporter, &batch)));
    if (batch.n == 0) return absl::OkStatus();
    TF_RETURN_IF_ERROR(use(batch));
  }
}

inline absl::Status Export(OpKernelContext* c, embertier_table* table) {
  // Writers may run meanwhile, so the count is known only at the end.
  const size_t dim = embertier_dim(table);
  std::vector<int64_t> keys;
  std::vector<float> rows;
  TF_RETURN_IF_ERROR(ForEachBatch(table, [&](const embertier_export_batch& batch) {
    keys.insert(keys.end(), batch.keys, batch.keys + batch.n);
    rows.insert(rows.end(), batch.weights, batch.weights + batch.n * dim);
    return absl::OkStatus();
  }));

  Array<int64_t> keys_out;
  Array<float> rows_out;
  TF_RETURN_IF_ERROR(Output(c, 0, {keys.size()}, keys_out));
  TF_RETURN_IF_ERROR(Output(c, 1, {keys.size(), dim}, rows_out));
  std::copy(keys.begin(), keys.end(), keys_out.data);
  std::copy(rows.begin(), rows.end(), rows_out.data);
  return absl::OkStatus();
}

inline absl::Status Size(OpKernelContext* c, const Target& target) {
  int64_t total = 0;
  for (auto* table : target.table ? std::vector{target.table} : target.resource.tables()) {
    uint64_t rows = 0;
    TF_RETURN_IF_ERROR(ToStatus(embertier_size(table, &rows)));
    total += static_cast<int64_t>(rows);
  }
  return ScalarOutput(c, 0, total);
}

inline absl::Status Step(OpKernelContext* c, const Target& target) {
  return Finish(c, target, nullptr);
}

inline absl::Status Stats(OpKernelContext* c, const Target& target) {
  char* json = nullptr;
  TF_RETURN_IF_ERROR(
      ToStatus(target.Call(embertier_stats_json, embertier_collection_stats_json, &json)));
  const std::unique_ptr<char, Deleter<embertier_text_free>> owner(json);
  return ScalarOutput(c, 0, tf::tstring(json));
}

inline absl::Status Save(OpKernelContext* c, const Target& target) {
  std::string folder;
  TF_RETURN_IF_ERROR(FolderInput(c, 1, folder));
  bool delta = false;
  TF_RETURN_IF_ERROR(ScalarInput(c, 2, delta));
  std::string run_id;
  TF_RETURN_IF_ERROR(TextInput(c, 3, run_id));
  const embertier_save_options options{sizeof options, delta ? 1 : 0, run_id.c_str()};
  return Finish(c, target,
                target.Call(embertier_save, embertier_collection_save, folder.c_str(), &options));
}

template <bool kWithState>
absl::Status Load(OpKernelContext* c, const Target& target) {
  std::string folder;
  TF_RETURN_IF_ERROR(FolderInput(c, 1, folder));
  const embertier_load_options options{sizeof options, kWithState ? 0 : 1};
  return Finish(c, target,
                target.Call(embertier_load_with_options, embertier_collection_load, folder.c_str(),
                            &options));
}

inline absl::Status Drop(OpKernelContext* c, const Target& target) {
  std::string name;
  TF_RETURN_IF_ERROR(TextInput(c, 1, name));
  return Finish(c, target, embertier_collection_drop(target.resource.collection(), name.c_str()));
}

inline absl::Status Flush(OpKernelContext* c, const Target& target) {
  return Finish(c, target, target.Call(embertier_flush, embertier_collection_flush));
}

inline absl::Status Commit(OpKernelContext* c, const Target& target) {
  std::string tag;
  TF_RETURN_IF_ERROR(TextInput(c, 1, tag));
  return Finish(c, target,
                target.Call(embertier_commit, embertier_collection_commit, tag.c_str(), nullptr));
}

// By tag, since the ids of one commit may differ between shards.
inline absl::Status Rollback(OpKernelContext* c, const Target& target) {
  std::string wanted;
  TF_RETURN_IF_ERROR(TextInput(c, 1, wanted));
  embertier_commit_list* list = nullptr;
  TF_RETURN_IF_ERROR(ToStatus(target.Call(embertier_commits, embertier_collection_commits, &list)));
  const std::unique_ptr<embertier_commit_list, Deleter<embertier_commit_list_free>> owner(list);
  std::string kept;
  for (size_t i = embertier_commit_list_count(list); i-- > 0;) {
    uint64_t id = 0;
    const char* tag = nullptr;
    TF_RETURN_IF_ERROR(ToStatus(embertier_commit_list_get(list, i, &id, nullptr, &tag)));
    if (wanted == tag) {
      return Finish(c, target, target.Call(embertier_rollback, embertier_collection_rollback, id));
    }
    kept += std::string(kept.empty() ? "\"" : ", \"") + tag + "\"";
  }
  return absl::NotFoundError("no commit has the tag \"" + wanted + "\"; kept: [" + kept + "]");
}

inline absl::Status Close(OpKernelContext* c, const Target& target) {
  bool commit = false;
  TF_RETURN_IF_ERROR(ScalarInput(c, 1, commit));
  return Finish(c, target, target.Call(embertier_close, embertier_collection_close, commit));
}

}  // namespace embertier_tensorflow

#endif  // EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TABLE_H_
