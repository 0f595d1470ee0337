// What the C handles are, for bindings that hand one out for a table or collection of their own.
#ifndef EMBERTIER_API_C_HANDLE_H_
#define EMBERTIER_API_C_HANDLE_H_

#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "embertier/c.h"
#include "embertier/collection.h"

// Make either with `new`. It starts with one reference, which its release function drops.

struct embertier_table {
  using Target = embertier::Table;
  static constexpr char kName[] = "table";

  explicit embertier_table(std::shared_ptr<Target> shared, embertier_collection* owner = nullptr)
      : target(std::move(shared)), collection(owner) {}

  const std::shared_ptr<Target> target;
  embertier_collection* const collection;  // If set, it owns this handle and counts its references.
  std::atomic<size_t> references{1};
};

struct embertier_collection {
  using Target = embertier::Collection;
  static constexpr char kName[] = "collection";

  explicit embertier_collection(std::shared_ptr<Target> shared) : target(std::move(shared)) {}

  // For `index` < table_count().
  embertier_table& table(size_t index) {
    const std::lock_guard lock(mutex_);
    for (size_t i = tables_.size(); i <= index; ++i) {
      // Whatever holds on to one table, such as an exporter, holds on to the collection.
      tables_.emplace_back(std::shared_ptr<embertier::Table>(target, &target->table(i)), this);
    }
    return tables_[index];
  }

  const std::shared_ptr<Target> target;
  std::atomic<size_t> references{1};

 private:
  std::mutex mutex_;
  std::deque<embertier_table> tables_;
};

#endif  // EMBERTIER_API_C_HANDLE_H_
