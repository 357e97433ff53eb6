// The memory that the ranks of one group share.
#pragma once

#include <memory>
#include <mutex>

#include "os/handles.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

enum class Sharing : bool { threads, processes };

// Pages are allocated when first touched, which for a stage is by its owner. Thread-safe.
//
// The extension and the successor lie further on in the same file. So each rank reaches them by
// itself, and needs nothing from another that may be dying.
class Segment {
 public:
  static std::shared_ptr<Segment> create(const SegmentSpec& spec, Sharing sharing);

  // Ranks in one process share one mapping, and then `memory` may be empty.
  static std::shared_ptr<Segment> open(const SegmentSpec& spec, Fd memory);

  Segment(const SegmentSpec& spec, Sharing sharing, Fd memory, size_t start = 0);

  // More memory, of the same size for all ranks. They ask for it before they ask for a successor.
  std::byte* extension(size_t bytes);

  // The segment of the `size` ranks that a shrink keeps.
  std::shared_ptr<Segment> successor(int size);

  // Once no rank will touch them again: frees the stages, the mailboxes and the extension.
  void discard_bulk() const;

  const SegmentSpec& spec() const { return spec_; }
  int size() const { return spec_.size; }
  size_t stage_bytes() const { return spec_.stage_bytes; }
  size_t area_bytes() const { return offsets_.area_bytes; }  // from one rank's stage to the next's
  size_t cell_bytes() const { return offsets_.cell_bytes; }

  Sharing sharing() const { return sharing_; }
  const Fd& memory() const { return memory_; }

  Header& header() const { return *at<Header>(0); }
  Flag& flag(int rank, size_t parity) const {
    return at<Flag>(sizeof(Header))[(parity * size()) + rank];
  }
  RankState& state_of(int rank) const { return at<RankState>(offsets_.seats)[rank]; }
  std::byte* stage(int rank, size_t parity) const {
    return at<std::byte>(area(rank) + (parity * stage_bytes()));
  }
  // As long as a stage.
  std::byte* pair_buffers(int rank) const { return stage(rank, 2); }
  Fifo& fifo(int receiver, size_t index) const {
    return at<Fifo>(area(receiver) + offsets_.fifos)[index];
  }
  Receipt& receipt(int sender, int receiver) const {
    return at<Receipt>(area(receiver) + offsets_.receipts)[sender];
  }
  // Where the envelope with this number goes.
  Cell& cell(int sender, int receiver, uint64_t number) const {
    const size_t index = (sender * kRingCells) + (number % kRingCells);
    return *at<Cell>(area(receiver) + offsets_.rings + (index * cell_bytes()));
  }

  // What the segment holds for each rank, at most.
  size_t bytes_per_rank() const { return offsets_.end / size(); }

 private:
  // The header, the flags and the seats, then an area for each rank that starts with its stages
  // and pair_buffers.
  struct Offsets {
    explicit Offsets(const SegmentSpec& spec);

    size_t cell_bytes;
    size_t seats;
    size_t areas;
    size_t fifos;  // these three are within an area
    size_t receipts;
    size_t rings;
    size_t area_bytes;
    size_t end;
  };

  size_t area(int rank) const { return offsets_.areas + (rank * offsets_.area_bytes); }

  template <class T>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(mapping_.data() + offset);
  }

  SegmentSpec spec_;
  Offsets offsets_;
  Sharing sharing_;
  Fd memory_;
  size_t start_;  // in the file
  Mapping mapping_;
  std::mutex extension_mutex_;
  Mapping extension_;
};

}  // namespace unisono::internal
