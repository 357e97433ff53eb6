// Finds data races in one piece of memory. Two accesses race if they overlap, one of them writes,
// causality does not order them, and they are not morally strong. Morally strong, in PTX's terms,
// means both strong, of the same bytes, through the same alias, and each within the other's scope.
//
// The check sees one process's kernels, and its copies within device memory. It does not see the
// host's accesses.
#pragma once

#include <unordered_map>

#include "ordering.hpp"

namespace simulator::ptx {

struct Access {
  const Instruction* instruction;
  size_t offset;
  unsigned bytes;  // the access lies within one aligned 16-byte line
  bool reads;
  bool writes;
  bool multicast = false;
};

class RaceCheck {
 public:
  // Records the access, and what it acquires or releases. A race ends the process with a report.
  void check(const Access& access, ThreadOrder& thread);

  // For counting trips: when the latest write from another GPU reached these 16 bytes.
  uint32_t& arrival(size_t offset) { return line_at(offset).arrival; }

 private:
  struct Record {
    const Instruction* instruction;
    ThreadId who;
    uint32_t time;
    uint16_t bytes;  // a bit for each byte of the line that was accessed
    bool multicast;
  };

  struct Release {
    uint16_t bytes;
    ThreadId writer;
    ByScope published;
  };

  struct Line {
    std::vector<Record> reads;
    std::vector<Record> writes;
    std::vector<Release> releases;
    uint32_t arrival = 0;
  };

  static constexpr size_t kLineBytes = 16;
  static constexpr size_t kPageLines = 64;

  Line& line_at(size_t offset) {
    return pages_[offset / kLineBytes / kPageLines][offset / kLineBytes % kPageLines];
  }

  std::unordered_map<size_t, std::array<Line, kPageLines>> pages_;
};

// Returns a text such as "thread 3 of block 0 on GPU 1".
std::string name_thread(ThreadId who);

}  // namespace simulator::ptx
