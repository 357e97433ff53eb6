// The bulk receives that are posted on a route. Its lanes fill them in pieces, in any order.
#pragma once

#include <deque>

#include "multihost/transport/transport.hpp"

namespace unisono::internal {

// Says where a frame of bulk data belongs.
struct Piece {
  static constexpr size_t kBytes = 256 << 10;

  uint32_t number;  // of the send, counted on its route
  uint32_t index : 31;
  uint32_t is_whole : 1;  // then it may be shorter than the receive
};

class Receives {
 public:
  Mark post(Bytes data) {
    entries_.push_back({data});
    return posted_ += data.size();
  }
  bool empty() const { return entries_.empty(); }
  Mark received() const { return done_ + (empty() ? 0 : entries_.front().filled); }
  void withdraw() { is_withdrawn_ |= !std::exchange(entries_, {}).empty(); }
  bool is_withdrawn() const { return is_withdrawn_; }

  bool has(Piece piece) const { return piece.number - first_ < entries_.size(); }

  // Where a piece of `bytes` goes. Requires has(piece).
  std::byte* place(Piece piece, size_t bytes) const {
    const Bytes whole = entries_[piece.number - first_].data;
    const Bytes part = window(whole, piece.index * Piece::kBytes, bytes);
    if (part.size() < bytes)
      throw Error(Code::system, "another host sent more data than was expected");
    return part.data();
  }

  void note_filled(Piece piece, size_t bytes, bool ends_piece) {
    Entry& entry = entries_[piece.number - first_];
    entry.filled = ends_piece && piece.is_whole != 0 ? entry.data.size() : entry.filled + bytes;
    for (; !empty() && entries_.front().filled >= entries_.front().data.size(); ++first_) {
      done_ += entries_.front().data.size();
      entries_.pop_front();
    }
  }

 private:
  struct Entry {
    Bytes data;
    size_t filled = 0;
  };

  std::deque<Entry> entries_;
  uint32_t first_ = 0;  // the number of the first entry
  Mark posted_ = 0;
  Mark done_ = 0;
  bool is_withdrawn_ = false;
};

}  // namespace unisono::internal
