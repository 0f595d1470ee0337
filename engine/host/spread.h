// Spreads a call on the host tier over threads, in a way that no bit of a result depends on.
//
// A read goes by slice, since any thread may read any row. A write goes by share: each has all
// occurrences of its keys, in their order, and in a large tier stripes of its own.
#ifndef EMBERTIER_ENGINE_HOST_SPREAD_H_
#define EMBERTIER_ENGINE_HOST_SPREAD_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "engine/host/slices.h"
#include "kernels/keys.h"
#include "tiers/host/host_cache.h"

namespace embertier {

struct Share {
  bool whole() const { return count == 1; }
  // The position in the batch of its key `i`.
  uint32_t position(size_t i) const { return whole() ? i : positions[i]; }
  // Its own of the batch's values, side by side: in `copy`, unless they are all.
  template <typename T>
  const T* Of(const T* all, std::vector<T>& copy) const {
    if (whole() || all == nullptr) return all;
    T* const own = AtLeast(copy, size);
    for (size_t i = 0; i < size; ++i) own[i] = all[positions[i]];
    return own;
  }
  KeySpan KeysOf(KeySpan all, KeyList& copy) const {
    return {{Of(all.keys.data(), copy.keys), size}, Of(all.tables, copy.tables)};
  }

  size_t number = 0;
  size_t count = 1;
  size_t size = 0;
  const uint32_t* positions = nullptr;  // Rising; null if it is the whole batch.
  // By position in the batch. A share that fails after it has tried a key sets all of its own.
  uint8_t* applied = nullptr;
  bool tried = false;
};

class Spread {
 public:
  using Prepare = absl::FunctionRef<std::pair<size_t, size_t>(Slice)>;
  using Work = absl::FunctionRef<absl::Status(Share&)>;

  explicit Spread(const HostCache::Options& options);

  int threads() const { return threads_; }
  // The slices or shares for that many keys: a power of two, and 1 for a small call.
  size_t Tasks(size_t keys) const;

  absl::Status BySlice(size_t keys, absl::FunctionRef<absl::Status(Slice)> read) const;

  // `prepare` runs first, for each slice. It makes some of `keys` ready, and says which: each slice
  // has those after the last one's. A failure has the AppliedMask, unless no key was tried; in it
  // the keys that `skip` marks count as applied.
  absl::Status ByShare(KeySpan keys, Prepare prepare, Work write,
                       const uint8_t* skip = nullptr) const;
  absl::Status ByShare(KeySpan keys, Work write) const {
    return ByShare(
        keys, [&](Slice slice) { return slice.Of(keys.size()); }, write);
  }

 private:
  int threads_;
  size_t most_tasks_;
  size_t keys_worth_a_task_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_SPREAD_H_
