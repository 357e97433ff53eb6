// Links and addresses, ranks that run out of descriptors or memory, and UCX's other users.
#include <dlfcn.h>
#include <fcntl.h>

#include <csignal>

#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "support/hosts.hpp"
#include "support/limit.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

class HostsNetwork : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

Communicator connect_at(const std::string& store, int rank, const Options& options) {
  setenv("UNISONO_RANK", std::to_string(rank).c_str(), 1);
  setenv("UNISONO_SIZE", "2", 1);
  setenv("UNISONO_STORE", store.c_str(), 1);
  setenv("UNISONO_TOKEN", "x", 1);
  return connect(options);
}

TEST_F(HostsNetwork, WaitsForALinkToComeUp) {
  const Hosts hosts(2);
  for (const int host : {0, 1}) {
    hosts.shell(host, "ip link set eth0 down");
    const Child mender([&] { hosts.shell(host, "sleep 0.5; ip link set eth0 up"); });
    hosts.run({0, 1}, expect_usable);
  }
}

TEST_F(HostsNetwork, NamesTheOwnLinkThatNeverComesUp) {
  const Hosts hosts(2);
  hosts.shell(1, "ip link set eth0 down");
  const Folder folder;
  hosts.run_ranks({0, 1}, [&](int rank) {
    EXPECT_FAILS(connect(file_store(folder.path), rank, 2, {.timeout = 1s}), Code::timeout,
                 {1 - rank},
                 {rank == 1 ? "eth0 (10.0.0.2) is not running" : "cannot reach 10.0.0.1"});
  });
  hosts.run_ranks({1}, [](int /*rank*/) {
    EXPECT_FAILS(connect_at("tcp://10.0.0.1:5000", 1, {.timeout = 200ms}), Code::timeout, {0},
                 {"eth0 (10.0.0.2) is not running"});
  });
}

TEST_F(HostsNetwork, UsesASecondAddressWithOrWithoutALabel) {
  const Hosts hosts(2);
  // Both hosts have the same first address, so it reaches neither.
  for (const int host : {0, 1}) {
    hosts.shell(host, fmt::format("ip address flush dev eth0; ip address add 10.2.0.1/24 dev eth0; "
                                  "ip address add {}/24 dev eth0 {}",
                                  hosts.address_of(host), host == 0 ? "" : "label eth0:1"));
  }
  hosts.run_ranks({0, 1}, [](int rank) {
    Communicator comm = connect_at("tcp://10.0.0.1:5000", rank, test_options());
    Communicator part = comm.split(0);
    expect_usable(part);
  });
}

TEST_F(HostsNetwork, UsesASecondIpv6AddressThatIsStillTentative) {
  const Hosts hosts(2, /*ipv6=*/true);
  // The kernel lists the newest address first.
  hosts.shell(0, "ip address add fd00::9/64 dev eth0; ip address add fd02::1/64 dev eth0 nodad");
  hosts.run_ranks({0, 1}, [](int rank) {
    Communicator comm = connect_at("tcp://[fd00::9]:5000", rank, test_options());
    expect_usable(comm);
  });
}

TEST_F(HostsNetwork, EveryIdleConnectionHasAKeepAliveWithinAMinute) {
  Hosts hosts(2);
  const StartingLine line;
  hosts.over("tcp").run({0, 1}, [&](Communicator& comm) {
    expect_usable(comm);
    line.await(2);
    hosts.shell(comm.rank(),
                "sleep 0.3; all=$(ss -Htno state established); test -n \"$all\"; "
                "! echo \"$all\" | grep -v 'keepalive,[0-9]*sec'");
    line.await(2);
  });
}

// Takes all of the process's descriptors but `left`.
class DescriptorHog {
 public:
  explicit DescriptorHog(int left) {
    while (internal::Fd next{open("/dev/null", O_RDONLY)}) held_.push_back(std::move(next));
    held_.resize(held_.size() - left);
  }

 private:
  Limit limit_{RLIMIT_NOFILE, 256};
  std::vector<internal::Fd> held_;
};

// Runs connect, a collective and a split on two hosts, with `restrict` applied on rank 1. Expects
// both ranks to succeed, or to name rank 1 with `phrase`. Returns whether they succeeded.
bool succeeds_or_names_rank_one(const Hosts& hosts, const char* phrase,
                                const std::function<std::shared_ptr<void>()>& restrict) {
  const Folder folder;
  const Shared<std::atomic<int>> successes;
  hosts.run_ranks({0, 1}, [&](int rank) {
    std::shared_ptr<void> restriction = rank == 1 ? restrict() : nullptr;
    const auto error = internal::caught([&] {
      Communicator comm = connect(file_store(folder.path), rank, 2, {.timeout = 5s});
      comm.barrier();
      // A call may fail on rank 1 alone. Rank 0 learns why from its next call in the same group.
      Communicator part = comm.split(0);
      part.barrier();
      part.barrier();
    });
    restriction.reset();
    if (!error) return void(++*successes);
    EXPECT_THAT(error->ranks(), testing::ElementsAre(1)) << error->what();
    EXPECT_THAT(error->what(), testing::ContainsRegex(phrase));
  });
  return *successes == 2;
}

TEST_F(HostsNetwork, ARankShortOfDescriptorsInSetUpSaysSo) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  const Hosts hosts(2);
  for (int left = 1; left < 100 && !HasFailure(); ++left) {
    SCOPED_TRACE(left);
    if (succeeds_or_names_rank_one(hosts, "Too many open files",
                                   [&] { return std::make_shared<DescriptorHog>(left); }))
      return;
  }
  ADD_FAILURE() << "it never succeeded";
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // which map much themselves
TEST_F(HostsNetwork, ARankShortOfMemoryInSetUpSaysSo) {
  const Hosts hosts(2);
  for (size_t left = 20; left < 600 && !HasFailure(); left += 3) {
    SCOPED_TRACE(left);
    if (succeeds_or_names_rank_one(hosts, "memory|thread", [&] {
          return std::make_shared<Limit>(RLIMIT_AS, mapped_bytes() + (left << 20));
        }))
      return;
  }
  ADD_FAILURE() << "it never succeeded";
}
#endif

TEST_F(HostsNetwork, ARankWithNoDescriptorToConnectOrAcceptSaysSo) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  const Hosts hosts(3);
  for (const int sender : {3, 5}) {
    const StartingLine line;
    hosts.run({0, 0, 1, 1, 2, 2}, [&](Communicator& comm) {
      std::optional<DescriptorHog> hog;
      line.await(6);
      if (comm.rank() == 3) hog.emplace(0);
      line.await(6);
      const auto error = internal::caught([&] {
        std::array<int, 1> value{};
        if (comm.rank() == sender) comm.send(value, 8 - sender);
        if (comm.rank() == 8 - sender) comm.recv(value, sender);
        while (true) comm.barrier();
      });
      hog.reset();
      EXPECT_FAILS(throw Error(error.value()), Code::system, {3}, {"ulimit -n"});
    });
  }
}

TEST_F(HostsNetwork, MoreClientsThanSpareDescriptorsAbortNobody) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  constexpr int kRanks = 12;
  std::vector<int> layout(kRanks, 0);
  layout.back() = 1;
  const StartingLine line;
  Hosts(2).run(layout, [&](Communicator& comm) {
    std::optional<DescriptorHog> hog;
    line.await(kRanks);
    if (comm.rank() == kRanks - 1) hog.emplace(0);
    line.await(kRanks);
    const auto error = internal::caught([&] {
      std::array<int, 1> value{};
      if (!hog) comm.send(value, kRanks - 1);
      while (true) comm.barrier();
    });
    line.await(kRanks);
    hog.reset();
    EXPECT_FAILS(throw Error(error.value()), Code::system, {kRanks - 1}, {"ulimit -n"});
  });
}

TEST_F(HostsNetwork, ARankShortOfDescriptorsInAShrinkSaysSoAndIsLeftOut) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  const Hosts hosts(3);
  for (const bool in_the_vote : {false, true}) {
    const StartingLine line;
    hosts.run({0, 1, 2}, [&](Communicator& comm) {
      line.await(3);
      if (comm.rank() != 0) {
        line.await(3);
        Communicator rest = comm.shrink();
        EXPECT_THAT(rest.parent_ranks(), testing::ElementsAre(1, 2));
        expect_usable(rest);
      } else {
        // The vote polls for interrupts, and the opening of the endpoint before it does not.
        std::optional<DescriptorHog> hog;
        if (!in_the_vote) hog.emplace(4);
        Options options = test_options();
        options.interrupted = [&] {
          if (!hog) hog.emplace(0);
          return false;
        };
        EXPECT_FAILS(comm.shrink(options), Code::system, {0}, {"ulimit -n"});
        hog.reset();
        line.await(3);
      }
      line.await(3);
    });
  }
}

template <class Function>
Function* ucx_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libucp.so.0", RTLD_NOW), name));
}

// Subscribes to munmap, as a registration cache does.
bool ucx_reports_unmapping() {
  constexpr int kUnmapped = 1 << 17;
  using Callback = void (*)(int, void*, void*);
  static std::atomic<bool> reported;
  const Callback note = [](int, void*, void*) { reported = true; };
  ucx_function<int8_t(int, int, Callback, void*)>("ucm_set_event_handler")(kUnmapped, 0, note,
                                                                           nullptr);
  reported = false;
  {
    const internal::Mapping mapped_and_unmapped(internal::Fd(), 4096);
  }
  return reported;
}

bool has_handler(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

TEST_F(HostsNetwork, TheSitesUcxSettingsWin) {
  const Hosts hosts(2);
  const Folder site;
  std::filesystem::create_directory(site.path);
  std::ofstream(site.path / "ucx.conf")
      << "UCX_TCP_PORT_RANGE=7000-7009\nUCX_TCP_KEEPIDLE=10s\nUCX_MEM_EVENTS=n\n"
         "UCX_DEBUG_SIGNO=SIGHUP\nUCX_TCP_RX_SEG_SIZE=64K\n";
  const Folder folder;
  hosts.run_ranks({0, 1}, [&](int rank) {
    setenv("UNISONO_TRANSPORT", "ucx", 1);
    setenv("UCX_CONFIG_DIR", site.path.c_str(), 1);
    Communicator comm = connect(file_store(folder.path), rank, 2, test_options());
    expect_usable(comm);
    if (rank == 0) hosts.shell(0, "ss -Htno | grep ':700.*keepalive' >/dev/null");
    comm.barrier();
    EXPECT_TRUE(has_handler(SIGHUP));
    EXPECT_FALSE(ucx_reports_unmapping());
  });
}

TEST_F(HostsNetwork, AnotherUserOfUcxKeepsItsSettings) {
  const Folder folder;
  Hosts(2).over("ucx").run_ranks({0, 1}, [&](int rank) {
#if defined(__SANITIZE_THREAD__)  // UCX's hooks crash its next thread, in any program
    if (rank == 0) setenv("UCX_MEM_EVENTS", "n", 1);
#endif
    // On rank 0, the other user comes first.
    if (rank == 0) dlopen("libucp.so.0", RTLD_NOW);
    Communicator comm = connect(file_store(folder.path), rank, 2, test_options());
    expect_usable(comm);
    EXPECT_EQ(has_handler(SIGHUP), rank == 0);
    std::array<char, 64> level{};
    ucx_function<int8_t(const char*, char*, size_t)>("ucs_global_opts_get_value")(
        "LOG_LEVEL", level.data(), level.size());
    EXPECT_STREQ(level.data(), "WARN");
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // which replace munmap
    EXPECT_TRUE(ucx_reports_unmapping());
#endif
  });
}

}  // namespace
}  // namespace unisono::test
