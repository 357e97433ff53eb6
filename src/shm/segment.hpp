// The shared memory of the ranks of one group on one host.
#pragma once

#include <memory>
#include <mutex>

#include "os/handles.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

inline constexpr size_t kSmallStageBytes = 16 << 10;

enum class Sharing : bool { threads, processes };

// Pages are allocated at first touch, and a stage is first touched by the rank that owns it.
// Thread-safe.
//
// The extension, and the successor segment after a shrink, lie further on in the same file. So each
// rank can map them by itself, and needs nothing from another rank, which may be dying.
class Segment {
 public:
  static std::shared_ptr<Segment> create(const SegmentSpec& spec, Sharing sharing);

  // Ranks in one process share one mapping, and then `memory` may be empty.
  static std::shared_ptr<Segment> open(const SegmentSpec& spec, Fd memory);

  Segment(const SegmentSpec& spec, Sharing sharing, Fd memory, size_t start = 0);

  // Maps extra shared memory. All ranks must pass the same size, and must call this before they
  // call successor().
  std::byte* extension(size_t bytes);

  // The segment of the `size` ranks that a shrink keeps.
  std::shared_ptr<Segment> successor(int size);

  // Frees all pages, those of the extension too. No rank may touch them afterwards.
  void discard() const;

  const SegmentSpec& spec() const { return spec_; }
  int size() const { return spec_.size; }
  size_t stage_bytes() const { return spec_.stage_bytes; }
  size_t area_bytes() const { return offsets_.area_bytes; }  // from one rank's stage to the next's
  size_t fifo_bytes() const { return offsets_.fifo_bytes; }
  size_t cell_bytes() const { return offsets_.cell_bytes; }

  Sharing sharing() const { return sharing_; }
  const Fd& memory() const { return memory_; }

  Header& header() const { return *at<Header>(0); }
  Flag& flag(int rank, size_t parity, FlagKind kind = FlagKind::own) const {
    return at<Flag>(sizeof(Header))[(((2 * static_cast<size_t>(kind)) + parity) * size()) + rank];
  }
  RankState& state_of(int rank) const { return at<RankState>(offsets_.states)[rank]; }
  std::byte* stage(int rank, size_t parity) const {
    return at<std::byte>(area(rank) + (parity * stage_bytes()));
  }
  // A second, small stage. The small stages of all ranks lie side by side, whereas each of the
  // other stages costs whoever reads it a page of page tables.
  std::byte* small_stage(int rank, size_t parity) const {
    return at<std::byte>(offsets_.small_stages + (((parity * size()) + rank) * kSmallStageBytes));
  }
  // The rank's pair buffers, which together are as large as one stage.
  std::byte* pair_buffers(int rank) const { return stage(rank, 2); }
  Fifo& fifo(int receiver, size_t index) const {
    return *at<Fifo>(area(receiver) + offsets_.fifos + (index * (sizeof(Fifo) + fifo_bytes())));
  }
  Receipt& receipt(int sender, int receiver) const {
    return at<Receipt>(area(receiver) + offsets_.receipts)[sender];
  }
  // The cell for envelope `number` in the ring from `sender` to `receiver`.
  Cell& cell(int sender, int receiver, uint64_t number) const {
    const size_t index = (sender * kRingCells) + (number % kRingCells);
    return *at<Cell>(area(receiver) + offsets_.rings + (index * cell_bytes()));
  }

  // An upper bound on the segment's memory for each rank.
  size_t bytes_per_rank() const { return offsets_.end / size(); }

 private:
  // A segment holds the header, the flags, the rank states, the small stages, and then an area for
  // each rank. An area starts with the rank's two stages and its pair buffers.
  struct Offsets {
    explicit Offsets(const SegmentSpec& spec);

    size_t cell_bytes;
    size_t fifo_bytes;
    size_t states;
    size_t small_stages;
    size_t areas;
    size_t fifos;  // this and the next two are offsets within an area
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
