// Groups across hosts: their results, their traffic, and their set-up.
#include "support/hosts.hpp"

#include <dlfcn.h>

#include <csignal>
#include <numeric>

#include "core/errors.hpp"
#include "support/conformance.hpp"

namespace unisono::test {
namespace {

using Layout = std::vector<int>;

class AcrossHosts : public testing::TestWithParam<Layout> {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }

  static void run(const std::function<void(Communicator&)>& body) {
    Hosts(std::ranges::max(GetParam()) + 1).run(GetParam(), body);
  }
};

INSTANTIATE_TEST_SUITE_P(, AcrossHosts,
                         testing::Values(Layout{0, 1}, Layout{0, 0, 1, 1}, Layout{0, 0, 0, 1, 1},
                                         Layout{0, 0, 1, 1, 2, 2, 3, 3},
                                         Layout{0, 1, 2, 2, 0, 1, 0}),
                         [](const auto& layout) {
                           std::string name = "on";
                           for (const int host : layout.param) name += std::to_string(host);
                           return name;
                         });

TEST_P(AcrossHosts, SmallCalls) {
  run([](Communicator& comm) {
    conformance::small_calls(conformance::on_host(comm));
    conformance::all_forms(conformance::on_host(comm, async), 33);
    conformance::odd_counts_and_offsets(conformance::on_host(comm));
  });
}

TEST_P(AcrossHosts, CallsOfSeveralChunks) {
  run([](Communicator& comm) {
    conformance::all_forms(conformance::on_host(comm), 9001);
    conformance::several_chunks(conformance::on_host(comm), 640 << 10, comm.size());
    const SymmetricTrials symmetric(comm, 8 << 20);
    conformance::all_forms(conformance::on_host(comm), 19'001);
  });
}

TEST_P(AcrossHosts, EveryDTypeAndOp) {
  run([](Communicator& comm) {
    conformance::every_dtype_and_op(conformance::on_host(comm));
    conformance::every_dtype_and_op([&](Scenario scenario) {
      scenario.count = (70'000 / size_of(scenario.dtype)) + 1;
      if (scenario.seed % 7 == 0) check(comm, scenario);
    });
  });
}

TEST_P(AcrossHosts, SplitIntoPartsOnOneHostOrSeveral) {
  run([](Communicator& comm) {
    Communicator one_host = comm.split(GetParam()[comm.rank()]);
    Communicator across_hosts =
        comm.split(comm.size() > 2 && comm.rank() == 1 ? no_color : 0, -comm.rank());
    comm = {};
    EXPECT_THAT(one_host.to_string(), testing::Not(testing::HasSubstr("hosts")));
    expect_usable(one_host);
    if (across_hosts) conformance::all_forms(conformance::on_host(across_hosts), 9001);
  });
}

// The tree of hosts has a second level from 9 hosts on, and a third from 33.
TEST(ManyHosts, GiveTheReferencesBits) {
  REQUIRE_HOSTS();
  Layout one_each(34);
  std::iota(one_each.begin(), one_each.end(), 0);
  for (const Layout& layout : {Layout{0, 0, 1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 9, 1, 10}, one_each}) {
    Hosts(layout.back() + 1).run(layout, [](Communicator& comm) {
      for (const Collective collective : all_collectives()) {
        const size_t count = shape_of(collective).in.per_rank || shape_of(collective).out.per_rank
                                 ? 1001
                                 : (comm.size() < 32 ? 300'001 : 20'001);
        check(comm, {.collective = collective, .count = count, .seed = 1});
      }
    });
  }
}

TEST(Traffic, ASmallCallIsOneSegmentEachWay) {
  REQUIRE_HOSTS();
  Hosts(2).over("tcp").run({0, 1}, [](Communicator& comm) {
    constexpr uint64_t kCalls = 2000;
    std::array value{1};
    const int peer = 1 - comm.rank();
    const auto ping_pong = [&] {
      if (comm.rank() == 0) comm.send(value, peer);
      comm.recv(value, peer);
      if (comm.rank() == 1) comm.send(value, peer);
    };
    for (const auto& call : {std::function<void()>(ping_pong),
                             std::function<void()>([&] { comm.all_reduce(value, Op::max); })}) {
      const uint64_t before = Hosts::segments_sent();
      for (uint64_t done = 0; done < kCalls; ++done) call();
      // A rank that is kept waiting also asks after its peer.
      EXPECT_THAT(Hosts::segments_sent() - before,
                  testing::AllOf(testing::Ge(kCalls - 1), testing::Le(kCalls * 3 / 2)));
    }
  });
}

TEST(Traffic, SizeAndCollectiveChooseTheAlgorithm) {
  REQUIRE_HOSTS();
  Hosts(2).run({0, 0, 1}, [](Communicator& comm) {
    const auto algorithm_of = [&](const Scenario& scenario) {
      check(comm, scenario);
      return comm.last_algorithm();
    };
    EXPECT_EQ(algorithm_of({.count = 1 << 20}), Algorithm::two_shot);
    EXPECT_EQ(algorithm_of({.count = 1}), Algorithm::one_shot);
    EXPECT_EQ(algorithm_of({.collective = Collective::all_to_all, .count = 100'000}),
              Algorithm::direct);
  });
}

TEST(Traffic, ConsecutiveRanksSendWhatOneRankAHostWould) {
  REQUIRE_HOSTS();
  for (const Layout& layout :
       {Layout{0, 1, 2}, Layout{0, 0, 1, 1, 2, 2}, Layout{0, 0, 0, 0, 1, 1, 1, 1}}) {
    const int hosts = layout.back() + 1;
    Hosts(hosts).run(layout, [&](Communicator& comm) {
      std::vector<float> values(3 << 20);
      comm.barrier();
      const uint64_t before = Hosts::bytes_sent();
      comm.barrier();
      comm.all_reduce(values);
      comm.barrier();
      const double least = 2.0 * (12 << 20) * (hosts - 1) / hosts;
      EXPECT_THAT(static_cast<double>(Hosts::bytes_sent() - before) / least,
                  testing::AllOf(testing::Ge(1), testing::Le(1.1)));
    });
  }
}

// The link is slow, so each connection has a backlog, and a lane's pieces overtake another's.
TEST(Traffic, LargeCallsOnASlowLinkSpreadOverSeveralConnections) {
  REQUIRE_HOSTS();
  const Hosts hosts(2);
  for (const int host : {0, 1})
    hosts.shell(host, "tc qdisc add dev eth0 root tbf rate 800mbit burst 64k limit 8m");
  hosts.run({0, 1}, [](Communicator& comm) {
    const auto descriptors = [] {
      return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
    };
    expect_usable(comm);
    const auto before = descriptors();
    std::vector<int> sent(5'000'003);
    std::vector<int> received(sent.size());
    std::iota(sent.begin(), sent.end(), 0);
    for (int turn = 0; turn < 2; ++turn) {
      comm.group(
          {Transfer::send(sent, 1 - comm.rank()), Transfer::recv(received, 1 - comm.rank())});
      EXPECT_TRUE(received == sent);
      comm.all_reduce(received, Op::max);
      EXPECT_TRUE(std::exchange(received, std::vector<int>(sent.size())) == sent);
    }
    EXPECT_GE(descriptors(), before + 8);
    comm.barrier();
  });
}

TEST(HostsMemory, OneSidedCallsReachOnlyTheirOwnHost) {
  REQUIRE_HOSTS();
  Hosts(2).run({0, 1, 0, 1}, [](Communicator& comm) {
    auto words = comm.allocate<uint64_t>(2);
    const int local_peer = (comm.rank() + 2) % 4;
    const int remote_peer = (comm.rank() + 1) % 4;
    const std::array<uint64_t, 1> mine{static_cast<uint64_t>(comm.rank())};
    comm.put_signal(words.slice(1, 1), mine, words.data(), 1, SignalOp::set, local_peer);
    comm.wait_signal(words.data(), Compare::eq, 1, local_peer);
    EXPECT_EQ(words[1], static_cast<uint64_t>(local_peer));
    EXPECT_EQ(words.peer(local_peer)[1], mine[0]);
    EXPECT_FAILS(comm.put(words.slice(1, 1), mine, remote_peer), Code::unsupported, {comm.rank()},
                 {"another host"});
    EXPECT_FAILS(words.peer(remote_peer), Code::unsupported, {}, {"another host"});
    EXPECT_FAILS(comm.allocate<float>(comm.rank() == 3 ? 1 : 2), Code::mismatch, {3});
  });
}

class HostsConnect : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

void expect_spanning(Communicator comm, const std::string& interface = "eth0") {
  EXPECT_THAT(comm.to_string(),
              testing::AllOf(testing::HasSubstr("2 hosts"), testing::HasSubstr("on " + interface)));
  expect_usable(comm);
}

void set_all(const std::map<std::string, std::string>& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

TEST_F(HostsConnect, UsesTheInterfaceThatReachesTheStoreOnIpv4AndIpv6) {
  for (const bool ipv6 : {false, true}) {
    const Hosts hosts(2, ipv6);
    for (const int host : {0, 1})
      hosts.shell(host,
                  "ip link add decoy up type veth peer name other; ip address add 10.9.0.1/24 dev "
                  "decoy; ip route add default dev decoy");
    hosts.run_ranks({0, 1, 1, 0}, [&](int rank) {
      const std::string store = ipv6 ? "tcp://[fd00::1]:5000" : "tcp://10.0.0.1:5000";
      set_all({{"UNISONO_RANK", std::to_string(rank)},
               {"UNISONO_SIZE", "4"},
               {"UNISONO_STORE", store},
               {"UNISONO_TOKEN", "x"}});
      for (int again = 0; again < 3; ++again) expect_spanning(connect(test_options()));
    });
  }
}

TEST_F(HostsConnect, AVariableNamesTheInterface) {
  const Hosts hosts(2);
  const Folder folder;
  for (const int host : {0, 1})
    hosts.shell(host,
                "ip link add decoy up type veth peer name other; ip link set other up; ip address "
                "add 10.9.0." +
                    std::to_string(host + 1) + "/24 dev decoy; ip route add default dev decoy");
  hosts.run_ranks({0, 1}, [&](int rank) {
    const auto store = file_store(folder.path);
    expect_spanning(connect(store, rank, 2, test_options()));
    setenv("UNISONO_INTERFACE", "decoy", 1);
    EXPECT_FAILS(connect(store, rank, 2, {.timeout = 1500ms}), Code::timeout, {1 - rank},
                 {"10.9.0.1"});
    setenv("UNISONO_INTERFACE", rank == 1 ? "eth7" : "eth0", 1);
    EXPECT_FAILS(connect(prefixed_store(store, "2"), rank, 2, test_options()),
                 Code::invalid_argument, {1}, {"eth7", "eth0 (10.0.0.2)"});
    setenv("UNISONO_INTERFACE", "eth0", 1);
    expect_spanning(connect(prefixed_store(store, "2"), rank, 2, test_options()));
  });
}

TEST_F(HostsConnect, UsesABridgeOrALabelledAddress) {
  const Hosts hosts(2);
  hosts.shell(0, "ip address add 10.0.0.9/24 dev eth0 label eth0:1");
  hosts.shell(1,
              "ip address flush dev eth0; ip link add br0 up type bridge; ip link set eth0 master "
              "br0; ip address add 10.0.0.2/24 dev br0; sleep 1");
  const Folder folder;
  hosts.run_ranks({0, 1}, [&](int rank) {
    if (rank == 0) setenv("UNISONO_INTERFACE", "10.0.0.9", 1);
    expect_spanning(connect(file_store(folder.path), rank, 2, test_options()),
                    rank == 0 ? "eth0)" : "br0");
  });
}

TEST_F(HostsConnect, SaysWhatIsWrongWithRankZeroOrAForkedChild) {
  const Folder folder;
  Hosts(2).over("ucx").run_ranks({0, 1}, [&](int rank) {
    const auto join = [&](const char* prefix) {
      return connect(prefixed_store(file_store(folder.path), prefix), rank, 2, test_options());
    };
    if (rank == 0) setenv("UNISONO_INTERFACE", "eth7", 1);
    EXPECT_FAILS(join("a"), Code::invalid_argument, {0}, {"eth7"});
    unsetenv("UNISONO_INTERFACE");
#if !defined(__SANITIZE_THREAD__)  // which cannot follow a child whose parent has threads
    const Communicator comm = join("b");
    const Child child([&] {
      if (rank == 1) {
        EXPECT_FAILS(join("c"), Code::unsupported, {1}, {"forked"});
      }
    });
    if (rank == 0) {
      EXPECT_FAILS(join("c"), Code::unsupported, {1}, {"forked"});
    }
#endif
  });
}

TEST_F(HostsConnect, UsesUcxOnlyIfAllRanksAskForIt) {
  const Folder folder;
  Hosts(2).run_ranks({0, 1}, [&](int rank) {
    int groups = 0;
    const auto join_with = [&](const char* first, const char* second) {
      setenv("UNISONO_TRANSPORT", rank == 0 ? first : second, 1);
      return connect(prefixed_store(file_store(folder.path), std::to_string(groups++)), rank, 2,
                     test_options());
    };
    const auto expect_over = [](Communicator comm, const std::string& name) {
      EXPECT_THAT(comm.split(0).to_string(), testing::HasSubstr("2 hosts, " + name));
      expect_usable(comm);
    };
    expect_over(join_with("ucx", " UCX "), "UCX");
    expect_over(join_with("ucx", "tcp"), "TCP");
    expect_over(join_with("tcp", "ucx"), "TCP");
    EXPECT_FAILS(join_with("tcp", "udp"), Code::invalid_argument, {1}, {"udp", "tcp or ucx"});
    setenv("UCX_NET_DEVICES", "eth0", 1);
    expect_over(join_with("", ""), "TCP");
    if (rank == 1) unsetenv("UCX_TLS");
    EXPECT_FAILS(join_with("ucx", "ucx"), Code::unsupported, {1}, {"no active RDMA port"});
    if (rank == 0) setenv("UNISONO_ENCRYPT", "on", 1);
    EXPECT_FAILS(join_with("ucx", "ucx"), Code::invalid_argument, {0}, {"cannot encrypt"});
  });
}

TEST_F(HostsConnect, UnderTorchrunAndSlurm) {
  Hosts(2).run_ranks({0, 0, 1, 1}, [](int rank) {
    set_all({{"SLURM_PROCID", std::to_string(rank)},
             {"SLURM_STEP_NUM_TASKS", "4"},
             {"SLURM_JOB_ID", "7"},
             {"SLURM_STEP_ID", "0"},
             {"PMI_RANK", std::to_string(rank)},
             {"PMI_SIZE", "4"},
             {"SLURM_STEP_NUM_NODES", "2"},
             {"SLURM_STEP_NODELIST", "10.0.[0].[1-2],other"}});
    expect_spanning(connect(test_options()));
    set_all({{"RANK", std::to_string(rank)},
             {"WORLD_SIZE", "4"},
             {"LOCAL_WORLD_SIZE", "2"},
             {"MASTER_ADDR", "10.0.0.1"},
             {"MASTER_PORT", "29500"}});
    expect_spanning(connect(test_options()));
  });
}

TEST_F(HostsConnect, ByAnIdOrAsACliqueOfThreads) {
  const Shared<CliqueId> id;
  const Gate made;
  const Folder folder;
  Hosts(2).run_ranks({0, 1}, [&](int node) {
    if (node == 0) *id = CliqueId::create_across_hosts(), made.open();
    made.await();
    for (int again = 0; again < 2; ++again) expect_spanning(connect(*id, node, 2, test_options()));

    Collectives collectives;
    collectives.initialize_topology({node, 2, 2, file_store(folder.path)});
    CliqueCache cliques(collectives, test_options());
    const auto clique = cliques.acquire({3, 0, 1, 2});
    run_ranks(Placement::threads, 2, [&](int device) {
      conformance::all_forms(conformance::on_host(clique->communicator((2 * node) + device)), 9001);
    });
  });
}

TEST_F(HostsConnect, NamesTheRankThatIsAbsentOrWrong) {
  const Hosts hosts(2);
  const Folder folder;
  hosts.run_ranks({0, 0, 1, 1}, [&](int rank) {
    const auto store = [&](const char* prefix) {
      return prefixed_store(file_store(folder.path), prefix);
    };
    EXPECT_FAILS(connect(store("a"), rank, 5, {.timeout = 2s}), Code::timeout, {4});
    EXPECT_FAILS(connect(store("b"), rank, rank == 3 ? 5 : 4, test_options()), Code::mismatch, {3},
                 {"size 5"});
    for (const int wrong : {0, 1, 2}) {
      EXPECT_FAILS(connect(store(std::to_string(wrong).c_str()), rank, 4,
                           {.timeout = 60s, .max_channels = rank == wrong ? -1 : 0}),
                   Code::invalid_argument, {wrong}, {"max_channels"});
    }
    expect_spanning(connect(store("a"), rank, 4, test_options()));
  });
}

// Counts the bytes of the values written and read. A poll that finds nothing adds none.
class CountingStore final : public Store {
 public:
  CountingStore(std::shared_ptr<Store> store, std::atomic<size_t>& bytes)
      : store_(std::move(store)), bytes_(bytes) {}

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds timeout) override {
    bytes_ += value.size();
    store_->set(key, value, timeout);
  }

  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override {
    std::optional<std::string> value = store_->get(key, timeout);
    if (value && keys_.emplace(key).second) bytes_ += value->size();
    return value;
  }

 private:
  std::shared_ptr<Store> store_;
  std::atomic<size_t>& bytes_;
  std::set<std::string> keys_;
};

TEST_F(HostsConnect, AsksLittleOfTheStoreAndConnectsLazily) {
  const Hosts hosts(16);
  const Folder folder;
  const Shared<std::atomic<size_t>> bytes;
  hosts.run_ranks(
      {0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, [&](int rank) {
        Communicator comm =
            connect(std::make_shared<CountingStore>(file_store(folder.path), *bytes), rank, 20,
                    test_options());
        // Host 0 needs no connection to host 5: they are not neighbours in the set-up tree, in
        // recursive doubling or in failure detection.
        if (rank == 0)
          hosts.shell(0, "found=$(ss -Htn state established dst 10.0.0.6) && test -z \"$found\"");
        expect_usable(comm);
      });
  EXPECT_LE(*bytes, 20U * 600);
}

TEST_F(HostsConnect, LoadsUcxOnlyToUseItAndLeavesSignalsAlone) {
  const auto is_loaded = [] { return dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD) != nullptr; };
  const auto handlers = [] {
    std::vector<sighandler_t> all;
    for (const int signal : {SIGSEGV, SIGBUS, SIGHUP, SIGALRM}) {
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  const auto before = handlers();
  const auto expect_not_loaded = [&](Communicator& /*comm*/) { EXPECT_FALSE(is_loaded()); };
  Hosts hosts(2);
  hosts.over("tcp").run({0, 1}, expect_not_loaded);
  hosts.over("ucx").run({0, 0}, expect_not_loaded);
  hosts.run({0, 1}, [&](Communicator& /*comm*/) {
    EXPECT_TRUE(is_loaded());
    EXPECT_EQ(handlers(), before);
    EXPECT_EQ(std::getenv("UCX_MEM_EVENTS"), nullptr);
  });
}

}  // namespace
}  // namespace unisono::test
