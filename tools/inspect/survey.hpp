// Finds the user's groups on this host. The survey reads the header and the rank states of each
// shared-memory segment through /proc, so it needs no help from the ranks, and sees none of their
// data.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/deadline.hpp"

namespace unisono::tools {

struct RankReport {
  enum class Life { absent, running, stopped, left, dead };
  enum class Doing { nothing, collective, transfer, connect, shrink };

  bool is_alive() const { return life == Life::running || life == Life::stopped; }

  int rank;
  std::optional<int> pid = {};
  Life life = Life::absent;
  Doing doing = Doing::nothing;
  std::string call = {};  // the rank's current collective, or else its last
  uint64_t sequence = 0;
  // How long the rank has waited. Empty during the first half millisecond of a wait.
  std::optional<internal::Millis> waited = {};
  int source = 0;  // of a transfer
};

struct GroupReport {
  int size;  // including the ranks on other hosts
  std::vector<RankReport> ranks = {};
  std::optional<std::string> failure = {};
};

struct Survey {
  std::vector<GroupReport> groups;
  int other_versions = 0;
};

// With a `pid`, only the groups of that process and its descendants.
Survey survey(std::optional<int> pid);

}  // namespace unisono::tools
