#include "engine/gpu/gpu_moves.h"

#include <algorithm>

namespace embertier {

GpuMoves::Mover::~Mover() {
  if (!joined_) return;
  const std::lock_guard lock(moves_.mutex_);
  std::erase(moves_.movers_, this);
  if (closes_) --moves_.closers_;
  ++moves_.endings_;
  moves_.ended_.notify_all();
}

bool GpuMoves::Mover::TryJoin(std::optional<uint32_t> pins_since) {
  const std::lock_guard lock(moves_.mutex_);
  if (moves_.closers_ > 0) return false;
  moves_.movers_.push_back(this);
  pins_since_ = pins_since;
  joined_ = true;
  return true;
}

void GpuMoves::Mover::Close() {
  const std::lock_guard lock(moves_.mutex_);
  closes_ = true;
  ++moves_.closers_;
}

GpuMoves::Alone::Alone(GpuMoves& moves) : moves_(moves) {
  std::unique_lock lock(moves_.mutex_);
  ++moves_.closers_;
  moves_.ended_.wait(lock, [&] { return moves_.movers_.empty() && !moves_.alone_; });
  moves_.alone_ = true;
}

GpuMoves::Alone::~Alone() {
  const std::lock_guard lock(moves_.mutex_);
  moves_.alone_ = false;
  --moves_.closers_;
  ++moves_.endings_;
  moves_.ended_.notify_all();
}

uint32_t GpuMoves::PinnedTicks(uint32_t now) {
  const std::lock_guard lock(mutex_);
  uint32_t ticks = 0;
  for (const Mover* mover : movers_)
    ticks = std::max(ticks, now - mover->pins_since_.value_or(now));
  return ticks;
}

uint64_t GpuMoves::endings() {
  const std::lock_guard lock(mutex_);
  return endings_;
}

bool GpuMoves::WaitPast(uint64_t endings) {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return endings_ != endings || (movers_.empty() && closers_ == 0); });
  return endings_ != endings;
}

}  // namespace embertier
