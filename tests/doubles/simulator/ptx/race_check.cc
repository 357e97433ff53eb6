// Checks each access against the recorded accesses to the same 16-byte line.
#include "race_check.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace simulator::ptx {

std::string name_thread(ThreadId who) {
  return "thread " + std::to_string(who.thread) + " of block " + std::to_string(who.block) +
         " on GPU " + std::to_string(who.device);
}

void RaceCheck::check(const Access& access, ThreadOrder& thread) {
  Line& line = line_at(access.offset);
  const Semantics semantics = access.instruction->semantics;
  const Record own{
      access.instruction, thread.id, thread.now(),
      static_cast<uint16_t>(((1U << access.bytes) - 1) << (access.offset % kLineBytes)),
      access.multicast};

  const auto is_before = [&](const Record& old) {
    const bool across_aliases = old.multicast != own.multicast;
    return (old.who == own.who && !across_aliases) ||
           thread.clock.covers(old.who, old.time, across_aliases);
  };
  const auto is_morally_strong = [&](const Record& old) {
    const Semantics other = old.instruction->semantics;
    return semantics.strong && other.strong && old.bytes == own.bytes &&
           old.multicast == own.multicast &&
           std::min(semantics.scope, other.scope) >= own.who.distance_to(old.who);
  };
  const auto require_no_race = [&](const std::vector<Record>& records) {
    for (const Record& old : records) {
      if ((old.bytes & own.bytes) == 0 || is_morally_strong(old) || is_before(old)) continue;
      for (const Record* record : {&old, &own}) {
        std::fprintf(stderr, "%s %s: %s\n", record == &old ? "Simulator: data race between" : "and",
                     name_thread(record->who).c_str(),
                     std::string(record->instruction->text).c_str());
      }
      std::abort();
    }
  };
  // An old record can be dropped if every access that would race with it also races with this one.
  const auto is_superseded = [&](const Record& old) {
    return (old.bytes & ~own.bytes) == 0 && old.multicast == own.multicast &&
           (!semantics.strong || old.instruction->semantics.strong) && is_before(old);
  };

  if (access.reads && semantics.strong) {
    for (const Release& release : line.releases) {
      if (release.bytes == own.bytes) thread.observe(release.writer, release.published, semantics);
    }
  }
  require_no_race(line.writes);
  if (!access.writes) {
    // Prune only when the list is full, because all of a grid's threads may read one address.
    if (line.reads.size() == line.reads.capacity()) {
      std::erase_if(line.reads, is_superseded);
      line.reads.reserve(2 * line.reads.size());
    }
    line.reads.push_back(own);
    return;
  }

  require_no_race(line.reads);
  std::erase_if(line.reads, is_superseded);
  std::erase_if(line.writes, is_superseded);
  line.writes.push_back(own);
  // An atomic read-modify-write continues the release sequence, so it keeps the earlier releases.
  std::erase_if(line.releases, [&](const Release& release) {
    return (release.bytes & own.bytes) != 0 && !access.reads;
  });
  if (semantics.strong) line.releases.push_back({own.bytes, own.who, thread.publish(semantics)});
}

}  // namespace simulator::ptx
