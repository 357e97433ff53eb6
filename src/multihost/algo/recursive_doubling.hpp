// The start of every call, which is all there is to a small one. Each rank describes its call in a
// bulletin, and bulletins are merged, within each host and then between them, until all ranks have
// the same one. Small inputs ride along, and are reduced on the way.
#pragma once

#include <vector>

#include "multihost/algo/net_context.hpp"
#include "multihost/algo/schedule.hpp"
#include "shm/agreement.hpp"

namespace unisono::internal {

// The head of a bulletin. Its records follow.
struct SummaryHeader {
  CallDescriptor descriptor;  // with the longest block, and the sum of the checksums
  uint32_t bytes;             // of the whole bulletin
  uint16_t agrees;
  uint16_t has_inputs;
};

CallDescriptor descriptor_of(const Call& call);

class RecursiveDoubling {
 public:
  explicit RecursiveDoubling(NetContext& net);

  // If the result both agrees and has the inputs, the call is done.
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
  void merge(const Call& call, std::span<const std::byte* const> bulletins, std::byte* to);
  void read_records(const std::byte* bulletin);
  void deliver(const Call& call, const std::byte* bulletin);

  NetContext& net_;
  std::vector<Step> steps_;
  size_t most_partials_;
  std::vector<Record> records_;
  std::vector<Subtree> parts_;
  std::vector<Subtree> forest_;
  std::vector<const std::byte*> pointers_;
};

}  // namespace unisono::internal
