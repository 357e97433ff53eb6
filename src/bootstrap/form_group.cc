// A group forms in three steps, or four if it spans hosts. Each ends in an exchange with the root:
//
// 1. The ranks of each host find each other. The lowest of them is the host's leader.
// 2. Each leader creates its host's segment, and passes the descriptor to the host's other ranks.
//    Across hosts, each rank also opens its endpoint, and the root builds the table of all
//    contacts.
// 3. Each rank joins its segment. The table goes down a binary tree of leaders, over the transport.
//    So the root sends it at most twice, and an interface that does not work shows here.
// 4. Each leader shares the table with its host, and each rank starts its Network, and connects to
// its
//    witnesses.
#include "bootstrap/form_group.hpp"

#include <set>

#include "core/backoff.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "host/host_backend.hpp"
#include "net/descriptor_passing.hpp"
#include "net/listener.hpp"
#include "net/socket.hpp"
#include "net/wire.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

using Texts = Bootstrap::Texts;

// A rank's report in step 1.
struct Arrival {
  int32_t host_label;  // equal on the ranks of one host
  JoinToken inbox;
  TransportKind transport;  // that this rank prefers
};

// The header of the root's answer in step 2. For a leader, the contact of its parent follows, and
// then each child's rank and contact.
struct Assignment {
  SegmentSpec segment;
  int32_t parent;  // of a leader in the tree, and otherwise -1
  uint64_t table_bytes;
};

constexpr const char* kOutOfReach =
    "it may be out of reach. Check for a firewall, or set UNISONO_INTERFACE";

constexpr auto kNoAnswers = [](const Texts& reports) { return Texts(reports.size()); };

class GroupForming {
 public:
  GroupForming(Attempt& attempt, Bootstrap& bootstrap, const JobKey& key, const CliqueId& root)
      : attempt_(attempt),
        bootstrap_(bootstrap),
        key_(key),
        root_(root),
        position_{attempt.rank, attempt.size} {}

  std::unique_ptr<Backend> run() {
    if (attempt_.refusal) throw Error(*attempt_.refusal);
    position_.group_id = public_id(bootstrap_.id());
    find_hosts();
    const Texts answer = create_segments();
    join_segments(decode<Assignment>(answer.at(0)), std::span(answer).subspan(1));
    if (spans_hosts()) connect_hosts();
    return std::move(backend_);
  }

 private:
  bool spans_hosts() const { return std::ssize(position_.host_ranks) != position_.size; }
  bool is_leader() const { return position_.host_ranks.at(0) == position_.rank; }

  // ---- Step 1.

  // Ranks share a host if they can reach each other's Unix sockets. So all try to take one socket
  // name. The rank that gets it labels the host with its own number, and tells the rest.
  int find_host_label() {
    const Token name = digest("host\n" + to_hex(bootstrap_.id()));
    const Credentials credentials{key_.on_host(root_).key, name};
    const auto describe = [] { return Absence{"connect", {}, "", "another rank of its host"}; };
    for (Backoff backoff;; backoff.pause()) {
      if (Fd socket = listen_at(name)) {
        std::vector<Fd> sockets;
        sockets.push_back(std::move(socket));
        label_server_.emplace(std::move(sockets), credentials, 0,
                              [rank = attempt_.rank](std::string_view) { return encode(rank); });
        return attempt_.rank;
      }
      bootstrap_.check(describe);
      Fd socket = connect_to(name).socket;
      if (!socket) continue;
      FrameStream client({std::move(socket), Connection::Side::dialer, credentials}, sizeof(int));
      for (client.send({Frame::Kind::message}); !client.has_ended(); bootstrap_.check(describe)) {
        if (const auto reply = client.receive(kBootstrapNap)) return decode<int>(reply->value);
      }
    }
  }

  // If the root has not had to listen on TCP, all ranks are on its host. Otherwise the ranks look
  // for their hosts, but only once all have arrived: a rank that held a host's socket and was then
  // stopped would keep others from reporting, and those would be blamed.
  void find_hosts() {
    Arrival arrival{0, inbox_.emplace().token(), TransportKind::tcp};
    const auto assign = [&](const Texts& reports) { return assign_hosts(reports); };
    const auto assign_if_one_host = [&](const Texts& reports) {
      return bootstrap_.tcp_addresses().empty() ? assign(reports) : kNoAnswers(reports);
    };
    std::string assignment = bootstrap_.exchange(encode(arrival), assign_if_one_host, "");
    if (assignment.empty()) {
      arrival.host_label = find_host_label();
      arrival.transport = Transport::preferred();
      assignment = bootstrap_.exchange(encode(arrival), assign, "");
    }
    const Texts answer = unbundle(assignment);
    label_server_.reset();
    position_.host_ranks = decode_all<int>(answer.at(0));
    root_ip_ = answer.at(1);
    inboxes_ = decode_all<JoinToken>(answer.at(2));
    transport_ = decode<TransportKind>(answer.at(3));
  }

  // Runs on the root. Tells each rank who shares its host, and each leader those ranks' inboxes.
  Texts assign_hosts(const Texts& reports) {
    std::vector<int> labels;
    auto transport = TransportKind::ucx;  // if every rank prefers it
    for (const std::string& report : reports) {
      labels.push_back(decode<Arrival>(report).host_label);
      transport = std::min(transport, decode<Arrival>(report).transport);
    }
    map_ = HostMap(labels);
    const std::vector<Address> own = bootstrap_.tcp_addresses();
    Texts answers(reports.size());
    for (int host = 0; host < map_.hosts(); ++host) {
      const std::vector<int>& ranks = map_.ranks_on(host);
      check_fits_one_host(static_cast<int>(ranks.size()));
      const std::string listed = encode_all(ranks);
      std::string inboxes;
      for (const int rank : std::span(ranks).subspan(1))
        inboxes += encode(decode<Arrival>(reports[rank]).inbox);
      for (const int rank : ranks)
        answers[rank] = bundle({listed, own.empty() ? "" : own[0].host,
                                rank == ranks[0] ? inboxes : "", encode(transport)});
    }
    return answers;
  }

  // ---- Step 2.

  Texts create_segments() {
    SegmentSpec spec;
    if (is_leader()) {
      // Descriptors that have been sent, and not yet received, count against the sender's limit.
      allow_descriptors(inboxes_.size());
      spec =
          SegmentSpec::for_ranks(static_cast<int>(position_.host_ranks.size()), attempt_.options);
      segment_ = Segment::create(spec, Sharing::processes);
      for (const JoinToken& inbox : inboxes_) deliver(inbox, segment_->memory());
    }
    std::string report = encode(spec);
    if (spans_hosts()) {
      const std::string seen = bootstrap_.seen_address_of(0);
      const Address root{seen.empty() ? root_ip_ : seen, 1};
      const NetworkSettings settings{transport_, key_.for_group(root_, bootstrap_.id()),
                                     Offer::choose({&root, 1})};
      const Options& options = attempt_.options;
      endpoint_.emplace(
          Endpoint::open(settings, attempt_.rank, {attempt_.rank, options.timeout, options}));
      report += bundle({endpoint_->contact.to_wire(), seen});
    }
    return unbundle(bootstrap_.exchange(
        std::move(report), [&](const Texts& reports) { return assign_segments(reports); }, ""));
  }

  // Runs on the root. A rank may be reached at an address that it does not have, if NAT gave it
  // that on a connection of this set-up.
  Texts contacts_in(const Texts& reports) {
    std::vector<Contact> contacts;
    std::set<std::string> seen_for_root;
    for (int rank = 0; spans_hosts() && rank < attempt_.size; ++rank) {
      const Texts parts = unbundle(reports[rank].substr(sizeof(SegmentSpec)));
      contacts.emplace_back(Contact::from_wire(parts.at(0)))
          .add_ip(bootstrap_.seen_address_of(rank));
      seen_for_root.insert(parts.at(1));
    }
    Texts texts;
    for (int rank = 0; rank < std::ssize(contacts); ++rank) {
      for (const std::string& ip : seen_for_root) {
        if (map_.host_of(rank) == 0) contacts[rank].add_ip(ip);
      }
      texts.push_back(contacts[rank].to_wire());
    }
    return texts;
  }

  // Runs on the root. Also builds the contact table, which has each rank's host and contact.
  Texts assign_segments(const Texts& reports) {
    const Texts contacts = contacts_in(reports);
    Texts rows;
    for (int rank = 0; spans_hosts() && rank < attempt_.size; ++rank)
      rows.push_back(encode(map_.host_of(rank)) + contacts[rank]);
    table_ = bundle(rows);

    Texts answers;
    for (int rank = 0; rank < attempt_.size; ++rank) {
      const int host = map_.host_of(rank);
      const bool leads = rank == map_.leader_of(host);
      const int parent = leads && host > 0 ? map_.leader_of((host - 1) / 2) : -1;
      Texts parts{encode(Assignment{decode<SegmentSpec>(reports[map_.leader_of(host)]), parent,
                                    table_.size()}),
                  parent >= 0 ? contacts[parent] : ""};
      for (const int child : {(2 * host) + 1, (2 * host) + 2}) {
        if (leads && child < map_.hosts())
          parts.push_back(encode(map_.leader_of(child)) + contacts[map_.leader_of(child)]);
      }
      answers.push_back(bundle(parts));
    }
    return answers;
  }

  // ---- Step 3.

  void join_segments(const Assignment& assignment, std::span<const std::string> contacts) {
    backend_ = std::make_unique<HostBackend>(
        Segment::open(assignment.segment, inbox_.value().collect()), position_, attempt_.options);
    if (spans_hosts()) pass_table_on(assignment, contacts[0], contacts.subspan(1));
    bootstrap_.exchange("", kNoAnswers, spans_hosts() ? kOutOfReach : "");
    backend_->start();
  }

  void pass_table_on(const Assignment& assignment, const std::string& parent,
                     std::span<const std::string> children) {
    Transport& transport = *endpoint_.value().transport;
    table_.resize(assignment.table_bytes);
    const Bytes table = std::as_writable_bytes(std::span(table_));
    if (assignment.parent >= 0) {
      const Route route{assignment.parent, Traffic::collectives};
      transport.add_peer(route.peer, parent);
      wait_for(route, &RouteProgress::received, transport.receive(route, table));
    }
    for (const std::string& child : children) {
      const Route route{decode<int>(child), Traffic::collectives};
      transport.add_peer(route.peer, child.substr(sizeof(int)));
      wait_for(route, &RouteProgress::sent, transport.send(route, table));
    }
  }

  void wait_for(Route route, Mark RouteProgress::* direction, Mark mark) {
    Transport& transport = *endpoint_.value().transport;
    Deadline next_check(kBootstrapNap);
    while (transport.progress_on(route).*direction < mark) {
      pollfd events{transport.progress(nullptr) ? -1 : transport.arm(), POLLIN, 0};
      if (events.fd >= 0) poll_for({&events, 1}, kBootstrapNap);
      if (const std::optional<int> lost = transport.unreported_lost_peer()) {
        throw Error(Code::peer_lost,
                    fmt::format("connect: rank {} has died, or {}", *lost, kOutOfReach), {*lost});
      }
      if (!next_check.expired()) continue;
      bootstrap_.check([&] { return Absence{"connect", {route.peer}, kOutOfReach}; });
      next_check.restart();
    }
  }

  // ---- Step 4.

  void connect_hosts() {
    bootstrap_.expect_silent_relays();
    Team& team = backend_->team();
    run_call(team, make_broadcast(std::as_writable_bytes(std::span(table_)), 0, team.rank(),
                                  attempt_.options.timeout));
    std::vector<int> hosts;
    Texts contacts;
    for (const std::string& row : unbundle(table_)) {
      hosts.push_back(decode<int>(row));
      contacts.push_back(row.substr(sizeof(int)));
    }
    backend_->connect_hosts(HostMap(hosts), std::move(endpoint_.value()), std::move(contacts));
    backend_->network().await_witnesses([&](const std::vector<int>& missing) {
      if (team.member().failed()) throw team.member().first_failure_here();
      bootstrap_.check([&] { return Absence{"connect", missing, kOutOfReach}; });
    });
    bootstrap_.exchange("", kNoAnswers, "");
    bootstrap_.finish();
  }

  Attempt& attempt_;
  Bootstrap& bootstrap_;
  const JobKey& key_;
  const CliqueId& root_;
  GroupPosition position_;
  std::optional<ReplyServer> label_server_;
  std::optional<Inbox> inbox_;
  std::string root_ip_;
  TransportKind transport_ = TransportKind::tcp;
  HostMap map_{std::span<const int>()};  // on the root
  std::vector<JoinToken> inboxes_;       // on a leader
  std::shared_ptr<Segment> segment_;     // on a leader
  std::string table_;  // declared before the transport, which may be reading or writing it
  std::optional<Endpoint> endpoint_;
  std::unique_ptr<HostBackend> backend_;
};

}  // namespace

std::unique_ptr<Backend> form_group(Attempt& attempt, Bootstrap& bootstrap, const JobKey& key,
                                    const CliqueId& root) {
  // `forming` outlives give_up(), so that the others learn the cause before they see this rank go.
  GroupForming forming(attempt, bootstrap, key, root);
  try {
    return forming.run();
  } catch (...) {
    const Error cause = blame_unless_attributed("connect", attempt.rank, current_error());
    throw with_group_note(bootstrap.give_up(cause), attempt.options, attempt.rank);
  }
}

}  // namespace unisono::internal
