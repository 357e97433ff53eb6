// The poll loop of a Listener: accepting, authenticating and serving clients.
#include "net/listener.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "core/token.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

std::span<const unsigned char> token_bytes(const std::string& text) {
  return {reinterpret_cast<const unsigned char*>(text.data()), text.size()};
}

}  // namespace

bool Listener::poll(Millis longest, const Fd& stop) {
  longest = handler_.before_wait(longest);
  std::vector<pollfd> watched{{stop.get(), POLLIN, 0}};
  for (const auto& [id, client] : clients_) watched.push_back(client.stream.poll_request());
  for (const Fd& socket : sockets_) watched.push_back({socket.get(), POLLIN, 0});
  poll_for(watched, longest);
  if (watched[0].revents != 0) return false;

  auto event = watched.begin() + 1;
  for (auto& [id, client] : clients_) {
    if ((event++)->revents != 0) serve(id, client);
  }
  std::erase_if(clients_, [](const auto& entry) { return entry.second.is_closed; });
  for (const Fd& socket : sockets_) {
    if ((event++)->revents != 0) accept_from(socket);
  }
  return true;
}

void Listener::accept_from(const Fd& socket) {
  Fd accepted;
  if (const auto shortage = caught([&] { accepted = accept_client(socket); })) {
    const size_t before = clients_.size();
    drop_idle_beyond(before - 1);
    if (clients_.size() == before) throw Error(*shortage);
  }
  if (!accepted) return;
  const auto is_untrusted = [](const auto& entry) { return !entry.second.is_trusted; };
  if (std::cmp_greater_equal(std::ranges::count_if(clients_, is_untrusted), kMaxUnauthenticated))
    clients_.erase(std::ranges::find_if(clients_, is_untrusted));
  clients_.emplace(next_id_++, Client{FrameStream(std::move(accepted))});
}

void Listener::serve(ClientId id, Client& client) {
  if (client.is_closed) return;
  if (client.stream.has_queued()) return client.stream.flush();
  std::optional<Frame> frame = client.stream.receive(client.is_trusted ? max_value_bytes_ : 0);
  if (client.stream.broken()) {
    client.is_closed = true;
    if (client.is_trusted) handler_.on_close(id);
  } else if (frame && client.is_trusted) {
    client.has_asked = true;
    handler_.on_frame(id, std::move(*frame));
  } else if (frame) {
    client.is_trusted = frame->kind == Frame::Kind::hello &&
                        same_secret(token_bytes(frame->key), token_bytes(token_));
    send(id, {client.is_trusted ? Frame::Kind::reply : Frame::Kind::denied});
    client.is_closed = !client.is_trusted;
  }
}

void Listener::send(ClientId client, const Frame& frame) {
  const auto found = clients_.find(client);
  if (found == clients_.end()) return;
  found->second.stream.queue(frame);
  found->second.stream.flush();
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

ReplyServer::ReplyServer(Fd socket, std::string token, size_t max_value_bytes, Answer answer)
    : answer_(std::move(answer)), listener_(*this, std::move(token), max_value_bytes) {
  listener_.listen(std::move(socket));
  thread_.emplace(listener_);
}

void ReplyServer::on_frame(ClientId client, Frame frame) {
  listener_.send(client, {.kind = Frame::Kind::reply, .value = answer_(frame.value)});
}

}  // namespace unisono::internal
