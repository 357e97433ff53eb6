// The poll loop of a Listener.
#include "net/listener.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "os/process.hpp"

namespace unisono::internal {

bool Listener::poll(Millis longest, const Fd& stop) {
  longest = handler_.before_wait(longest);
  std::vector<pollfd> watched{{stop.get(), POLLIN, 0}};
  for (const auto& [id, client] : clients_) watched.push_back(client.stream.poll_request());
  door_.add_poll_requests(watched);
  poll_for(watched, longest);
  if (watched[0].revents != 0) return false;

  auto event = watched.begin() + 1;
  for (auto& [id, client] : clients_) {
    if ((event++)->revents != 0) serve(id, client);
  }
  const auto is_closed = [](const auto& entry) { return entry.second.is_closed; };
  std::erase_if(clients_, is_closed);
  if (std::any_of(event, watched.end(), [](const pollfd& one) { return one.revents != 0; }))
    admit();
  std::erase_if(clients_, is_closed);
  return true;
}

void Listener::admit() {
  const auto on_client = [&](Connection connection) {
    auto& [id, client] =
        *clients_.emplace(next_id_++, Client{{std::move(connection), max_value_bytes_}}).first;
    serve(id, client);
  };
  if (const auto shortage = caught([&] { door_.admit(on_client); })) {
    const size_t before = clients_.size();
    drop_idle_beyond(before - 1);
    if (clients_.size() == before) throw Error(*shortage);
  }
}

void Listener::serve(ClientId id, Client& client) {
  while (!client.is_closed) {
    std::optional<Frame> frame = client.stream.receive();
    client.is_closed = client.stream.has_ended();
    if (client.is_closed) handler_.on_close(id);
    if (!frame) return;
    client.has_asked = true;
    handler_.on_frame(id, std::move(*frame));
  }
}

void Listener::send(ClientId client, const Frame& frame) {
  if (const auto found = clients_.find(client); found != clients_.end())
    found->second.stream.send(frame);
}

std::optional<Address> Listener::address_of(ClientId client) {
  const auto found = clients_.find(client);
  if (found == clients_.end()) return std::nullopt;
  return Address::remote_end(found->second.stream.connection().socket());
}

bool Listener::has_delivered_all() {
  return std::ranges::all_of(clients_, [](auto& entry) {
    FrameStream& stream = entry.second.stream;
    return !stream.has_queued() && stream.connection().flow().unacknowledged == 0;
  });
}

void Listener::close(ClientId client) {
  if (const auto found = clients_.find(client); found != clients_.end())
    found->second.is_closed = true;
}

void Listener::drop_idle_beyond(size_t most) {
  for (auto entry = clients_.begin(); entry != clients_.end() && clients_.size() > most;) {
    const auto& [id, client] = *entry;
    const bool is_idle = client.has_asked && !client.stream.has_queued() && handler_.may_drop(id);
    entry = is_idle ? clients_.erase(entry) : std::next(entry);
  }
}

ListenerThread::ListenerThread(Listener& listener) : stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw os_error("cannot create an eventfd");
  thread_ = start_thread("unisono-listen", [this, &listener] {
    Backoff backoff;
    for (bool running = true; running;) {
      // poll() throws if the process is out of descriptors or memory. Pause and carry on: new
      // clients retry, and some of the old ones may have left by then.
      if (caught([&] { running = listener.poll(std::chrono::minutes(1), stop_); })) backoff.pause();
    }
  });
}

ListenerThread::~ListenerThread() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

ReplyServer::ReplyServer(std::vector<Fd> sockets, const Credentials& credentials,
                         size_t max_value_bytes, Answer answer)
    : answer_(std::move(answer)), listener_(*this, max_value_bytes) {
  for (Fd& socket : sockets) listener_.listen(std::move(socket), credentials);
  thread_.emplace(listener_);
}

void ReplyServer::on_frame(ClientId client, Frame frame) {
  listener_.send(client, {.kind = Frame::Kind::reply, .value = answer_(frame.value)});
}

}  // namespace unisono::internal
