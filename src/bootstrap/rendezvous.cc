// Publishes and looks up the bootstrap root's id, and connects the other ranks to the root.
#include "bootstrap/rendezvous.hpp"

#include "bootstrap/client.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/form_group.hpp"
#include "bootstrap/placeholder.hpp"
#include "bootstrap/root.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"
#include "store/common.hpp"

namespace unisono::internal {
namespace {

// The key of the root's id. Rank 0 overwrites it in each connect. Nobody listens at a stale id, so
// reading one only costs a retry.
constexpr std::string_view kRootKey = "unisono/root";

// The key through which others reach a root before they can connect to it. It holds the address of
// a rank that needs TCP, or a second root's claim. The root first sets it to the empty text, so
// that reading it never waits. Its name is unique to one set-up.
std::string request_key(const JoinToken& root) {
  return fmt::format("unisono/{}/request", to_hex(root.name));
}

// Starts the request of a root that claims the same group. That root's own request key follows.
constexpr std::string_view kSecondRoot = "second root ";

// A rank that has its own reason to refuse reports that, even if it found nobody to tell.
template <class Body>
auto with_own_refusal_first(const Attempt& attempt, const Body& body) {
  try {
    return body();
  } catch (const Error&) {
    if (attempt.refusal) throw blame("connect", attempt.rank, *attempt.refusal);
    throw;
  }
}

// One attempt's requests to a store. Each is repeated until the attempt's deadline, while the store
// times out. A request holds up Options::interrupted, so it is given little time at first, and more
// if the store proves slow.
class RetryingStore {
 public:
  RetryingStore(Store& store, Attempt& attempt)
      : store_(store), attempt_(attempt), waiting_(attempt) {}

  WaitingRank& waiting() { return waiting_; }

  void set(std::string_view key, std::string_view value) {
    retry([&] { store_.set(key, value, allowed_); });
  }

  std::optional<std::string> get(std::string_view key) {
    std::optional<std::string> value;
    retry([&] { value = store_.get(key, allowed_); });
    return value;
  }

  // A stored value that is not a valid CliqueId is treated as a missing key.
  std::optional<CliqueId> get_id(std::string_view key) {
    std::optional<CliqueId> id;
    if (const auto text = get(key)) caught([&] { id = CliqueId::from_string(*text); });
    return id;
  }

 private:
  static constexpr Millis kLeastAllowed{50};

  void retry(FunctionRef<void()> request) {
    std::string why;
    const auto succeeds = [&] {
      waiting_.show_if_late();
      attempt_.wait.deadline().expect_gap(allowed_);
      const Deadline request_time(allowed_);
      const std::optional<Error> error = caught(request);
      // The time that an absent store made us allow is not needed once it answers quickly.
      if (!error) allowed_ = std::clamp(2 * request_time.elapsed(), kLeastAllowed, allowed_);
      if (!error) return true;
      if (error->code() != Code::timeout) throw Error(*error);
      why = error->what();
      allowed_ = std::clamp(2 * allowed_, kLeastAllowed, std::max(most_allowed(), kLeastAllowed));
      return false;
    };
    // For the other ranks, the likeliest cause is that rank 0 has not started to serve the store.
    attempt_.wait.poll_until(succeeds, [&] {
      return attempt_.rank == 0 ? Absence{"connect", {}, why, "the store"}
                                : Absence{"connect", {0}, why};
    });
  }

  // A TCP store that cannot be connected to is absent rather than slow, and more time will not
  // help.
  Millis most_allowed() const {
    const auto* tcp = dynamic_cast<const Addressed*>(&store_);
    const Millis most = tcp != nullptr && tcp->is_absent() ? kLeastAllowed : Millis(60'000);
    return std::min(most, attempt_.wait.deadline().left());
  }

  Store& store_;
  Attempt& attempt_;
  WaitingRank waiting_;
  Millis allowed_ = kLeastAllowed;
};

// Addresses that the job's network is likely to reach, from which to choose an interface.
std::vector<Address> known_addresses(const Store& store) {
  std::vector<Address> addresses;
  if (const std::optional<Address> address = server_address_of(store))
    addresses.push_back(*address);
  // PyTorch's store is not one of ours, but this says where it is.
  if (const auto master = environment_variable("MASTER_ADDR")) addresses.push_back({*master, 1});
  return addresses;
}

using Joining = BootstrapClient::Joining;

Connection dial_on_host(Fd socket, const Credentials& credentials) {
  return {std::move(socket), Connection::Side::dialer, credentials};
}

// One try at reaching a root on another host, as this host's relay or through it. A rank that
// cannot use the relay has a connection of its own, so that a relay which is stopped keeps nobody
// from joining.
Joining join_remote_root(Attempt& attempt, const JobKey& key, const CliqueId& id, Dialer dialer,
                         Millis time_to_greet, std::optional<BootstrapClient>& client) {
  const Token name = BootstrapRelay::socket_name(token_in(id));
  const Credentials on_host{key.on_host(id).key, name};
  Fd relay_socket;
  LocalDial relay;
  caught([&] {
    relay_socket = listen_at(name);
    if (!relay_socket) relay = connect_to(name);
  });
  if (relay.is_refused) return Joining::closed;
  if (relay.socket) {
    // Even a short time-out must leave time to go round the relay.
    const Millis patience = std::min(kTimeToAnswer, attempt.wait.deadline().left() / 4);
    const Joining outcome =
        client.emplace(attempt, dial_on_host(std::move(relay.socket), on_host)).join({}, patience);
    if (outcome != Joining::silent) return outcome;
    client.reset();
  }

  std::optional<Connection> connection;
  const auto dial = [&] { connection = dialer.wait(kBootstrapNap); };
  for (const Deadline deadline(time_to_greet); !connection;) {
    // A rank with one descriptor left needs it to tell the others so.
    if (caught(dial)) {
      relay_socket = {};
      dial();
    }
    if (connection) break;
    if (dialer.has_failed()) return Joining::closed;
    if (deadline.expired() || attempt.wait.deadline().has_expired() ||
        is_interrupted(attempt.options))
      return dialer.has_reached_a_listener() ? Joining::silent : Joining::closed;
  }
  client.emplace(attempt, std::move(*connection));
  if (relay_socket) client->relay(std::move(relay_socket), on_host);
  return client->join({}, time_to_greet);
}

// The root's own addresses, and then those by which the job knows some host. If that is the root's,
// they lead there through NAT.
std::vector<Address> ways_to_root(const CliqueId& id, std::span<const Address> known) {
  std::vector<Address> addresses = root_addresses_in(id);
  for (const Address& other : addresses.empty() ? std::span<const Address>() : known) {
    if (std::ranges::count(addresses, other.host, &Address::host) == 0)
      addresses.push_back({other.host, addresses[0].port});
  }
  return addresses;
}

// For every rank but 0: tries the latest id until a root takes this rank. It calls `needs_tcp` if
// the id's Unix socket is not on this host, and the id has no TCP address.
std::unique_ptr<Backend> join_root(Attempt& attempt, WaitingRank& waiting, const JobKey& key,
                                   std::span<const Address> known,
                                   FunctionRef<std::optional<CliqueId>()> look_up,
                                   FunctionRef<void(const JoinToken&)> needs_tcp) {
  // A root may be slow to greet because its store is slow, so each try waits longer.
  Millis time_to_greet{1000};
  std::optional<BootstrapClient> client;
  std::optional<CliqueId> id;
  std::string why;
  const auto joins = [&] {
    id = look_up();
    why = "it has not written to the store";
    if (!id) return false;
    const JoinToken token = token_in(*id);
    const std::vector<Address> addresses = ways_to_root(*id, known);
    LocalDial root = connect_to(token.name);
    Joining outcome = Joining::closed;
    why = "it listens but does not answer";
    if (root.socket) {
      outcome = client.emplace(attempt, dial_on_host(std::move(root.socket), key.on_host(*id)))
                    .join(ProcessId::own(), time_to_greet);
    } else if (root.is_refused && !addresses.empty()) {
      outcome = join_remote_root(attempt, key, *id, {addresses, key.across_hosts(*id)},
                                 time_to_greet, client);
      why = fmt::format(
          "it has not started, or nothing answers at {}. If that is the wrong "
          "interface, set UNISONO_INTERFACE",
          addresses[0].to_string());
    } else if (root.is_refused) {
      needs_tcp(token);
      why =
          "it has not started, or is on another host. Those need a store, or "
          "CliqueId::create_across_hosts()";
    }
    if (outcome == Joining::silent) time_to_greet = std::min(2 * time_to_greet, Millis(8000));
    if (outcome != Joining::welcome) client.reset();
    return client.has_value();
  };
  // The ranks of a large job try less often as they wait, so that they do not flood the store.
  const Millis longest_pause(std::min(attempt.size / 8, 1000));
  const Deadline start(Millis(0));
  Deadline pause(Millis(0));
  const auto joins_when_due = [&] {
    waiting.show_if_late();
    if (!pause.expired()) return false;
    if (joins()) return true;
    pause = Deadline(std::min(start.elapsed() / 4, longest_pause));
    return false;
  };
  attempt.wait.poll_until(joins_when_due, [&] { return Absence{"connect", {0}, why}; });
  waiting.hide();
  return form_group(attempt, client.value(), key, id.value());
}

// Rank 0's use of the store: it publishes its id, and watches the store while ranks are joining.
class StoreRoot {
 public:
  StoreRoot(Store& store, const JobKey& key, Attempt& attempt)
      : store_(store),
        key_(key),
        requests_(store, attempt),
        attempt_(attempt),
        root_(attempt, key.on_host(id_of(token_))) {}

  std::unique_ptr<Backend> form() {
    requests_.set(request_key(token_), "");
    requests_.set(kRootKey, id_of(token_).to_string());
    constexpr Millis kLookEvery{20};
    Deadline next_look(kLookEvery);
    root_.while_joining([&] {
      if (!next_look.expired()) return;
      const Deadline look(Millis(0));
      look_at_store();
      // Even with a slow store, the root must spend half of its time on the ranks.
      next_look = Deadline(std::max(kLookEvery, look.elapsed()));
    });
    return form_group(attempt_, root_, key_, id_of(token_));
  }

 private:
  void look_at_store() {
    const std::string request = requests_.get(request_key(token_)).value_or("");
    const bool is_claim = request.starts_with(kSecondRoot);
    // A root that has failed still listens, to tell the ranks why.
    if (!request.empty() && !is_claim && root_.tcp_addresses().empty()) listen_on_tcp(request);
    if (root_.has_failed()) return;
    if (is_claim) {
      claim_at(request.substr(kSecondRoot.size()));
      throw second_root_error();
    }
    // Another id under the root key may be a second rank 0, or only a stale read. So this root
    // fails only if that one answers its claim.
    const std::optional<CliqueId> latest = requests_.get_id(kRootKey);
    if (latest && token_in(*latest).name != token_.name) claim_at(request_key(token_in(*latest)));
  }

  void claim_at(const std::string& key) {
    if (std::exchange(claimed_at_, key) != key)
      requests_.set(key, std::string(kSecondRoot) + request_key(token_));
  }

  void listen_on_tcp(const std::string& requester) {
    std::vector<Address> targets = known_addresses(store_);
    caught([&] { targets.push_back(Address::parse(requester)); });
    // A bad UNISONO_INTERFACE comes up again in form_group(), where the others can be told of it.
    Offer offer;
    if (caught([&] { offer = Offer::choose(targets); }))
      offer = Offer::choose(targets, /*use_environment=*/false);
    uint16_t port = 0;
    std::vector<Fd> sockets = listen_on(offer.bound, port);
    const CliqueId id = id_of(token_, at_port(offer.ips, port));
    root_.listen_on_tcp(std::move(sockets), root_addresses_in(id), key_.across_hosts(id));
    requests_.set(kRootKey, id.to_string());
  }

  static Error second_root_error() {
    return {Code::mismatch,
            "connect: two processes claim to be rank 0 in this store. Give each job a store, a "
            "prefix or a UNISONO_TOKEN of its own",
            {0}};
  }

  Store& store_;
  const JobKey& key_;
  RetryingStore requests_;
  Attempt& attempt_;
  JoinToken token_ = JoinToken::create();
  BootstrapRoot root_;
  std::string claimed_at_;
};

std::unique_ptr<Backend> join_through_store(Store& store, const JobKey& key, Attempt& attempt) {
  RetryingStore requests(store, attempt);
  // One failed connect usually means a stale id, so ask rank 0 for TCP only after the second.
  std::map<Token, int> misses;
  const auto request_tcp = [&](const JoinToken& root) {
    if (++misses[root.name] != 2) return;
    std::string own = "unknown";
    caught(
        [&] { own = Address{Offer::choose(known_addresses(store)).preferred.ip, 1}.to_string(); });
    if (!requests.get(request_key(root)).value_or("").starts_with(kSecondRoot))
      requests.set(request_key(root), own);
  };
  return join_root(
      attempt, requests.waiting(), key, known_addresses(store),
      [&] { return requests.get_id(kRootKey); }, request_tcp);
}

}  // namespace

std::unique_ptr<Backend> connect_by_id(const CliqueId& id, Attempt& attempt) {
  const JobKey key = JobKey::of(id);
  const std::vector<Address> addresses = root_addresses_in(id);
  return with_own_refusal_first(attempt, [&] {
    if (addresses.empty()) check_fits_one_host(attempt.size);
    if (WaitingRank waiting(attempt); attempt.rank != 0)
      return join_root(attempt, waiting, key, {}, [&] { return id; }, [](const JoinToken&) {});
    BootstrapRoot root(attempt, key.on_host(id));
    if (!addresses.empty()) {
      std::vector<std::string> ips;
      ips.reserve(addresses.size());
      for (const Address& address : addresses) ips.push_back(address.host);
      uint16_t port = addresses[0].port;
      root.listen_on_tcp(listen_on(ips, port), addresses, key.across_hosts(id));
    }
    return form_group(attempt, root, key, id);
  });
}

std::unique_ptr<Backend> connect_through_store(Store& store, const JobKey& key,
                                               Attempt& attempt) try {
  return with_own_refusal_first(attempt, [&] {
    return attempt.rank == 0 ? StoreRoot(store, key, attempt).form()
                             : join_through_store(store, key, attempt);
  });
} catch (const Error& error) {
  throw with_link_state(error, known_addresses(store));
}

CliqueId look_up_id(Store& store, const CliqueKey& key, Attempt& attempt) {
  const std::string name = "unisono/clique/" + to_hex(digest(key.to_string()));
  return with_own_refusal_first(attempt, [&] {
    RetryingStore requests(store, attempt);
    std::optional<CliqueId> id;
    if (attempt.rank != 0) {
      attempt.wait.poll_until(
          [&] { return (id = requests.get_id(name)).has_value(); },
          [&] {
            return Absence{"connect", {0}, "it has not asked for the clique of " + key.to_string()};
          });
    } else if (id = requests.get_id(name); !id) {
      id = id_of(JoinToken::create());
      requests.set(name, id->to_string());
    }
    return as_from_a_store(id.value());
  });
}

}  // namespace unisono::internal
