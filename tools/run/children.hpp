// Starts child processes, and makes sure that they end.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <csignal>
#include <map>
#include <string>
#include <vector>

#include "os/handles.hpp"
#include "run/binding.hpp"

namespace unisono::tools {

struct Pipe {
  Pipe();

  internal::Fd reader;
  internal::Fd writer;
};

struct ChildPlan {
  std::vector<std::string> command;
  std::vector<std::string> environment;
  sigset_t signal_mask;
  rlimit file_limit;
  const CpuSet* cpus = nullptr;
  std::array<int, 3> streams{-1, -1, -1};  // stdin, stdout and stderr; -1 keeps ours
};

// Returns the child's pid, or minus the errno if the program cannot be run. The child is killed
// when the calling thread ends.
pid_t spawn(const ChildPlan& plan);

// From now on, our descendants' orphans become our children.
void adopt_orphans();

// With their names.
std::map<pid_t, std::string> list_descendants();

// Kills and reaps our children, and then theirs, until none is left.
void end_all_descendants();

// An exit code, or 128 plus a signal.
int shell_status(int wait_status);

}  // namespace unisono::tools
