// The kernel that turns strings into keys.
#ifndef EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TEXT_IDS_H_
#define EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TEXT_IDS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "embertier/c.h"
#include "tensors.h"

namespace embertier_tensorflow {

class HashIdsKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    const auto [texts, count] = Input<tf::tstring>(c, 0);
    std::vector<const char*> starts(count);
    std::vector<size_t> lengths(count);
    for (size_t i = 0; i < count; ++i) {
      starts[i] = texts[i].data();
      lengths[i] = texts[i].size();
    }
    Tensor* keys = nullptr;
    OP_REQUIRES_OK(c, c->allocate_output(0, c->input(0).shape(), &keys));
    OP_REQUIRES_OK(c, ToStatus(embertier_hash_ids(starts.data(), lengths.data(), count,
                                                  keys->flat<int64_t>().data())));
  }
};

}  // namespace embertier_tensorflow

#endif  // EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_TEXT_IDS_H_
