// The kernels that a long job calls beside its training steps.
#ifndef EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_UPKEEP_H_
#define EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_UPKEEP_H_

#include <cstdint>
#include <memory>

#include "embertier/c.h"
#include "table.h"
#include "tensors.h"

namespace embertier_tensorflow {

inline absl::Status EraseOlderThan(OpKernelContext* c, embertier_table* table) {
  int64_t step = 0;
  TF_RETURN_IF_ERROR(ScalarInput(c, 1, step));
  uint64_t erased = 0;
  TF_RETURN_IF_ERROR(ToStatus(embertier_erase_older_than(table, step, &erased)));
  return ScalarOutput(c, 0, static_cast<int64_t>(erased));
}

inline absl::Status Publish(OpKernelContext* c, const Target& target) {
  std::string root, dtype, run_id;
  int64_t keep = 0;
  bool full = false;
  TF_RETURN_IF_ERROR(FolderInput(c, 1, root));
  TF_RETURN_IF_ERROR(TextInput(c, 2, dtype));
  TF_RETURN_IF_ERROR(ScalarInput(c, 3, keep));
  TF_RETURN_IF_ERROR(ScalarInput(c, 4, full));
  TF_RETURN_IF_ERROR(TextInput(c, 5, run_id));
  if (keep < 1) return absl::InvalidArgumentError("keep must be 1 or more");
  embertier_publish_options options{};
  options.struct_size = sizeof options;
  options.dtype = dtype.empty() ? nullptr : dtype.c_str();
  options.keep = keep;
  options.full = full ? 1 : 0;
  options.run_id = run_id.c_str();
  uint64_t version = 0;
  TF_RETURN_IF_ERROR(ToStatus(target.Call(embertier_publish, embertier_collection_publish,
                                          root.c_str(), &options, &version)));
  return ScalarOutput(c, 0, static_cast<int64_t>(version));
}

inline absl::Status Prometheus(OpKernelContext* c, const Target& target) {
  embertier_collection* collection = target.resource.collection();
  char* text = nullptr;
  TF_RETURN_IF_ERROR(ToStatus(target.table
                                  ? embertier_stats_prometheus(&target.table, 1, &text)
                                  : embertier_collection_stats_prometheus(&collection, 1, &text)));
  const std::unique_ptr<char, Deleter<embertier_text_free>> owner(text);
  return ScalarOutput(c, 0, tf::tstring(text));
}

}  // namespace embertier_tensorflow

#endif  // EMBERTIER_API_PYTHON_EMBERTIER_KERAS_OP_KERNELS_UPKEEP_H_
