// Accepting clients, and bounding what strangers cost.
#include "net/door.hpp"

#include <cstdio>

namespace unisono::internal {

void Door::add_poll_requests(std::vector<pollfd>& watched) const {
  for (const Stranger& stranger : strangers_) watched.push_back(stranger.connection.poll_request());
  for (const auto& [socket, credentials] : sockets_) watched.push_back({socket.get(), POLLIN, 0});
}

bool Door::drop_a_stranger() {
  if (strangers_.empty() || !strangers_.front().grace.expired()) return false;
  strangers_.pop_front();
  return true;
}

void Door::hear_strangers(FunctionRef<void(Connection)> on_client) {
  std::vector<pollfd> watched;
  add_poll_requests(watched);
  poll_for(watched, Millis(0));
  auto event = watched.begin();
  for (auto next = strangers_.begin(); next != strangers_.end();) {
    const auto stranger = next++;
    if ((event++)->revents == 0) continue;
    const Connection::Proof proof = stranger->connection.prove();
    if (proof == Connection::Proof::pending) continue;
    Connection client = std::move(stranger->connection);
    strangers_.erase(stranger);
    if (proof == Connection::Proof::given) {
      on_client(std::move(client));
    } else if (proof == Connection::Proof::denied && !std::exchange(has_warned_, true)) {
      // The client may be of this job, or a stranger's. So only it can fail.
      const std::optional<Address> address = Address::remote_end(client.socket());
      const std::string text = describe_denial(
          name_this_host(client.socket()), address ? address->host : "another of its processes");
      std::fputs(fmt::format("unisono: warning: turned a client away: {}\n", text).c_str(), stderr);
    }
  }
}

bool Door::admit(FunctionRef<void(Connection)> on_client, OnSocket on_socket) {
  // Few at a time, so that a flood cannot push a real client out in the middle of its proof.
  constexpr int kMostAtOnce = 8;
  hear_strangers(on_client);
  bool has_more = false;
  for (const auto& [socket, credentials] : sockets_) {
    // accept() reports a shortage even if no client is waiting, so look first.
    pollfd waiting{.fd = socket.get(), .events = POLLIN, .revents = 0};
    for (int count = 0; count < kMostAtOnce && poll_for({&waiting, 1}, Millis(0)); ++count) {
      has_more = true;
      Fd client;
      if (const auto shortage = caught([&] { client = accept_client(socket); })) {
        if (strangers_.empty()) throw Error(*shortage);
        drop_a_stranger();
      }
      if (!client) break;
      on_socket(client);
      if (strangers_.size() == kMostStrangers) {
        const auto is_silent = [](const Stranger& one) { return !one.connection.has_greeted(); };
        const auto silent = std::ranges::find_if(strangers_, is_silent);
        strangers_.erase(silent != strangers_.end() ? silent : strangers_.begin());
      }
      strangers_.push_back({{std::move(client), Connection::Side::listener, credentials}});
    }
  }
  return has_more;
}

}  // namespace unisono::internal
