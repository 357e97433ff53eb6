// The set-up of a group across hosts, in three phases:
//
// 1. The ranks of each host find each other.
// 2. Rank 0 learns of them and of their doorways, and gives each rank its seat.
// 3. Each host forms its own group, and gets the table of all ranks. That goes down a binary tree
//    of leaders, so the hall never serves it, and an interface that does not work shows here.
#include "bootstrap/connect.hpp"

#include <numeric>

#include "core/backoff.hpp"
#include "core/text.hpp"
#include "multihost/network.hpp"
#include "net/wire.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

using Texts = Hall::Texts;

// Ranks share a host if they reach each other's socket. The first to take the socket's name is its
// anchor, and the rest call it and leave their numbers.
class Census {
 public:
  Census(const Token& hall, int rank) {
    const Token name = digest("host\n" + to_hex(hall));
    const auto taken = caught([&] { listener_ = listen_at(name); });
    if (!taken) return;
    const Deadline deadline(Millis(2000));
    for (Backoff backoff; !(call_ = call_at(name)); backoff.pause()) {
      if (deadline.expired()) throw Error(*taken);
    }
    send_message(call_, rank);
  }

  // Once all have been made: for the anchor, the other ranks of its host.
  Texts callers() const {
    Texts ranks;
    for (Fd caller; listener_ && (caller = accept_own_user(listener_));) {
      int rank = 0;
      if (receive_message(caller, rank) == Reception::whole) ranks.push_back(encode(rank));
    }
    return ranks;
  }

 private:
  Fd listener_;
  Fd call_;
};

struct Ticket {
  JoinToken token;
  int32_t seat;
  int32_t seats;
  int32_t parent;        // of a leader in the tree, or -1
  uint64_t table_bytes;  // 0 if all are on one host
};

// Rank 0's work in phase 2. A leader's answer goes on with the rank and contact of each child.
Texts issue_tickets(const Texts& reports, std::string& table) {
  const auto size = static_cast<int>(reports.size());
  std::vector<int> labels(size);
  std::iota(labels.begin(), labels.end(), 0);
  Texts contacts;
  for (int rank = 0; rank < size; ++rank) {
    const Texts parts = unbundle(reports[rank]);
    contacts.push_back(parts.at(0));
    for (const std::string& caller : std::span(parts).subspan(1))
      labels.at(decode<int>(caller)) = rank;
  }
  const HostMap map(labels);
  Texts rows;
  for (int rank = 0; rank < size; ++rank) rows.push_back(encode(labels[rank]) + contacts[rank]);
  if (map.hosts() > 1) table = bundle(rows);

  Texts answers(size);
  for (int host = 0; host < map.hosts(); ++host) {
    const std::vector<int>& ranks = map.ranks_on(host);
    check_fits_one_host(static_cast<int>(ranks.size()));
    Ticket ticket{JoinToken::create(), 0, static_cast<int>(ranks.size()),
                  host > 0 ? map.leader_of((host - 1) / 2) : -1, table.size()};
    for (; ticket.seat < ticket.seats; ++ticket.seat) {
      Texts parts{encode(ticket)};
      for (const int child : {(2 * host) + 1, (2 * host) + 2}) {
        if (ticket.seat == 0 && child < map.hosts())
          parts.push_back(encode(map.leader_of(child)) + contacts[map.leader_of(child)]);
      }
      answers[ranks[ticket.seat]] = bundle(parts);
    }
  }
  return answers;
}

class Assembly {
 public:
  Assembly(Attempt& attempt, Hall& hall) : attempt_(attempt), hall_(hall) {}

  std::unique_ptr<Backend> run() {
    const auto nothing = [](const Texts& reports) { return Texts(reports.size()); };
    std::optional<Census> census;
    hall_.confer(
        [&] {
          if (attempt_.refusal) throw Error(*attempt_.refusal);
          census.emplace(hall_.id(), attempt_.rank);
          return std::string();
        },
        nothing);

    const Texts answer = unbundle(hall_.confer(
        [&] {
          Texts report = census->callers();
          report.insert(
              report.begin(),
              doorway_.emplace(Interface::choose({&hall_.address(), 1}), attempt_.rank).contact());
          return bundle(report);
        },
        [&](const Texts& reports) { return issue_tickets(reports, table_); }));
    census.reset();

    const auto ticket = decode<Ticket>(answer.at(0));
    if (const auto error = caught([&] { pass_table(ticket, std::span(answer).subspan(1)); }))
      hall_.give_up(*error);
    std::unique_ptr<LocalBackend> local = form_host(ticket);
    if (ticket.table_bytes == 0) return local;
    std::unique_ptr<Backend> backend;
    hall_.confer(
        [&] {
          backend = join_hosts(std::move(local), ticket);
          return std::string();
        },
        nothing);
    leave_hall(*backend);
    return backend;
  }

 private:
  // The hall may close once all have had their last answer, which a barrier shows. The group exists
  // by now, and a faster rank may already have failed it. Unless the cause is our own, we then keep
  // our place, from which we can shrink.
  void leave_hall(Backend& backend) {
    if (attempt_.rank != 0) hall_.sign_out();
    Call barrier(Collective::set_up);
    barrier.timeout = attempt_.options.timeout;
    const std::optional<Error> error = caught([&] { backend.run(barrier); });
    if (!error) return;
    if (attempt_.rank == 0) {
      const bool has_lost = error->code() == Code::peer_lost;
      const std::span<const int> lost = has_lost ? error->ranks() : std::span<const int>();
      caught([&] { hall_.stay_open(Hall::kBriefStay, lost); });
    }
    if (error->code() != Code::timeout && std::ranges::count(error->ranks(), attempt_.rank) != 0)
      throw Error(*error);
  }

  std::unique_ptr<LocalBackend> form_host(const Ticket& ticket) {
    Attempt own(ticket.seat, ticket.seats, attempt_.options);
    std::unique_ptr<LocalBackend> local;
    const auto cause = caught([&] {
      local = ticket.seat == 0 ? lead_group(
                                     own, ticket.token, [] {}, [&] { hall_.check({}, ""); })
                               : join_group(own, [&] {
                                   hall_.check({}, "");
                                   return ticket.token;
                                 });
    });
    if (!cause) return local;
    hall_.give_up({cause->code(),
                   fmt::format("connect: on the host of rank {}, whose ranks count from 0 here: {}",
                               attempt_.rank, cause->what()),
                   {attempt_.rank}});
  }

  void complete(const std::string& what) {
    Transport& transport = *doorway_->transport;
    Deadline next_check(Millis(50));
    for (Backoff backoff; !transport.is_idle() || transport.any_lost();) {
      if (const std::optional<int> lost = transport.any_lost()) {
        throw Error(Code::peer_lost,
                    fmt::format("connect: rank {} has died, or UCX cannot reach it over {}. "
                                "UCX_LOG_LEVEL=diag shows which",
                                *lost, doorway_->interface.name),
                    {*lost});
      }
      if (!transport.progress(nullptr)) backoff.pause();
      if (!next_check.expired()) continue;
      next_check.restart();
      hall_.check(transport.awaited(),
                  fmt::format("{} over {}. If that is the wrong interface, set UNISONO_INTERFACE",
                              what, doorway_->interface.name));
    }
  }

  void pass_table(const Ticket& ticket, std::span<const std::string> children) {
    table_.resize(ticket.table_bytes);
    const Bytes table = std::as_writable_bytes(std::span(table_));
    if (ticket.seat == 0 && ticket.parent >= 0) doorway_->transport->receive(ticket.parent, table);
    complete("nothing has come from it");
    for (const std::string& child : children) {
      doorway_->transport->add_peer(decode<int>(child), unbundle(child.substr(sizeof(int))).at(0));
      doorway_->transport->send(decode<int>(child), table);
    }
    complete("it cannot be reached");
  }

  std::unique_ptr<Backend> join_hosts(std::unique_ptr<LocalBackend> local, const Ticket& ticket) {
    run_call(local->team(), broadcasting(std::as_writable_bytes(std::span(table_)), 0, ticket.seat,
                                         attempt_.options.timeout));

    std::vector<int> labels;
    Texts contacts;
    for (const std::string& row : unbundle(table_)) {
      labels.push_back(decode<int>(row));
      contacts.push_back(row.substr(sizeof(int)));
    }
    HostMap map(labels);
    local->member().become_part_of(map.ranks(), map.ranks_on(map.host_of(attempt_.rank)));
    return span_hosts(std::move(local), std::move(map), std::move(*doorway_), contacts);
  }

  Attempt& attempt_;
  Hall& hall_;
  std::string table_;  // before the transport, which may be reading or writing it
  std::optional<Endpoint> doorway_;
};

}  // namespace

std::unique_ptr<Backend> assemble(Attempt& attempt, Hall& hall) {
  return Assembly(attempt, hall).run();
}

}  // namespace unisono::internal
