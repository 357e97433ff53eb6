// The registry, topologies, and creating and caching the communicators of cliques.
#include <array>
#include <cstring>
#include <thread>

#include "api/registry.hpp"
#include "support/folder.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

using enum Code;

// Checks all the communicators from this one thread.
void expect_all_usable(std::span<Communicator> comms) {
  std::vector<std::array<int, 1>> values(comms.size());
  std::vector<Future> futures;
  futures.reserve(comms.size());
  for (size_t i = 0; i < comms.size(); ++i) {
    values[i] = {comms[i].rank() + 1};
    futures.push_back(comms[i].all_reduce(values[i], async));
  }
  for (size_t i = 0; i < comms.size(); ++i) {
    futures[i].wait();
    EXPECT_EQ(values[i][0], comms[i].size() * (comms[i].size() + 1) / 2);
  }
}

// Runs `body` in each of `nodes` processes, which have two devices each.
void run_nodes(int nodes, const std::function<void(int, Collectives&)>& body,
               const Folder& folder = {}) {
  run_ranks(Placement::processes, nodes, [&](int node) {
    Collectives collectives;
    collectives.initialize_topology({node, nodes, 2, file_store(folder.path)});
    body(node, collectives);
  });
}

Options without_waiting() {
  Options options = test_options();
  options.blocking_creation = false;
  options.async_execution = true;
  return options;
}

TEST(Registry, HasTheHostAsItsDefault) {
  const std::vector<BackendInfo> backends = Collectives::backends();
  ASSERT_THAT(backends,
              testing::ElementsAre(testing::Field(&BackendInfo::name, "cuda"),
                                   testing::Field(&BackendInfo::name, "nccl"),
                                   testing::Field(&BackendInfo::name, "nvshmem"), testing::_));
  const BackendInfo& host = backends[3];
  EXPECT_TRUE(host.name == "host" && host.platform == "host" && host.available);
  EXPECT_THAT(host.reason, testing::HasSubstr("processes"));
  EXPECT_EQ(Collectives().info().name, "host");
  EXPECT_EQ(Collectives::for_platform("host").info().name, "host");
  EXPECT_FAILS(Collectives("gloo"), invalid_argument, {}, {"no backend 'gloo'", "host"});
  EXPECT_FAILS(Collectives::for_platform("tpu"), invalid_argument, {}, {"no platform 'tpu'"});
  EXPECT_FAILS(in_process(2, {.backend = "gloo"}), invalid_argument, {}, {"gloo"});
}

TEST(Registry, PassesOverWhatIsNotAvailableAndSaysWhy) {
  const auto works = [] { return std::string("works"); };
  const auto lacks = []() -> std::string { throw Error(unsupported, "no driver"); };
  const std::array<internal::Registration, 4> backends{{{"best", "a", 9, lacks, nullptr, nullptr},
                                                        {"good", "a", 5, works, nullptr, nullptr},
                                                        {"fair", "a", 1, works, nullptr, nullptr},
                                                        {"only", "b", 1, lacks, nullptr, nullptr}}};
  EXPECT_EQ(default_backend(backends, "a").name, "good");
  EXPECT_EQ(find_backend(backends, "fair").name, "fair");
  EXPECT_FAILS(find_backend(backends, "best"), unsupported, {}, {"best", "no driver"});
  EXPECT_FAILS(default_backend(backends, "b"), unsupported, {}, {"only", "no driver"});
}

TEST(Registry, OneRanksUnknownBackendReachesAll) {
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::threads, 2, [&](int rank) {
    EXPECT_FAILS(connect(id, rank, 2, {.timeout = 60s, .backend = rank == 1 ? "gloo" : "host"}),
                 invalid_argument, {1}, {"gloo"});
    EXPECT_FAILS(connect(id, rank, 2, {.timeout = 60s, .device = -2 * rank}), invalid_argument, {1},
                 {"device is -2"});
  });
}

TEST(Keys, AreOrderedListsOfDistinctDevices) {
  const CliqueKey key{7, 2};
  EXPECT_EQ(key.rank_of(2), 1);
  EXPECT_EQ(key.rank_of(3), std::nullopt);
  EXPECT_GT(key, (CliqueKey{2, 7}));
  EXPECT_LT(key, CliqueKey({7, 2}, 1));
  EXPECT_EQ(CliqueKey({7, 2}, 1).to_string(), "devices [7, 2] tag 1");
  EXPECT_FAILS(CliqueKey(std::vector<DeviceId>()), invalid_argument, {});
  EXPECT_FAILS((CliqueKey{1, 2, 1}), invalid_argument, {}, {"device 1 twice"});
  EXPECT_FAILS((CliqueKey{-1}), invalid_argument, {}, {"negative"});
}

TEST(Topologies, SayWhichRanksAreLocal) {
  Collectives collectives;
  EXPECT_FAILS(collectives.create_communicator(), invalid_argument, {}, {"initialize_topology"});
  const auto store = memory_store();
  EXPECT_FAILS(collectives.initialize_topology({2, 2, 1, store}), invalid_argument, {},
               {"node_id"});
  EXPECT_FAILS(collectives.initialize_topology({0, 2, 1, nullptr}), invalid_argument, {},
               {"store"});
  EXPECT_FAILS(collectives.initialize_topology({0, 2, 0, store}), invalid_argument, {},
               {"devices_per_process"});
  EXPECT_FAILS(collectives.initialize_topology({0, 2, 1, store, {{0, 5}}}), invalid_argument, {},
               {"node 5"});
  EXPECT_FAILS(collectives.initialize_topology({0, 2, 1, store, {{0, 1}, {1, 1}}}),
               invalid_argument, {}, {"more than"});
  collectives.initialize_topology({1, 2, 2, store, {{10, 0}, {11, 1}, {20, 0}, {21, 1}}});
  EXPECT_FAILS(collectives.initialize_topology({}), invalid_argument, {}, {"already"});

  EXPECT_THAT(collectives.local_ranks({21, 10, 11}),
              testing::ElementsAre(testing::FieldsAre(1, 0), testing::FieldsAre(0, 2)));
  EXPECT_FAILS(collectives.local_ranks({11, 12}), invalid_argument, {}, {"no device 12"});
  EXPECT_FAILS(collectives.create_communicators({10, 20}), invalid_argument, {}, {"takes no part"});
  EXPECT_FAILS(collectives.create_communicators({10, 11}, {.timeout = 50ms}), timeout, {0},
               {"devices [10, 11]"});
}

TEST(Creation, OfTheWholeJob) {
  run_nodes(3, [](int node, Collectives& collectives) {
    Communicator comm = collectives.create_communicator(test_options());
    EXPECT_EQ(std::pair(comm.rank(), comm.size()), std::pair(node, 3));
    expect_usable(comm);
  });
}

TEST(Creation, AndSplitOfSeveralRanksFromOneThread) {
  const Folder folder;
  for (int job = 0; job < 2; ++job) {  // the second job finds the first job's keys
    run_nodes(
        2,
        [](int node, Collectives& collectives) {
          auto comms = collectives.create_communicators({3, 0, 2, 1}, test_options());
          ASSERT_EQ(comms.size(), 2U);
          EXPECT_EQ(std::pair(comms[0].rank(), comms[1].rank()),
                    node == 0 ? std::pair(1, 3) : std::pair(0, 2));
          expect_all_usable(comms);

          auto parts =
              Collectives::split_communicators(comms, std::array{0, 1}, std::array{node, node});
          for (const Communicator& part : parts)
            EXPECT_EQ(std::pair(part.rank(), part.size()), std::pair(node, 2));
          expect_all_usable(parts);
          EXPECT_FAILS(Collectives::split_communicators(comms, std::array{0}), invalid_argument, {},
                       {"1 colors"});
          EXPECT_FAILS(Collectives::split_communicators(comms, std::array{0, node == 0 ? -5 : 0}),
                       invalid_argument, {3});
          expect_all_usable(comms);
        },
        folder);
  }
}

TEST(Creation, OfALocalCliqueRankByRank) {
  Collectives collectives;
  const CliqueKey key{4, 5, 6};
  const CliqueIdCallback callback = collectives.clique_id_callback();
  EXPECT_EQ(callback(key), callback(key));
  EXPECT_NE(callback(key), callback({4, 5}));
  EXPECT_NE(callback(key), Collectives().clique_id_callback()(key));
  run_ranks(Placement::threads, 3, [&](int rank) {
    expect_usable(collectives.create_communicators(
        key, std::nullopt, std::array{DeviceRank{rank, rank}}, test_options())[0]);
  });
  const auto reversed = collectives.create_communicators(
      {0, 1}, std::nullopt, std::array{DeviceRank{0, 1}, DeviceRank{1, 0}});
  EXPECT_EQ(reversed[0].rank(), 1);
  EXPECT_FAILS(collectives.create_communicators({0, 1}, std::nullopt,
                                                std::array{DeviceRank{0, 1}, DeviceRank{1, 1}}),
               invalid_argument, {}, {"twice"});
}

TEST(Config, ForbidsWhatCannotWork) {
  EXPECT_FAILS(in_process(2, {.blocking_creation = false}), invalid_argument, {},
               {"async_execution"});
  EXPECT_FAILS(CliqueCache(Collectives(), {.blocking_creation = false}), invalid_argument, {},
               {"async_execution"});
  EXPECT_FAILS(in_process(2, {.max_channels = -1}), invalid_argument, {}, {"max_channels"});
  auto group = in_process(2, {.share_on_split = true, .max_channels = 2});
  auto parts = Collectives::split_communicators(group, std::array{0, 0});
  expect_all_usable(parts);
}

TEST(Config, LetsOneThreadConnectAndCallWithoutWaiting) {
  const CliqueId id = CliqueId::create();
  std::array<int, 4> values{1, 2, 3, 0};
  Communicator first = connect(id, 0, 2, without_waiting());
  const Future sum = first.all_reduce({values.data(), 1});
  const Future sent = first.send({&values[2], 1}, 1);
  EXPECT_FALSE(sum.ready());
  EXPECT_TRUE(first.health());
  EXPECT_EQ(first.to_string(), "rank 0 of 2 (connecting)");

  Communicator second = connect(id, 1, 2, without_waiting());
  const Future received = second.recv({&values[3], 1}, 0);
  second.all_reduce({&values[1], 1}).wait();
  for (const Future& future : {sum, sent, received}) future.wait();
  EXPECT_THAT(values, testing::Each(3));
}

TEST(Config, PairsOverlappingSetUpsInTheOrderMade) {
  run_nodes(2, [](int /*node*/, Collectives& collectives) {
    std::vector<Communicator> comms;
    for (int i = 0; i < 4; ++i) {
      comms.push_back(collectives.create_communicator(without_waiting()));
      comms.push_back(std::move(collectives.create_communicators({0, 2}, without_waiting())[0]));
    }
    for (int i = 7; i >= 0; --i) {
      std::array value{i};
      comms[i].all_reduce(value).wait();
      EXPECT_EQ(value[0], 2 * i);
    }
  });
}

TEST(Config, LetsOneRankStartAgainWhileItsSiblingWaits) {
  const CliqueId id = CliqueId::create();
  const auto create = [&](const std::vector<DeviceRank>& ranks) {
    return Collectives().create_communicators({0, 1, 2}, id, ranks, without_waiting());
  };
  std::vector<Communicator> comms = create({{0, 1}, {0, 2}});
  comms[0].abort();
  comms[0] = std::move(create({{0, 1}})[0]);
  comms.push_back(connect(id, 0, 3, without_waiting()));
  expect_all_usable(comms);
}

TEST(Config, ReportsADeferredFailureThroughCalls) {
  std::array<int, 1> value{};
  Options hasty = without_waiting();
  hasty.timeout = 50ms;
  for (const bool aborts : {false, true}) {
    Communicator comm = connect(CliqueId::create(), 0, 2, aborts ? without_waiting() : hasty);
    const std::array futures{comm.barrier(), comm.recv(value, 1)};
    if (aborts) comm.abort();
    const Code code = aborts ? aborted : timeout;
    const std::vector culprit{aborts ? 0 : 1};
    for (const Future& future : futures) EXPECT_FAILS(future.wait(), code, culprit);
    EXPECT_FAILS(comm.send(value, 1).wait(), code, culprit);
    EXPECT_FAILS(comm.allocate<int>(1), code, culprit);
    EXPECT_FALSE(comm.health());
  }
  connect(CliqueId::create(), 1, 2, without_waiting());  // dropping it does not wait for rank 0
}

TEST(BackendMemory, NeedsNoCommunicator) {
  Memory memory = Collectives().allocate(10'001);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.data()) % 4096, 0U);
  std::memset(memory.data(), 1, memory.bytes());
  EXPECT_EQ(memory.as(DType::f32).count(), 2500U);
  const Memory owner = std::exchange(memory, {});
  EXPECT_EQ(std::pair(owner.bytes(), memory.bytes()), std::pair(size_t{10'001}, size_t{0}));
  EXPECT_EQ(Collectives().allocate(0).data(), nullptr);
  EXPECT_FAILS(Collectives().allocate(SIZE_MAX), out_of_memory, {});
}

TEST(Cache, CreatesEachKeyOnce) {
  const CliqueId id = CliqueId::create();
  run_nodes(2, [&](int node, Collectives& collectives) {
    std::atomic<int> asked = 0;
    CliqueCache cache(collectives, test_options(), [&](const CliqueKey&) { return ++asked, id; });
    std::array<std::shared_ptr<Clique>, 8> seen;
    run_ranks(Placement::threads, 8,
              [&](int thread) { seen.at(thread) = cache.acquire({0, 1, 2, 3}); });
    EXPECT_THAT(seen, testing::Each(seen[0]));
    expect_all_usable(seen[0]->communicators());
    EXPECT_EQ(asked, 1);
    EXPECT_EQ(seen[0]->communicator(2 * node).rank(), 2 * node);
    EXPECT_FAILS(seen[0]->communicator(2 - (2 * node)), invalid_argument, {}, {"no local member"});
  });
}

// Every pair and one triple of six devices. Each device's thread asks in an order of its own.
TEST(Cache, OverlappingCliquesInAnyOrder) {
  run_nodes(3, [](int node, Collectives& collectives) {
    CliqueCache cache(collectives, test_options());
    run_ranks(Placement::threads, 2, [&](int ordinal) {
      const DeviceId device = (2 * node) + ordinal;
      std::vector<CliqueKey> keys;
      for (DeviceId step = 1; step < 6; ++step) {
        const DeviceId other = (device + step) % 6;
        keys.push_back({std::max(device, other), std::min(device, other)});
      }
      if (device < 3) keys.insert(keys.begin() + device, CliqueKey{1, 2, 0});
      for (const CliqueKey& key : keys) cache.acquire(key);
      std::ranges::sort(keys);
      for (const CliqueKey& key : keys) expect_usable(cache.acquire(key)->communicator(device));
    });
    if (node == 2) {
      EXPECT_FAILS(cache.acquire({1, 2, 0}), invalid_argument, {}, {"takes no part"});
    }
  });
}

TEST(Cache, DropsAFailedClique) {
  run_nodes(2, [](int node, Collectives& collectives) {
    CliqueCache cache(collectives, test_options());
    const CliqueKey key{1, 2};
    const auto first = cache.acquire(key);
    Communicator& comm = first->communicators()[0];
    expect_usable(comm);
    if (node == 1) comm.abort();
    EXPECT_FAILS(comm.barrier(), aborted, {1});
    const auto second = cache.acquire(key);
    EXPECT_NE(first, second);
    expect_all_usable(second->communicators());
  });
}

TEST(Cache, ReplacesACliqueThatFailedWhileConnecting) {
  // A store whose first look-up of the bootstrap root may stall, for long enough to find the root
  // of the replacement clique.
  struct Stalling final : Store {
    void set(std::string_view key, std::string_view value,
             std::chrono::milliseconds allowed) override {
      inner->set(key, value, allowed);
    }
    std::optional<std::string> get(std::string_view key,
                                   std::chrono::milliseconds allowed) override {
      if (key.ends_with("/root") && will_stall.exchange(false)) std::this_thread::sleep_for(500ms);
      return inner->get(key, allowed);
    }
    std::shared_ptr<Store> inner;
    std::atomic<bool> will_stall;
  };
  for (const bool stalls : {false, true}) {
    const Folder folder;
    const Gate replaced;
    run_ranks(Placement::processes, 2, [&](int node) {
      const auto store = std::make_shared<Stalling>();
      store->inner = file_store(folder.path);
      store->will_stall = stalls && node == 0;
      Collectives collectives;
      collectives.initialize_topology({node, 2, 2, store});
      CliqueCache cache(collectives, test_options());
      const auto held = node == 0 ? cache.acquire({0, 1, 2}) : nullptr;
      if (node == 0) {
        eventually([&] { return !store->will_stall; });
        held->communicator(1).abort();
        const auto next = cache.acquire({0, 1, 2});
        EXPECT_FAILS(held->communicator(0).barrier(), aborted, {1});
        std::this_thread::sleep_for(1s);
        EXPECT_EQ(cache.acquire({0, 1, 2}), next);
        replaced.open();
      }
      replaced.await();
      expect_all_usable(cache.acquire({0, 1, 2})->communicators());
    });
  }
}

TEST(Cache, DropsACliqueWithoutWaitingForItsCalls) {
  const Gate dropped;
  run_nodes(3, [&](int node, Collectives& collectives) {
    CliqueCache cache(collectives, {});
    Communicator& comm = cache.acquire({0, 2, 4})->communicators()[0];
    comm.barrier();
    if (node == 2) die();
    if (node == 1) return dropped.await();
    std::array<int, 1> value{};
    const Future pending = comm.recv(value, 1, async);
    eventually([&] { return !comm.health(); });
    cache.acquire({0, 2, 4});
    dropped.open();
    EXPECT_FAILS(pending.wait(), peer_lost, {2});
  });
}

TEST(Cache, AbortEndsAWaitForTheCallback) {
  const Gate released;
  Collectives collectives;
  collectives.initialize_topology({0, 2, 1, memory_store()});
  CliqueCache cache(collectives, test_options(),
                    [&](const CliqueKey&) { return released.await(), CliqueId::create(); });
  Communicator& comm = cache.acquire({0, 1})->communicator(0);
  const Future pending = comm.barrier(async);
  comm.abort();
  EXPECT_FAILS(pending.wait(), aborted, {0});
  released.open();
}

TEST(Creation, ThroughASlowStore) {
  struct Slow final : Store {
    void set(std::string_view key, std::string_view value,
             std::chrono::milliseconds allowed) override {
      inner->set(key, value, need(allowed));
    }
    std::optional<std::string> get(std::string_view key,
                                   std::chrono::milliseconds allowed) override {
      return inner->get(key, need(allowed));
    }
    static std::chrono::milliseconds need(std::chrono::milliseconds allowed) {
      if (allowed < 80ms) throw Error(timeout, "too hasty");
      return 0ms;
    }
    std::shared_ptr<Store> inner = memory_store();
  };
  const auto store = std::make_shared<Slow>();
  run_ranks(Placement::threads, 2, [&](int node) {
    Collectives collectives;
    collectives.initialize_topology({node, 2, 1, store});
    expect_usable(collectives.create_communicators({0, 1}, test_options())[0]);
  });
}

TEST(Cache, TriesAgainAfterAFailedSetUp) {
  const CliqueId id = CliqueId::create();
  run_nodes(2, [&](int node, Collectives& collectives) {
    bool broken = node == 0;
    CliqueCache cache(collectives, test_options(), [&](const CliqueKey&) {
      if (std::exchange(broken, false)) throw Error(Code::system, "no service");
      return id;
    });
    if (node == 0) {
      EXPECT_FAILS(cache.acquire({0, 2})->communicator(0).barrier(), Code::system, {},
                   {"no service"});
    }
    expect_all_usable(cache.acquire({0, 2})->communicators());
  });
}

}  // namespace
}  // namespace unisono::test
