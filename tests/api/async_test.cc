// Futures, callbacks, and the order of calls.
#include <sys/resource.h>

#include <array>
#include <future>
#include <thread>

#include "support/group.hpp"

namespace unisono::test {
namespace {

using enum Code;

TEST(Async, OneThreadCanDriveAllRanks) {
  auto group = in_process(3, test_options());
  std::array<std::array<int, 1>, 3> values{{{1}, {2}, {3}}};
  const Future first = group[0].all_reduce(values[0], async);
  const Future second = group[1].all_reduce(values[1], async);
  EXPECT_FALSE(first.ready());
  group[2].all_reduce(values[2]);
  first.wait();
  second.wait();
  EXPECT_TRUE(first.ready());
  EXPECT_THAT(values, testing::Each(testing::ElementsAre(6)));
}

TEST(Async, TheWaiterRunsTheCall) {
  Communicator comm = std::move(in_process(1, test_options())[0]);
  eventually([&] {
    std::thread::id runner;
    comm.submit([&] { runner = std::this_thread::get_id(); }, async).wait();
    return runner == std::this_thread::get_id();
  });
}

TEST(Async, ACallThatNobodyAttendsToEndsByItself) {
  run_group(Placement::processes, 2, [](Communicator& comm) {
    std::vector<int> values(100'000, 1);
    for (const auto pause : {0ms, 0ms, 20ms}) {
      std::this_thread::sleep_for(pause);
      std::atomic<int> ended{0};
      const Future call = comm.all_reduce(values, async);
      const Future mark = comm.submit([&] { ++ended; }, async);
      eventually([&] { return ended == 1; });
    }
    EXPECT_EQ(values.back(), 8);
    // Rank 1's blocking receive needs rank 0 to serve a large send while it does nothing.
    const Future send = comm.rank() == 0 ? comm.send(values, 1, 0, async) : comm.recv(values, 0);
    comm.barrier();
  });
}

TEST(Async, WaitsOnTwoCommunicatorsInOppositeOrdersEnd) {
  run_group(Placement::processes, 2, [](Communicator& comm) {
    Communicator other = comm.split(0);
    for (int round = 0; round < 200; ++round) {
      std::array<std::array<int, 1>, 2> values{{{1}, {10}}};
      const std::array calls{comm.all_reduce(values[0], async), other.all_reduce(values[1], async)};
      calls.at(comm.rank()).wait();
      calls.at(1 - comm.rank()).wait();
      ASSERT_THAT(values, testing::ElementsAre(std::array{2}, std::array{20}));
    }
  });
}

TEST(Async, AnIdleCommunicatorWakesNoThread) {
  run_group(Placement::processes, 2, [](Communicator& comm) {
    const auto switches = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_nvcsw;
    };
    std::vector<int> values(100'000);
    comm.all_reduce(values, async).wait();
    (comm.rank() == 0 ? comm.send(values, 1, 0, async) : comm.recv(values, 0, 0, async)).wait();
    // A helper that kept looking would switch some 600 times.
    eventually([&] {
      const long before = switches();
      std::this_thread::sleep_for(100ms);
      return switches() - before < 10;
    });
    comm.barrier();
  });
}

TEST(Async, ATaskKeepsItsCallsTogether) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    std::array value{1};
    const auto steps = [&] {
      std::this_thread::sleep_for(comm.rank() * 20ms);
      comm.all_reduce(value);
      EXPECT_TRUE(comm.all_reduce(value, Op::prod, async).ready());
    };
    const Future task = comm.submit(steps, async);
    comm.all_reduce(value);
    EXPECT_EQ(value[0], 8);
    task.wait();
    EXPECT_THROW(comm.submit([] { throw Error(Code::system, "no"); }, async).wait(), Error);
    EXPECT_THROW(comm.submit(nullptr), Error);
    comm.barrier();
  });
}

TEST(Async, ATaskMayWaitForALaterCallOrDestroyItsCommunicator) {
  Communicator comm = std::move(in_process(1, test_options())[0]);
  std::promise<Future> later;
  std::vector<int> order;
  const auto first = [&] {
    later.get_future().get().wait();
    order.push_back(1);
    comm = {};
  };
  const Future task = comm.submit(first, async);
  later.set_value(comm.submit([&] { order.push_back(2); }, async));
  task.wait();
  EXPECT_THAT(order, testing::ElementsAre(2, 1));
}

TEST(Async, ATaskMayBeTheLastOwnerOfItsCommunicatorOrReplaceIt) {
  auto owner = std::make_shared<Communicator>(std::move(in_process(1, test_options())[0]));
  owner->submit([&] { *owner = owner->shrink(); });
  EXPECT_THROW(owner->submit([] { throw std::runtime_error("no"); }), Error);
  const std::weak_ptr watched = owner;
  const Gate dropped;
  const Future task =
      owner->submit([owner, &dropped] { dropped.await(), owner->barrier(); }, async);
  owner.reset();
  dropped.open();
  task.wait();
  EXPECT_TRUE(watched.expired());
}

TEST(Async, ListsAreCopiedAtTheCall) {
  auto group = in_process(2, test_options());
  std::array<std::array<int, 1>, 4> out{};
  const std::array<int, 2> in{5, 6};
  std::vector<Buffer> list{out[0], out[1]};
  const Future future = group[0].all_gather({in.data(), 1}, list, async);
  list = {out[2], out[3]};
  group[1].all_gather({&in[1], 1}, list);
  future.wait();
  EXPECT_THAT(out,
              testing::ElementsAre(std::array{5}, std::array{6}, std::array{5}, std::array{6}));
}

TEST(Async, CallsRunInTheOrderIssuedFromAnyThread) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    std::array<int64_t, 1> value{1};
    int64_t wanted = 1;
    for (int i = 0; i < 14; ++i) {
      const Op op = i % 5 == 4 && i < 10 ? Op::prod : Op::sum;
      std::jthread([&] { comm.all_reduce(value, op, i % 4 == 3 ? Executor() : async); }).join();
      wanted = op == Op::prod ? wanted * wanted : 2 * wanted;
    }
    comm.barrier();
    EXPECT_EQ(value[0], wanted);
  });
}

TEST(Async, ManyThreadsMayShareACommunicator) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    run_ranks(Placement::threads, 4, [&](int thread) {
      for (int i = 0; i < 100; ++i) {
        std::array value{comm.rank() + 1};
        comm.all_reduce(value, thread % 2 == 0 ? async : Executor()).wait();
        ASSERT_EQ(value[0], 3);
      }
    });
  });
}

TEST(Async, CallbacksRunOnALibraryThreadAndMayCall) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    for (const Executor executor : {async, Executor()}) {
      const auto ran = std::make_shared<std::atomic<bool>>();
      comm.barrier(executor).on_done(
          [&, ran, user = std::this_thread::get_id()](const Error* error) {
            EXPECT_EQ(error, nullptr);
            EXPECT_NE(std::this_thread::get_id(), user);
            if (comm.rank() == 0) expect_usable(comm);
            *ran = true;
          });
      if (comm.rank() != 0) expect_usable(comm);
      eventually([&] { return ran->load(); });
    }
  });
}

TEST(Async, AnObservedErrorLeavesTheGroupUsable) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    std::vector<int> values(comm.rank() + 1);
    EXPECT_FAILS(comm.all_reduce(values, async).wait(), mismatch, {1});
    const Gate told;
    comm.all_reduce(values, async).on_done([&](const Error* error) {
      EXPECT_TRUE(error != nullptr && error->code() == mismatch);
      told.open();
    });
    expect_usable(comm);
    comm = {};
    told.await();
  });
}

TEST(Async, AnUnobservedErrorFailsTheGroup) {
  for (const bool dropped_early : {false, true}) {
    auto group = in_process(2, test_options());
    std::array<int, 1> value{};
    Future future = group[0].barrier(async);
    if (dropped_early) future = {};
    EXPECT_FAILS(group[1].all_reduce(value), mismatch, {1});
    eventually([&] { return future.ready(); });
    EXPECT_TRUE(dropped_early || group[0].health());
    future = {};
    EXPECT_FAILS(group[1].barrier(), mismatch, {1}, {"Future was dropped"});
  }
}

TEST(Async, ACallbackThatThrowsAborts) {
  auto group = in_process(1, test_options());
  group[0].barrier(async).on_done([](const Error*) { throw std::runtime_error("oops"); });
  eventually([&] { return !group[0].health(); });
  EXPECT_FAILS(group[0].barrier(), aborted, {0}, {"oops"});
}

TEST(Async, DestructionWaitsForDroppedFutures) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    std::array value{1};
    std::this_thread::sleep_for(comm.rank() * 30ms);
    comm.all_reduce(value, async);
    const Future last = comm.all_reduce(value, async);
    comm = {};
    EXPECT_EQ(value[0], 4);
    EXPECT_TRUE(last.ready());
    const auto told = std::make_shared<Gate>();
    last.on_done([told](const Error*) { told->open(); });
    told->await();
  });
}

TEST(Async, DestructionWaitsForAChainOfCallbacks) {
  for (int attempt = 0; attempt < 50; ++attempt) {
    int links = 0;
    std::function<void(const Error*)> next;
    {
      auto group = in_process(1, test_options());
      next = [&, comm = group.data()](const Error*) {
        if (++links < 20) comm->barrier(async).on_done(next);
      };
      next(nullptr);
    }
    EXPECT_EQ(links, 20);
  }
}

TEST(Async, AnExceptionAbortsWhatIsPending) {
  auto group = in_process(2, test_options());
  const auto unwind = [&] {
    Communicator comm = std::move(group[0]);
    comm.barrier(async);
    throw std::runtime_error("unrelated");
  };
  EXPECT_THROW(unwind(), std::runtime_error);
  EXPECT_FAILS(group[1].barrier(), aborted, {0}, {"exception"});
}

TEST(Async, ACallbackMayDestroyItsCommunicator) {
  auto group = in_process(2, test_options());
  const auto gone = std::make_shared<std::atomic<bool>>();
  group[0].barrier(async).on_done([&group, gone](const Error*) {
    group[0] = {};
    *gone = true;
  });
  group[1].barrier();
  eventually([&] { return gone->load(); });
  EXPECT_FAILS(group[1].barrier(), peer_lost, {0});
}

}  // namespace
}  // namespace unisono::test
