// What `unisono inspect` knows of groups and their ranks, from this host or from other hosts' JSON.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <unisono/communicator.hpp>

#include "core/deadline.hpp"

namespace unisono::tools {

// A wait that has gone to sleep. Waits that are quicker than that record no time.
struct WaitReport {
  enum class Kind { collective, transfer, stream, connect, shrink };

  // Shorter waits are not notable, since a healthy job has many.
  bool is_notable() const { return waited >= internal::Millis(500); }

  Kind kind;
  std::string call;
  internal::Millis waited;
  uint64_t sequence = 0;        // of a collective, on the host or on a stream
  std::vector<int> peers = {};  // of any other call. It may have any_source
};

struct RankReport {
  enum class Life { absent, running, stopped, left, dead };
  enum class Doing { nothing, collective, transfer, stream, connect, shrink };

  bool is_alive() const { return life == Life::running || life == Life::stopped; }
  const char* state() const;
  std::optional<internal::Millis> longest_wait() const;

  int rank = 0;
  int job_rank = 0;
  std::optional<int> pid = {};
  std::string host = {};
  std::string process = {};  // unique across hosts; empty for an absent rank
  Life life = Life::absent;
  Doing doing = Doing::nothing;
  std::string call = {};  // the rank's current collective, or else its last
  uint64_t sequence = 0;
  uint64_t enqueued = 0;  // collectives on streams
  std::vector<WaitReport> waits = {};
  Statistics totals = {};  // `waited` includes a blocking call's current wait
};

struct GroupReport {
  // Null if the rank is on a host that was not surveyed.
  const RankReport* find(int rank) const;
  // Its name in quotes, or else its size.
  std::string title() const;

  int size = 0;         // including the ranks on other hosts
  std::string id = {};  // empty early in connect
  std::string name = {};
  std::vector<RankReport> ranks = {};  // ascending
  std::optional<std::string> failure = {};
};

struct Survey {
  // Adds a group, or its ranks to the part of it that is here already.
  void add(GroupReport group);
  // Makes each rank's totals those since `earlier`.
  void subtract(const Survey& earlier);

  std::vector<GroupReport> groups;
  int other_versions = 0;
};

}  // namespace unisono::tools
