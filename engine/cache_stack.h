#ifndef EMBERTIER_ENGINE_CACHE_STACK_H_
#define EMBERTIER_ENGINE_CACHE_STACK_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/keys.h"

namespace embertier {

class Outage;

// One size class of a cache tier, together with all that lies below it. Safe to call from many
// threads. Keys and rows are in host memory; rows are whole, [n, row_bytes], and aligned to 16
// bytes. A table is named by its TableState::number.
class CacheStack {
 public:
  virtual ~CacheStack() = default;

  // Returns when the home has every earlier write.
  virtual absl::Status Flush() = 0;
  // Forgets every cached row of `tables`, dirty or not. They are sorted, and may be all of the size
  // class. No other call is in flight, and no background write of theirs is once it returns.
  virtual absl::Status Drop(std::span<const TableId> tables) = 0;

  // These three need no room in any tier, so they work while the home takes no rows. The keys of a
  // call are distinct.

  // Appends the keys whose last write or erase the home may lack, some of them twice.
  virtual absl::Status ListUnwritten(KeyList& keys) = 0;
  // Gives current rows, and leaves the caches as they are. `found` may have kDamagedRow.
  virtual absl::Status Peek(KeySpan keys, std::byte* rows, uint8_t* found) = 0;
  // Erases in the home, and if that works in the caches. It leaves RowCount alone. No other call is
  // in flight but Peek.
  virtual absl::Status EraseThrough(KeySpan keys) = 0;
};

// The host tier and all below it, as the GPU tier sees them. The keys of a call are distinct, and
// these calls leave RowCount alone.
class LowerTiers : public CacheStack {
 public:
  // Gets the positions [begin, end) of a piece, on the thread that has just read it.
  using OnPiece = absl::FunctionRef<void(size_t begin, size_t end)>;

  // Sets all of `found`, and the rows that were found, in pieces that are each worth a copy.
  virtual absl::Status ReadRows(KeySpan keys, std::byte* rows, uint8_t* found, OnPiece read) = 0;
  // After an error each key holds its old or its new row, and the call may be repeated.
  virtual absl::Status WriteRows(KeySpan keys, const std::byte* rows) = 0;
  virtual absl::Status EraseRows(KeySpan keys) = 0;
  // Null if there is no store.
  virtual const Outage* outage() const { return nullptr; }
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CACHE_STACK_H_
