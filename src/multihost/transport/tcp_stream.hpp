// The messages and bulk data of one lane of a route, as frames on one Connection. Unless that is
// encrypted, the kernel copies bulk data straight from the sender's buffer, and straight to the
// receiver's.
#pragma once

#include <deque>
#include <vector>

#include "multihost/transport/receives.hpp"

namespace unisono::internal {

class TcpStream {
 public:
  using OnMessage = FunctionRef<void(ConstBytes)>;

  explicit TcpStream(Receives& receives) : receives_(receives) {}

  // Until this is called, sends only queue.
  void attach(Connection connection) { connection_ = std::move(connection); }
  const std::optional<Connection>& connection() const { return connection_; }

  // See Transport for these.
  Mark send_message(ConstBytes head, ConstBytes body);
  Mark send(ConstBytes data, Piece piece);
  void withdraw();
  void say_goodbye();
  Backlog backlog() const;
  Mark sent() const { return sent_; }
  // Call this when a receive has been posted.
  void look_again() { has_unparsed_ = parsed_ != filled_ || bulk_left_ != 0; }

  // Set once all that the peer sent has been read.
  std::optional<Ending> ending() const { return ending_; }

  // Reads and writes at most once each. Returns whether any bytes moved.
  bool advance(OnMessage on_message);

  // What epoll has reported, or what the caller means to find out by trying.
  void assume_readable() { is_readable_ = true; }
  void assume_writable() { is_writable_ = true; }

  // Whether advance() has something to try.
  bool can_advance() const { return can_write() || can_read() || has_unparsed_; }
  bool has_sends() const { return !sends_.empty() && !cannot_send_; }
  bool is_open() const { return connection_ && !ending_ && !receives_.is_withdrawn(); }
  // Whether more data may come, and would have somewhere to go.
  bool is_reading() const {
    return is_open() && (bulk_left_ == 0 || receives_.has(arriving_.piece));
  }

 private:
  enum Kind : uint8_t { kBulk, kMessage, kGoodbye };

  struct Header {
    uint64_t bytes : 62;
    uint64_t kind : 2;
    Piece piece = {};
  };

  struct Send {
    Header header;
    std::array<ConstBytes, 2> parts;
    std::vector<std::byte> copy = {};  // of a message that has had to wait
  };

  bool can_write() const { return connection_ && is_writable_ && has_sends(); }
  bool can_read() const { return is_readable_ && is_reading(); }
  Mark enqueue(Send frame);
  bool write();
  bool read();
  bool parse(OnMessage on_message);
  std::byte* destination() const;
  void note_received(size_t bytes);

  std::optional<Connection> connection_;
  std::optional<Ending> ending_;
  bool has_said_goodbye_ = false;
  bool is_writable_ = true;
  bool is_readable_ = true;
  bool cannot_send_ = false;

  std::deque<Send> sends_;
  size_t front_written_ = 0;  // of the first frame in `sends_`, with its header
  Mark queued_ = 0;
  Mark sent_ = 0;

  Receives& receives_;
  Header arriving_{};
  size_t bulk_left_ = 0;  // of that frame

  // Bytes that were read before their destination was known, from `parsed_` up to `filled_`.
  std::vector<std::byte> buffer_;
  size_t parsed_ = 0;
  size_t filled_ = 0;
  size_t message_bytes_ = 0;  // of a message that is only partly in the buffer, with its header
  bool has_unparsed_ = false;
};

}  // namespace unisono::internal
