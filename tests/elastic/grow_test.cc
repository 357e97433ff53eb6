// Taking newcomers into a group.
#include <thread>

#include "support/hosts.hpp"

namespace unisono::test {
namespace {

UNISONO_ON_ONE_HOST(Grow);

// The first `members` ranks connect and grow, and the others join.
void connect_and_grow(const Folder& folder, int index, int members, int size) {
  const auto store = file_store(folder.path);
  Options options = test_options();
  Communicator grown;
  if (index < members) {
    options.name = "job";
    Communicator old = connect(store, index, members, options);
    grown = old.grow(size - members, store);
    EXPECT_EQ(grown.rank(), index);
    expect_usable(old);
  } else {
    grown = join(store, options);
    EXPECT_GE(grown.rank(), members);
  }
  EXPECT_EQ(grown.size(), size);
  EXPECT_EQ(grown.name(), "job");
  EXPECT_EQ(grown.job_rank(), grown.rank());
  expect_usable(grown);
  EXPECT_FALSE(grown.grow(0, store));
}

TEST_P(Grow, KeepsTheMembersNumbersAndTheOldGroup) {
  for (const int members : {1, 3}) {
    const Folder folder;
    run_ranks(GetParam(), 5, [&](int index) { connect_and_grow(folder, index, members, 5); });
  }
}

TEST(Growing, FromOneHostToSeveralAndAcrossThem) {
  REQUIRE_HOSTS();
  for (const std::vector<int>& layout : {std::vector{0, 0, 1, 2}, {0, 1, 0, 1}}) {
    const Folder folder;
    Hosts(3).run_ranks(layout, [&](int index) { connect_and_grow(folder, index, 2, 4); });
  }
}

TEST(Growing, GivesAReplacementTheNumberOfTheRankThatDied) {
  const Folder folder;
  const StartingLine ready;
  run_ranks(Placement::processes, 4, [&](int index) {
    const auto store = file_store(folder.path);
    Communicator comm =
        index < 3 ? connect(store, index, 3, test_options()) : join(store, test_options());
    if (index < 3) {
      ready.await(3);
      if (index == 0) die();
      comm = comm.shrink();
      while (comm.size() < 3) {
        if (Communicator grown = comm.grow(0, store)) comm = std::move(grown);
      }
    }
    EXPECT_EQ(std::pair(comm.rank(), comm.job_rank()), std::pair(index - 1, index % 3));
    expect_usable(comm);
  });
}

TEST(Growing, IgnoresTheRequestOfANewcomerThatHasGivenUp) {
  const auto store = memory_store();
  EXPECT_FAILS(join(store, {.timeout = 20ms}), Code::timeout, {},
               {"the newcomer waited", "grow()"});
  run_group(Placement::threads, 2, [&](Communicator& comm) {
    EXPECT_FALSE(comm.grow(0, store));
    expect_usable(comm);
  });
}

TEST(Growing, DoesNotInviteANewcomerThatAcceptedAndThenLeft) {
  const auto store = memory_store();
  const Gate left;
  run_ranks(Placement::threads, 4, [&](int index) {
    if (index == 1) {
      EXPECT_FAILS(join(store, {.timeout = 300ms}), Code::timeout, {});
      return left.open();
    }
    if (index > 1) left.await();
    Options options = test_options();
    if (index > 1) options.job_ranks = {10 * index};
    Communicator grown =
        index == 0 ? in_process(1, options)[0].grow(2, store) : join(store, options);
    EXPECT_EQ(std::pair(grown.size(), grown.job_rank()), std::pair(3, 10 * index));
  });
}

// Ends its process as soon as it sees an invitation, which alone names the backend.
class FatalStore final : public Store {
 public:
  explicit FatalStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  void set(std::string_view key, std::string_view value, std::chrono::milliseconds time) override {
    inner_->set(key, value, time);
  }
  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds time) override {
    std::optional<std::string> value = inner_->get(key, time);
    if (value && value->ends_with("host") && value->size() > 50) die();
    return value;
  }
  bool is_private() const override { return inner_->is_private(); }

 private:
  std::shared_ptr<Store> inner_;
};

TEST(Growing, ThatFailsLeavesTheOldGroupAsItWas) {
  const Folder folder;
  const Gate alone;
  const StartingLine ready;
  run_ranks(Placement::processes, 3, [&](int index) {
    const auto store = file_store(folder.path);
    if (index == 2)
      return alone.await(2), void(join(std::make_shared<FatalStore>(store), test_options()));
    Communicator comm = connect(store, index, 2, test_options());
    ready.await(2);
    comm = comm.split(0, 0, {.timeout = 2s});
    EXPECT_FAILS(comm.grow(1, store), Code::timeout, {}, {"only 0 of the newcomers"});
    EXPECT_FAILS(comm.grow(-index, store), Code::invalid_argument, {1}, {"at_least"});
    EXPECT_FAILS(comm.grow(), Code::unsupported, {0, 1}, {"no store"});
    alone.open();
    EXPECT_FAILS(comm.grow(1, store), Code::timeout, {2}, {"did not form"});
    expect_usable(comm);
  });
}

TEST(Growing, EndsWhenAMemberDiesOrIsInterrupted) {
  const Folder folder;
  const StartingLine ready;
  run_group(Placement::processes, 2, [&](Communicator& comm) {
    ready.await(2);
    if (comm.rank() == 0) die();
    EXPECT_FAILS(comm.grow(1, file_store(folder.path)), Code::peer_lost, {0});
  });
  const Options interrupted{.interrupted = [] { return true; }};
  EXPECT_FAILS(in_process(1, interrupted)[0].grow(1, memory_store()), Code::aborted, {0});
  EXPECT_FAILS(join(memory_store(), interrupted), Code::aborted, {}, {"interrupted"});
}

}  // namespace
}  // namespace unisono::test
