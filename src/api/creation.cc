// Connects this process's ranks of a group, on the caller's thread or on one thread each.
#include "api/creation.hpp"

#include <algorithm>
#include <mutex>
#include <optional>

#include "api/access.hpp"
#include "api/deferred.hpp"
#include "api/options.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/rendezvous.hpp"
#include "bootstrap/setup_order.hpp"
#include "core/errors.hpp"
#include "core/repeat.hpp"
#include "core/text.hpp"
#include "host/host_backend.hpp"

namespace unisono::internal {
namespace {

void check_ranks(int size, std::span<const DeviceRank> ranks) {
  if (ranks.empty()) reject("no rank of this group lives in this process, so it takes no part");
  std::vector<int> numbers;
  for (const DeviceRank& local : ranks) {
    check_rank_and_size(local.rank, size);
    numbers.push_back(local.rank);
  }
  if (const auto twice = find_repeat(numbers)) reject("rank {} is listed twice", *twice);
}

}  // namespace

std::unique_ptr<Backend> build(const Registration& backend, std::unique_ptr<Backend> host,
                               const Options& options) {
  if (backend.build_on == nullptr) return host;
  Options resolved;
  resolve_options(options, resolved);
  return backend.build_on(std::move(host), resolved);
}

Rendezvous rendezvous_by_store(std::shared_ptr<Store> store, int size) {
  std::string name = fmt::format("store {}", static_cast<const void*>(store.get()));
  return {std::move(name), [store = std::move(store), size](int rank, const Options& options) {
            Attempt attempt = start_attempt(rank, size, options);
            return connect_through_store(*store, JobKey::of(*store), attempt);
          }};
}

Rendezvous rendezvous_by_id(std::string name, std::function<CliqueId(const Options&)> find_id,
                            int size, std::shared_ptr<Store> store) {
  struct Answer {
    std::mutex mutex;
    std::optional<CliqueId> id;
    std::optional<Error> error;
  };
  const auto connect = [find_id = std::move(find_id), size, store = std::move(store),
                        answer = std::make_shared<Answer>()](int rank, const Options& options) {
    {
      const std::scoped_lock lock(answer->mutex);
      if (!answer->id && !answer->error)
        answer->error = caught([&] { answer->id = find_id(options); });
    }
    if (answer->error) throw Error(*answer->error);
    Attempt attempt = start_attempt(rank, size, options);
    if (!store || !root_addresses_in(*answer->id).empty())
      return connect_by_id(*answer->id, attempt);
    const std::string prefix = to_hex(token_in(*answer->id).name) + '/';
    return connect_through_store(*prefixed_store(store, prefix),
                                 JobKey::of(*answer->id, store.get()), attempt);
  };
  return {std::move(name), connect};
}

Communicator create_rank(const Registration& backend, int rank, int size,
                         const Rendezvous& rendezvous, const Options& options, Creation creation) {
  const DeviceRank own{options.device, rank};
  return std::move(create_ranks(backend, size, {&own, 1}, rendezvous, options, creation)[0]);
}

std::vector<Communicator> create_ranks(const Registration& backend, int size,
                                       std::span<const DeviceRank> ranks,
                                       const Rendezvous& rendezvous, const Options& options,
                                       Creation creation) {
  check_ranks(size, ranks);
  const auto on_device = [&](Options own, int device) {
    own.device = backend.resolve_device(device);
    return own;
  };
  Options resolved;
  std::optional<Error> refusal = resolve_options(on_device(options, ranks[0].device), resolved);
  const bool waits = creation == Creation::blocking || refusal;
  std::vector<std::unique_ptr<Backend>> backends;
  // In a joint creation, a rank whose set-up fails keeps its SetUpTurn until the set-ups of the
  // other local ranks have ended too. The rank's next set-up could otherwise be matched with one of
  // those, which is about to give up.
  const auto kept = std::make_shared<std::vector<std::shared_ptr<std::optional<SetUpTurn>>>>();
  const auto connector_for = [&](const DeviceRank& local) -> Connector {
    const auto turn =
        std::make_shared<std::optional<SetUpTurn>>(std::in_place, rendezvous.name, local.rank);
    if (creation == Creation::joint) kept->push_back(turn);
    return
        [&backend, rendezvous, local, kept, turn, timeout = resolved.timeout](const Options& own) {
          turn->value().wait(own, timeout);
          std::unique_ptr<Backend> built = build(backend, rendezvous.connect(local.rank, own), own);
          turn->reset();
          return built;
        };
  };

  const auto start_all = [&](const auto& connect, bool takes) {
    std::vector<std::unique_ptr<DeferredBackend>> pending;
    for (const DeviceRank& local : ranks) {
      pending.push_back(std::make_unique<DeferredBackend>(
          local.rank, size, on_device(options, local.device), connect(local)));
    }
    // Wait for every rank before throwing, since a failed rank may still be reporting its error to
    // ranks that arrive late.
    std::optional<Error> first;
    for (auto& one : pending) {
      const auto error = caught([&] { backends.push_back(takes ? one->take() : std::move(one)); });
      if (!first) first = error;
    }
    if (first) throw Error(*first);
  };

  if (std::ssize(ranks) == size) {
    if (refusal) throw Error(*refusal);
    for (const DeviceRank& local : ranks) check_device(local.device);
    const auto hosts = std::make_shared<std::vector<std::unique_ptr<Backend>>>(
        make_thread_group(SegmentSpec::for_ranks(size, resolved), resolved));
    const auto builder_for = [&](const DeviceRank& local) -> Connector {
      return [&backend, hosts, rank = local.rank](const Options& own) {
        return build(backend, std::move((*hosts)[rank]), own);
      };
    };
    if (backend.build_on != nullptr) {
      start_all(builder_for, waits);
    } else {
      for (const DeviceRank& local : ranks) backends.push_back(std::move((*hosts)[local.rank]));
    }
  } else if (waits && ranks.size() == 1) {
    backends.push_back(connector_for(ranks[0])(on_device(options, ranks[0].device)));
  } else {
    start_all(connector_for, waits);
  }

  std::vector<Communicator> communicators;
  communicators.reserve(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    communicators.push_back(
        Access::communicator(std::move(backends[i]), on_device(resolved, ranks[i].device)));
  }
  return communicators;
}

}  // namespace unisono::internal
