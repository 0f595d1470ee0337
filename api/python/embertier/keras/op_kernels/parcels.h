// The kernels that put all that one process has for a shard, of any tables, in one message.
//
// A parcel is a row of 64-bit words: a fingerprint of the layout, each feature's number of keys,
// each feature's keys, and perhaps each feature's rows. An answer is a row of floats: the rows of a
// parcel's keys, in order. Either may be followed by padding.
#ifndef EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_PARCELS_H_
#define EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_PARCELS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "embertier/c.h"
#include "features.h"
#include "resource.h"
#include "tensors.h"

namespace embertier_tensorflow {

inline int64_t Fingerprint(const Layout& layout, bool with_rows) {
  uint64_t hash = with_rows ? 1 : 2;
  for (size_t i = 0; i < layout.size(); ++i) {
    hash = (hash ^ (static_cast<uint64_t>(layout.tables[i]) << 24 | layout.dim(i))) *
           0x9e3779b97f4a7c15;
  }
  return static_cast<int64_t>(hash);
}

inline absl::Status FindOwners(Array<const int64_t> keys, int32_t shards,
                               std::vector<int32_t>& owners) {
  owners.resize(keys.count);
  return ToStatus(embertier_shard_of(keys.data, keys.count, shards, owners.data()));
}

// The inputs are each feature's keys, and perhaps each one's rows. Gives a parcel for each shard,
// and the length of the longest answer.
inline absl::Status Pack(OpKernelContext* c, const Layout& layout) {
  const size_t n = layout.size();
  const size_t shards = layout.shards;
  const bool with_rows = static_cast<size_t>(c->num_inputs()) > n;
  std::vector<std::vector<int32_t>> owners(n);
  std::vector<size_t> words(shards, 1 + n);
  std::vector<size_t> floats(shards);
  for (size_t i = 0; i < n; ++i) {
    TF_RETURN_IF_ERROR(FindOwners(Input<int64_t>(c, i), layout.shards, owners[i]));
    for (const int32_t owner : owners[i]) {
      ++words[owner];
      floats[owner] += layout.dim(i);
    }
  }
  size_t length = 0;
  for (size_t shard = 0; shard < shards; ++shard) {
    length = std::max(length, words[shard] + (with_rows ? (floats[shard] + 1) / 2 : 0));
  }
  Array<int64_t> parcels;
  TF_RETURN_IF_ERROR(Output(c, 0, {shards, length}, parcels));
  std::fill_n(parcels.data, parcels.count, 0);

  struct Writer {
    int64_t* counts;
    int64_t* keys;
    char* rows;
  };
  std::vector<Writer> writers;
  const int64_t fingerprint = Fingerprint(layout, with_rows);
  for (size_t shard = 0; shard < shards; ++shard) {
    int64_t* parcel = parcels.data + shard * length;
    parcel[0] = fingerprint;
    writers.push_back({parcel + 1, parcel + 1 + n, reinterpret_cast<char*>(parcel + words[shard])});
  }
  for (size_t i = 0; i < n; ++i) {
    const auto keys = Input<int64_t>(c, i);
    const size_t dim = layout.dim(i);
    Array<const float> rows;
    if (with_rows) TF_RETURN_IF_ERROR(RowsInput(c, n + i, keys.count, dim, rows));
    for (size_t k = 0; k < keys.count; ++k) {
      Writer& writer = writers[owners[i][k]];
      ++writer.counts[i];
      *writer.keys++ = keys.data[k];
      if (!with_rows) continue;
      std::memcpy(writer.rows, rows.data + k * dim, dim * sizeof(float));
      writer.rows += dim * sizeof(float);
    }
  }
  return ScalarOutput<int64_t>(c, 1, *std::max_element(floats.begin(), floats.end()));
}

// A parcel that was received, and holds what its counts promise.
struct Parcel {
  const int64_t* counts;
  const int64_t* keys;
  const char* rows;
  size_t floats;  // In the rows of its keys.
};

inline absl::Status ParcelsInput(OpKernelContext* c, int index, const Layout& layout,
                                 bool with_rows, std::vector<Parcel>& parcels) {
  const auto mismatch = [] {
    return absl::InvalidArgumentError(
        "another worker sent the ids of other tables; all must make the same calls on the same "
        "features, with empty ids where they have none");
  };
  const Tensor& input = c->input(index);
  const size_t n = layout.size();
  if (input.dims() != 2 || static_cast<size_t>(input.dim_size(1)) < 1 + n) return mismatch();
  const size_t length = input.dim_size(1);
  const int64_t fingerprint = Fingerprint(layout, with_rows);
  for (int64_t sender = 0; sender < input.dim_size(0); ++sender) {
    const int64_t* parcel = input.flat<int64_t>().data() + sender * length;
    if (parcel[0] != fingerprint) return mismatch();
    size_t words = 1 + n;
    size_t floats = 0;
    for (size_t i = 0; i < n; ++i) {
      const auto count = static_cast<size_t>(parcel[1 + i]);
      if (count > length - words) return mismatch();
      words += count;
      floats += count * layout.dim(i);
    }
    if (with_rows && (floats + 1) / 2 > length - words) return mismatch();
    parcels.push_back(
        {parcel + 1, parcel + 1 + n, reinterpret_cast<const char*>(parcel + words), floats});
  }
  return absl::OkStatus();
}

// Gives each feature's keys, and perhaps each one's rows: those of one sender after another.
inline absl::Status Unpack(OpKernelContext* c, const Layout& layout) {
  const size_t n = layout.size();
  const bool with_rows = static_cast<size_t>(c->num_outputs()) > n;
  std::vector<Parcel> parcels;
  TF_RETURN_IF_ERROR(ParcelsInput(c, 0, layout, with_rows, parcels));
  for (size_t i = 0; i < n; ++i) {
    size_t total = 0;
    for (const Parcel& parcel : parcels) total += parcel.counts[i];
    Array<int64_t> keys;
    Array<float> rows;
    TF_RETURN_IF_ERROR(Output(c, i, {total}, keys));
    if (with_rows) TF_RETURN_IF_ERROR(Output(c, n + i, {total, layout.dim(i)}, rows));
    for (Parcel& parcel : parcels) {
      const size_t count = parcel.counts[i];
      keys.data = std::copy_n(parcel.keys, count, keys.data);
      parcel.keys += count;
      if (!with_rows || count == 0) continue;
      const size_t floats = count * layout.dim(i);
      std::memcpy(rows.data, parcel.rows, floats * sizeof(float));
      rows.data += floats;
      parcel.rows += floats * sizeof(float);
    }
  }
  return absl::OkStatus();
}

// The inputs are the resource, the parcels, and the length to pad each answer to.
inline absl::Status Answer(OpKernelContext* c, const Layout& layout) {
  ResourceReference resource;
  TF_RETURN_IF_ERROR(FindTables(c, layout, resource));
  std::vector<Parcel> parcels;
  TF_RETURN_IF_ERROR(ParcelsInput(c, 1, layout, false, parcels));
  int64_t wanted = 0;
  TF_RETURN_IF_ERROR(ScalarInput(c, 2, wanted));
  const auto length = static_cast<size_t>(wanted);
  Array<float> answers;
  TF_RETURN_IF_ERROR(Output(c, 0, {parcels.size(), length}, answers));

  Batch batch(*resource);
  size_t floats = 0;
  for (Parcel& parcel : parcels) {
    if (parcel.floats > length) return absl::InvalidArgumentError("an answer is too long");
    floats += parcel.floats;
    for (size_t i = 0; i < layout.size(); ++i) {
      batch.Add(layout.tables[i], {parcel.keys, static_cast<size_t>(parcel.counts[i])});
      parcel.keys += parcel.counts[i];
    }
  }
  TF_RETURN_IF_ERROR(batch.Join(c));
  TF_RETURN_IF_ERROR(ToStatus(batch.Lookup({answers.data, floats})));
  // They were read with no gaps between them, so the last moves to its place first.
  for (size_t sender = parcels.size(); length > 0 && sender-- > 0;) {
    const size_t own = parcels[sender].floats;
    float* answer = answers.data + sender * length;
    floats -= own;
    std::memmove(answer, answers.data + floats, own * sizeof(float));
    std::fill(answer + own, answer + length, 0.0F);
  }
  return absl::OkStatus();
}

// The inputs are the keys that were packed, and each shard's answer. Gives each feature's rows.
inline absl::Status Collect(OpKernelContext* c, const Layout& layout) {
  const Tensor& answers = c->input(layout.size());
  if (answers.dims() != 2 || answers.dim_size(0) != layout.shards) {
    return absl::InvalidArgumentError("expected an answer from each shard");
  }
  const float* data = answers.flat<float>().data();
  const size_t length = answers.dim_size(1);
  std::vector<size_t> used(layout.shards);
  std::vector<int32_t> owners;
  for (size_t i = 0; i < layout.size(); ++i) {
    TF_RETURN_IF_ERROR(FindOwners(Input<int64_t>(c, i), layout.shards, owners));
    const size_t dim = layout.dim(i);
    Array<float> rows;
    TF_RETURN_IF_ERROR(Output(c, i, {owners.size(), dim}, rows));
    for (const int32_t owner : owners) {
      if (used[owner] + dim > length) return absl::InvalidArgumentError("an answer is too short");
      rows.data = std::copy_n(data + owner * length + used[owner], dim, rows.data);
      used[owner] += dim;
    }
  }
  return absl::OkStatus();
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

}  // namespace embertier_tensorflow

#endif  // EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_PARCELS_H_
