// Keeps track of the calls that are bringing rows up into one hash table.
#ifndef EMBERTIER_ENGINE_GPU_GPU_MOVES_H_
#define EMBERTIER_ENGINE_GPU_GPU_MOVES_H_

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace embertier {

// Safe to call from many threads.
class GpuMoves {
 public:
  // One call's part, which lasts from TryJoin until it dies.
  class Mover {
   public:
    explicit Mover(GpuMoves& moves) : moves_(moves) {}
    ~Mover();
    Mover(const Mover&) = delete;
    Mover& operator=(const Mover&) = delete;

    // False while newcomers are kept out. Rows touched from `pins_since` on must stay meanwhile.
    bool TryJoin(std::optional<uint32_t> pins_since);
    // Keeps newcomers out from now on.
    void Close();

   private:
    friend class GpuMoves;

    GpuMoves& moves_;
    std::optional<uint32_t> pins_since_;
    bool joined_ = false;
    bool closes_ = false;
  };

  // While it lives no call is moving rows, so no slot changes its key. Hits go on.
  class Alone {
   public:
    explicit Alone(GpuMoves& moves);
    ~Alone();
    Alone(const Alone&) = delete;
    Alone& operator=(const Alone&) = delete;

   private:
    GpuMoves& moves_;
  };

  // How many ticks before `now` the oldest pin was made.
  uint32_t PinnedTicks(uint32_t now);

  // Rises whenever a Mover or an Alone ends.
  uint64_t endings();
  // Waits for that. False if there is nothing that could end.
  bool WaitPast(uint64_t endings);

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::vector<const Mover*> movers_;
  int closers_ = 0;
  bool alone_ = false;
  uint64_t endings_ = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_MOVES_H_
