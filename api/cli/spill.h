// Groups keyed records through scratch files, so that a join needs memory for one group only.
#ifndef EMBERTIER_API_CLI_SPILL_H_
#define EMBERTIER_API_CLI_SPILL_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "embertier/types.h"

namespace embertier::cli {

class Spill {
 public:
  using Use = absl::FunctionRef<void(Key key, size_t tag, const std::byte* payload)>;

  // `join_bytes` is the memory that joining all records at once would take. A scratch folder is
  // made in `parent`, and only if the records outgrow a buffer.
  Spill(std::filesystem::path parent, size_t payload_bytes, uint64_t join_bytes);
  ~Spill();
  Spill(const Spill&) = delete;
  Spill& operator=(const Spill&) = delete;

  // All records of a key go to one group.
  absl::Status Add(Key key, size_t tag, const std::byte* payload);

  size_t groups() const { return groups_.size(); }
  // Gives a group's records once, in the order in which they were added.
  absl::Status Drain(size_t group, Use use);

 private:
  struct Group {
    std::vector<std::byte> buffer;
    uint64_t file_bytes = 0;
  };

  absl::Status WriteOut(size_t group);
  void Replay(std::span<const std::byte> records, Use use) const;

  std::filesystem::path parent_;
  std::filesystem::path folder_;
  size_t record_bytes_;
  std::vector<Group> groups_;
  size_t buffer_bytes_;
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_SPILL_H_
