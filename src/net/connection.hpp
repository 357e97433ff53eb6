// The one kind of connection, which the store, the bootstrap, the transport and the election all
// use. A Dialer opens it, and a Door accepts it. It carries no data until both ends have proved
// that they know the key:
//
//   dialer                       listener
//   Greeting             --->                 closes, if the purpose is not its own
//                        <---    Greeting
//   proof                --->
//                        <---    proof        or zeros, if the dialer's was wrong
//   TLS handshake, if either Greeting calls for it
//
// A proof is a keyed hash of both Greetings, each of which holds a fresh challenge. The dialer's
// comes first, so that a stranger who dials gets nothing against which to try guesses at the key.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "net/address.hpp"
#include "net/crypto.hpp"

namespace unisono::internal {

// What UNISONO_ENCRYPT says. Of a connection's two ends, the one that asks for more counts.
enum class Encryption : uint8_t { off, if_exposed, on };
Encryption encryption_setting();

struct Credentials {
  Token key;
  // Which listener is meant: of which group, and of which rank. It is no secret.
  Token purpose;
  // A background thread must pass this in, since getenv() races with the program's setenv().
  Encryption encryption = encryption_setting();
};

// No method blocks. For one thread at a time.
class Connection {
 public:
  enum class Side : uint8_t { dialer, listener };
  enum class Proof : uint8_t {
    pending,
    given,
    denied,  // the other end is the one that was meant, but has another key
    failed,  // it cannot be reached, or is something else
  };

  // A dialer's socket may still be connecting.
  Connection(Fd socket, Side side, const Credentials& credentials);

  // Takes the handshake as far as it can. Nothing may be read or written until this says `given`.
  Proof prove();
  bool is_connecting() const { return step_ == Step::connecting; }
  bool has_greeted() const { return step_ > Step::greeting; }
  // Why the proof has `failed`.
  std::string why_failed() const;
  bool was_refused() const { return connect_error_ == ECONNREFUSED; }

  // As in ByteStream, but a write that returns 0 must be repeated with the same leading bytes. Data
  // may wait where poll() cannot see it, so read until the result is 0 before you poll.
  size_t read(std::span<iovec> parts) {
    return tls_ ? tls_->read(stream_, parts) : stream_.read(parts);
  }
  size_t write(std::span<iovec> parts) {
    return tls_ ? tls_->write(stream_, parts) : stream_.write(parts);
  }
  ByteStream::End end() const { return stream_.end(); }
  bool can_write() const { return stream_.can_write(); }

  const Fd& socket() const { return stream_.socket(); }
  pollfd poll_request(bool has_output = false) const {
    return {socket().get(), has_output || is_connecting() ? short{POLLOUT} : short{POLLIN}, 0};
  }
  bool is_encrypted() const { return tls_ != nullptr; }
  // Whether both ends see the same addresses. If not, something between them translates or relays.
  bool is_direct() const { return greetings_[0].path == greetings_[1].path; }

  // What the kernel knows of a TCP connection. It is all zeros for a Unix socket.
  struct Flow {
    uint64_t bytes_moved;      // that either end has received
    size_t unacknowledged;     // of the bytes written, if they can still arrive
    int failed_retries;        // in a row. The kernel's pause doubles with each
    bool is_held_by_receiver;  // whose window is full, so the network is not the limit
  };
  Flow flow() const;
  // Linux delays an acknowledgement by up to 40 ms, which a peer that is closing would wait for.
  void acknowledge_now() const;

 private:
  enum class Step : uint8_t { connecting, greeting, proving, securing, open, denied, failed };

  struct Greeting {
    std::array<char, 6> magic;
    Side side;
    Encryption encryption;
    Token purpose;
    Token challenge;
    Token path;  // a hash of both ends' addresses, as the sender sees them
  };

  Step take_step();
  Step finish_connecting();
  Step exchange_greetings();
  Step exchange_proofs();
  void greet();
  template <class Message>
  void say(Message message);
  template <class Message>
  std::optional<Message> hear();
  Token derive(std::string_view what) const;
  bool is_dialer() const { return side_ == Side::dialer; }

  ByteStream stream_;
  std::unique_ptr<Tls> tls_;
  Side side_;
  Step step_;
  Credentials credentials_;
  std::array<Greeting, 2> greetings_{};  // by Side
  std::string heard_;                    // of a message of the handshake
  int connect_error_ = 0;
};

// "<one> and <other> have different keys", and what to do about it.
std::string describe_denial(std::string_view one, std::string_view other);
// This host's name, and the address that it has on `socket`, if any.
std::string name_this_host(const Fd& socket = {});

}  // namespace unisono::internal
