// Who gets into a job that spans hosts, and on which networks it forms.
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <fstream>
#include <map>
#include <thread>

#include "bootstrap/clique_id.hpp"
#include "net/interface.hpp"
#include "support/hosts.hpp"
#include "support/stray.hpp"

namespace unisono::test {
namespace {

class HostsAccess : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

using HostsReach = HostsAccess;

// A store that others can read and write, as PyTorch's.
std::shared_ptr<Store> public_store(const Folder& folder) {
  std::filesystem::create_directories(folder.path);
  chmod(folder.path.c_str(), 0777);
  return file_store(folder.path);
}

Communicator connect_as_torchrun(int rank, int size, const std::string& master) {
  for (const auto& [name, value] :
       std::map<std::string, std::string>{{"RANK", std::to_string(rank)},
                                          {"WORLD_SIZE", std::to_string(size)},
                                          {"LOCAL_WORLD_SIZE", "1"},
                                          {"MASTER_ADDR", master},
                                          {"MASTER_PORT", "29500"}})
    setenv(name.c_str(), value.c_str(), 1);
  return connect(test_options());
}

// Collectives, and sends in both directions, in the group and in those that come from it.
void expect_all_to_work(Communicator comm) {
  Communicator part = comm.split(0, -comm.rank());
  expect_usable(part);
  for (int from = 0; from < part.size(); ++from) {
    std::vector<int> values(50'000, part.rank());
    const int to = (from + 1) % part.size();
    if (part.rank() == from) part.send(values, to);
    if (part.rank() != to) continue;
    part.recv(values, from);
    EXPECT_THAT(values, testing::Each(from));
  }
  part.barrier();
  Communicator next = comm.shrink();
  EXPECT_EQ(next.size(), part.size());
  expect_usable(next);
}

// Process 1 claims rank 1 with another key, and only then does the real rank 1 come.
TEST_F(HostsAccess, AStrangerIsToldWhyAndCostsTheJobNothing) {
  const Hosts hosts(3);
  for (const bool has_token : {false, true}) {
    for (const bool uses_launcher : {false, true}) {
      const Folder folder;
      const Folder other_home;
      const Gate refused;
      hosts.run_ranks({0, 2, 1}, [&](int process) {
        const auto enter = [&] {
          const int rank = std::min(process, 1);
          return uses_launcher ? connect_as_torchrun(rank, 2, "10.0.0.1")
                               : connect(public_store(folder), rank, 2, test_options());
        };
        if (has_token)
          setenv("UNISONO_TOKEN", std::array{"secret", "guess", " secret\n"}.at(process), 1);
        if (process == 1) {
          if (!has_token) setenv("HOME", other_home.path.c_str(), 1);
          EXPECT_FAILS(enter(), Code::invalid_argument, {},
                       {"10.0.0.3", "10.0.0.1", "different keys", "UNISONO_TOKEN"});
          return refused.open();
        }
        if (process == 2) refused.await();
        Communicator comm = enter();
        expect_usable(comm);
      });
    }
  }
}

TEST_F(HostsAccess, ANewcomerWithAnotherKeyIsToldWhyAndCostsTheGroupNothing) {
  const Folder folder;
  const Gate refused;
  Hosts(2).run_ranks({0, 1, 1}, [&](int process) {
    const auto store = public_store(folder);
    if (process == 1) {
      setenv("UNISONO_TOKEN", "guess", 1);
      EXPECT_FAILS(join(store, test_options()), Code::invalid_argument, {}, {"different keys"});
      return refused.open();
    }
    if (process == 2) refused.await();
    Communicator grown = process == 0 ? in_process(1, test_options())[0].grow(1, store)
                                      : join(store, test_options());
    EXPECT_EQ(grown.size(), 2);
    expect_usable(grown);
  });
}

TEST_F(HostsAccess, AnIdThatWasRewrittenInTheStoreLetsNobodyIn) {
  const Folder folder;
  const Folder forged;
  const Gate refused;
  Hosts(3).run_ranks({0, 1, 2}, [&](int process) {
    using namespace internal;
    const auto store = public_store(folder);
    if (process != 1) {
      const auto error = caught([&] {
        Options options = test_options();
        options.interrupted = [&] { return refused.is_open(); };
        connect(store, process, 3, options);
      });
      EXPECT_EQ(error.value().code(), Code::aborted) << error->what();
      return;
    }
    CliqueId id;
    eventually([&] {
      const std::optional<std::string> text = store->get("unisono/root", 0ms);
      return text && !root_addresses_in(id = CliqueId::from_string(*text)).empty();
    });
    std::vector<Address> addresses = root_addresses_in(id);
    addresses.push_back({"10.0.0.77", addresses[0].port});
    public_store(forged)->set("unisono/root", id_of(token_in(id), addresses).to_string(), 1s);
    EXPECT_FAILS(connect(public_store(forged), 1, 3, test_options()), Code::invalid_argument, {},
                 {"different keys"});
    refused.open();
  });
}

TEST_F(HostsAccess, OnlyAStoreThatOthersCanReachNeedsTheKeyFile) {
  const Hosts hosts(2);
  const Folder own;
  const Folder open;
  const Shared<CliqueId> id;
  const Gate made;
  hosts.run_ranks({0, 1}, [&](int rank) {
    setenv("HOME", "/dev/null", 1);
    if (rank == 0) *id = CliqueId::create_across_hosts(), made.open();
    made.await();
    connect(*id, rank, 2, test_options()).barrier();
    connect(file_store(own.path), rank, 2, test_options()).barrier();
  });
  hosts.run_ranks({0, 0}, [&](int rank) {
    setenv("HOME", "/dev/null", 1);
    connect(public_store(open), rank, 2, test_options()).barrier();
  });
  hosts.run_ranks({0, 1}, [&](int rank) {
    connect(public_store(open), rank, 2, test_options()).barrier();
    if (rank != 0) return;
    const std::string key = std::string(std::getenv("HOME")) + "/.config/unisono/key";
    using std::filesystem::perms;
    EXPECT_EQ(std::filesystem::status(key).permissions(), perms::owner_read | perms::owner_write);
    chmod(key.c_str(), 0644);
    EXPECT_FAILS(connect_as_torchrun(0, 2, "10.0.0.1"), Code::system, {},
                 {key, "mode 600", "UNISONO_TOKEN"});
  });
}

TEST_F(HostsAccess, StraysAtEveryPortOfAGroupCostItNothing) {
  const Hosts hosts(2);
  const Folder folder;
  std::filesystem::create_directories(folder.path);
  const StartingLine line;
  hosts.run({0, 1}, [&](Communicator& comm) {
    const std::string list = folder.path / std::to_string(comm.rank());
    hosts.shell(1 - comm.rank(), "ss -Htln | awk '$4 ~ /^\\*:/ { print substr($4, 3) }' >" + list);
    std::vector<internal::Fd> strays;
    std::ifstream ports(list);
    for (uint16_t port = 0; ports >> port;) {
      for (size_t count = 0; count < 150; ++count) {
        strays.push_back(dial_as_stray({hosts.address_of(1 - comm.rank()), port}));
        send(strays.back().get(), std::string(100, 'x').data(), count % 3 * 50, MSG_NOSIGNAL);
      }
    }
    EXPECT_EQ(strays.size(), 300U);
    line.await(2);
    expect_all_to_work(std::move(comm));
  });
}

TEST_F(HostsAccess, TrafficWithAPublicAddressIsEncrypted) {
  Hosts hosts(2);
  const auto expect_over = [&](const char* setting, const std::string& name) {
    const Folder folder;
    hosts.over("tcp").run_ranks({0, 1, 1}, [&](int rank) {
      setenv("UNISONO_ENCRYPT", setting, 1);
      Communicator comm = connect(file_store(folder.path), rank, 3, test_options());
      EXPECT_THAT(comm.to_string(), testing::HasSubstr(name + " on eth0"));
      std::vector<float> values(3 << 20, 1);
      comm.all_reduce(values);
      EXPECT_TRUE(values == std::vector<float>(3 << 20, 3));
      expect_all_to_work(std::move(comm));
    });
  };
  expect_over("", "TCP");
  expect_over("on", "TLS");
  for (const int host : {0, 1})
    hosts.shell(host,
                fmt::format("ip address flush dev eth0; ip address add 198.51.100.{}/24 dev eth0",
                            host + 1));
  expect_over("", "TLS");
  expect_over("off", "TCP");
}

// Replaces /etc/hosts, for this rank alone.
void set_names(const Folder& folder, int rank, const std::string& text) {
  std::filesystem::create_directories(folder.path);
  const std::string path = folder.path / std::to_string(rank);
  std::ofstream(path) << text << '\n';
  ASSERT_EQ(mount(path.c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr), 0);
}

TEST_F(HostsReach, ByANameOfBothFamiliesThoughOneIsFiltered) {
  for (const char* filtered : {"ipv4", "ipv6"}) {
    const Hosts hosts(2);
    const Folder folder;
    for (const int host : {0, 1}) {
      hosts.shell(host, fmt::format("ip address add fd00::{}/64 dev eth0 nodad", host + 1));
      hosts.drop(host, fmt::format("meta nfproto {} meta l4proto tcp", filtered));
    }
    hosts.run_ranks({0, 1}, [&](int rank) {
      set_names(folder, rank, "10.0.0.1 node0\nfd00::1 node0");
      expect_all_to_work(connect_as_torchrun(rank, 2, "node0"));
    });
  }
}

TEST_F(HostsReach, AHostThatCallsItselfLoopback) {
  const Folder folder;
  Hosts(2).run_ranks({0, 1}, [&](int rank) {
    set_names(folder, rank, rank == 0 ? "127.0.1.1 node0" : "10.0.0.1 node0");
    connect_as_torchrun(rank, 2, "node0").barrier();
    connect_as_torchrun(rank, 2, rank == 0 ? "127.0.0.1" : "10.0.0.1").barrier();
  });
}

TEST_F(HostsReach, OverIpv6AloneWithTheSameBridgeOnEachHost) {
  const Hosts hosts(2, /*ipv6=*/true);
  for (const int host : {0, 1}) {
    hosts.shell(
        host,
        "ip link add docker0 up type veth peer name other; ip link set other up; ip address "
        "add 172.17.0.1/16 dev docker0; ip route add default dev docker0");
  }
  hosts.run({0, 1}, [](Communicator& comm) { expect_all_to_work(std::move(comm)); });
}

// Host 0 is known as 10.0.0.99, and cannot be reached at its own address. Nothing can dial host 1.
TEST_F(HostsReach, ThroughNatAtBothEnds) {
  Hosts hosts(2);
  hosts.shell(
      1,
      "nft 'add table ip n; add chain ip n before { type filter hook output priority -300; }; "
      "add rule ip n before ip daddr 10.0.0.1 drop; "
      "add chain ip n o { type nat hook output priority -100; }; "
      "add rule ip n o ip daddr 10.0.0.99 dnat to 10.0.0.1'");
  hosts.drop(1, "tcp flags == syn");
  hosts.over("tcp").run_ranks({0, 1}, [](int rank) {
    Communicator comm = connect_as_torchrun(rank, 2, rank == 0 ? "127.0.0.1" : "10.0.0.99");
    EXPECT_THAT(comm.to_string(), testing::HasSubstr("TLS"));
    expect_all_to_work(std::move(comm));
  });
}

}  // namespace
}  // namespace unisono::test
