// The kernels that take the keys of many features, of any of a resource's tables, in one call.
#ifndef EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_FEATURES_H_
#define EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_FEATURES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "embertier/c.h"
#include "resource.h"
#include "tensors.h"

namespace embertier_tensorflow {

inline constexpr int64_t kNotPooled = -1;

// The attributes of such an op.
struct Layout {
  // For each feature.
  std::vector<int64_t> tables;
  std::vector<int64_t> dims;
  std::vector<int64_t> combiners;
  int32_t shards = 1;

  size_t size() const { return tables.size(); }
  size_t dim(size_t feature) const { return static_cast<size_t>(dims[feature]); }
};

template <absl::Status (*kBody)(OpKernelContext*, const Layout&)>
class FeaturesKernel : public tf::OpKernel {
 public:
  explicit FeaturesKernel(OpKernelConstruction* c) : OpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("tables", &layout_.tables));
    OP_REQUIRES_OK(c, c->GetAttr("dims", &layout_.dims));
    layout_.combiners.assign(layout_.size(), kNotPooled);
    if (c->HasAttr("combiners")) {
      layout_.combiners.clear();
      OP_REQUIRES_OK(c, c->GetAttr("combiners", &layout_.combiners));
    }
    if (c->HasAttr("shards")) OP_REQUIRES_OK(c, c->GetAttr("shards", &layout_.shards));
    OP_REQUIRES(c, Agrees(c),
                absl::InvalidArgumentError("the op's lists do not describe the same features"));
  }

  void Compute(OpKernelContext* c) override { OP_REQUIRES_OK(c, kBody(c, layout_)); }

 private:
  // Whether each list has the length that the body counts on, and each dim could be a table's.
  bool Agrees(OpKernelConstruction* c) const {
    const auto is = [c](const char* name, size_t wanted) {
      int64_t length = 0;
      return !c->GetAttr(name, &length).ok() || static_cast<size_t>(length) == wanted;
    };
    const size_t n = layout_.size();
    const auto& [tables, dims, combiners, shards] = layout_;
    const size_t pooled =
        combiners.size() - std::count(combiners.begin(), combiners.end(), kNotPooled);
    return dims.size() == n && combiners.size() == n && is("N", n) && is("pooled", pooled) &&
           (is("M", n) || is("M", 0)) &&
           std::all_of(dims.begin(), dims.end(), [](auto dim) { return dim > 0 && dim < 1 << 24; });
  }

  Layout layout_;
};

// The resource that input 0 names, if it has the layout's tables.
inline absl::Status FindTables(OpKernelContext* c, const Layout& layout,
                               ResourceReference& resource) {
  TF_RETURN_IF_ERROR(FindResource(c, resource));
  for (size_t i = 0; i < layout.size(); ++i) {
    TF_RETURN_IF_ERROR(resource->CheckIndex(layout.tables[i]));
    if (embertier_dim(resource->tables()[layout.tables[i]]) != layout.dim(i)) {
      return absl::InvalidArgumentError("a table has another dim than the model was made for");
    }
  }
  return absl::OkStatus();
}

// The keys of one feature after another, and the library's calls on them.
class Batch {
 public:
  explicit Batch(const Resource& resource) : resource_(resource) {}

  void Add(int64_t table, Array<const int64_t> keys) {
    tables_.push_back(table);
    counts_.push_back(static_cast<int64_t>(keys.count));
    parts_.push_back(keys);
  }

  // After the last Add, and before the one call.
  absl::Status Join(OpKernelContext* c) { return keys_.Join(c, parts_); }

  embertier_error* Lookup(Array<float> rows) const {
    if (auto* table = resource_.plain_table()) {
      return embertier_lookup(table, keys_.data, keys_.count, rows.data, rows.count, nullptr);
    }
    const auto features = Features();
    return embertier_collection_lookup(resource_.collection(), &features, rows.data, rows.count,
                                       nullptr);
  }

  // `pooled` is [bags of one feature, the sum of the dims].
  embertier_error* LookupPooled(Array<const int64_t> offsets, int64_t combiner,
                                Array<float> pooled) const {
    embertier_bags bags = Bags(keys_, offsets);
    bags.combiner = combiner;
    if (auto* table = resource_.plain_table()) {
      return embertier_lookup_pooled(table, &bags, pooled.data, pooled.count, nullptr);
    }
    return embertier_collection_lookup_pooled(resource_.collection(), tables_.data(),
                                              tables_.size(), &bags, pooled.data, pooled.count,
                                              nullptr);
  }

  embertier_error* ApplyGradients(Array<const float> grads, double lr) const {
    embertier_gradient_options options{};
    options.struct_size = sizeof options;
    options.lr = &lr;
    if (auto* table = resource_.plain_table()) {
      return embertier_apply_gradients(table, keys_.data, keys_.count, grads.data, grads.count,
                                       &options);
    }
    const auto features = Features();
    return embertier_collection_apply_gradients(resource_.collection(), &features, grads.data,
                                                grads.count, &options);
  }

  embertier_error* Prefetch() const {
    if (auto* table = resource_.plain_table()) {
      return embertier_prefetch(table, keys_.data, keys_.count, nullptr);
    }
    const auto features = Features();
    return embertier_collection_prefetch(resource_.collection(), &features, nullptr);
  }

 private:
  embertier_features Features() const {
    return {sizeof(embertier_features),
            keys_.data,
            keys_.count,
            tables_.data(),
            tables_.size(),
            counts_.data(),
            counts_.size()};
  }

  const Resource& resource_;
  std::vector<int64_t> tables_;
  std::vector<int64_t> counts_;
  std::vector<Array<const int64_t>> parts_;
  Joined<int64_t> keys_;
};

// One feature of a lookup.
struct Request {
  int64_t table = 0;
  size_t dim = 0;
  Array<const int64_t> keys;
  Array<const int64_t> offsets;
  Array<float> rows;
};

// Answers requests that have one combiner and, if they are pooled, one number of bags.
inline absl::Status LookupAlike(OpKernelContext* c, const Resource& resource, int64_t combiner,
                                const std::vector<Request>& requests) {
  Batch batch(resource);
  size_t floats = 0;
  for (const Request& request : requests) {
    batch.Add(request.table, request.keys);
    floats += request.rows.count;
  }
  TF_RETURN_IF_ERROR(batch.Join(c));
  const bool pooled = combiner != kNotPooled;
  const Request& first = requests[0];
  if (requests.size() == 1) {
    return ToStatus(pooled ? batch.LookupPooled(first.offsets, combiner, first.rows)
                           : batch.Lookup(first.rows));
  }

  Scratch<float> rows;
  TF_RETURN_IF_ERROR(rows.Allocate(c, floats));
  const float* next = rows.data;
  if (!pooled) {
    TF_RETURN_IF_ERROR(ToStatus(batch.Lookup(rows)));
    for (const Request& request : requests) {
      std::copy_n(next, request.rows.count, request.rows.data);
      next += request.rows.count;
    }
    return absl::OkStatus();
  }

  const size_t bags = first.offsets.count - 1;
  std::vector<int64_t> offsets = {0};
  offsets.reserve(requests.size() * bags + 1);
  for (const Request& request : requests) {
    const int64_t start = offsets.back();
    for (size_t bag = 1; bag <= bags; ++bag) offsets.push_back(start + request.offsets.data[bag]);
  }
  TF_RETURN_IF_ERROR(
      ToStatus(batch.LookupPooled({offsets.data(), offsets.size()}, combiner, rows)));
  for (size_t bag = 0; bag < bags; ++bag) {
    for (const Request& request : requests) {
      std::copy_n(next, request.dim, request.rows.data + bag * request.dim);
      next += request.dim;
    }
  }
  return absl::OkStatus();
}

// The inputs are the resource, each feature's keys, and each pooled feature's offsets.
inline absl::Status LookupFeatures(OpKernelContext* c, const Layout& layout) {
  ResourceReference resource;
  TF_RETURN_IF_ERROR(FindTables(c, layout, resource));
  std::map<std::pair<int64_t, size_t>, std::vector<Request>> alike;
  int next_offsets = 1 + layout.size();
  for (size_t i = 0; i < layout.size(); ++i) {
    Request request{layout.tables[i], layout.dim(i), Input<int64_t>(c, 1 + i)};
    size_t rows = request.keys.count;
    if (layout.combiners[i] != kNotPooled) {
      const auto offsets = request.offsets = Input<int64_t>(c, next_offsets++);
      if (offsets.count == 0 || offsets.data[0] != 0 ||
          offsets.data[offsets.count - 1] != static_cast<int64_t>(request.keys.count)) {
        return absl::InvalidArgumentError("offsets must run from 0 to the number of ids");
      }
      rows = offsets.count - 1;
    }
    TF_RETURN_IF_ERROR(Output(c, i, {rows, request.dim}, request.rows));
    alike[{layout.combiners[i], request.offsets.count}].push_back(request);
  }
  for (const auto& [kind, requests] : alike) {
    TF_RETURN_IF_ERROR(LookupAlike(c, *resource, kind.first, requests));
  }
  return absl::OkStatus();
}

// Input `index`, if it has a row for each of `keys`.
inline absl::Status RowsInput(OpKernelContext* c, int index, size_t keys, size_t dim,
                              Array<const float>& rows) {
  rows = Input<float>(c, index);
  if (rows.count == keys * dim) return absl::OkStatus();
  return absl::InvalidArgumentError("expected " + std::to_string(keys) + " rows of dim " +
                                    std::to_string(dim) + ", not the shape " +
                                    c->input(index).shape().DebugString());
}

// The inputs are the resource, each feature's keys, each one's gradients, and the rate.
inline absl::Status ApplyFeatures(OpKernelContext* c, const Layout& layout) {
  ResourceReference resource;
  TF_RETURN_IF_ERROR(FindTables(c, layout, resource));
  const size_t n = layout.size();
  Batch batch(*resource);
  std::vector<Array<const float>> parts(n);
  for (size_t i = 0; i < n; ++i) {
    const auto keys = Input<int64_t>(c, 1 + i);
    batch.Add(layout.tables[i], keys);
    TF_RETURN_IF_ERROR(RowsInput(c, 1 + n + i, keys.count, layout.dim(i), parts[i]));
  }
  double lr = 0;
  TF_RETURN_IF_ERROR(ScalarInput(c, 1 + 2 * n, lr));
  Joined<float> grads;
  TF_RETURN_IF_ERROR(grads.Join(c, parts));
  TF_RETURN_IF_ERROR(batch.Join(c));
  TF_RETURN_IF_ERROR(ToStatus(batch.ApplyGradients(grads, lr)));
  return ScalarOutput(c, 0, resource->step());
}

inline absl::Status PrefetchFeatures(OpKernelContext* c, const Layout& layout) {
  ResourceReference resource;
  TF_RETURN_IF_ERROR(FindTables(c, layout, resource));
  Batch batch(*resource);
  for (size_t i = 0; i < layout.size(); ++i) batch.Add(layout.tables[i], Input<int64_t>(c, 1 + i));
  TF_RETURN_IF_ERROR(batch.Join(c));
  TF_RETURN_IF_ERROR(ToStatus(batch.Prefetch()));
  return ScalarOutput(c, 0, resource->step());
}

}  // namespace embertier_tensorflow

#endif  // EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_FEATURES_H_
