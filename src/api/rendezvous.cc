#include "api/rendezvous.hpp"

#include "api/clique_id.hpp"
#include "api/options.hpp"
#include "base/backoff.hpp"
#include "base/text.hpp"
#include "local/handshake.hpp"

namespace unisono::internal {
namespace {

// Each try's rank 0 overwrites it. What it named before no longer listens, so it misleads nobody.
constexpr std::string_view kLeaderKey = "unisono/leader";

// How long one request to a store may keep us from Options::interrupted.
constexpr Millis kStoreNap{50};

// A rank that had its own reason to refuse reports that, even if it found nobody to tell.
template <class Body>
auto attempt_to(int rank, int size, const Options& options, const Body& body) {
  Options settled;
  std::optional<Error> refusal = settle(options, settled);
  Attempt attempt(rank, size, std::move(settled));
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

}  // namespace

std::unique_ptr<Backend> meet_by_id(const CliqueId& id, int rank, int size,
                                    const Options& options) {
  const Invitation invitation = invitation_in(id);
  return attempt_to(rank, size, options, [&](Attempt& attempt) {
    return rank == 0 ? lead_group(attempt, invitation, [] {})
                     : join_group(attempt, [&] { return invitation; });
  });
}

std::unique_ptr<Backend> meet_through(Store& store, int rank, int size, const Options& options) {
  return attempt_to(rank, size, options, [&](Attempt& attempt) {
    if (rank == 0) {
      const CliqueId id = CliqueId::create();
      return lead_group(attempt, invitation_in(id),
                        [&] { write_id(store, kLeaderKey, id, attempt); });
    }
    return join_group(attempt, [&] {
      const std::optional<CliqueId> id = read_id(store, kLeaderKey, kStoreNap, attempt);
      return id ? std::optional(invitation_in(*id)) : std::nullopt;
    });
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
    const CliqueId id = CliqueId::create();
    write_id(store, name, id, attempt);
    return id;
  });
}

}  // namespace unisono::internal
