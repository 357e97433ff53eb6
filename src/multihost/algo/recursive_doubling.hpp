// Recursive doubling, which starts every collective across hosts and completes a small one.
//
// Each rank describes its call in a call summary. Summaries are merged, first within each host and
// then between hosts, until all ranks hold the same one. Small inputs travel in the summaries, and
// are reduced on the way.
#pragma once

#include <vector>

#include "multihost/algo/net_context.hpp"
#include "multihost/algo/schedule.hpp"
#include "shm/peer_calls.hpp"

namespace unisono::internal {

// The header of a call summary. Records with the inputs follow it.
struct alignas(16) SummaryHeader {
  CallDescriptor descriptor;  // with the longest block, and the sum of the checksums
  uint32_t bytes;             // of the whole summary, records included
  uint16_t agrees;
  uint16_t has_inputs;
  // The least of the ranks' times in the previous call's recursive doubling, in nanoseconds, times
  // kMaxRanks, plus that rank. All ranks end at about the same time, so that one had arrived last.
  // Unlike the times of arrival, this does not need the hosts' clocks to agree.
  uint64_t shortest_stay;
  // CustomOp::hash, or 0. The checksum shows a difference only after inputs have been combined.
  uint64_t custom_op;
};

CallDescriptor descriptor_of(const Call& call);

class RecursiveDoubling {
 public:
  explicit RecursiveDoubling(NetContext& net);

  // Returns the header of the merged summary. If both `agrees` and `has_inputs` are set, the output
  // has been written and the call is complete.
  SummaryHeader run(const Call& call);

 private:
  // The input of one rank, or the partial result of several.
  struct Record {
    Subtree ranks;
    ConstBytes data;
  };

  bool fits(const Call& call, size_t record_bytes) const;
  void write_own(const Call& call, std::byte* to) const;
  const std::byte* exchange_with_hosts(const Call& call, const Round& round);
  void merge(const Call& call, std::span<const std::byte* const> summaries, std::byte* to);
  void read_records(const std::byte* summary);
  void deliver(const Call& call, const std::byte* summary);

  NetContext& net_;
  std::vector<Step> steps_;
  size_t most_partials_;
  uint64_t stay_ = UINT64_MAX;  // as in SummaryHeader::shortest_stay
  std::vector<Record> records_;
  std::vector<Subtree> parts_;
  std::vector<Subtree> forest_;
  std::vector<const std::byte*> pointers_;
};

}  // namespace unisono::internal
