#include "api/creation.hpp"

#include <algorithm>
#include <mutex>

#include "api/access.hpp"
#include "api/deferred.hpp"
#include "api/options.hpp"
#include "api/rendezvous.hpp"
#include "base/errors.hpp"
#include "local/backend.hpp"

namespace unisono::internal {
namespace {

void check_ranks(int size, std::span<const DeviceRank> ranks) {
  if (ranks.empty()) reject("no rank of this group lives in this process, so it takes no part");
  std::vector<int> numbers;
  for (const DeviceRank& local : ranks) {
    check_rank_and_size(local.rank, size);
    if (local.device < 0) reject("the device is {}, and must not be negative", local.device);
    numbers.push_back(local.rank);
  }
  std::ranges::sort(numbers);
  const auto twice = std::ranges::adjacent_find(numbers);
  if (twice != numbers.end()) reject("rank {} is listed twice", *twice);
}

Options on_device(Options options, int device) {
  options.device = device;
  return options;
}

}  // namespace

Meeting meeting_by(std::function<CliqueId(const Options&)> find_id, int size) {
  struct Answer {
    std::mutex mutex;
    std::optional<CliqueId> id;
    std::optional<Error> error;
  };
  return [find_id = std::move(find_id), size, answer = std::make_shared<Answer>()](
             int rank, const Options& options) {
    {
      const std::scoped_lock lock(answer->mutex);
      if (!answer->id && !answer->error)
        answer->error = caught([&] { answer->id = find_id(options); });
    }
    if (answer->error) throw Error(*answer->error);
    return meet_by_id(*answer->id, rank, size, options);
  };
}

std::vector<Communicator> create_ranks(const Registration& backend, int size,
                                       std::span<const DeviceRank> ranks, const Meeting& meeting,
                                       const Options& options, Creation creation) {
  check_ranks(size, ranks);
  Options settled;
  std::optional<Error> refusal = settle(options, settled);
  std::vector<std::unique_ptr<Backend>> backends;
  const auto connector_for = [&](const DeviceRank& local) -> Connector {
    return [&backend, meeting, local](const Options& own) {
      return backend.build_on(meeting(local.rank, own), own);
    };
  };

  if (std::ssize(ranks) == size) {
    if (refusal) throw Error(*refusal);
    auto hosts = make_thread_group(Blueprint::for_ranks(size), settled);
    for (const auto& [device, rank] : ranks) {
      backends.push_back(backend.build_on(std::move(hosts[rank]), on_device(settled, device)));
    }
  } else if (creation == Creation::blocking && ranks.size() == 1) {
    backends.push_back(connector_for(ranks[0])(on_device(options, ranks[0].device)));
  } else {
    std::vector<std::unique_ptr<DeferredBackend>> pending;
    for (const DeviceRank& local : ranks) {
      pending.push_back(std::make_unique<DeferredBackend>(
          local.rank, size, on_device(options, local.device), connector_for(local)));
    }
    // Each must end before any error is thrown, since it may still be telling that to late ranks.
    const bool waits = creation == Creation::blocking || refusal;
    std::optional<Error> first;
    for (auto& one : pending) {
      const auto error = caught([&] { backends.push_back(waits ? one->take() : std::move(one)); });
      if (!first) first = error;
    }
    if (first) throw Error(*first);
  }

  std::vector<Communicator> communicators;
  communicators.reserve(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    communicators.push_back(
        Access::communicator(std::move(backends[i]), on_device(settled, ranks[i].device)));
  }
  return communicators;
}

}  // namespace unisono::internal
