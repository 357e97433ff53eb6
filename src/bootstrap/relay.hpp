// Carries the bootstrap messages of a host's ranks over one connection to the root.
//
// The first rank of a host to look for the root becomes the relay, and the others connect to its
// Unix socket. It serves them from the caller's thread, whenever it waits for the root itself.
#pragma once

#include <map>

#include "bootstrap/bootstrap.hpp"
#include "net/listener.hpp"
#include "net/unix_socket.hpp"

namespace unisono::internal {

// For one thread.
class BootstrapRelay final : private Listener::Handler {
 public:
  // The name of the socket of any host's relay to `root`.
  static Token socket_name(const JoinToken& root);

  // `socket` listens at socket_name(). `root` is the connection of `rank`, and outlives the relay.
  BootstrapRelay(Fd socket, const Credentials& credentials, int rank, FrameStream& root);

  // Forwards frames both ways, and returns the next that the root sends to the relay's own rank.
  // Waits at most `longest`. Throws if the process is out of descriptors.
  std::optional<Frame> receive(Millis longest);

  // Tells the ranks behind the relay of the set-up's failure. The root tells only the relay.
  void fail(const Error& error);

 private:
  void on_frame(ClientId client, Frame frame) override;
  void on_close(ClientId client) override;
  std::optional<Frame> read_from_root();
  void send_to_root(ClientId client, Frame frame);
  void send_to_rank(ClientId client, Frame frame);

  int rank_;
  FrameStream& root_;
  Listener listener_;
  std::map<ClientId, bool> has_reported_;  // in the current exchange, for each rank behind it
  Deadline next_heartbeat_{kTimeToAnswer / 5};

  // Nothing goes to the root until it has welcomed the relay. If it never does, the ranks behind
  // the relay have left no trace there, and can try again.
  bool is_welcome_ = false;
  std::vector<std::pair<ClientId, Frame>> held_for_root_;
  // Answers wait for the relay's own, which the root sends last. So no rank of the host leaves the
  // last exchange before all their answers have arrived.
  std::vector<Frame> held_answers_;
};

}  // namespace unisono::internal
