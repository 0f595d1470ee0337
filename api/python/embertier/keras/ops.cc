// TensorFlow ops over the C ABI. _op_library.py compiles this file against the installed
// TensorFlow.
//
// TensorFlow carries its own Abseil, so c.h is the only header of ours that may be included here.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "embertier/c.h"
#include "op_kernels/features.h"
#include "op_kernels/parcels.h"
#include "op_kernels/resource.h"
#include "op_kernels/table.h"
#include "op_kernels/tensors.h"
#include "op_kernels/text_ids.h"
#include "op_kernels/tfra.h"
#include "op_kernels/tfra_files.h"
#include "op_kernels/upkeep.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace embertier_tensorflow {
namespace {

using tf::shape_inference::InferenceContext;
using OpenTableKernel = OpenKernel<embertier_table, embertier_open_toml>;
using OpenCollectionKernel = OpenKernel<embertier_collection, embertier_collection_open_toml>;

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

// For each key its bag. TensorFlow takes dozens of ops for this, which add up over many features.
class BagsKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    const auto [offsets, count] = Input<int64_t>(c, 0);
    OP_REQUIRES(c, count > 0 && offsets[0] == 0 && std::is_sorted(offsets, offsets + count),
                absl::InvalidArgumentError("offsets must rise from 0"));
    Array<int64_t> bags;
    OP_REQUIRES_OK(c, Output(c, 0, {static_cast<size_t>(offsets[count - 1])}, bags));
    for (size_t bag = 0; bag + 1 < count; ++bag) {
      std::fill(bags.data + offsets[bag], bags.data + offsets[bag + 1], bag);
    }
  }
};

// Passes input 0 to each output. The op is there for its gradient, which _ops.py defines.
class AttachKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(0));
  }
  bool IsExpensive() override { return false; }
};

// Output i has the rank kRanks[i]. Python knows the table's dim, and adds it.
template <int... kRanks>
absl::Status Ranks(InferenceContext* c) {
  int index = 0;
  (c->set_output(index++, c->UnknownShapeOfRank(kRanks)), ...);
  return absl::OkStatus();
}

absl::Status Scalars(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
  return absl::OkStatus();
}

absl::Status LikeInput(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(0));
  return absl::OkStatus();
}

// The outputs are each feature's keys, if `kKeys`, and then any rows.
template <bool kKeys>
absl::Status KeysThenRows(InferenceContext* c) {
  std::vector<int64_t> dims;
  TF_RETURN_IF_ERROR(c->GetAttr("dims", &dims));
  const size_t first = kKeys ? dims.size() : 0;
  for (size_t i = 0; i < static_cast<size_t>(c->num_outputs()); ++i) {
    const bool known = i >= first && i - first < dims.size() && dims[i - first] > 0;
    c->set_output(i,
                  known ? c->Matrix(c->UnknownDim(), dims[i - first]) : c->Vector(c->UnknownDim()));
  }
  return absl::OkStatus();
}

absl::Status FindShapes(InferenceContext* c) {
  int64_t dim = 0;
  TF_RETURN_IF_ERROR(c->GetAttr("dim", &dim));
  tf::shape_inference::ShapeHandle rows;
  TF_RETURN_IF_ERROR(c->Concatenate(c->input(1), c->Vector(dim), &rows));
  c->set_output(0, rows);
  c->set_output(1, c->input(1));
  return absl::OkStatus();
}

#define EMBERTIER_OP(name, kernel)                                    \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), kernel); \
  REGISTER_OP(name)
#define EMBERTIER_OPEN_OP(name, kernel) \
  EMBERTIER_OP(name, kernel)            \
      .Attr("shared_name: string")      \
      .Attr("config: string")           \
      .Attr("version: int >= 1")        \
      .Output("table: resource")        \
      .SetIsStateful()                  \
      .SetShapeFn(Scalars)
// `member` is the index of a table in a collection, or -1 for the whole resource.
#define EMBERTIER_READ_OP(name, body)   \
  EMBERTIER_OP(name, TableKernel<body>) \
      .Input("table: resource")         \
      .Attr("member: int = -1")         \
      .SetIsStateful()
#define EMBERTIER_STEP_OP(name, body) \
  EMBERTIER_READ_OP(name, body).Output("step: int64").SetShapeFn(Ranks<0>)
#define EMBERTIER_FEATURES_OP(name, body) \
  EMBERTIER_OP(name, FeaturesKernel<body>).Attr("tables: list(int) >= 1").Attr("dims: list(int)")

// Saved models hold these names and signatures. Add ops, or attributes with defaults; change none.
EMBERTIER_OPEN_OP("EmbertierTable", OpenTableKernel);
EMBERTIER_OPEN_OP("EmbertierCollection", OpenCollectionKernel);

EMBERTIER_READ_OP("EmbertierLookupWithState", Lookup<true>)
    .Input("keys: int64")
    .Output("rows: float")
    .Output("state: float")
    .SetShapeFn(Ranks<2, 2>);
EMBERTIER_READ_OP("EmbertierSize", Size).Output("rows: int64").SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierStats", Stats).Output("json: string").SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierPrometheus", Prometheus).Output("text: string").SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierEraseOlderThan", EraseOlderThan)
    .Input("step: int64")
    .Output("erased: int64")
    .SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierPublish", Publish)
    .Input("root: string")
    .Input("dtype: string")
    .Input("keep: int64")
    .Input("full: bool")
    .Input("run_id: string")
    .Output("version: int64")
    .SetShapeFn(Ranks<0>);
EMBERTIER_READ_OP("EmbertierExport", Export)
    .Output("keys: int64")
    .Output("rows: float")
    .SetShapeFn(Ranks<1, 2>);

EMBERTIER_STEP_OP("EmbertierStep", Step);
EMBERTIER_STEP_OP("EmbertierUpsert", Upsert).Input("keys: int64").Input("rows: float");
EMBERTIER_STEP_OP("EmbertierStoreStep", StoreStep)
    .Input("keys: int64")
    .Input("rows: float")
    .Input("state: float");
EMBERTIER_STEP_OP("EmbertierErase", Erase).Input("keys: int64");
EMBERTIER_STEP_OP("EmbertierSave", Save)
    .Input("folder: string")
    .Input("delta: bool")
    .Input("run_id: string");
EMBERTIER_STEP_OP("EmbertierLoad", Load<true>).Input("folder: string");
EMBERTIER_STEP_OP("EmbertierLoadWeights", Load<false>).Input("folder: string");
EMBERTIER_STEP_OP("EmbertierDrop", Drop).Input("stored: string");
EMBERTIER_STEP_OP("EmbertierFlush", Flush);
EMBERTIER_STEP_OP("EmbertierCommit", Commit).Input("tag: string");
EMBERTIER_STEP_OP("EmbertierRollback", Rollback).Input("tag: string");
EMBERTIER_STEP_OP("EmbertierClose", Close).Input("commit: bool");

EMBERTIER_OP("EmbertierNewRunId", NewRunIdKernel)
    .Output("run_id: string")
    .SetIsStateful()
    .SetShapeFn(Ranks<0>);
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

EMBERTIER_OP("EmbertierHashIds", HashIdsKernel)
    .Input("texts: string")
    .Output("keys: int64")
    .SetShapeFn(LikeInput);
EMBERTIER_OP("EmbertierBags", BagsKernel)
    .Input("offsets: int64")
    .Output("bags: int64")
    .SetShapeFn(Ranks<1>);
EMBERTIER_OP("EmbertierFanOut", AttachKernel)
    .Input("anchor: float")
    .Attr("N: int >= 1")
    .Output("copies: N * float")
    .SetShapeFn(LikeInput);

EMBERTIER_FEATURES_OP("EmbertierLookupFeatures", LookupFeatures)
    .Input("table: resource")
    .Input("keys: N * int64")
    .Input("offsets: pooled * int64")
    .Attr("N: int >= 1")
    .Attr("pooled: int >= 0")
    .Attr("combiners: list(int)")
    .Output("rows: N * float")
    .SetIsStateful()
    .SetShapeFn(KeysThenRows<false>);
EMBERTIER_FEATURES_OP("EmbertierApplyFeatures", ApplyFeatures)
    .Input("table: resource")
    .Input("keys: N * int64")
    .Input("grads: N * float")
    .Input("lr: double")
    .Attr("N: int >= 1")
    .Output("step: int64")
    .SetIsStateful()
    .SetShapeFn(Ranks<0>);
EMBERTIER_FEATURES_OP("EmbertierPrefetchFeatures", PrefetchFeatures)
    .Input("table: resource")
    .Input("keys: N * int64")
    .Attr("N: int >= 1")
    .Output("step: int64")
    .SetIsStateful()
    .SetShapeFn(Ranks<0>);

EMBERTIER_FEATURES_OP("EmbertierPack", Pack)
    .Input("keys: N * int64")
    .Input("rows: M * float")
    .Attr("N: int >= 1")
    .Attr("M: int >= 0")
    .Attr("shards: int >= 1")
    .Output("parcels: int64")
    .Output("answer_length: int64")
    .SetShapeFn(Ranks<2, 0>);
EMBERTIER_FEATURES_OP("EmbertierUnpack", Unpack)
    .Input("parcels: int64")
    .Attr("N: int >= 1")
    .Attr("M: int >= 0")
    .Output("keys: N * int64")
    .Output("rows: M * float")
    .SetShapeFn(KeysThenRows<true>);
EMBERTIER_FEATURES_OP("EmbertierAnswer", Answer)
    .Input("table: resource")
    .Input("parcels: int64")
    .Input("length: int64")
    .Output("answers: float")
    .SetIsStateful()
    .SetShapeFn(Ranks<2>);
EMBERTIER_FEATURES_OP("EmbertierCollect", Collect)
    .Input("keys: N * int64")
    .Input("answers: float")
    .Attr("N: int >= 1")
    .Attr("shards: int >= 1")
    .Output("rows: N * float")
    .SetShapeFn(KeysThenRows<false>);

// For TFRA.
EMBERTIER_OPEN_OP("EmbertierMember", MemberKernel)
    .Attr("member_name: string")
    .Attr("dim: int >= 1")
    .Output("member: resource");
EMBERTIER_READ_OP("EmbertierFind", Find)
    .Input("keys: int64")
    .Input("defaults: float")
    .Attr("dim: int >= 1")
    .Output("rows: float")
    .Output("found: bool")
    .SetShapeFn(FindShapes);
EMBERTIER_STEP_OP("EmbertierAddOrInsert", AddOrInsert)
    .Input("keys: int64")
    .Input("rows: float")
    .Input("exists: bool");
EMBERTIER_STEP_OP("EmbertierReplace", Replace).Input("keys: int64").Input("rows: float");
EMBERTIER_STEP_OP("EmbertierWriteFiles", WriteFiles)
    .Input("folder: string")
    .Input("file: string")
    .Input("folder_variable: string")
    .Input("narrow_keys: bool")
    .Input("append: bool");
EMBERTIER_STEP_OP("EmbertierReadFiles", ReadFiles)
    .Input("folder: string")
    .Input("file: string")
    .Input("folder_variable: string")
    .Input("narrow_keys: bool")
    .Input("all_shards: bool");

// Only models that earlier releases saved have these.
EMBERTIER_READ_OP("EmbertierLookup", Lookup<false>)
    .Input("keys: int64")
    .Output("rows: float")
    .SetShapeFn(Ranks<2>);
EMBERTIER_READ_OP("EmbertierLookupPooled", LookupPooled)
    .Input("keys: int64")
    .Input("offsets: int64")
    .Input("combiner: int64")
    .Output("pooled: float")
    .SetShapeFn(Ranks<2>);
EMBERTIER_STEP_OP("EmbertierApplyGradients", ApplyGradients)
    .Input("keys: int64")
    .Input("grads: float")
    .Input("lr: double");
EMBERTIER_STEP_OP("EmbertierPrefetch", Prefetch).Input("keys: int64");
EMBERTIER_OP("EmbertierRoute", RouteKernel)
    .Input("keys: int64")
    .Attr("shards: int >= 1")
    .Output("owners: int32")
    .Output("places: int64")
    .Output("counts: int64")
    .SetShapeFn(Ranks<1, 1, 1>);

}  // namespace

// The op with this shared_name will share what is offered, and not open its config.
extern "C" EMBERTIER_C_API void embertier_tensorflow_offer_table(const char* shared_name,
                                                                 embertier_table* table) {
  embertier_retain(table);
  Offers::Get().Put(shared_name, ResourceReference(new Resource(table)));
}

extern "C" EMBERTIER_C_API void embertier_tensorflow_offer_collection(
    const char* shared_name, embertier_collection* collection) {
  embertier_collection_retain(collection);
  Offers::Get().Put(shared_name, ResourceReference(new Resource(collection)));
}

}  // namespace embertier_tensorflow
