// TensorFlow ops over the C ABI. _build.py compiles this file against the installed TensorFlow.
//
// TensorFlow carries its own Abseil, so c.h is the only header of ours that may be included here.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "embertier/c.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace embertier_tensorflow {
namespace {

namespace tf = ::tensorflow;
using tf::OpKernelConstruction;
using tf::OpKernelContext;
using tf::Tensor;
using tf::shape_inference::InferenceContext;

constexpr int64_t kFormatVersion = 1;  // As in _ops.py.

template <auto kFree>
struct Deleter {
  template <typename T>
  void operator()(T* handle) const {
    kFree(handle);
  }
};
using TableReference = std::unique_ptr<embertier_table, Deleter<embertier_release>>;

absl::Status ToStatus(embertier_error* error) {
  if (error == nullptr) return absl::OkStatus();
  const std::unique_ptr<embertier_error, Deleter<embertier_error_free>> owner(error);
  auto code = static_cast<absl::StatusCode>(embertier_error_code(error));
  // Keras takes OutOfRange for the end of the data. A coordinator takes Unavailable and Aborted
  // for a lost worker and runs the step again, which would repeat a half-applied update.
  if (code == absl::StatusCode::kOutOfRange) code = absl::StatusCode::kInvalidArgument;
  if (code == absl::StatusCode::kUnavailable || code == absl::StatusCode::kAborted) {
    code = absl::StatusCode::kInternal;
  }
  return {code, embertier_error_message(error)};
}

// Tables that Python has opened, by the name of the resource that is to take each over. A graph
// holds only the name, so no saved model can make an op follow an address.
class Offers {
 public:
  static Offers& Get() {
    static auto* const offers = new Offers;
    return *offers;
  }

  void Put(const std::string& name, TableReference table) {
    const std::lock_guard lock(mutex_);
    tables_[name] = std::move(table);
  }

  TableReference Take(const std::string& name) {
    const std::lock_guard lock(mutex_);
    auto entry = tables_.extract(name);
    return entry.empty() ? nullptr : std::move(entry.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<std::string, TableReference> tables_;
};

class TableResource : public tf::ResourceBase {
 public:
  explicit TableResource(TableReference table) : table_(std::move(table)) {}

  std::string DebugString() const override { return "an Embertier table"; }
  embertier_table* table() const { return table_.get(); }

 private:
  TableReference table_;
};

// Gives the same table each time, because a session runs this op anew in every call.
class OpenKernel : public tf::OpKernel {
 public:
  explicit OpenKernel(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("shared_name", &shared_name_));
    OP_REQUIRES_OK(c, c->GetAttr("config", &config_));
    int64_t version = 0;
    OP_REQUIRES_OK(c, c->GetAttr("version", &version));
    OP_REQUIRES(
        c, version <= kFormatVersion,
        absl::FailedPreconditionError("the model's table has format version " +
                                      std::to_string(version) + ", and this release reads up to " +
                                      std::to_string(kFormatVersion) + "; upgrade Embertier"));
  }

  void Compute(OpKernelContext* c) override {
    const auto handle = tf::MakeResourceHandle<TableResource>(c, "", shared_name_);
    tf::core::RefCountPtr<TableResource> resource;
    OP_REQUIRES_OK(c, tf::LookupOrCreateResource<TableResource>(
                          c, handle, &resource, [this](auto** made) { return Open(made); }));
    Tensor* output = nullptr;
    OP_REQUIRES_OK(c, c->allocate_output(0, {}, &output));
    output->scalar<tf::ResourceHandle>()() = handle;
  }

 private:
  absl::Status Open(TableResource** made) const {
    TableReference table = Offers::Get().Take(shared_name_);
    if (table == nullptr) {
      embertier_table* opened = nullptr;
      TF_RETURN_IF_ERROR(ToStatus(embertier_open_toml(config_.c_str(), nullptr, &opened)));
      table.reset(opened);
    }
    *made = new TableResource(std::move(table));
    return absl::OkStatus();
  }

  std::string shared_name_;
  std::string config_;
};

// Runs `kBody` on the table that input 0 names.
template <absl::Status (*kBody)(OpKernelContext*, embertier_table*)>
class TableKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    OP_REQUIRES(c, c->input(0).NumElements() == 1,
                absl::InvalidArgumentError("expected the handle of one table"));
    tf::core::RefCountPtr<TableResource> resource;
    OP_REQUIRES_OK(c, tf::LookupResource(c, c->input(0).flat<tf::ResourceHandle>()(0), &resource));
    OP_REQUIRES_OK(c, kBody(c, resource->table()));
  }
};

// A tensor's elements. The library checks each count against the table's shape.
template <typename T>
struct Array {
  T* data = nullptr;
  size_t count = 0;
};

template <typename T>
Array<const T> Input(OpKernelContext* c, int index) {
  const auto flat = c->input(index).flat<T>();
  return {flat.data(), static_cast<size_t>(flat.size())};
}

template <typename T>
absl::Status Output(OpKernelContext* c, int index, std::initializer_list<size_t> sizes,
                    Array<T>& array) {
  tf::TensorShape shape;
  for (const size_t size : sizes) {
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(static_cast<int64_t>(size)));
  }
  Tensor* tensor = nullptr;
  TF_RETURN_IF_ERROR(c->allocate_output(index, shape, &tensor));
  array = {tensor->flat<T>().data(), static_cast<size_t>(tensor->NumElements())};
  return absl::OkStatus();
}

template <typename T>
absl::Status ScalarInput(OpKernelContext* c, int index, T& value) {
  const auto input = Input<T>(c, index);
  if (input.count != 1) return absl::InvalidArgumentError("expected a single value");
  value = *input.data;
  return absl::OkStatus();
}

template <typename T>
absl::Status ScalarOutput(OpKernelContext* c, int index, const T& value) {
  Array<T> output;
  TF_RETURN_IF_ERROR(Output(c, index, {}, output));
  *output.data = value;
  return absl::OkStatus();
}

absl::Status TextInput(OpKernelContext* c, int index, std::string& text) {
  tf::tstring value;
  TF_RETURN_IF_ERROR(ScalarInput(c, index, value));
  text.assign(value.data(), value.size());
  if (text.find('\0') == std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError("a path, a tag or an id cannot hold a NUL character");
}

absl::Status FolderInput(OpKernelContext* c, int index, std::string& folder) {
  TF_RETURN_IF_ERROR(TextInput(c, index, folder));
  if (folder.find("://") == std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(folder + " is a URL; a snapshot needs a mounted file system");
}

// Each op that changes a table gives its step, so that a remote caller has something to wait for.
absl::Status Finish(OpKernelContext* c, embertier_table* table, embertier_error* error) {
  TF_RETURN_IF_ERROR(ToStatus(error));
  return ScalarOutput<int64_t>(c, 0, embertier_step(table));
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

absl::Status LookupPooled(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  const auto offsets = Input<int64_t>(c, 2);
  if (offsets.count == 0) return absl::InvalidArgumentError("offsets must have bags + 1 entries");
  embertier_bags bags{};
  bags.struct_size = sizeof bags;
  bags.keys = keys.data;
  bags.keys_count = keys.count;
  bags.offsets = offsets.data;
  bags.offsets_count = offsets.count;
  TF_RETURN_IF_ERROR(ScalarInput(c, 3, bags.combiner));
  Array<float> pooled;
  TF_RETURN_IF_ERROR(Output(c, 0, {offsets.count - 1, embertier_dim(table)}, pooled));
  return ToStatus(embertier_lookup_pooled(table, &bags, pooled.data, pooled.count, nullptr));
}

absl::Status ApplyGradients(OpKernelContext* c, embertier_table* table) {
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

absl::Status Upsert(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  const auto rows = Input<float>(c, 2);
  return Finish(c, table,
                embertier_upsert(table, keys.data, keys.count, rows.data, rows.count, nullptr));
}

// Writes back what an optimizer that runs in TensorFlow has computed, as one step.
absl::Status StoreStep(OpKernelContext* c, embertier_table* table) {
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

absl::Status Erase(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  return Finish(c, table, embertier_erase(table, keys.data, keys.count, nullptr));
}

absl::Status Prefetch(OpKernelContext* c, embertier_table* table) {
  const auto keys = Input<int64_t>(c, 1);
  return Finish(c, table, embertier_prefetch(table, keys.data, keys.count, nullptr));
}

absl::Status Size(OpKernelContext* c, embertier_table* table) {
  uint64_t rows = 0;
  TF_RETURN_IF_ERROR(ToStatus(embertier_size(table, &rows)));
  return ScalarOutput(c, 0, static_cast<int64_t>(rows));
}

absl::Status Step(OpKernelContext* c, embertier_table* table) { return Finish(c, table, nullptr); }

absl::Status Stats(OpKernelContext* c, embertier_table* table) {
  char* json = nullptr;
  TF_RETURN_IF_ERROR(ToStatus(embertier_stats_json(table, &json)));
  const std::unique_ptr<char, Deleter<embertier_text_free>> owner(json);
  return ScalarOutput(c, 0, tf::tstring(json));
}

absl::Status Export(OpKernelContext* c, embertier_table* table) {
  embertier_export_options options{};
  options.struct_size = sizeof options;
  options.without_state = 1;
  embertier_exporter* exporter = nullptr;
  TF_RETURN_IF_ERROR(ToStatus(embertier_export(table, &options, &exporter)));
  const std::unique_ptr<embertier_exporter, Deleter<embertier_exporter_free>> owner(exporter);

  // Writers may run meanwhile, so the count is known only at the end.
  const size_t dim = embertier_dim(table);
  std::vector<int64_t> keys;
  std::vector<float> rows;
  embertier_export_batch batch{};
  batch.struct_size = sizeof batch;
  do {
    TF_RETURN_IF_ERROR(ToStatus(embertier_exporter_next(exporter, &batch)));
    keys.insert(keys.end(), batch.keys, batch.keys + batch.n);
    rows.insert(rows.end(), batch.weights, batch.weights + batch.n * dim);
  } while (batch.n != 0);

  Array<int64_t> keys_out;
  Array<float> rows_out;
  TF_RETURN_IF_ERROR(Output(c, 0, {keys.size()}, keys_out));
  TF_RETURN_IF_ERROR(Output(c, 1, {keys.size(), dim}, rows_out));
  std::copy(keys.begin(), keys.end(), keys_out.data);
  std::copy(rows.begin(), rows.end(), rows_out.data);
  return absl::OkStatus();
}

absl::Status Save(OpKernelContext* c, embertier_table* table) {
  std::string folder;
  TF_RETURN_IF_ERROR(FolderInput(c, 1, folder));
  bool delta = false;
  TF_RETURN_IF_ERROR(ScalarInput(c, 2, delta));
  std::string run_id;
  TF_RETURN_IF_ERROR(TextInput(c, 3, run_id));
  const embertier_save_options options{sizeof options, delta ? 1 : 0, run_id.c_str()};
  return Finish(c, table, embertier_save(table, folder.c_str(), &options));
}

absl::Status Load(OpKernelContext* c, embertier_table* table) {
  std::string folder;
  TF_RETURN_IF_ERROR(FolderInput(c, 1, folder));
  return Finish(c, table, embertier_load(table, folder.c_str()));
}

absl::Status Flush(OpKernelContext* c, embertier_table* table) {
  return Finish(c, table, embertier_flush(table));
}

absl::Status Commit(OpKernelContext* c, embertier_table* table) {
  std::string tag;
  TF_RETURN_IF_ERROR(TextInput(c, 1, tag));
  return Finish(c, table, embertier_commit(table, tag.c_str(), nullptr));
}

// By tag, since the ids of one commit may differ between shards.
absl::Status Rollback(OpKernelContext* c, embertier_table* table) {
  std::string wanted;
  TF_RETURN_IF_ERROR(TextInput(c, 1, wanted));
  embertier_commit_list* list = nullptr;
  TF_RETURN_IF_ERROR(ToStatus(embertier_commits(table, &list)));
  const std::unique_ptr<embertier_commit_list, Deleter<embertier_commit_list_free>> owner(list);
  std::string kept;
  for (size_t i = embertier_commit_list_count(list); i-- > 0;) {
    uint64_t id = 0;
    const char* tag = nullptr;
    TF_RETURN_IF_ERROR(ToStatus(embertier_commit_list_get(list, i, &id, nullptr, &tag)));
    if (wanted == tag) return Finish(c, table, embertier_rollback(table, id));
    kept += std::string(kept.empty() ? "\"" : ", \"") + tag + "\"";
  }
  return absl::NotFoundError("no commit has the tag \"" + wanted + "\"; kept: [" + kept + "]");
}

absl::Status Close(OpKernelContext* c, embertier_table* table) {
  bool commit = false;
  TF_RETURN_IF_ERROR(ScalarInput(c, 1, commit));
  return Finish(c, table, embertier_close(table, commit));
}

// For each key its owner and its place among that owner's keys; for each owner, their count.
class RouteKernel : public tf::OpKernel {
 public:
  explicit RouteKernel(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("shards", &shards_));
  }

  void Compute(OpKernelContext* c) override {
    const auto keys = Input<int64_t>(c, 0);
    Array<int32_t> owners;
    Array<int64_t> places;
    Array<int64_t> counts;
    OP_REQUIRES_OK(c, Output(c, 0, {keys.count}, owners));
    OP_REQUIRES_OK(c, Output(c, 1, {keys.count}, places));
    OP_REQUIRES_OK(c, Output(c, 2, {static_cast<size_t>(shards_)}, counts));
    OP_REQUIRES_OK(c, ToStatus(embertier_shard_of(keys.data, keys.count, shards_, owners.data)));
    std::fill_n(counts.data, counts.count, 0);
    for (size_t i = 0; i < keys.count; ++i) places.data[i] = counts.data[owners.data[i]]++;
  }

 private:
  int32_t shards_ = 1;
};

// TensorFlow's random ops would not do: once seeded, they repeat themselves after a restart.
class NewRunIdKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    std::random_device random;
    const uint64_t id = std::uniform_int_distribution<uint64_t>()(random);
    OP_REQUIRES_OK(c, ScalarOutput(c, 0, tf::tstring(std::to_string(id))));
  }
};

// Passes input 0 through. The other inputs are there for the gradient, which _ops.py defines.
class AttachKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override { c->set_output(0, c->input(0)); }
  bool IsExpensive() override { return false; }
};

// Output i has the rank kRanks[i]. Python knows the table's dim, and adds it.
template <int... kRanks>
absl::Status Ranks(InferenceContext* c) {
  int index = 0;
  (c->set_output(index++, c->UnknownShapeOfRank(kRanks)), ...);
  return absl::OkStatus();
}

#define EMBERTIER_OP(name, kernel)                                    \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), kernel); \
  REGISTER_OP(name)
#define EMBERTIER_READ_OP(name, body) \
  EMBERTIER_OP(name, TableKernel<body>).Input("table: resource").SetIsStateful()
#define EMBERTIER_STEP_OP(name, body) \
  EMBERTIER_READ_OP(name, body).Output("step: int64").SetShapeFn(Ranks<0>)

// Saved models hold these names and signatures: add to them, never change them.
EMBERTIER_OP("EmbertierTable", OpenKernel)
    .Attr("shared_name: string")
    .Attr("config: string")
    .Attr("version: int >= 1")
    .Output("table: resource")
    .SetIsStateful()
    .SetShapeFn(Ranks<0>);

EMBERTIER_READ_OP("EmbertierLookup", Lookup<false>)
    .Input("keys: int64")
    .Output("rows: float")
    .SetShapeFn(Ranks<2>);
EMBERTIER_READ_OP("EmbertierLookupWithState", Lookup<true>)
    .Input("keys: int64")
    .Output("rows: float")
    .Output("state: float")
    .SetShapeFn(Ranks<2, 2>);
EMBERTIER_READ_OP("EmbertierLookupPooled", LookupPooled)
    .Input("keys: int64")
    .Input("offsets: int64")
    .Input("combiner: int64")
    .Output("pooled: float")
    .SetShapeFn(Ranks<2>);
EMBERTIER_READ_OP("EmbertierSize", Size).Output("rows: int64").SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierStats", Stats).Output("json: string").SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierExport", Export)
    .Output("keys: int64")
    .Output("rows: float")
    .SetShapeFn(Ranks<1, 2>);

EMBERTIER_STEP_OP("EmbertierStep", Step);
EMBERTIER_STEP_OP("EmbertierApplyGradients", ApplyGradients)
    .Input("keys: int64")
    .Input("grads: float")
    .Input("lr: double");
EMBERTIER_STEP_OP("EmbertierUpsert", Upsert).Input("keys: int64").Input("rows: float");
EMBERTIER_STEP_OP("EmbertierStoreStep", StoreStep)
    .Input("keys: int64")
    .Input("rows: float")
    .Input("state: float");
EMBERTIER_STEP_OP("EmbertierErase", Erase).Input("keys: int64");
EMBERTIER_STEP_OP("EmbertierPrefetch", Prefetch).Input("keys: int64");
EMBERTIER_STEP_OP("EmbertierSave", Save)
    .Input("folder: string")
    .Input("delta: bool")
    .Input("run_id: string");
EMBERTIER_STEP_OP("EmbertierLoad", Load).Input("folder: string");
EMBERTIER_STEP_OP("EmbertierFlush", Flush);
EMBERTIER_STEP_OP("EmbertierCommit", Commit).Input("tag: string");
EMBERTIER_STEP_OP("EmbertierRollback", Rollback).Input("tag: string");
EMBERTIER_STEP_OP("EmbertierClose", Close).Input("commit: bool");

EMBERTIER_OP("EmbertierNewRunId", NewRunIdKernel)
    .Output("run_id: string")
    .SetIsStateful()
    .SetShapeFn(Ranks<0>);
EMBERTIER_OP("EmbertierRoute", RouteKernel)
    .Input("keys: int64")
    .Attr("shards: int >= 1")
    .Output("owners: int32")
    .Output("places: int64")
    .Output("counts: int64")
    .SetShapeFn(Ranks<1, 1, 1>);
EMBERTIER_OP("EmbertierAttach", AttachKernel)
    .Input("rows: float")
    .Input("anchor: float")
    .Input("keys: int64")
    .Output("output: float")
    .SetShapeFn(tf::shape_inference::UnchangedShape);
EMBERTIER_OP("EmbertierAttachPooled", AttachKernel)
    .Input("pooled: float")
    .Input("anchor: float")
    .Input("keys: int64")
    .Input("offsets: int64")
    .Attr("combiner: {'sum', 'mean', 'sqrtn'}")
    .Output("output: float")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

}  // namespace

// The EmbertierTable op with this shared_name will share `table`, and not open its config.
extern "C" EMBERTIER_C_API void embertier_tensorflow_offer(const char* shared_name,
                                                           embertier_table* table) {
  embertier_retain(table);
  Offers::Get().Put(shared_name, TableReference(table));
}

}  // namespace embertier_tensorflow
