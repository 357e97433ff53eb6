#include "bootstrap/rendezvous.hpp"

#include "api/options.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/connect.hpp"
#include "core/backoff.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"

namespace unisono::internal {
namespace {

// Each try's rank 0 overwrites it. What it named before no longer listens, so it misleads nobody.
constexpr std::string_view kLeaderKey = "unisono/leader";

// How long one request to a store may keep us from Options::interrupted.
constexpr Millis kStoreNap{50};

// A rank that had its own reason to refuse reports that, even if it found nobody to tell.
template <class Body>
auto attempt_to(int rank, int size, const Options& options, const Body& body) {
  Options resolved;
  std::optional<Error> refusal = resolve_options(options, resolved);
  Attempt attempt(rank, size, std::move(resolved));
  attempt.refusal = std::move(refusal);
  try {
    return body(attempt);
  } catch (const Error&) {
    if (attempt.refusal) throw blame("connect", rank, *attempt.refusal);
    throw;
  }
}

// Repeats `request` while the store cannot be reached, and allows a slow one more time at each try.
void persist(Attempt& attempt, Millis wait, FunctionRef<void(Millis)> request) {
  constexpr Millis kLongestWait{1000};
  for (Backoff backoff;; backoff.pause(), wait = std::min(2 * wait, kLongestWait)) {
    try {
      return request(wait);
    } catch (const Error& error) {
      if (error.code() != Code::timeout) throw;
      // For the other ranks, the likeliest cause is that rank 0 has not started to serve it.
      attempt.check([&] {
        return attempt.rank == 0 ? Absence{"connect", {}, error.what(), "the store"}
                                 : Absence{"connect", {0}, error.what()};
      });
    }
  }
}

void write_id(Store& store, std::string_view key, const CliqueId& id, Attempt& attempt) {
  persist(attempt, kStoreNap, [&](Millis allowed) { store.set(key, id.to_string(), allowed); });
}

// Anything else under the key counts as nothing.
std::optional<CliqueId> read_id(Store& store, std::string_view key, Millis wait, Attempt& attempt) {
  std::optional<std::string> text;
  persist(attempt, wait, [&](Millis allowed) { text = store.get(key, allowed); });
  std::optional<CliqueId> id;
  if (text) caught([&] { id = CliqueId::from_string(*text); });
  return id;
}

// Ranks meet on rank 0's socket, and nothing listens on the network, until one that cannot reach
// that socket says so under `far`. Rank 0 then sends the seated away, and gives a hall's id under
// `hall`. Both keys are named after the leader's id, so only one set-up reads them.
class StoreMeeting {
 public:
  StoreMeeting(Store& store, Attempt& attempt) : store_(store), attempt_(attempt) {
    if (const std::optional<Address> address = address_of(store)) landmarks_.push_back(*address);
    // PyTorch's store is not one of ours, but this says where it is.
    if (const auto master = environment_variable("MASTER_ADDR")) landmarks_.push_back({*master, 1});
  }

  std::unique_ptr<Backend> lead() {
    leader_ = JoinToken::create();
    const auto announce = [&] { write_id(store_, kLeaderKey, id_of(*leader_), attempt_); };
    std::optional<Error> failure;
    if (attempt_.size > kMaxRanksPerHost) {
      announce();
    } else {
      std::unique_ptr<Backend> backend;
      failure = caught([&] {
        backend = lead_group(attempt_, *leader_, announce, [&] { listen_for_far_ranks(); });
      });
      if (!failure) return backend;
      if (!spans_) throw Error(*failure);
    }
    const JoinToken secret = JoinToken::create();
    // A bad UNISONO_INTERFACE comes up again in the hall, where the others can hear of it.
    Interface interface;
    if (caught([&] { interface = Interface::choose(landmarks_); }))
      interface = Interface::choose(landmarks_, /*heeds_variable=*/false);
    Hall hall = Hall::open(attempt_, {interface.number, 0}, secret.secret);
    write_id(store_, key("hall"), id_of(secret, hall.address()), attempt_);
    if (failure && failure->what() != kSpansHosts) hall.give_up(*failure, /*some_have_left=*/true);
    return assemble(attempt_, hall);
  }

  std::unique_ptr<Backend> join() {
    while (!hall_) {
      std::unique_ptr<Backend> backend;
      const auto failure =
          caught([&] { backend = join_group(attempt_, [&] { return look_up(); }); });
      if (!failure) return backend;
      if (failure->what() != kSpansHosts) throw Error(*failure);
    }
    return assemble(attempt_, *hall_);
  }

 private:
  static constexpr std::string_view kSpansHosts = "the group spans hosts";

  std::string key(std::string_view what) const {
    return fmt::format("unisono/{}/{}", to_hex(leader_.value().name), what);
  }

  void listen_for_far_ranks() {
    if (!next_look_.expired()) return;
    next_look_.restart();
    std::optional<std::string> far;
    caught([&] { far = store_.get(key("far"), Millis(1)); });
    if (!far) return;
    caught([&] { landmarks_.push_back(Address::parse(*far)); });
    spans_ = true;
    throw Error(Code::aborted, std::string(kSpansHosts));
  }

  // Each call but the first follows a knock that nobody answered.
  std::optional<JoinToken> look_up() {
    const std::optional<CliqueId> id = read_id(store_, kLeaderKey, kStoreNap, attempt_);
    if (!id) return std::nullopt;
    if (!leader_ || leader_->name != token_in(*id).name) {
      has_called_ = false;
      return leader_ = token_in(*id);
    }
    const std::optional<CliqueId> hall = read_id(store_, key("hall"), Millis(1), attempt_);
    if (const std::optional<Address> address = hall ? root_address_in(*hall) : std::nullopt) {
      hall_ = Hall::enter(attempt_, *address, token_in(*hall).secret);
      if (hall_) throw Error(Code::aborted, std::string(kSpansHosts));
      attempt_.check([&] {
        return Absence{
            "connect",
            {0},
            fmt::format(
                "nothing answers at {}. If that is the wrong interface, set UNISONO_INTERFACE",
                address->to_string())};
      });
    } else if (!std::exchange(has_called_, true)) {
      std::string own = "unknown";
      caught([&] { own = Address{Interface::choose(landmarks_).number, 1}.to_string(); });
      persist(attempt_, kStoreNap, [&](Millis allowed) { store_.set(key("far"), own, allowed); });
    }
    return leader_;
  }

  Store& store_;
  Attempt& attempt_;
  std::vector<Address> landmarks_;  // to choose an interface by
  std::optional<JoinToken> leader_;
  std::optional<Hall> hall_;
  Deadline next_look_{Millis(20)};
  bool spans_ = false;
  bool has_called_ = false;
};

std::unique_ptr<Backend> meet_in_hall(Attempt& attempt, const Address& address,
                                      const Token& secret) {
  std::optional<Hall> hall;
  if (attempt.rank == 0) hall = Hall::open(attempt, address, secret);
  for (Backoff backoff; !hall && !(hall = Hall::enter(attempt, address, secret)); backoff.pause()) {
    attempt.check([&] {
      return Absence{
          "connect", {0}, "it has not started, or cannot be reached at " + address.to_string()};
    });
  }
  return assemble(attempt, *hall);
}

}  // namespace

std::unique_ptr<Backend> meet_by_id(const CliqueId& id, int rank, int size,
                                    const Options& options) {
  const JoinToken token = token_in(id);
  return attempt_to(rank, size, options, [&](Attempt& attempt) -> std::unique_ptr<Backend> {
    if (const std::optional<Address> hall = root_address_in(id))
      return meet_in_hall(attempt, *hall, token.secret);
    check_fits_one_host(size);
    return rank == 0 ? lead_group(
                           attempt, token, [] {}, [] {})
                     : join_group(attempt, [&] { return token; });
  });
}

std::unique_ptr<Backend> meet_through(Store& store, int rank, int size, const Options& options) {
  return attempt_to(rank, size, options, [&](Attempt& attempt) {
    StoreMeeting meeting(store, attempt);
    return rank == 0 ? meeting.lead() : meeting.join();
  });
}

CliqueId look_up_id(Store& store, const CliqueKey& key, int rank, const Options& options) {
  const std::string name = "unisono/clique/" + to_hex(digest(key.to_string()));
  return attempt_to(rank, key.size(), options, [&](Attempt& attempt) {
    for (Backoff backoff;; backoff.pause()) {
      if (auto id = read_id(store, name, rank == 0 ? Millis(1) : kStoreNap, attempt)) return *id;
      if (rank == 0) break;
      attempt.check([&] {
        return Absence{"connect", {0}, "it has not asked for the clique of " + key.to_string()};
      });
    }
    const CliqueId id = id_of(JoinToken::create());
    write_id(store, name, id, attempt);
    return id;
  });
}

}  // namespace unisono::internal
