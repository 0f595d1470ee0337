#ifndef EMBERTIER_EVICTION_SLOT_QUEUE_H_
#define EMBERTIER_EVICTION_SLOT_QUEUE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace embertier {

// A queue of a cache's slots. Unlike a deque it never allocates, so a lack of memory cannot leave a
// slot in no queue, half way through an eviction.
class SlotQueue {
  static constexpr uint32_t kChunkSlots = 62;

  struct Chunk {
    std::array<uint32_t, kChunkSlots> slots;
    Chunk* next;
  };

 public:
  // The memory of up to four queues that hold `slots` between them. It is touched only when used.
  class Pool {
   public:
    explicit Pool(size_t slots)
        : chunks_(std::make_unique_for_overwrite<Chunk[]>(slots / kChunkSlots + kPartlyFilled)) {}

   private:
    friend class SlotQueue;
    static constexpr size_t kPartlyFilled = 4 * 2 + 1;

    Chunk* Take() {
      return free_ != nullptr ? std::exchange(free_, free_->next) : &chunks_[used_++];
    }
    void Give(Chunk* chunk) { chunk->next = std::exchange(free_, chunk); }

    std::unique_ptr<Chunk[]> chunks_;
    size_t used_ = 0;
    Chunk* free_ = nullptr;
  };

  explicit SlotQueue(Pool& pool) : pool_(pool) {}
  SlotQueue(const SlotQueue&) = delete;
  SlotQueue& operator=(const SlotQueue&) = delete;

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // The slot that has `ahead` before it, for an `ahead` of up to 62.
  uint32_t Peek(uint32_t ahead) const {
    const uint32_t at = first_ + ahead;
    return at < kChunkSlots ? head_->slots[at] : head_->next->slots[at - kChunkSlots];
  }

  void Push(uint32_t slot) {
    if (head_ == nullptr) head_ = tail_ = pool_.Take();
    tail_->slots[end_++] = slot;
    ++size_;
    if (end_ < kChunkSlots) return;
    tail_->next = pool_.Take();
    tail_ = tail_->next;
    end_ = 0;
  }

  uint32_t Pop() {
    const uint32_t slot = head_->slots[first_++];
    --size_;
    if (first_ < kChunkSlots) return slot;
    pool_.Give(std::exchange(head_, head_->next));
    first_ = 0;
    return slot;
  }

  // Keeps the order.
  template <typename NewSlot>
  void Renumber(NewSlot new_slot) {
    for (uint32_t left = size_; left > 0; --left) Push(new_slot(Pop()));
  }

  void Clear() {
    while (head_ != tail_) pool_.Give(std::exchange(head_, head_->next));
    first_ = end_ = size_ = 0;
  }

 private:
  Pool& pool_;
  Chunk* head_ = nullptr;
  Chunk* tail_ = nullptr;
  uint32_t first_ = 0;
  uint32_t end_ = 0;
  uint32_t size_ = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_EVICTION_SLOT_QUEUE_H_
