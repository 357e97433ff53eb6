#pragma once

#include <csignal>

#include "os/handles.hpp"
#include "run/job.hpp"

namespace unisono::tools {

// What comes through the signal pipe.
struct Forwarded {
  int signal;
  bool is_typed;  // at the terminal, which sends it to the whole process group
};

// Serves the store, starts the ranks and waits for them. `signal_pipe` carries a Forwarded for each
// signal to pass on to the ranks. If it closes, the job is killed. `rank_mask` is the signal mask
// that ranks start with.
int supervise(const Job& job, const internal::Fd& signal_pipe, const sigset_t& rank_mask);

}  // namespace unisono::tools
