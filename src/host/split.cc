// Communicator::split. Each step ends in a collective of the parent, which also carries any rank's
// failure to all.
#include <algorithm>

#include <unisono/communicator.hpp>

#include "core/naming.hpp"
#include "host/host_backend.hpp"
#include "net/descriptor_passing.hpp"

namespace unisono::internal {
namespace {

struct SplitRequest {
  int color;
  int key;
  JoinToken inbox;
};

// The parent's ranks that form one part, in their new order.
std::vector<int> ranks_of_color(const std::vector<SplitRequest>& requests, int color) {
  std::vector<int> ranks;
  for (int rank = 0; color != no_color && std::cmp_less(rank, requests.size()); ++rank) {
    if (requests[rank].color == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return requests[rank].key; });
  return ranks;
}

}  // namespace

std::unique_ptr<Backend> HostBackend::split(int color, int key, Options& options,
                                            const Error* refusal) {
  const Team::InCall in_call(team_, Collective::split);
  const Steps steps(Collective::split, rank(), size(), member_.options().timeout,
                    [this](const Call& call) { run_step(call); });

  // 1. Who goes where.
  std::optional<Inbox> inbox;
  const std::vector<SplitRequest> requests = steps.gather([&] {
    if (refusal != nullptr) throw Error(*refusal);
    if (color != no_color && !member_.in_one_process()) inbox.emplace();
    return SplitRequest{color, key, inbox ? inbox->token() : JoinToken()};
  });
  const std::vector<int> parents = ranks_of_color(requests, color);
  const GroupPosition position = position_among(parents);
  name_after(member_.options(), parents, fmt::format("split {}", color), options);

  // 2. On each host, the first rank of each part creates its segment and passes it on.
  const auto is_in_this_process = [&](int new_rank) {
    return member_.shares_process_with(member_.local_rank_of(parents[new_rank]).value());
  };
  std::shared_ptr<Segment> segment;
  const std::vector<SegmentSpec> specs = steps.gather([&] {
    if (parents.empty() || position.host_ranks[0] != position.rank) return SegmentSpec();
    const bool is_threads = std::ranges::all_of(position.host_ranks, is_in_this_process);
    segment = Segment::create(
        SegmentSpec::for_ranks(static_cast<int>(position.host_ranks.size()), options),
        is_threads ? Sharing::threads : Sharing::processes);
    for (const int other : position.host_ranks) {
      if (!is_in_this_process(other)) deliver(requests[parents[other]].inbox, segment->memory());
    }
    return segment->spec();
  });

  // 3. Each rank joins its segment.
  std::unique_ptr<HostBackend> part;
  steps.together([&] {
    if (parents.empty()) return;
    const SegmentSpec& spec = specs[parents[position.host_ranks[0]]];
    part = std::make_unique<HostBackend>(Segment::open(spec, inbox ? inbox->collect() : Fd()),
                                         position, options);
  });
  if (part) part->start();
  if (!network_) return part;

  // 4. A part that spans hosts gets a network of its own.
  std::optional<Endpoint> endpoint;
  const std::vector<std::string> all_contacts = steps.gather_texts([&] {
    if (std::ssize(position.host_ranks) == position.size) return std::string();
    const SupervisedWait wait(rank(), steps.timeout(), member_.options());
    return endpoint.emplace(network_->open_endpoint(position.rank, wait)).contact.to_wire();
  });
  steps.together([&] {
    if (!endpoint) return;
    std::vector<std::string> contacts(parents.size());
    std::ranges::transform(parents, contacts.begin(), [&](int old) { return all_contacts[old]; });
    part->connect_hosts(network_->map_of(parents), std::move(*endpoint), std::move(contacts));
  });
  steps.together([&] {
    if (!endpoint) return;
    SupervisedWait wait(rank(), steps.timeout(), member_.options());
    part->network_->await_witnesses([&](std::vector<int> missing) {
      for (int& other : missing) other = parents[other];
      std::ranges::sort(missing);
      part->member_.throw_if_failed();
      if (std::ranges::any_of(missing, [&](int other) { return member_.is_gone(other); }))
        member_.fail(member_.loss("split", missing));
      if (const auto error = caught([&] { wait.check([&] { return Absence{"split", missing}; }); }))
        member_.fail(*error);
      member_.throw_if_failed();
    });
  });
  return part;
}

}  // namespace unisono::internal
