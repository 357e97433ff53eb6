// A symmetric allocation in three steps: compare the requests, create and deliver the memory, map
// it.
#include "shm/symmetric/allocate.hpp"

#include "core/checker.hpp"
#include "core/vote.hpp"
#include "net/descriptor_passing.hpp"
#include "os/shared_by_id.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

struct Request {
  ArrayRequest array;
  JoinToken inbox;
};

struct RegionName {
  Token id;
  uint64_t address;
};

class ShmAllocation final : public Allocation {
 public:
  explicit ShmAllocation(std::shared_ptr<Region> region) : region_(std::move(region)) {
    ++region_->holders();
  }
  ~ShmAllocation() override {
    if (!guard_.inherited()) --region_->holders();
  }

  void* copy_of(int rank) const override {
    guard_.throw_if_inherited();
    check_rank("peer", rank, region_->ranks());
    return region_->copy_of(rank).data();
  }

 private:
  ForkGuard guard_;
  std::shared_ptr<Region> region_;
};

}  // namespace

std::unique_ptr<Allocation> allocate_together(Team& team, size_t count, DType dtype,
                                              const Error* refusal) {
  const Member& member = team.member();
  const size_t bytes = count * size_of(dtype);

  const Steps steps = steps_of(team, Collective::allocate);
  std::optional<Inbox> inbox;
  const std::vector<Request> requests = steps.gather([&] {
    if (refusal != nullptr) throw Error(*refusal);
    if (!member.shares_process_with(0)) inbox.emplace();
    return Request{{count, static_cast<uint64_t>(dtype)}, inbox ? inbox->token() : JoinToken()};
  });
  require_same_array([&](int rank) { return requests[rank].array; }, team.size(),
                     team.call_name() + ": ");
  // All ranks are here, so whatever any of them dropped before this call shows.
  team.heap().reclaim();

  std::shared_ptr<Region> region;
  const auto map = [&](const RegionName& name, const Fd& memory) {
    region = shared_by_id<Region>(name.id, [&] {
      return std::make_shared<Region>(memory, bytes, team.size(), name.address);
    });
  };
  const RegionName name = steps.gather([&] {
    if (team.rank() != 0) return RegionName();
    const RegionName fresh{random_token(), team.heap().next_address()};
    const Fd memory =
        member.in_one_process() ? Fd() : create_memfd(Region::bytes_needed(bytes, team.size()));
    map(fresh, memory);
    team.heap().add(region);
    for (int rank = 1; rank < team.size(); ++rank) {
      if (!member.shares_process_with(rank)) deliver(requests[rank].inbox, memory);
    }
    return fresh;
  })[0];

  std::unique_ptr<Allocation> allocation;
  steps.together([&] {
    if (team.rank() != 0) {
      const Fd memory = inbox ? inbox->collect() : Fd();
      if (inbox) require_delivered(memory);
      map(name, memory);
      team.heap().add(region);
    }
    region->populate(team.rank());
    allocation = std::make_unique<ShmAllocation>(region);
  });
  return allocation;
}

}  // namespace unisono::internal
