#pragma once

#include <csignal>

#include "os/handles.hpp"
#include "run/job.hpp"

namespace unisono::tools {

// Hosts the store, starts the ranks and waits for them. Each byte from `orders` is a signal to pass
// on; at its end, the job is killed. `rank_mask` is the signal mask that ranks start with.
int supervise(const Job& job, const internal::Fd& orders, const sigset_t& rank_mask);

}  // namespace unisono::tools
