// Set-up through one relay for each host: how many connections it takes, and who is blamed.
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/errors.hpp"
#include "shm/layout.hpp"
#include "support/hosts.hpp"
#include "support/limit.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

// The established TCP connections of this process's host.
int count_tcp_connections() {
  int count = 0;
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(path);
    for (std::string row; std::getline(table, row);) count += row.find(" 01 ") != row.npos ? 1 : 0;
  }
  return count;
}

bool has_mapped_a_segment() {
  std::ifstream table("/proc/self/maps");
  for (std::string row; std::getline(table, row);) {
    if (row.find(internal::kSegmentLabel) != row.npos) return true;
  }
  return false;
}

// The last rank waits for the others to join, and then fails the set-up, before the transport has
// made any connection.
TEST(BootstrapConnections, OfRankZeroAreOneForEachOtherHost) {
  REQUIRE_HOSTS();
  const Folder folder;
  const Shared<std::atomic<int>> peak;
  const std::vector<int> layout{0, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 0};
  const int size = static_cast<int>(layout.size());
  Hosts(4).run_ranks(layout, [&](int rank) {
    if (rank == size - 1) {
      eventually([&] { return *peak >= 3; });
      std::this_thread::sleep_for(300ms);
    }
    Options options = test_options();
    options.interrupted = [&] {
      if (rank == 0) *peak = std::max<int>(*peak, count_tcp_connections());
      return false;
    };
    options.backend = rank == size - 1 ? "none" : "host";
    EXPECT_FAILS(connect(file_store(folder.path), rank, size, options), Code::invalid_argument,
                 {size - 1});
  });
  EXPECT_EQ(*peak, 3);
}

// A server keeps a quarter of its limit open, which is then 64.
TcpStoreServer server_with_few_descriptors() {
  const Limit limit(RLIMIT_NOFILE, 256);
  return TcpStoreServer("127.0.0.1:0", "token");
}

TEST(BootstrapConnections, ToATcpStoreDoNotPileUp) {
  const TcpStoreServer server = server_with_few_descriptors();
  const long before = Usage::now().descriptors;
  std::vector<std::shared_ptr<Store>> clients(200);
  for (auto& client : clients) {
    client = tcp_store(server.address(), server.token());
    client->set("key", "value", 10s);
  }
  EXPECT_LE(Usage::now().descriptors - before - std::ssize(clients), 65);
  for (const auto& client : clients) EXPECT_EQ(client->get("key", 10s), "value");
}

TEST(BootstrapConnections, ThatWaitForAKeyDoNotPileUpEither) {
  const Shared<std::array<char, 64>> address;
  const Gate serving;
  const Gate asking;
  Child clients([&] {
    serving.await();
    const auto store = tcp_store(address->data(), "token");
    std::vector<std::jthread> threads(200);
    for (auto& thread : threads)
      thread = std::jthread([&] { EXPECT_EQ(store->get("key", 10s), "value"); });
    std::this_thread::sleep_for(200ms);
    asking.open();
  });
  const TcpStoreServer server = server_with_few_descriptors();
  const long before = Usage::now().descriptors;
  server.address().copy(address->data(), address->size() - 1);
  serving.open();
  asking.await();
  eventually([&] { return Usage::now().descriptors - before < 100; });
  tcp_store(server.address(), "token")->set("key", "value", 10s);
  clients.join();
}

// Rank 1 is the relay of host 1, and rank 2 joins through it. Rank 3 sends `signal` to `victim`,
// and then joins too if the root is left.
class BehindARelay : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_HOSTS(); }

  static void expect_named(int victim, int signal, Code code, std::chrono::milliseconds timeout) {
    SCOPED_TRACE(victim);
    const Folder folder;
    const Shared<std::atomic<pid_t>> process;
    const Gate relay_is_up;
    const Gate all_have_joined;
    const Gate ended;
    Hosts(2).run_ranks({0, 1, 1, 1}, [&](int rank) {
      if (rank == victim) *process = getpid();
      if (rank == 2) relay_is_up.await();
      if (rank == 3) {
        all_have_joined.await();
        std::this_thread::sleep_for(200ms);
        if (signal == SIGKILL) kill_child(*process);
        if (signal == SIGSTOP) kill(*process, SIGSTOP);
        if (victim == 0) return;
      }
      Options options = test_options();
      options.timeout = timeout;
      options.interrupted = [&, has_told = false]() mutable {
        if (rank == 0 || rank == 3 || has_told || count_tcp_connections() == 0) return false;
        (rank == 1 ? relay_is_up : all_have_joined).open();
        has_told = true;
        return false;
      };
      EXPECT_FAILS(connect(file_store(folder.path), rank, 4, options), code, {victim});
      ended.open();
      if (rank != 3 || signal != SIGSTOP) return;
      ended.await(3);
      kill_child(*process);
    });
  }
};

TEST_F(BehindARelay, ADeathIsNamedOnAllRanks) {
  for (const int victim : {0, 1, 2}) expect_named(victim, SIGKILL, Code::peer_lost, 10s);
}

// Whichever process becomes the relay, a claim to rank 1 goes through it. Rank 2 comes afterwards.
TEST_F(BehindARelay, ASecondClaimIsNamedOnAllRanks) {
  const Folder folder;
  const Gate refused;
  Hosts(2).run_ranks({0, 1, 1, 1}, [&](int process) {
    if (process == 3) refused.await(2);
    const int rank = std::array{0, 1, 1, 2}.at(process);
    EXPECT_FAILS(connect(file_store(folder.path), rank, 3, test_options()), Code::mismatch, {1},
                 {"twice"});
    refused.open();
  });
}

// Rank 0 is held up, so rank 2 has asked to join and has no answer when the relay dies.
TEST_F(BehindARelay, ItsDeathIsNamedByARankThatHasNoWelcomeYet) {
  const Folder folder;
  const Shared<std::atomic<pid_t>> relay;
  const Gate root_is_held;
  const Gate killed;
  Hosts(2).run_ranks({0, 1, 1}, [&](int rank) {
    if (rank == 1) *relay = getpid();
    if (rank == 2) root_is_held.await();
    Options options = test_options();
    options.interrupted = [&, checks = 0]() mutable {
      constexpr int kChecksToJoin = 15;
      if (rank == 1 || count_tcp_connections() == 0 || ++checks != kChecksToJoin) return false;
      if (rank == 0) root_is_held.open(), killed.await();
      if (rank == 2) kill_child(*relay), killed.open();
      return false;
    };
    EXPECT_FAILS(connect(file_store(folder.path), rank, 3, options), Code::peer_lost, {1});
  });
}

// In the last step, the relay waits for its host in shared memory, and sends no heartbeat. Until
// rank 2 has joined its segment and stops, a filter keeps the step before from ending.
TEST_F(BehindARelay, ARankThatHoldsUpTheRelayIsNamed) {
  const Hosts hosts(2);
  const Folder folder;
  const Shared<std::atomic<pid_t>> stopped;
  hosts.drop(1, "tcp flags == syn");
  hosts.run_ranks({0, 1, 1}, [&](int rank) {
    if (rank == 2) *stopped = getpid(), eventually([] { return count_tcp_connections() > 0; });
    Options options = test_options();
    if (rank == 0) options.timeout = 2s;
    options.interrupted = [&] {
      if (rank != 2 || !has_mapped_a_segment()) return false;
      hosts.shell(1, "nft flush ruleset");
      return raise(SIGSTOP) != 0;
    };
    const auto error =
        internal::caught([&] { connect(file_store(folder.path), rank, 3, options); });
    if (rank == 0) kill_child(*stopped);
    EXPECT_THAT(error.value().ranks(), testing::Contains(2)) << error->what();
  });
}

TEST_F(BehindARelay, OnlyTheStoppedRankIsNamed) {
  expect_named(1, SIGSTOP, Code::timeout, 2500ms);
  expect_named(2, SIGSTOP, Code::timeout, 1500ms);
}

}  // namespace
}  // namespace unisono::test
