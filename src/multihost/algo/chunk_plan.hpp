// How the pipeline cuts one call into chunks and slices, and how it divides its memory. This is a
// pure function of the call and of the hosts, so all ranks make the same plan.
#pragma once

#include "core/call.hpp"
#include "multihost/algo/schedule.hpp"

namespace unisono::internal {

// In an all-gather or a reduce-scatter, a slice has one window of each block of the owner's ranks,
// and a chunk has the slices of some consecutive hosts. In the other calls, a chunk is one window
// of the only block.
struct Chunk {
  size_t offset;  // of the window, in bytes
  size_t window_bytes;
  std::vector<Slice> slices;

  size_t count() const { return slices.back().first + slices.back().count; }
};

class ChunkPlan {
 public:
  // Several buffers of one kind, which chunks take in rotation.
  struct Ring {
    size_t at(size_t lane, size_t turn) const {
      return start + (((lane * turns) + (turn % turns)) * bytes);
    }

    size_t start = 0;
    size_t bytes = 0;
    size_t turns = 1;
  };

  // One host's staging memory.
  struct Layout {
    Ring work;      // partial results that the leader receives or computes
    Ring inputs;    // a lane for each rank
    Ring partials;  // a lane for each of the host's pieces
    Ring results;
    size_t bytes = 0;
  };

  // `longest` is the longest block of any rank, in bytes.
  ChunkPlan(const HostTree& tree, const Call& call, size_t longest);

  size_t chunks() const { return windows_ * owner_groups_; }
  Chunk chunk(size_t index) const;
  const std::vector<Phase>& phases() const { return phases_; }
  // How many chunks enter a phase before the first of them is waited for.
  size_t depth() const { return depth_; }
  size_t element_bytes() const { return element_; }
  // As for_each_message() takes it.
  int root_host() const { return root_host_; }

  bool has_blocks() const { return shape_.in.per_rank || shape_.out.per_rank; }
  // For has_blocks(): the part of a rank's block that `chunk` holds.
  ConstBytes window_of(int rank, const Chunk& chunk) const;

  // Whether a host with this many ranks sends from and receives into the caller's own buffers.
  bool is_direct(size_t ranks) const {
    return (has_blocks() ? tree_.map().most_ranks() : ranks) == 1;
  }
  Layout layout(HostSize host) const;

 private:
  void cut(size_t chunk_bytes);
  bool fits() const;

  const HostTree& tree_;
  const Call& call_;
  const Shape& shape_;
  size_t element_;
  size_t count_;  // of the longest block
  int root_host_;
  std::vector<Phase> phases_;

  size_t depth_ = 1;
  size_t windows_ = 1;
  size_t slices_ = 1;        // in a chunk
  size_t owner_groups_ = 1;  // chunks for each window
  size_t slice_count_ = 0;   // at most
};

}  // namespace unisono::internal
