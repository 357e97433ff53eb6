// Which cliques a program uses, and how many runs each has seen. A clique is an ordered list of
// devices. unisono/jax/_cliques.py owns their communicators, and explains the run numbers.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include <unisono/unisono.hpp>

namespace unisono::jax {

// Totals of this process's programs that span processes, with or without collectives.
struct Dispatches {
  std::atomic<int64_t> all{0};  // a run counts once it has started
  std::atomic<int64_t> failed{0};
};
inline Dispatches dispatches;

struct Clique {
  // Returns the number of the run that has XLA's id `id`, and counts it if it is new. The devices
  // of a process share an id, and XLA finishes one run of theirs before it starts the next.
  int64_t count_run(int64_t id) {
    const std::scoped_lock lock(mutex);
    if (std::exchange(latest_id, id) == id) return runs;
    const int64_t all = dispatches.all;
    gap = all - std::exchange(dispatches_seen, all);
    return ++runs;
  }

  std::vector<int64_t> devices;
  std::vector<Communicator*> comms;    // by rank. Only that rank's device touches an element
  std::vector<int64_t> failures_seen;  // likewise
  std::mutex mutex;
  std::optional<int64_t> latest_id;
  int64_t runs = 0;
  int64_t dispatches_seen = 0;
  std::atomic<int64_t> gap{0};  // the dispatches from the run before to the latest
};

// One partition's part in a collective.
struct Place {
  Clique* clique = nullptr;
  int rank = 0;
  std::optional<int> source;  // `source` and `targets` are a permute's
  std::vector<int> targets;
};

struct Arrangement {
  std::span<const int64_t> devices;  // the device of each partition
  std::span<const int64_t> groups;   // the partitions of all groups, concatenated
  std::span<const int64_t> starts;   // each group's offset in `groups`, and then the total length
  std::span<const int64_t> pairs;    // a permute's sources and targets
};

// Filled as XLA loads each program, and never emptied. Equal arrangements have equal keys, and so
// have programs with the same set of arrangements. Lookups are cached per thread, so that devices
// share no lock.
class Registry {
 public:
  void add(int64_t program, int64_t key, const Arrangement& arrangement) {
    const std::scoped_lock lock(mutex_);
    std::vector<Place>& places = places_[key];
    if (places.empty()) places = arrange(arrangement);
    for (size_t partition = 0; partition < places.size(); ++partition)
      uses_[{program, arrangement.devices[partition]}].insert(places[partition].clique);
  }

  const Place& place(int64_t key, uint32_t partition) {
    thread_local std::map<int64_t, const std::vector<Place>*> known;
    auto& places = known[key];
    if (places == nullptr) {
      const std::scoped_lock lock(mutex_);
      places = &places_.at(key);
    }
    return places->at(partition);
  }

  const std::set<Clique*>& cliques_of(int64_t program, int64_t device) {
    thread_local std::map<ProgramAndDevice, const std::set<Clique*>*> known;
    auto& cliques = known[{program, device}];
    if (cliques == nullptr) {
      const std::scoped_lock lock(mutex_);
      cliques = &uses_.at({program, device});
    }
    return *cliques;
  }

 private:
  using ProgramAndDevice = std::pair<int64_t, int64_t>;

  std::vector<Place> arrange(const Arrangement& arrangement) {
    const auto& [devices, groups, starts, pairs] = arrangement;
    std::vector<Place> places(devices.size());
    for (size_t group = 0; group + 1 < starts.size(); ++group) {
      const auto partitions = groups.subspan(starts[group], starts[group + 1] - starts[group]);
      std::vector<int64_t> members;
      for (const int64_t partition : partitions) members.push_back(devices[partition]);
      const auto [entry, is_new] = cliques_.try_emplace(members);
      Clique& clique = entry->second;
      if (is_new) {
        clique.devices = members;
        clique.comms.resize(members.size());
        clique.failures_seen.resize(members.size());
      }
      for (int rank = 0; const int64_t partition : partitions)
        places[partition] = {&clique, rank++, {}, {}};
    }
    for (size_t at = 0; at < pairs.size(); at += 2) {
      places[pairs[at]].targets.push_back(places[pairs[at + 1]].rank);
      places[pairs[at + 1]].source = places[pairs[at]].rank;
    }
    return places;
  }

  std::mutex mutex_;
  std::map<std::vector<int64_t>, Clique> cliques_;
  std::map<int64_t, std::vector<Place>> places_;
  std::map<ProgramAndDevice, std::set<Clique*>> uses_;
};

}  // namespace unisono::jax
