// Every way to connect comes down to getting one Invitation to all ranks.
#include <fmt/core.h>

#include <unisono/connect.hpp>

#include "api/access.hpp"
#include "api/clique_id.hpp"
#include "api/launcher.hpp"
#include "api/options.hpp"
#include "base/backoff.hpp"
#include "base/text.hpp"
#include "local/backend.hpp"
#include "local/handshake.hpp"

namespace unisono {
namespace internal {
namespace {

// Each try's rank 0 overwrites it. What it named before no longer listens, so it misleads nobody.
constexpr std::string_view kLeaderKey = "unisono/leader";

// How long one request to a store may keep us from Options::interrupted.
constexpr Millis kStoreNap{50};

Attempt begin_attempt(int rank, int size, const Options& options) {
  check_rank_and_size(rank, size);
  Options settled;
  std::optional<Error> refusal = settle(options, settled);
  Attempt attempt(rank, size, std::move(settled));
  attempt.refusal = std::move(refusal);
  return attempt;
}

// A rank that had its own reason to refuse reports that, even if it found nobody to tell.
Communicator finish(Attempt& attempt, FunctionRef<std::unique_ptr<Backend>()> shake_hands) {
  try {
    return Access::communicator(shake_hands(), attempt.options);
  } catch (const Error&) {
    if (attempt.refusal) throw blame("connect", attempt.rank, *attempt.refusal);
    throw;
  }
}

Communicator connect_by(const Invitation& invitation, int rank, int size, const Options& options) {
  Attempt attempt = begin_attempt(rank, size, options);
  if (size == 1) return std::move(in_process(1, options)[0]);
  return finish(attempt, [&] {
    return rank == 0 ? lead_group(attempt, invitation, [] {})
                     : join_group(attempt, [&] { return invitation; });
  });
}

// Repeats `request` while the store cannot be reached.
void persist(Attempt& attempt, FunctionRef<void()> request) {
  for (Backoff backoff;; backoff.pause()) {
    try {
      return request();
    } catch (const Error& error) {
      if (error.code() != Code::timeout) throw;
      if (is_interrupted(attempt.options)) throw interruption(attempt.rank);
      if (attempt.rank != 0) attempt.check([&] { return Absence{"connect", {0}, error.what()}; });
      if (attempt.patience.deadline().expired()) throw blame("connect", attempt.rank, error);
    }
  }
}

std::unique_ptr<Backend> lead_through(Store& store, Attempt& attempt) {
  const CliqueId id = CliqueId::create();
  return lead_group(attempt, invitation_in(id), [&] {
    persist(attempt, [&] { store.set(kLeaderKey, id.to_string(), kStoreNap); });
  });
}

std::unique_ptr<Backend> join_through(Store& store, Attempt& attempt) {
  return join_group(attempt, [&] {
    std::optional<std::string> text;
    persist(attempt, [&] { text = store.get(kLeaderKey, kStoreNap); });
    std::optional<Invitation> invitation;
    // Anything else under the key is as good as stale.
    if (text) caught([&] { invitation = invitation_in(CliqueId::from_string(*text)); });
    return invitation;
  });
}

Communicator connect_through_url(const Launch& launch, const Options& options) {
  const std::string_view url = launch.store;
  if (url.starts_with("file://")) {
    return connect(file_store(url.substr(7)), launch.rank, launch.size, options);
  }
  if (!url.starts_with("tcp://")) {
    throw Error(Code::invalid_argument,
                fmt::format("UNISONO_STORE: '{}' is neither file:///dir nor tcp://host:port", url));
  }
  const std::string_view address = url.substr(6, url.find_last_not_of('/') - 5);
  const std::shared_ptr<Store> store = tcp_store(address, launch.token);
  // Rank 0 serves the store for as long as set-up takes, unless somebody else has the port.
  std::optional<TcpStoreServer> server;
  if (launch.rank == 0 && launch.size > 1) caught([&] { server.emplace(address, launch.token); });
  return connect(store, launch.rank, launch.size, options);
}

}  // namespace
}  // namespace internal

Communicator connect(const Options& options) {
  const std::optional<internal::Launch> launch = internal::detect_launch();
  if (!launch) return std::move(in_process(1, options)[0]);
  if (!launch->store.empty()) return internal::connect_through_url(*launch, options);
  const std::string job = launch->launcher + '\n' + launch->job;
  const std::string token = internal::environment_variable("UNISONO_TOKEN").value_or("");
  const internal::Invitation invitation{internal::digest("name\n" + job),
                                        internal::digest("secret\n" + token + '\n' + job)};
  return internal::connect_by(invitation, launch->rank, launch->size, options);
}

Communicator connect(std::shared_ptr<Store> store, int rank, int size, const Options& options) {
  if (!store) throw Error(Code::invalid_argument, "connect: the store is null");
  internal::Attempt attempt = internal::begin_attempt(rank, size, options);
  if (size == 1) return std::move(in_process(1, options)[0]);
  return internal::finish(attempt, [&] {
    return (rank == 0 ? internal::lead_through : internal::join_through)(*store, attempt);
  });
}

Communicator connect(const CliqueId& id, int rank, int size, const Options& options) {
  return internal::connect_by(internal::invitation_in(id), rank, size, options);
}

std::vector<Communicator> in_process(int size, const Options& options) {
  internal::check_rank_and_size(0, size);
  Options settled;
  if (auto refusal = internal::settle(options, settled)) throw Error(*refusal);
  std::vector<Communicator> group;
  for (auto& backend : internal::make_thread_group(internal::Blueprint::for_ranks(size), settled)) {
    group.push_back(internal::Access::communicator(std::move(backend), settled));
  }
  return group;
}

}  // namespace unisono
