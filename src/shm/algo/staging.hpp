// Where one-shot stages an input: in flags, stages, pair buffers or small stages. Each class has:
//
//   step()                         how much of a block goes in one round
//   put(round, input)              before the meeting: stages input(reader) for all readers
//   from(round, rank)              after the meeting: what `rank` has staged for this rank
//   take(round, rank, to, caching) copies the data at from(round, rank) into `to`
//   advance(has_more)              ends the round, and returns `has_more`
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "os/cpu.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// Below this size, all of a writer's cache misses are in flight at once, and the workarounds for
// Quirks::slow_to_regain_lines only cost time.
inline constexpr size_t kManyLinesBytes = 4 << 10;

class InFlags {
 public:
  InFlags(Team& team, const Shape& shape, const Call& /*call*/)
      : team_(team), per_rank_(shape.in.per_rank) {}

  size_t step() const {
    return per_rank_ ? sizeof(Flag::payload) / team_.size() : sizeof(Flag::payload);
  }

  template <class Input>
  void put(const Round& round, const Input& input) const {
    for (int reader = 0; reader < (per_rank_ ? team_.size() : 1); ++reader)
      copy(input(reader), slot(round, team_.rank(), reader));
  }
  const std::byte* from(const Round& round, int rank) const {
    return slot(round, rank, team_.rank());
  }
  void take(const Round& round, int rank, Bytes to, Caching caching) const {
    copy({from(round, rank), to.size()}, to.data(), caching);
  }
  bool advance(bool has_more) const {
    team_.prepare_next_round(0);
    return has_more;
  }

 private:
  std::byte* slot(const Round& round, int writer, int reader) const {
    return round.flag(writer).payload.data() + (per_rank_ ? reader * step() : 0);
  }

  Team& team_;
  bool per_rank_;
};

// For an input of one block, which any number of ranks read.
class InStages {
 public:
  InStages(Team& team, const Shape& shape, const Call& call)
      : team_(team),
        block_bytes_(call.in.block_bytes),
        has_readers_(!shape.out.root_only || call.root != team.rank()),
        is_streamed_(block_bytes_ >= kManyLinesBytes && quirks.slow_to_regain_lines) {}

  size_t step() const { return team_.stage_bytes(); }

  template <class Input>
  void put(const Round& round, const Input& input) const {
    if (!has_readers_) return;
    team_.workers().copy(input(team_.rank()), round.stage(team_.rank()),
                         is_streamed_ ? Caching::streamed : Caching::cached);
  }
  static const std::byte* from(const Round& round, int rank) { return round.stage(rank); }
  void take(const Round& round, int rank, Bytes to, Caching caching) const {
    team_.workers().copy({from(round, rank), to.size()}, to.data(), caching);
  }
  bool advance(bool has_more) const {
    if (!has_more) team_.prepare_next_round(is_streamed_ ? 0 : block_bytes_);
    return has_more;
  }

 private:
  Team& team_;
  size_t block_bytes_;
  bool has_readers_;
  bool is_streamed_;
};

// For an input with a block for each reader, and for any input on two ranks.
//
// In a collective with a root, data flows one way. Each round then uses only a piece of the pair
// buffer, so that the sender writes one piece while the receiver reads the previous one.
class InPairBuffers {
 public:
  InPairBuffers(Team& team, const Shape& shape, const Call& call)
      : team_(team),
        pair_buffers_(team.pair_buffers()),
        call_(call),
        last_sender_(std::exchange(pair_buffers_.last_sender, std::nullopt)),
        step_(std::min(shape.rooted() ? kPieceBytes : SIZE_MAX, pair_buffers_.bytes())) {}

  size_t step() const { return step_; }

  template <class Input>
  void put(const Round& /*round*/, const Input& input) const {
    for (int reader = 0; reader < team_.size(); ++reader) {
      if (reader != team_.rank() && !call_.outgoing(reader).empty())
        team_.workers().copy(input(reader), pair_buffers_.of(team_.rank(), reader) + used_);
    }
  }
  std::byte* from(const Round& /*round*/, int rank) const {
    return pair_buffers_.of(rank, team_.rank()) + used_;
  }
  void take(const Round& round, int rank, Bytes to, Caching caching) const {
    const Bytes staged(from(round, rank), to.size());
    team_.workers().copy(staged, to.data(), caching);
    if (staged.size() < kManyLinesBytes || !call_.outgoing(rank).empty()) return;
    // While data keeps flowing one way, the sender is also the next to write these cache lines.
    pair_buffers_.last_sender = rank;
    if (rank == last_sender_ || call_.block_bytes() > pair_buffers_.bytes())
      hand_back_lines(staged);
  }
  bool advance(bool has_more) {
    used_ += step_;
    if (!has_more || used_ + step_ > pair_buffers_.bytes()) {
      pair_buffers_.swap();
      used_ = 0;
    }
    if (!has_more) team_.prepare_next_round(0);
    return has_more;
  }

 private:
  // Writing the first piece overlaps with no reading, but each piece costs a meeting.
  static constexpr size_t kPieceBytes = 64 << 10;

  Team& team_;
  PairBuffers& pair_buffers_;
  const Call& call_;
  std::optional<int> last_sender_;  // PairBuffers::last_sender, as the previous call left it
  size_t step_;
  size_t used_ = 0;
};

// For a large team: a rank whose blocks are all small puts them in its small stage, and any other
// rank stages them as `Large` does. Readers see which in the block size of the rank's first flag.
template <class Large>
class InSmallStagesOr {
 public:
  InSmallStagesOr(Team& team, const Shape& shape, const Call& call)
      : team_(team),
        large_(team, shape, call),
        own_bytes_(call.block_bytes()),
        blocks_(shape.in.per_rank ? team.size() : 1),
        slot_bytes_(std::min(std::bit_floor(kSmallStageBytes / blocks_), large_.step())) {}

  size_t step() const { return large_.step(); }

  template <class Input>
  void put(const Round& round, const Input& input) const {
    if (!is_small(own_bytes_)) return large_.put(round, input);
    for (int reader = 0; reader < blocks_; ++reader)
      copy(input(reader), slot(round, team_.rank(), reader));
  }

  const std::byte* from(const Round& round, int rank) const {
    return is_small(round.flag(rank).block_bytes) ? slot(round, rank, team_.rank())
                                                  : large_.from(round, rank);
  }

  void take(const Round& round, int rank, Bytes to, Caching caching) const {
    if (to.empty()) return;
    if (!is_small(round.flag(rank).block_bytes)) return large_.take(round, rank, to, caching);
    copy({slot(round, rank, team_.rank()), to.size()}, to.data(), caching);
  }

  bool advance(bool has_more) {
    is_first_round_ = false;
    return large_.advance(has_more);
  }

 private:
  bool is_small(size_t block_bytes) const { return is_first_round_ && block_bytes <= slot_bytes_; }

  std::byte* slot(const Round& round, int writer, int reader) const {
    return team_.small_stage(round, writer) + (blocks_ > 1 ? reader * slot_bytes_ : 0);
  }

  Team& team_;
  Large large_;
  size_t own_bytes_;
  int blocks_;
  size_t slot_bytes_;
  bool is_first_round_ = true;
};

}  // namespace unisono::internal
