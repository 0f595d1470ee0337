// PyTorch's OpenMP threads. They spin for a while after each operator, so other helpers would have
// to fight them for the cores, while they themselves can start at once.
#ifndef EMBERTIER_BASE_TORCH_TEAM_H_
#define EMBERTIER_BASE_TORCH_TEAM_H_

#include "absl/functional/function_ref.h"

namespace embertier {

// Runs work(member), which must not throw, on every member of the team; the caller is member 0.
// Does nothing, and says so, unless this is the main thread of a process with PyTorch, and the
// team has at least half of `threads`.
bool RunOnTorchTeam(int threads, absl::FunctionRef<void(int)> work);

}  // namespace embertier

#endif  // EMBERTIER_BASE_TORCH_TEAM_H_
