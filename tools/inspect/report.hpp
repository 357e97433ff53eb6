// What `unisono inspect` knows of groups and their ranks, from this host or from other hosts' JSON.
#pragma once

#include <deque>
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
  bool is_long() const { return waited >= internal::Millis(500); }
  // Nor is a send or receive that no thread waits for. It may be meant for much later.
  bool is_notable() const { return is_long() && (kind != Kind::transfer || !is_async); }

  Kind kind;
  std::string call;
  internal::Millis waited;
  uint64_t sequence = 0;        // of a collective, on the host or on a stream
  std::vector<int> peers = {};  // of any other call. It may have any_source
  bool is_async = false;        // so the rank may be busy with something else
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
  std::vector<int> timed_out_on = {};  // the late ranks, if the failure is a time-out
};

struct Survey {
  // Adds a group, or its ranks to the part of it that is here already.
  void add(GroupReport group);
  // Makes each group's totals those since one of the `earlier` surveys, which are oldest first: the
  // latest since which it has made enough calls to show a straggler.
  void subtract(const std::deque<Survey>& earlier);

  std::vector<GroupReport> groups;
  int other_versions = 0;
};

}  // namespace unisono::tools
