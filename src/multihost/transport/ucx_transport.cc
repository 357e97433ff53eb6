// The Transport over UCX: one worker per rank. Bulk data is tagged with the sender's rank, and all
// control messages share one tag.
//
// Control messages are not UCX active messages, because those start with a handshake between
// endpoints, and UCX 1.13 aborts the process if a peer dies during the handshake. Eager tagged
// messages over TCP need no handshake.
#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "multihost/transport/transport.hpp"
#include "multihost/transport/ucx_context.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

constexpr ucp_tag_t kControlTag = kMaxRanks;

// Precedes each control message, so that the receiver can restore the order. A short message may
// finish arriving before a longer one that was sent first.
struct SequenceHeader {
  int32_t from;
  uint32_t number;
};

void leak_worker(std::initializer_list<std::shared_ptr<void>> parts) {
  struct Kept {
    std::mutex mutex;
    std::vector<std::shared_ptr<void>> objects;
  };
  Kept& kept = per_process<Kept>();
  const std::scoped_lock lock(kept.mutex);
  kept.objects.insert(kept.objects.end(), parts);
}

class UcxTransport final : public Transport {
 public:
  UcxTransport(const Interface& interface, int rank)
      : monitor_(std::make_shared<UcxMonitor>(interface)), rank_(rank) {
    require_room_for_ucx();
    const UcxScope scope(*monitor_);
    context_ = context_for(interface);
    ucp_worker_params_t wanted{};
    wanted.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    wanted.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    UNISONO_UCX(ucp_worker_create, context_.get(), &wanted, &worker);
    worker_.reset(worker, ucx().ucp_worker_destroy);
    UNISONO_UCX(ucp_worker_get_efd, worker, &events_);
    require_ucx_listener(*monitor_);
    monitor_->clear();
  }

  // UCX 1.13 aborts the process if a worker is destroyed while a peer's connection request is still
  // unanswered. So a worker that does not become idle is leaked, and never driven again.
  ~UcxTransport() override {
    const UcxScope scope(*monitor_);
    bool is_quiescent = false;
    caught([&] {
      for (const Request& request : bulk_) {
        if (request.is_receive && request.handle != nullptr)
          ucx().ucp_request_cancel(worker_.get(), request.handle);
      }
      if (quiesce()) close_endpoints();
      is_quiescent = quiesce();
      if (is_quiescent) discard_late_messages();
    });
    for (const std::deque<Request>* requests : {&bulk_, &others_, &arriving_}) {
      for (const Request& request : *requests) {
        if (is_quiescent && request.handle != nullptr) ucx().ucp_request_free(request.handle);
      }
    }
    if (!is_quiescent) caught([&] { leak_worker({worker_, context_, monitor_}); });
    worker_.reset();
    if (registration_ != nullptr) ucx().ucp_mem_unmap(context_.get(), registration_);
    context_.reset();
  }

  std::string address() const override {
    const UcxScope scope(*monitor_);
    ucp_address_t* bytes = nullptr;
    size_t length = 0;
    UNISONO_UCX(ucp_worker_get_address, worker_.get(), &bytes, &length);
    std::string text(reinterpret_cast<const char*>(bytes), length);
    ucx().ucp_worker_release_address(worker_.get(), bytes);
    return text;
  }

  void set_rank(int rank) override { rank_ = rank; }

  void add_peer(int rank, std::string address) override {
    addresses_.resize(std::max<size_t>(addresses_.size(), rank + 1));
    addresses_[rank] = std::move(address);
  }

  // The context has no registration cache, so UCX would otherwise register for each transfer.
  void register_memory(Bytes memory) override {
    const UcxScope scope(*monitor_);
    ucp_mem_map_params_t wanted{};
    wanted.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    wanted.address = memory.data();
    wanted.length = memory.size();
    UNISONO_UCX(ucp_mem_map, context_.get(), &wanted, &registration_);
    registered_ = memory;
  }

  void send(int to, ConstBytes data) override {
    const UcxScope scope(*monitor_);
    const ucp_request_param_t how = parameters_for(data);
    if (ucp_ep_h endpoint = endpoint_of(to))
      track(bulk_, {ucx().ucp_tag_send_nbx(endpoint, data.data(), data.size(), rank_, &how), to});
  }

  void receive(int from, Bytes data) override {
    const UcxScope scope(*monitor_);
    const ucp_request_param_t how = parameters_for(data);
    track(bulk_, {ucx().ucp_tag_recv_nbx(worker_.get(), data.data(), data.size(), from,
                                         ~ucp_tag_t{0}, &how),
                  from, true});
  }

  bool is_idle() override {
    while (!bulk_.empty() && has_ended(bulk_.front())) bulk_.pop_front();
    return bulk_.empty() && !monitor_->is_short();
  }

  std::vector<int> awaited() override {
    std::vector<int> ranks;
    for (Request& request : bulk_) {
      if (!has_ended(request)) ranks.push_back(request.peer);
    }
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    return ranks;
  }

  std::vector<int> known_peers() const override {
    std::vector<int> ranks;
    for (const auto& [rank, peer] : peers_) {
      if (!peer.is_lost && rank >= 0 && std::cmp_less(rank, addresses_.size()))
        ranks.push_back(rank);
    }
    return ranks;
  }

  std::optional<int> unreported_lost_peer() const override {
    return lost_.empty() ? std::nullopt : std::optional(lost_[0]);
  }

  void send_control(int to, ConstBytes head, ConstBytes body) override {
    const UcxScope scope(*monitor_);
    ucp_ep_h endpoint = endpoint_of(to);
    if (endpoint == nullptr) return;
    const SequenceHeader sequence{rank_, peers_[to].next_to_send++};
    Request request{nullptr, to};
    request.message.reserve(sizeof(sequence) + head.size() + body.size());
    for (const ConstBytes part : {ConstBytes(std::as_bytes(std::span(&sequence, 1))), head, body})
      request.message.insert(request.message.end(), part.begin(), part.end());
    const ucp_request_param_t how = parameters_for({});
    request.handle = ucx().ucp_tag_send_nbx(endpoint, request.message.data(),
                                            request.message.size(), kControlTag, &how);
    track(others_, std::move(request));
  }

  bool control_sends_done() override {
    for (Request& request : others_) has_ended(request);
    std::erase_if(others_, [](const Request& request) { return request.handle == nullptr; });
    return others_.empty();
  }

  bool progress(Listener* listener) override {
    const UcxScope scope(*monitor_);
    bool moved = ucx().ucp_worker_progress(worker_.get()) != 0;
    if (!others_.empty()) control_sends_done();
    if (monitor_->is_short() && !std::exchange(has_reported_shortage_, true))
      throw monitor_->shortage();
    if (listener == nullptr) return moved;
    receive_control_messages();
    moved |= !received_.empty() || !lost_.empty();
    for (; !received_.empty(); received_.pop_front())
      listener->on_control_message(received_.front().first, received_.front().second);
    for (const int rank : std::exchange(lost_, {})) listener->on_peer_lost(rank);
    return moved;
  }

  int arm() override {
    const UcxScope scope(*monitor_);
    return ucx().ucp_worker_arm(worker_.get()) == UCS_OK ? events_ : -1;
  }

 private:
  using ControlBytes = std::vector<std::byte>;

  struct Peer {
    UcxTransport* transport = nullptr;
    int rank = 0;
    ucp_ep_h endpoint = nullptr;
    bool is_lost = false;
    // The sequence numbers start just below the wrap-around, so that every test exercises it.
    uint32_t next_to_send = UINT32_MAX - 3;
    uint32_t next_to_deliver = next_to_send;
    std::map<uint32_t, ControlBytes> out_of_order;
  };

  struct Request {
    void* handle;  // null once the request has ended
    int peer;
    bool is_receive = false;
    bool is_broken = false;
    ControlBytes message = {};
  };

  // Drives the worker until a flush finds nothing to do. Returns false if that takes over 200 ms.
  bool quiesce() {
    const ucp_request_param_t plain{};
    for (const Deadline deadline(Millis(200)); !deadline.expired();) {
      void* flush = ucx().ucp_worker_flush_nbx(worker_.get(), &plain);
      if (flush == nullptr && control_sends_done()) return true;
      for (Backoff backoff; !deadline.expired();) {
        const bool moved = ucx().ucp_worker_progress(worker_.get()) != 0;
        if (!UCS_PTR_IS_PTR(flush) || ucx().ucp_request_check_status(flush) != UCS_INPROGRESS)
          break;
        if (!moved) backoff.pause();
      }
      if (UCS_PTR_IS_PTR(flush)) ucx().ucp_request_free(flush);
    }
    return false;
  }

  // The close is forced, because a graceful close would wait for the peer.
  void close_endpoints() {
    ucp_request_param_t forced{};
    forced.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    forced.flags = UCP_EP_CLOSE_FLAG_FORCE;
    for (auto& [rank, peer] : peers_) {
      if (peer.endpoint != nullptr)
        track(others_, {ucx().ucp_ep_close_nbx(peer.endpoint, &forced), rank});
    }
  }

  // Peers that leave at the same time say so, and UCX would print a warning for each such message
  // that is never received. A long message is left, because receiving it could need the peer.
  void discard_late_messages() {
    const ucp_request_param_t how = parameters_for({});
    std::array<std::byte, 256> ignored;
    ucp_tag_recv_info_t found{};
    const auto probe = [&](int remove) {
      return ucx().ucp_tag_probe_nb(worker_.get(), kControlTag, ~ucp_tag_t{0}, remove, &found);
    };
    while (probe(0) != nullptr && found.length <= ignored.size()) {
      void* request =
          ucx().ucp_tag_msg_recv_nbx(worker_.get(), ignored.data(), ignored.size(), probe(1), &how);
      if (UCS_PTR_IS_PTR(request)) ucx().ucp_request_free(request);
    }
  }

  void receive_control_messages() {
    const ucp_request_param_t how = parameters_for({});
    ucp_tag_recv_info_t found{};
    while (ucp_tag_message_h probed =
               ucx().ucp_tag_probe_nb(worker_.get(), kControlTag, ~ucp_tag_t{0}, 1, &found)) {
      Request& request = arriving_.emplace_back(
          Request{.handle = nullptr, .peer = -1, .message = ControlBytes(found.length)});
      request.handle = ucx().ucp_tag_msg_recv_nbx(worker_.get(), request.message.data(),
                                                  found.length, probed, &how);
    }
    std::erase_if(arriving_, [&](const Request& request) {
      const bool is_request = UCS_PTR_IS_PTR(request.handle);
      const ucs_status_t status = is_request ? ucx().ucp_request_check_status(request.handle)
                                             : UCS_PTR_RAW_STATUS(request.handle);
      if (status == UCS_INPROGRESS) return false;
      if (is_request) ucx().ucp_request_free(request.handle);
      if (status == UCS_ERR_NO_MEMORY) monitor_->note_shortage(ENOMEM);
      if (status == UCS_OK && request.message.size() > sizeof(SequenceHeader))
        enqueue_in_order(request.message);
      return true;
    });
  }

  void enqueue_in_order(ConstBytes bytes) {
    SequenceHeader sequence{};
    std::memcpy(&sequence, bytes.data(), sizeof(sequence));
    Peer& peer = peers_[sequence.from];
    peer.out_of_order.emplace(sequence.number,
                              ControlBytes(bytes.begin() + sizeof(sequence), bytes.end()));
    while (auto next = peer.out_of_order.extract(peer.next_to_deliver)) {
      received_.emplace_back(sequence.from, std::move(next.mapped()));
      ++peer.next_to_deliver;
    }
  }

  static void on_error(void* peer, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    UcxTransport& transport = *static_cast<Peer*>(peer)->transport;
    if (caught([&] { transport.mark_lost(static_cast<Peer*>(peer)->rank, status); }))
      transport.monitor_->note_shortage(ENOMEM);
  }

  // Once this process has run short, a broken connection proves nothing about the peer.
  void mark_lost(int rank, ucs_status_t status) {
    if (status == UCS_ERR_NO_MEMORY) monitor_->note_shortage(ENOMEM);
    if (!std::exchange(peers_[rank].is_lost, true) && !monitor_->is_short()) lost_.push_back(rank);
  }

  // Creates the endpoint at first use. Returns null if `rank` is lost.
  ucp_ep_h endpoint_of(int rank) {
    Peer& peer = peers_[rank];
    if (peer.endpoint == nullptr && !peer.is_lost) {
      peer.transport = this;
      peer.rank = rank;
      ucp_ep_params_t wanted{};
      wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
      wanted.address = reinterpret_cast<const ucp_address_t*>(addresses_.at(rank).data());
      wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
      wanted.err_handler = {on_error, &peer};
      const auto create = [&] {
        return ucx().ucp_ep_create(worker_.get(), &wanted, &peer.endpoint);
      };
      ucs_status_t status = create();
      if (status != UCS_OK && monitor_->make_room()) status = create();
      if (status != UCS_OK) mark_lost(rank, status);
    }
    return peer.is_lost ? nullptr : peer.endpoint;
  }

  ucp_request_param_t parameters_for(ConstBytes data) const {
    ucp_request_param_t how{};
    how.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    how.memory_type = UCS_MEMORY_TYPE_HOST;
    if (reinterpret_cast<uintptr_t>(data.data()) - reinterpret_cast<uintptr_t>(registered_.data()) <
        registered_.size()) {
      how.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
      how.memh = registration_;
    }
    return how;
  }

  void track(std::deque<Request>& requests, Request request) {
    if (UCS_PTR_IS_ERR(request.handle)) mark_broken(request, UCS_PTR_STATUS(request.handle));
    if (request.handle != nullptr || request.is_broken) requests.push_back(std::move(request));
  }

  void mark_broken(Request& request, ucs_status_t status) {
    request.handle = nullptr;
    request.is_broken = request.is_receive;
    mark_lost(request.peer, status);
  }

  bool has_ended(Request& request) {
    if (request.handle == nullptr) return !request.is_broken;
    const ucs_status_t status = ucx().ucp_request_check_status(request.handle);
    if (status == UCS_INPROGRESS) return false;
    ucx().ucp_request_free(std::exchange(request.handle, nullptr));
    if (status != UCS_OK) mark_broken(request, status);
    return !request.is_broken;
  }

  std::shared_ptr<UcxMonitor> monitor_;
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
  int rank_;
  int events_ = -1;
  Bytes registered_;
  ucp_mem_h registration_ = nullptr;
  std::vector<std::string> addresses_;
  std::map<int, Peer> peers_;
  std::deque<Request> bulk_;
  std::deque<Request> others_;
  std::deque<Request> arriving_;
  std::deque<std::pair<int, ControlBytes>> received_;
  std::vector<int> lost_;
  bool has_reported_shortage_ = false;
};

}  // namespace

std::string Transport::library_version() {
  return fmt::format("UCX {}.{}", ucx().major, ucx().minor);
}

std::unique_ptr<Transport> Transport::open(const Interface& interface, int rank) {
  return std::make_unique<UcxTransport>(interface, rank);
}

}  // namespace unisono::internal
