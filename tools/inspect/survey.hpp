// Finds the user's groups on this host. The survey reads the header and the rank states of each
// shared-memory segment through /proc, so it needs no help from the ranks, and sees none of their
// data.
#pragma once

#include <optional>

#include "inspect/report.hpp"

namespace unisono::tools {

// False for a process that has ended, even if its parent has not collected it.
bool is_running(int pid);

// With a `pid`, only the groups of that process and its descendants.
Survey survey(std::optional<int> pid);

struct Unconnected {
  int pid;
  internal::Millis age;
};

// For when a survey has found no group: `pid`, or else the oldest process that a launcher has given
// a rank.
std::optional<Unconnected> find_unconnected(std::optional<int> pid);

}  // namespace unisono::tools
