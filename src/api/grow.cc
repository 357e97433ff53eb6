// Communicator::grow and join: the store and the communicators for the steps of elastic/grow.hpp.
#include "elastic/grow.hpp"

#include <unisono/connect.hpp>

#include "api/access.hpp"
#include "api/creation.hpp"
#include "api/options.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/rendezvous.hpp"
#include "core/scope_exit.hpp"
#include "core/text.hpp"

namespace unisono {
namespace internal {
namespace {

// The set-up gives up once `is_futile()` is true.
Communicator form_grown(const std::shared_ptr<Store>& store, const Invitation& invitation,
                        Options options, const std::function<bool()>& is_futile) {
  options.name = invitation.name;
  options.job_ranks = invitation.job_ranks;
  options.backend = invitation.backend;
  const Registration& backend = find_backend(registry(), invitation.backend);
  options.device = backend.resolve_device(options.device);
  Attempt attempt =
      start_attempt(invitation.rank, static_cast<int>(options.job_ranks.size()), options);
  Options watchful = attempt.options;
  watchful.interrupted = [&] { return is_futile() || is_interrupted(options); };
  attempt.wait = SupervisedWait(invitation.rank, time_to_form(options), watchful);
  const std::string prefix = fmt::format("unisono/grow/{}/", to_hex(invitation.id));
  std::unique_ptr<Backend> host =
      connect_through_store(*prefixed_store(store, prefix), JobKey::of(*store), attempt);
  return Access::communicator(build(backend, std::move(host), options), attempt.options);
}

// The rank of this process in its job, if `unisono run` has restarted it, and otherwise -1.
int restarted_rank() {
  const bool is_restarted = environment_variable("UNISONO_RESTARTS").value_or("0") != "0";
  const std::optional<Launch> launch = is_restarted ? detect_launch() : std::nullopt;
  return launch ? launch->rank : -1;
}

Communicator grow(Engine& parent, int at_least, std::shared_ptr<Store> store) {
  Communicator grown;
  const auto open_store = [&]() -> Store& {
    if (!store && !parent.job_store) parent.job_store = open_job_store();
    if (!store) store = parent.job_store;
    return *store;
  };
  const auto form = [&](const Invitation& invitation) -> Backend& {
    grown = form_grown(store, invitation, parent.options(),
                       [&] { return parent.backend().health().check().has_value(); });
    return Access::engine(grown).backend();
  };
  take_in_newcomers(parent.backend(), parent.options(), at_least, open_store, form);
  return grown;
}

}  // namespace
}  // namespace internal

Communicator Communicator::grow(int at_least, std::shared_ptr<Store> store) {
  internal::Engine& parent = engine();
  return parent.in_turn([&] { return internal::grow(parent, at_least, std::move(store)); });
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): as connect() takes it
Communicator abi3::join(std::shared_ptr<Store> store, const Options& options) {
  using namespace internal;
  if (!store) reject("join: the store is null");
  Options resolved;
  if (const std::optional<Error> cause = resolve_options(options, resolved)) throw Error(*cause);
  const int wish =
      options.job_ranks.size() == 1 ? std::max(options.job_ranks[0], -1) : restarted_rank();
  Communicator grown =
      form_grown(store, await_invitation(*store, wish, resolved), resolved, [] { return false; });
  confirm_growth(Access::engine(grown).backend(), resolved);
  return grown;
}

Communicator abi3::join(const Options& options) {
  using namespace internal;
  const std::shared_ptr<Store> store = open_job_store();
  const auto tell_launcher = [&, rank = restarted_rank()](const std::string& value) {
    if (rank >= 0) caught([&] { store->set(waiting_key(rank), value, std::chrono::seconds(1)); });
  };
  tell_launcher(environment_variable("UNISONO_RESTARTS").value_or(""));
  const ScopeExit afterwards([&] { tell_launcher(""); });
  return join(store, options);
}

}  // namespace unisono
