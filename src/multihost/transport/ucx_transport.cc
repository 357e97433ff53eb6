// The Transport over UCX: one worker per rank. Bulk data is tagged with its route, and all messages
// share one tag. Control and witness traffic stays on TCP, where both ends have proved themselves,
// and where a rank can still tell the others that UCX has failed it.
//
// UCX cannot take back a buffer that it has been given, and pins each one for RDMA. So bulk data
// outside the registered range goes through buffers of the transport's own. A send's completion is
// only local, and the end of the process would lose the data, so the receiver acknowledges it.
//
// Messages are not UCX active messages, because those start with a handshake between endpoints, and
// UCX 1.13 aborts the process if a peer dies during the handshake. Eager tagged messages over TCP
// need no handshake.
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "multihost/transport/transport.hpp"
#include "multihost/transport/ucx_context.hpp"
#include "net/wire.hpp"
#include "os/process.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {
namespace {

// Each tag starts with a random number of its receiver's, which is new for each group. UCX would
// otherwise deliver what was meant for a rank that has gone to whoever has its address now.
ucp_tag_t message_tag(const Token& receiver) { return decode<ucp_tag_t>(encode(receiver)) << 18; }

ucp_tag_t bulk_tag(const Token& receiver, int sender, Traffic traffic) {
  static_assert(kMaxRanks <= 1 << 16);
  return message_tag(receiver) + (static_cast<ucp_tag_t>(traffic) << 16) + sender;
}

// Bulk data travels in pieces, of which each direction of a route has a few in flight.
constexpr size_t kPieceBytes = 256 << 10;
constexpr size_t kPiecesInFlight = 4;
static_assert(kPieceBytes >= kMaxMessageBytes);

// Precedes each message, so that the receiver can restore the order. A short message may finish
// arriving before a longer one that was sent first.
struct SequenceHeader {
  enum class Kind : uint8_t { message, message_ack, piece_ack };

  int32_t from;
  uint32_t number;
  Traffic traffic;
  Kind kind;
  uint16_t unused = 0;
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
  UcxTransport(std::unique_ptr<Transport> tcp, const Interface& interface, Contact& own, int rank)
      : tcp_(std::move(tcp)), id_(own.id), rank_(rank) {
    require_room_for_ucx();
    const UcxScope scope(logged_error_);
    context_ = context_for(interface);
    ucp_worker_params_t wanted{};
    wanted.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    wanted.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    UNISONO_UCX(ucp_worker_create, context_.get(), &wanted, &worker);
    worker_.reset(worker, ucx().ucp_worker_destroy);
    int worker_events = -1;
    UNISONO_UCX(ucp_worker_get_efd, worker, &worker_events);
    for (const int source : {worker_events, tcp_->arm()}) {
      epoll_event event{EPOLLIN, {}};
      if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, source, &event) != 0)
        throw os_error("cannot watch UCX");
    }
    ucp_address_t* bytes = nullptr;
    size_t length = 0;
    UNISONO_UCX(ucp_worker_get_address, worker, &bytes, &length);
    own.ucx_address.assign(reinterpret_cast<const char*>(bytes), length);
    ucx().ucp_worker_release_address(worker, bytes);
    logged_error_.clear();
  }

  // UCX 1.13 aborts the process if a worker is destroyed while a peer's connection request is still
  // unanswered. So a worker that does not become idle is leaked, and never driven again.
  ~UcxTransport() override {
    const UcxScope scope(logged_error_);
    bool is_quiescent = false;
    caught([&] {
      for (const auto& [route, flow] : flows_) {
        for (const Piece& piece : flow.in.pieces) {
          if (UCS_PTR_IS_PTR(piece.handle)) ucx().ucp_request_cancel(worker_.get(), piece.handle);
        }
      }
      if (quiesce()) close_endpoints();
      is_quiescent = quiesce();
      if (is_quiescent) discard_late_messages();
    });
    if (is_quiescent) free_requests();
    if (!is_quiescent) caught([&] { leak_worker({worker_, context_, buffers_}); });
    worker_.reset();
    if (registered_.handle != nullptr) ucx().ucp_mem_unmap(context_.get(), registered_.handle);
    for (const OwnBuffer& buffer : *buffers_) {
      if (is_quiescent) ucx().ucp_mem_unmap(context_.get(), buffer.region.handle);
    }
    context_.reset();
  }

  std::string describe() const override { return ucx_name() + " and " + tcp_->describe(); }

  void set_rank(int rank) override { tcp_->set_rank(rank_ = rank); }

  void add_peer(int rank, const std::string& contact) override {
    tcp_->add_peer(rank, contact);
    contacts_.resize(std::max<size_t>(contacts_.size(), rank + 1));
    contacts_[rank] = Contact::from_wire(contact);
  }

  void register_memory(Bytes memory) override {
    const UcxScope scope(logged_error_);
    registered_ = register_region(memory);
  }

  Mark send(Route to, ConstBytes data) override {
    return post(to, &Flow::out, {const_cast<std::byte*>(data.data()), data.size()});
  }
  Mark receive(Route from, Bytes data) override { return post(from, &Flow::in, data); }

  void withdraw(Traffic traffic) override {
    for (auto& [route, flow] : flows_) {
      if (route.traffic != traffic) continue;
      flow.in.waiting.clear();
      flow.out.waiting.clear();
      for (Piece& piece : flow.in.pieces) piece.data = {};
    }
  }

  // A message is copied at once, so it counts as sent, but only behind the bulk data before it.
  RouteProgress progress_on(Route route) override {
    const Flow& flow = flows_[route];
    const Mark sent = flow.out.is_idle() ? flow.out.posted : flow.out.done;
    Mark delivered = sent;
    for (const std::deque<Mark>* starts : {&flow.unacked_messages, &flow.unacked_pieces}) {
      if (!starts->empty()) delivered = std::min(delivered, starts->front());
    }
    return {sent, delivered, flow.in.done};
  }

  void expect_route(Route route) override {
    if (route.traffic < Traffic::transfers) tcp_->expect_route(route);
  }
  void let_peer_dial(Route route) override { tcp_->let_peer_dial(route); }

  // Data counts as delivered only once its receiver has confirmed it, so that has no backlog.
  Backlog backlog(std::optional<Route> only) override {
    Backlog total = tcp_->backlog(only);
    total.notices += only || has_sent_all() ? 0 : sending_.size();
    return total;
  }

  Motion motion() override {
    Motion total = tcp_->motion();
    for (const auto& [route, flow] : flows_) {
      if (route.traffic == Traffic::collectives)
        total.of_collectives += flow.in.done + flow.out.done;
    }
    return total;
  }

  void say_goodbye() override { tcp_->say_goodbye(); }

  std::optional<int> unreported_lost_peer() const override {
    return lost_.empty() ? tcp_->unreported_lost_peer() : lost_[0];
  }

  Mark send_message(Route to, ConstBytes head, ConstBytes body) override {
    if (to.traffic < Traffic::transfers) return tcp_->send_message(to, head, body);
    const UcxScope scope(logged_error_);
    send_sequenced(to, SequenceHeader::Kind::message, head, body);
    Flow& flow = flows_[to];
    flow.unacked_messages.push_back(flow.out.posted);
    return ++flow.out.posted;
  }

  bool progress(Observer* observer) override {
    const UcxScope scope(logged_error_);
    bool moved = ucx().ucp_worker_progress(worker_.get()) != 0;
    // Looking at TCP costs a system call, which RDMA is there to save.
    constexpr unsigned kPassesPerTcp = 32;
    if (passes_++ % kPassesPerTcp == 0) moved |= tcp_->progress(observer);
    has_sent_all();
    receive_messages(moved);
    std::erase_if(busy_, [&](Route route) {
      Flow& flow = flows_[route];
      moved |= advance(route, flow);
      return flow.in.is_idle() && flow.out.is_idle();
    });
    // A pool that cannot grow shows only in the log. UCX would hold its sends back for ever.
    if (!logged_error_.empty() && logged_error_.find("allocate") != std::string::npos)
      own_fault_ = UCS_ERR_NO_MEMORY;
    if (own_fault_ != UCS_OK && !std::exchange(has_reported_fault_, true))
      check_ucx(own_fault_, "a transfer");
    logged_error_.clear();
    if (observer == nullptr) return moved;
    moved |= !received_.empty() || !lost_.empty();
    for (; !received_.empty(); received_.pop_front())
      observer->on_message(received_.front().first, received_.front().second);
    for (const int rank : std::exchange(lost_, {}))
      observer->on_end({rank, Traffic::transfers}, Ending::broken);
    return moved;
  }

  int arm() override {
    const UcxScope scope(logged_error_);
    passes_ = 0;
    return tcp_->arm() >= 0 && ucx().ucp_worker_arm(worker_.get()) == UCS_OK ? events_.get() : -1;
  }

 private:
  using MessageBytes = std::vector<std::byte>;

  struct Peer {
    UcxTransport* transport = nullptr;
    int rank = 0;
    ucp_ep_h endpoint = nullptr;
    bool is_lost = false;
    // The sequence numbers start just below the wrap-around, so that every test exercises it.
    uint32_t next_to_send = UINT32_MAX - 3;
    uint32_t next_to_deliver = next_to_send;
    std::map<uint32_t, MessageBytes> out_of_order;
  };

  struct Request {
    void* handle;  // null once the request has ended
    int peer;
    MessageBytes message = {};
  };

  struct Region {
    Bytes memory;
    ucp_mem_h handle = nullptr;
  };

  struct OwnBuffer {
    Mapping mapping;
    Region region;
  };

  struct Piece {
    Bytes data;      // the caller's
    OwnBuffer* own;  // null if `data` is registered
    Mark end;
    void* handle = nullptr;
    bool is_broken = false;  // and so unfinished for good
  };

  struct Direction {
    bool is_idle() const { return waiting.empty() && pieces.empty(); }

    std::deque<std::pair<Bytes, Mark>> waiting;  // what UCX has yet to be given, and its end
    std::deque<Piece> pieces;
    Mark posted = 0;
    Mark done = 0;
  };

  // The state of one route.
  struct Flow {
    Direction in;
    Direction out;
    // Where each starts.
    std::deque<Mark> unacked_messages;
    std::deque<Mark> unacked_pieces;
  };

  // ---- Bulk data.

  // The context has no registration cache, so UCX would otherwise register for each transfer.
  Region register_region(Bytes memory) {
    require_room_to_pin(memory.size());
    ucp_mem_map_params_t wanted{};
    wanted.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    wanted.address = memory.data();
    wanted.length = memory.size();
    Region region{memory};
    UNISONO_UCX(ucp_mem_map, context_.get(), &wanted, &region.handle);
    return region;
  }

  OwnBuffer* take_buffer() {
    if (free_buffers_.empty()) {
      Mapping mapping(Fd(), kPieceBytes);
      const Region region = register_region({mapping.data(), mapping.bytes()});
      return &buffers_->emplace_back(OwnBuffer{std::move(mapping), region});
    }
    OwnBuffer* buffer = free_buffers_.back();
    free_buffers_.pop_back();
    return buffer;
  }

  Mark post(Route route, Direction Flow::* way, Bytes data) {
    const UcxScope scope(logged_error_);
    Flow& flow = flows_[route];
    const Mark end = (flow.*way).posted += data.size();
    (flow.*way).waiting.emplace_back(data, end);
    busy_.insert(route);
    advance(route, flow);
    return end;
  }

  bool advance(Route route, Flow& flow) {
    bool moved = false;
    while (true) {
      while (!flow.in.waiting.empty() && flow.in.pieces.size() < kPiecesInFlight)
        start_receive(route, next_piece(flow.in));
      while (!flow.out.waiting.empty() && flow.unacked_pieces.size() < kPiecesInFlight)
        start_send(route, flow, next_piece(flow.out));
      if (!finish_piece(route, flow.in, true) && !finish_piece(route, flow.out, false))
        return moved;
      moved = true;
    }
  }

  Piece& next_piece(Direction& direction) {
    auto& [rest, end] = direction.waiting.front();
    const Bytes data = window(rest, 0, kPieceBytes);
    const bool is_registered = reinterpret_cast<uintptr_t>(data.data()) -
                                   reinterpret_cast<uintptr_t>(registered_.memory.data()) <
                               registered_.memory.size();
    OwnBuffer* own = is_registered ? nullptr : take_buffer();
    rest = rest.subspan(data.size());
    Piece& piece = direction.pieces.emplace_back(Piece{data, own, end - rest.size()});
    if (rest.empty()) direction.waiting.pop_front();
    return piece;
  }

  static std::byte* start_of(const Piece& piece) {
    return piece.own != nullptr ? piece.own->mapping.data() : piece.data.data();
  }

  ucp_request_param_t parameters_for(const Piece& piece) const {
    ucp_request_param_t how = host_parameters();
    how.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    how.memh = piece.own != nullptr ? piece.own->region.handle : registered_.handle;
    return how;
  }

  void start_send(Route to, Flow& flow, Piece& piece) {
    flow.unacked_pieces.push_back(piece.end - piece.data.size());
    copy(piece.data, start_of(piece));
    const ucp_request_param_t how = parameters_for(piece);
    if (ucp_ep_h endpoint = endpoint_of(to.peer))
      piece.handle =
          ucx().ucp_tag_send_nbx(endpoint, start_of(piece), piece.data.size(),
                                 bulk_tag(contacts_[to.peer].id, rank_, to.traffic), &how);
  }

  void start_receive(Route from, Piece& piece) {
    const ucp_request_param_t how = parameters_for(piece);
    piece.handle =
        ucx().ucp_tag_recv_nbx(worker_.get(), start_of(piece), piece.data.size(),
                               bulk_tag(id_, from.peer, from.traffic), ~ucp_tag_t{0}, &how);
  }

  // A send that has failed counts as sent: the peer may have taken the data and ended.
  bool finish_piece(Route route, Direction& direction, bool is_receive) {
    if (direction.pieces.empty()) return false;
    Piece& piece = direction.pieces.front();
    piece.is_broken |= !poll_request(piece.handle, route.peer) && is_receive;
    if (piece.handle != nullptr || piece.is_broken) return false;
    if (is_receive) {
      copy({start_of(piece), piece.data.size()}, piece.data.data());
      send_sequenced(route, SequenceHeader::Kind::piece_ack);
    }
    if (piece.own != nullptr) free_buffers_.push_back(piece.own);
    direction.done = piece.end;
    direction.pieces.pop_front();
    return true;
  }

  // ---- Shutting down.

  bool has_sent_all() {
    std::erase_if(sending_, [&](Request& request) {
      poll_request(request.handle, request.peer);
      return request.handle == nullptr;
    });
    return sending_.empty();
  }

  void free_requests() {
    const auto release = [](const auto& requests) {
      for (const auto& request : requests) {
        if (UCS_PTR_IS_PTR(request.handle)) ucx().ucp_request_free(request.handle);
      }
    };
    release(sending_);
    release(arriving_);
    for (const auto& [route, flow] : flows_) release(flow.in.pieces), release(flow.out.pieces);
  }

  // Drives the worker until a flush finds nothing to do. Returns false if that takes over 200 ms.
  bool quiesce() {
    const ucp_request_param_t plain{};
    for (const Deadline deadline(Millis(200)); !deadline.expired();) {
      void* flush = ucx().ucp_worker_flush_nbx(worker_.get(), &plain);
      if (flush == nullptr && has_sent_all()) return true;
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
        sending_.push_back({ucx().ucp_ep_close_nbx(peer.endpoint, &forced), rank});
    }
  }

  // UCX would print a warning for each acknowledgement that comes too late to be received.
  // A long message is left, because receiving it could need the peer.
  void discard_late_messages() {
    const ucp_request_param_t how = host_parameters();
    std::array<std::byte, 256> ignored;
    ucp_tag_recv_info_t found{};
    const auto probe = [&](int remove) {
      return ucx().ucp_tag_probe_nb(worker_.get(), message_tag(id_), ~ucp_tag_t{0}, remove, &found);
    };
    while (probe(0) != nullptr && found.length <= ignored.size()) {
      void* request =
          ucx().ucp_tag_msg_recv_nbx(worker_.get(), ignored.data(), ignored.size(), probe(1), &how);
      if (UCS_PTR_IS_PTR(request)) ucx().ucp_request_free(request);
    }
  }

  // ---- Messages.

  void send_sequenced(Route to, SequenceHeader::Kind kind, ConstBytes head = {},
                      ConstBytes body = {}) {
    ucp_ep_h endpoint = endpoint_of(to.peer);
    if (endpoint == nullptr) return;
    const SequenceHeader sequence{rank_, peers_[to.peer].next_to_send++, to.traffic, kind};
    Request& request = sending_.emplace_back(Request{nullptr, to.peer});
    request.message.reserve(sizeof(sequence) + head.size() + body.size());
    for (const ConstBytes part : {as_wire(sequence), head, body})
      request.message.insert(request.message.end(), part.begin(), part.end());
    const ucp_request_param_t how = host_parameters();
    request.handle =
        ucx().ucp_tag_send_nbx(endpoint, request.message.data(), request.message.size(),
                               message_tag(contacts_[to.peer].id), &how);
  }

  void receive_messages(bool& moved) {
    const ucp_request_param_t how = host_parameters();
    ucp_tag_recv_info_t found{};
    while (ucp_tag_message_h probed =
               ucx().ucp_tag_probe_nb(worker_.get(), message_tag(id_), ~ucp_tag_t{0}, 1, &found)) {
      Request& request = arriving_.emplace_back(
          Request{.handle = nullptr, .peer = -1, .message = MessageBytes(found.length)});
      request.handle = ucx().ucp_tag_msg_recv_nbx(worker_.get(), request.message.data(),
                                                  found.length, probed, &how);
    }
    std::erase_if(arriving_, [&](const Request& request) {
      const bool is_request = UCS_PTR_IS_PTR(request.handle);
      const ucs_status_t status = is_request ? ucx().ucp_request_check_status(request.handle)
                                             : UCS_PTR_RAW_STATUS(request.handle);
      if (status == UCS_INPROGRESS) return false;
      if (is_request) ucx().ucp_request_free(request.handle);
      if (status == UCS_ERR_NO_MEMORY) own_fault_ = status;
      if (status == UCS_OK && request.message.size() >= sizeof(SequenceHeader))
        take_in_order(request.message);
      moved = true;
      return true;
    });
  }

  void take_in_order(const MessageBytes& arrived) {
    ConstBytes bytes = arrived;
    const auto sequence = take<SequenceHeader>(bytes);
    Peer& peer = peers_[sequence.from];
    peer.out_of_order.emplace(sequence.number, arrived);
    for (; auto next = peer.out_of_order.extract(peer.next_to_deliver); ++peer.next_to_deliver)
      take_message(next.mapped());
  }

  void take_message(ConstBytes bytes) {
    using Kind = SequenceHeader::Kind;
    const auto sequence = take<SequenceHeader>(bytes);
    const Route from{sequence.from, sequence.traffic};
    if (sequence.kind == Kind::message) {
      received_.emplace_back(from, MessageBytes(bytes.begin(), bytes.end()));
      send_sequenced(from, Kind::message_ack);
      return;
    }
    Flow& flow = flows_[from];
    auto& unacked = sequence.kind == Kind::piece_ack ? flow.unacked_pieces : flow.unacked_messages;
    if (!unacked.empty()) unacked.pop_front();
  }

  // ---- Endpoints and requests.

  static void on_error(void* peer, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    UcxTransport& transport = *static_cast<Peer*>(peer)->transport;
    if (caught([&] { transport.mark_lost(static_cast<Peer*>(peer)->rank, status); }))
      transport.own_fault_ = UCS_ERR_NO_MEMORY;
  }

  void mark_lost(int rank, ucs_status_t status) {
    if (std::exchange(peers_[rank].is_lost, true)) return;
    status == UCS_ERR_NO_MEMORY ? void(own_fault_ = status) : lost_.push_back(rank);
  }

  // Creates the endpoint at first use. Returns null if `rank` is lost.
  ucp_ep_h endpoint_of(int rank) {
    Peer& peer = peers_[rank];
    if (peer.endpoint == nullptr && !peer.is_lost) {
      require_room_to_pin(0);
      peer.transport = this;
      peer.rank = rank;
      ucp_ep_params_t wanted{};
      wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
      wanted.address =
          reinterpret_cast<const ucp_address_t*>(contacts_.at(rank).ucx_address.data());
      wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
      wanted.err_handler = {on_error, &peer};
      // Nothing has been sent yet, so a failure says nothing about the peer.
      const ucs_status_t status = ucx().ucp_ep_create(worker_.get(), &wanted, &peer.endpoint);
      peer.is_lost = status != UCS_OK;
      if (peer.is_lost) own_fault_ = status;
      // UCX cannot tell a peer that leaves from one that dies. A goodbye over TCP can.
      tcp_->expect_route({rank, Traffic::control});
    }
    return peer.is_lost ? nullptr : peer.endpoint;
  }

  static ucp_request_param_t host_parameters() {
    ucp_request_param_t how{};
    how.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    how.memory_type = UCS_MEMORY_TYPE_HOST;
    return how;
  }

  // `handle` is what a call of UCX returned. If the operation has ended, sets it to null. Returns
  // false if the operation has failed.
  bool poll_request(void*& handle, int peer) {
    const bool is_request = UCS_PTR_IS_PTR(handle);
    const ucs_status_t status =
        is_request ? ucx().ucp_request_check_status(handle) : UCS_PTR_RAW_STATUS(handle);
    if (status == UCS_INPROGRESS) return true;
    if (is_request) ucx().ucp_request_free(handle);
    handle = nullptr;
    if (status != UCS_OK) mark_lost(peer, status);
    return status == UCS_OK;
  }

  std::unique_ptr<Transport> tcp_;
  Token id_;
  std::string logged_error_;
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
  int rank_;
  Fd events_{epoll_create1(EPOLL_CLOEXEC)};
  unsigned passes_ = 0;
  Region registered_;
  std::shared_ptr<std::deque<OwnBuffer>> buffers_ = std::make_shared<std::deque<OwnBuffer>>();
  std::vector<OwnBuffer*> free_buffers_;
  std::vector<Contact> contacts_;
  std::map<int, Peer> peers_;
  std::map<Route, Flow> flows_;
  std::set<Route> busy_;
  std::deque<Request> sending_;
  std::deque<Request> arriving_;
  std::deque<std::pair<Route, MessageBytes>> received_;
  std::vector<int> lost_;
  ucs_status_t own_fault_ = UCS_OK;
  bool has_reported_fault_ = false;
};

}  // namespace

std::string ucx_name() { return fmt::format("UCX {}.{}", ucx().major, ucx().minor); }

std::unique_ptr<Transport> open_ucx_transport(std::unique_ptr<Transport> tcp,
                                              const Interface& interface, Contact& own, int rank) {
  return std::make_unique<UcxTransport>(std::move(tcp), interface, own, rank);
}

}  // namespace unisono::internal
