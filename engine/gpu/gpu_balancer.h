// Moves the GPU's budget between size classes.
#ifndef EMBERTIER_ENGINE_GPU_GPU_BALANCER_H_
#define EMBERTIER_ENGINE_GPU_GPU_BALANCER_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "eviction/balance.h"
#include "kernels/keys.h"

namespace embertier {

// A class that changes size starts empty, which costs a miss for each row that it had. So Balance's
// small steps only add up on paper, and are carried out together once they would have saved that
// many misses. Safe to call from many threads.
class GpuBalancer {
 public:
  // A size class.
  class Member {
   public:
    virtual size_t slot_bytes() const = 0;
    // Of the budget. It uses no more than that.
    virtual uint64_t share() const = 0;
    // About how many slots are taken.
    virtual uint64_t filled() const = 0;
    // Never loses a row. After a failure the share is the old one, or 0.
    virtual void Resize(uint64_t share) = 0;

   protected:
    ~Member() = default;
  };

  // The members' shares are `budget` at most, and they outlive every call.
  GpuBalancer(uint64_t budget, std::span<Member* const> members);

  // A class missed `keys`. `left` is their MissView::left.
  void Missed(size_t size_class, KeySpan keys, const uint64_t* left);
  // Resizes classes if that is due. The caller holds no lock of any.
  void Rebalance();

 private:
  struct Account {
    Member* member;
    Shadow shadow;
    uint64_t agreed;  // At the last move, which may have failed.
    uint64_t wanted;
  };

  uint64_t ShadowSlots(const Member& member) const;
  uint64_t Least(const Member& member, uint64_t slots_a_row) const;
  // True if the move is due.
  bool Plan();
  void Move();

  const uint64_t budget_;
  const uint64_t shadow_bytes_;
  std::atomic<bool> due_{false};

  std::mutex mutex_;     // Taken after a class's locks.
  bool moving_ = false;  // From when a move is due. Meanwhile only the mover uses what follows.
  std::vector<Account> accounts_;
  Balance balance_;
  uint64_t evicted_bytes_ = 0;  // Since the last plan.
  uint64_t plans_ = 0;          // Since the last move.
  double regret_ = 0;           // The misses that the wanted shares would have saved.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_BALANCER_H_
