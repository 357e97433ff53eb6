// A symmetric allocation takes three steps: compare the ranks' requests, create the memory and pass
// it to the other processes, and map it.
#include "shm/symmetric/allocate.hpp"

#include "core/checker.hpp"
#include "core/vote.hpp"
#include "net/descriptor_passing.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {
namespace {

struct Proposal {
  ArrayRequest array;
  JoinToken inbox;
};

struct RegionName {
  Token id;
  uint64_t address;
};

// Keeps a Region mapped, and counts as one of its holders.
class ShmAllocation final : public Allocation {
 public:
  ShmAllocation(std::shared_ptr<Region> region, const Member& member)
      : region_(std::move(region)), size_(member.size()) {
    for (int local = 0; local < member.local_size(); ++local)
      ranks_.push_back(member.rank_of(local));
    ++region_->holders();
  }
  ~ShmAllocation() override {
    if (!guard_.inherited()) --region_->holders();
  }

  void* copy_of(int rank) const override {
    guard_.throw_if_inherited();
    check_rank("peer", rank, size_);
    const auto found = std::ranges::lower_bound(ranks_, rank);
    if (found == ranks_.end() || *found != rank) throw out_of_reach_error(rank);
    return region_->copy_of(static_cast<int>(found - ranks_.begin())).data();
  }

 private:
  ForkGuard guard_;
  std::shared_ptr<Region> region_;
  int size_;
  std::vector<int> ranks_;  // by local rank, copied because an array may outlive its Member
};

}  // namespace

Error out_of_reach_error(int rank) {
  return {
      Code::unsupported,
      fmt::format("rank {} is on another host, and symmetric memory reaches only this one", rank)};
}

std::unique_ptr<Allocation> allocate_together(Team& team, const Steps& steps, size_t count,
                                              DType dtype, const Error* refusal) {
  const Member& member = team.member();
  const bool creates = member.local_rank() == 0;
  const size_t bytes = count * size_of(dtype);

  std::optional<Inbox> inbox;
  const std::vector<Proposal> requests = steps.gather([&] {
    if (refusal != nullptr) throw Error(*refusal);
    if (!creates && !member.in_one_process()) inbox.emplace();
    return Proposal{{count, static_cast<uint64_t>(dtype)}, inbox ? inbox->token() : JoinToken()};
  });
  require_same_array([&](int rank) { return requests[rank].array; }, member.size(),
                     team.call_name() + ": ");
  // All ranks have reached this call, so Region::holders() reflects every array that any rank
  // destroyed before the call.
  team.heap().reclaim();

  std::shared_ptr<Region> region;
  const auto map = [&](const RegionName& name, const Fd& memory) {
    const auto mapped = shared_by_id<Region>(name.id, [&] {
      return std::make_shared<Region>(memory, bytes, team.size(), name.address);
    });
    region = team.heap().add(
        mapped, memory ? std::optional(mapped->spare_for(memory, team.rank())) : std::nullopt);
  };
  const RegionName name = steps.gather([&] {
    if (!creates) return RegionName();
    const RegionName fresh{random_token(), team.heap().next_address()};
    const Fd memory =
        member.in_one_process() ? Fd() : create_memfd(Region::bytes_needed(bytes, team.size()));
    map(fresh, memory);
    for (int local = 1; memory && local < team.size(); ++local)
      deliver(requests[member.rank_of(local)].inbox, memory);
    return fresh;
  })[member.rank_of(0)];

  std::unique_ptr<Allocation> allocation;
  const auto finish = [&] {
    if (!creates) {
      const Fd memory = inbox ? inbox->collect() : Fd();
      if (inbox) require_delivered(memory);
      map(name, memory);
    }
    region->populate(team.rank(), team.size());
    allocation = std::make_unique<ShmAllocation>(region, member);
  };
  try {
    steps.together(finish);
  } catch (const Error&) {
    // The pages that were taken may be all that the container had left, so free them now.
    if (region) region->discard(team.rank());
    throw;
  }
  return allocation;
}

}  // namespace unisono::internal
