#pragma once

#include <cstddef>

#include <unisono/buffer.hpp>

namespace unisono::inline abi3 {

/// As the source of a receive: whichever rank sends first.
inline constexpr int any_source = -1;

/// One send or receive of a Communicator::group. A plain value, which threads may share.
class Transfer {
 public:
  static Transfer send(ConstBuffer in, int target, int tag = 0) noexcept {
    return {true, in, target, tag, nullptr};
  }

  /// If `sender` is not null, `*sender` holds the sending rank once the group call has completed.
  static Transfer recv(Buffer out, int source, int tag = 0, int* sender = nullptr) noexcept {
    return {false, out, source, tag, sender};
  }

  /// Takes a message of up to `out`'s count, and leaves the rest of `out` alone. Once the call has
  /// completed, `count` holds the message's count. Not on a stream.
  static Transfer recv_up_to(Buffer out, std::size_t& count, int source, int tag = 0,
                             int* sender = nullptr) noexcept {
    Transfer receive = recv(out, source, tag, sender);
    receive.count_ = &count;
    return receive;
  }

  bool is_send() const noexcept { return is_send_; }
  ConstBuffer buffer() const noexcept { return buffer_; }
  int peer() const noexcept { return peer_; }
  int tag() const noexcept { return tag_; }
  int* sender() const noexcept { return sender_; }
  /// Null unless this is from recv_up_to().
  std::size_t* count() const noexcept { return count_; }

 private:
  Transfer(bool is_send, ConstBuffer buffer, int peer, int tag, int* sender) noexcept
      : buffer_(buffer), sender_(sender), peer_(peer), tag_(tag), is_send_(is_send) {}

  ConstBuffer buffer_;
  int* sender_;
  std::size_t* count_ = nullptr;
  int peer_;
  int tag_;
  bool is_send_;
};

}  // namespace unisono::inline abi3
