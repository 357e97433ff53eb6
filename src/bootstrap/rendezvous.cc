#include "bootstrap/rendezvous.hpp"

#include <unistd.h>

#include "bootstrap/client.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/form_group.hpp"
#include "bootstrap/root.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"
#include "store/common.hpp"

namespace unisono::internal {
namespace {

// Each try's rank 0 overwrites it. Nobody listens at a stale id, so that only costs a retry.
constexpr std::string_view kRootKey = "unisono/root";

// How long one request to a store may keep us from Options::interrupted.
constexpr Millis kStoreNap{50};

// It is named after the root's socket, so that only one set-up reads it.
std::string tcp_request_key(const JoinToken& root) {
  return fmt::format("unisono/{}/tcp", to_hex(root.name));
}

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

// Repeats `request` while the store cannot be reached, and allows a slow one more time at each try.
void retry(Attempt& attempt, Millis allowed, FunctionRef<void(Millis)> request) {
  constexpr Millis kMostAllowed{1000};
  std::string why;
  const auto succeeds = [&] {
    const std::optional<Error> error = caught([&] { request(allowed); });
    if (!error) return true;
    if (error->code() != Code::timeout) throw Error(*error);
    why = error->what();
    allowed = std::min(2 * allowed, kMostAllowed);
    return false;
  };
  // For the other ranks, the likeliest cause is that rank 0 has not started to serve the store.
  attempt.wait.poll_until(succeeds, [&] {
    return attempt.rank == 0 ? Absence{"connect", {}, why, "the store"}
                             : Absence{"connect", {0}, why};
  });
}

void write_text(Store& store, std::string_view key, const std::string& text, Attempt& attempt) {
  retry(attempt, kStoreNap, [&](Millis allowed) { store.set(key, text, allowed); });
}

// A value that is no id counts as no value.
std::optional<CliqueId> read_id(Store& store, std::string_view key, Millis wait, Attempt& attempt) {
  std::optional<std::string> text;
  retry(attempt, wait, [&](Millis allowed) { text = store.get(key, allowed); });
  std::optional<CliqueId> id;
  if (text) caught([&] { id = CliqueId::from_string(*text); });
  return id;
}

// Addresses that the job's network is likely to reach, from which to choose an interface.
std::vector<Address> known_addresses(const Store& store) {
  std::vector<Address> addresses;
  if (const std::optional<Address> address = server_address_of(store))
    addresses.push_back(*address);
  // PyTorch's store is not one of ours, but this says where it is.
  if (const auto master = environment_variable("MASTER_ADDR")) addresses.push_back({*master, 1});
  return addresses;
}

// For every rank but 0: tries the latest id until a root takes this rank. It calls `needs_tcp` if
// the id's Unix socket is not on this host, and the id has no TCP address.
std::unique_ptr<Backend> join_root(Attempt& attempt, FunctionRef<std::optional<CliqueId>()> look_up,
                                   FunctionRef<void(const JoinToken&)> needs_tcp) {
  std::unique_ptr<BootstrapClient> client;
  std::string why;
  const auto joins = [&] {
    const std::optional<CliqueId> id = look_up();
    why = "it has not written to the store";
    if (!id) return false;
    const JoinToken token = token_in(*id);
    const std::optional<Address> address = root_address_in(*id);
    Connection root = connect_to(token.name);
    const int pid = root.socket ? getpid() : 0;
    why = "it listens but does not answer";
    if (root.is_refused && address) {
      root = connect_to(*address, Deadline(Millis(1000)));
      why = fmt::format(
          "it has not started, or nothing answers at {}. If that is the wrong "
          "interface, set UNISONO_INTERFACE",
          address->to_string());
    } else if (root.is_refused) {
      needs_tcp(token);
      why =
          "it has not started, or is on another host. Those need a store, or "
          "CliqueId::create_across_hosts()";
    }
    if (root.socket)
      client = BootstrapClient::join(attempt, std::move(root.socket), token.secret, pid);
    return client != nullptr;
  };
  attempt.wait.poll_until(joins, [&] { return Absence{"connect", {0}, why}; });
  return form_group(attempt, *client);
}

std::unique_ptr<Backend> serve_through_store(Store& store, Attempt& attempt) {
  const JoinToken token = JoinToken::create();
  BootstrapRoot root(attempt, token);
  write_text(store, kRootKey, id_of(token).to_string(), attempt);

  Deadline next_look(Millis(20));
  root.while_joining([&] {
    if (!root.tcp_address().empty() || !next_look.expired()) return;
    std::optional<std::string> requester;
    caught([&] { requester = store.get(tcp_request_key(token), Millis(1)); });
    next_look.restart();
    if (!requester) return;

    std::vector<Address> targets = known_addresses(store);
    caught([&] { targets.push_back(Address::parse(*requester)); });
    // A bad UNISONO_INTERFACE comes up again in form_group(), where the others can be told of it.
    Interface interface;
    if (caught([&] { interface = Interface::choose(targets); }))
      interface = Interface::choose(targets, /*use_environment=*/false);
    const Address address = root.listen_on_tcp({interface.ip, 0});
    write_text(store, kRootKey, id_of(token, address).to_string(), attempt);
  });
  return form_group(attempt, root);
}

std::unique_ptr<Backend> join_through_store(Store& store, Attempt& attempt) {
  // The first miss of an id most likely means that it is stale, so the request follows the second.
  std::map<Token, int> misses;
  const auto request_tcp = [&](const JoinToken& root) {
    if (++misses[root.name] != 2) return;
    std::string own = "unknown";
    caught([&] { own = Address{Interface::choose(known_addresses(store)).ip, 1}.to_string(); });
    write_text(store, tcp_request_key(root), own, attempt);
  };
  return join_root(
      attempt, [&] { return read_id(store, kRootKey, kStoreNap, attempt); }, request_tcp);
}

}  // namespace

std::unique_ptr<Backend> connect_by_id(const CliqueId& id, Attempt& attempt) {
  const JoinToken token = token_in(id);
  const std::optional<Address> address = root_address_in(id);
  return with_own_refusal_first(attempt, [&] {
    if (!address) check_fits_one_host(attempt.size);
    if (attempt.rank != 0) return join_root(attempt, [&] { return id; }, [](const JoinToken&) {});
    BootstrapRoot root(attempt, token);
    if (address) root.listen_on_tcp(*address);
    return form_group(attempt, root);
  });
}

std::unique_ptr<Backend> connect_through_store(Store& store, Attempt& attempt) try {
  return with_own_refusal_first(attempt, [&] {
    return attempt.rank == 0 ? serve_through_store(store, attempt)
                             : join_through_store(store, attempt);
  });
} catch (const Error& error) {
  throw with_link_state(error, known_addresses(store));
}

CliqueId look_up_id(Store& store, const CliqueKey& key, Attempt& attempt) {
  const std::string name = "unisono/clique/" + to_hex(digest(key.to_string()));
  return with_own_refusal_first(attempt, [&] {
    std::optional<CliqueId> id;
    if (attempt.rank != 0) {
      attempt.wait.poll_until(
          [&] { return (id = read_id(store, name, kStoreNap, attempt)).has_value(); },
          [&] {
            return Absence{"connect", {0}, "it has not asked for the clique of " + key.to_string()};
          });
    } else if (id = read_id(store, name, Millis(1), attempt); !id) {
      id = id_of(JoinToken::create());
      write_text(store, name, id->to_string(), attempt);
    }
    return id.value();
  });
}

}  // namespace unisono::internal
