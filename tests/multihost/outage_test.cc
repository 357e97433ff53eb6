// Links that are down, rejected or slow for a while, and ranks that close across them.
#include <thread>

#include "support/hosts.hpp"

namespace unisono::test {
namespace {

class HostsOutage : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }
};

void slow_down(const Hosts& hosts, int host, const char* rate) {
  hosts.shell(host,
              fmt::format("tc qdisc add dev eth0 root tbf rate {} burst 32k latency 100ms", rate));
}

TEST_F(HostsOutage, OfAnyKindAtEitherEndIsRiddenOutByConnectionsYetToOpen) {
  Hosts hosts(2);
  for (const int host : {0, 1}) {
    for (const std::string kind : {"down", "drop", "reject"}) {
      SCOPED_TRACE(kind);
      const StartingLine line;
      hosts.over("tcp").run({0, 1}, [&](Communicator& comm) {
        Communicator part = comm.split(0);
        line.await(2);
        std::jthread mender;
        if (comm.rank() == 0) {
          kind == "down" ? hosts.shell(host, "ip link set eth0 down")
                         : hosts.filter(host, "meta l4proto tcp " + kind);
          mender = std::jthread(
              [&] { hosts.shell(host, "sleep 0.3; nft flush ruleset; ip link set eth0 up"); });
        }
        line.await(2);
        std::array value{comm.rank()};
        comm.rank() == 0 ? part.send(value, 1) : part.recv(value, 0);
        EXPECT_EQ(value[0], 0);
        expect_usable(part);
        EXPECT_TRUE(part.health());
        EXPECT_TRUE(comm.health());
        line.await(2);
      });
    }
  }
}

TEST_F(HostsOutage, OfALinkIsRiddenOutByAShrinkOverUcx) {
  Hosts hosts(2);
  hosts.over("ucx").run({0, 1}, [&](Communicator& comm) {
    std::jthread mender;
    if (comm.rank() == 0) {
      hosts.shell(0, "ip link set eth0 down");
      mender = std::jthread([&] { hosts.shell(0, "sleep 0.5; ip link set eth0 up"); });
    }
    Communicator next = comm.shrink();
    EXPECT_EQ(next.size(), 2);
    expect_usable(next);
  });
}

// The kernel resends after 3 s, and then not until 6.2 s. Ranks 0 and 3 hear of the link's return
// only from the ranks that they wait for.
TEST_F(HostsOutage, ThatEndsBeforeTheTimeOutButLongBeforeTheKernelResends) {
  Hosts hosts(3);
  const StartingLine line;
  hosts.over("tcp").run({0, 1, 2, 2}, [&](Communicator& comm) {
    std::array value{comm.rank()};
    Communicator pair = comm.split(comm.rank() == 1 || comm.rank() == 2 ? 0 : no_color);
    const auto pass = [&] {
      return pair.rank() == 0 ? pair.send(value, 1)
                              : pair.recv(value, 0, async.with_timeout(4500ms));
    };
    if (pair) pass().wait();
    expect_usable(comm);
    line.await(4);
    std::jthread mender;
    if (comm.rank() == 0) {
      hosts.drop(2, "meta l4proto tcp");
      mender = std::jthread([&] { hosts.shell(2, "sleep 3.7; nft flush ruleset"); });
    }
    line.await(4);
    const Future transfer = pair ? pass() : Future();
    comm.barrier(with_timeout(4500ms));
    transfer.wait();
    line.await(4);
  });
}

// The sender's door has closed by the time that the link is back, or its process has ended.
TEST_F(HostsOutage, IsRiddenOutThoughThePeerHasFinished) {
  Hosts hosts(2);
  for (const bool is_killed : {false, true}) {
    const StartingLine line;
    hosts.over("tcp").run({0, 1}, [&](Communicator& comm) {
      const int rank = comm.rank();
      std::array value{rank};
      rank == 1 ? comm.send(value, 0) : comm.recv(value, 1);
      line.await(2);
      std::jthread mender;
      if (rank == 0) {
        for (const int host : {0, 1}) hosts.drop(host, "meta l4proto tcp");
        mender = std::jthread([&] {
          hosts.shell(0, "sleep 3.7; nft flush ruleset");
          hosts.mend(1);
        });
      }
      line.await(2);
      value[0] = rank;
      rank == 1 ? comm.send(value, 0) : comm.recv(value, 1, with_timeout(4500ms));
      EXPECT_EQ(value[0], 1);
      if (rank == 1 && is_killed) die();
    });
  }
}

// The third host takes no part in moving the data, and waits in the barrier all the while.
TEST_F(HostsOutage, ASlowLinkWhoseDataMovesTimesNobodyOut) {
  Hosts hosts(3);
  slow_down(hosts, 0, "16mbit");
  hosts.over("tcp").run({0, 0, 1, 2}, [](Communicator& comm) {
    std::vector<int> values(1 << 20, comm.rank());
    std::vector<int> received(1 << 20);
    comm.barrier();
    comm.permute(values, received, comm.rank() == 2 ? std::optional(1) : std::nullopt,
                 comm.rank() == 1 ? std::vector{2} : std::vector<int>(), with_timeout(1s));
    comm.barrier(with_timeout(1s));
    EXPECT_EQ(received.back(), comm.rank() == 2 ? 1 : 0);
  });
}

TEST_F(HostsOutage, NoCallIsLateWhileARequestIsStillOnTheWay) {
  Hosts hosts(2);
  slow_down(hosts, 0, "16mbit");
  hosts.shell(0, "echo 4096 8000000 8000000 >/proc/sys/net/ipv4/tcp_wmem");
  hosts.over("tcp").run({0, 1}, [](Communicator& comm) {
    std::vector<int> request(1 << 20);
    std::array reply{comm.rank()};
    comm.barrier();
    comm.rank() == 0 ? comm.send(request, 1, with_timeout(1s))
                     : comm.recv(request, 0, with_timeout(1s));
    comm.rank() == 0 ? comm.recv(reply, 1, with_timeout(1s)) : comm.send(reply, 0);
    EXPECT_EQ(reply[0], 1);
    comm.rank() == 0 ? comm.send(request, 1) : comm.recv(request, 0);
    comm.barrier(with_timeout(1s));
  });
}

TEST_F(HostsOutage, ARankThatHasClosedHasDeliveredThoughItsNetworkGoes) {
  for (const bool is_send : {false, true}) {
    Hosts hosts(2);
    slow_down(hosts, 0, "4mbit");
    hosts.shell(0, "echo 4096 4000000 4000000 >/proc/sys/net/ipv4/tcp_wmem");
    hosts.over("tcp").run({0, 1}, [&](Communicator& comm) {
      std::vector<int> values(200'000, comm.rank() + 7);
      if (!is_send) comm.broadcast(values, 0);
      if (is_send) comm.rank() == 0 ? comm.send(values, 1) : comm.recv(values, 0);
      EXPECT_TRUE(values == std::vector(200'000, 7));
      if (comm.rank() != 0) return;
      comm = {};
      hosts.shell(0, "ip link delete eth0");
    });
  }
}

TEST_F(HostsOutage, ClosingIsNoDeath) {
  Hosts(9).run({0, 1, 2, 3, 4, 5, 6, 7, 8}, [](Communicator& comm) {
    for (const int leaver : {0, 3}) {
      Communicator part = comm.split(0);
      std::vector<int> values(9 * 20'000);
      part.all_to_all(values, values);
      if (comm.rank() == leaver) part = {};
      comm.barrier();
      std::this_thread::sleep_for(400ms);
      if (part) {
        EXPECT_TRUE(part.health());
      }
      comm.barrier();
      if (part) {
        EXPECT_FAILS(part.barrier(), Code::peer_lost, {leaver}, {"dropped its"});
      }
      comm.barrier();
    }
  });
}

}  // namespace
}  // namespace unisono::test
