// Forming a group, and what can go wrong with that.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <csignal>
#include <thread>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/job_key.hpp"
#include "core/text.hpp"
#include "net/wire.hpp"
#include "shm/layout.hpp"
#include "support/folder.hpp"
#include "support/group.hpp"
#include "support/hosts.hpp"
#include "support/limit.hpp"
#include "support/served_store.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

using enum Code;

Options impatient() { return {.timeout = 300ms}; }

void connect_through(const std::function<std::shared_ptr<Store>()>& open, Placement placement,
                     int size) {
  run_ranks(placement, size, [&](int rank) {
    Communicator comm = connect(open(), rank, size, test_options());
    EXPECT_EQ(comm.rank(), rank);
    EXPECT_EQ(comm.size(), size);
    expect_usable(comm);
  });
}

// The least that a user's own store has to do.
class PlainStore final : public Store {
 public:
  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds /*timeout*/) override {
    inner_->set(key, value, 0ms);
  }
  std::optional<std::string> get(std::string_view key,
                                 std::chrono::milliseconds /*timeout*/) override {
    return inner_->get(key, 0ms);
  }

 private:
  std::shared_ptr<Store> inner_ = memory_store();
};

TEST(Connect, ThroughEachStoreAgainAndAgain) {
  const Folder folder;
  const ServedStore server;
  auto memory = memory_store();
  auto plain = std::make_shared<PlainStore>();
  for (const int size : {2, 3, 1, 5}) {
    connect_through([&] { return memory; }, Placement::threads, size);
    connect_through([&] { return plain; }, Placement::threads, size);
    connect_through([&] { return file_store(folder.path); }, Placement::mixed, size);
    connect_through([&] { return server.open(); }, Placement::processes, size);
  }
}

TEST(Connect, ManyTimesInARowWithOneId) {
  const CliqueId id = CliqueId::from_string(CliqueId::create().to_string() + "\n");
  run_ranks(Placement::processes, 3, [&](int rank) {
    for (int i = 0; i < 30; ++i) {
      Communicator comm = connect(id, rank, 3, test_options());
      expect_usable(comm);
    }
  });
}

TEST(Connect, AfterAJobThatWasKilledInSetUp) {
  const Folder folder;
  const auto store = file_store(folder.path);
  Child leader([&] { connect(store, 0, 2, test_options()); });
  eventually([&] { return store->get("unisono/root", 0ms).has_value(); });
  leader.kill();
  run_ranks(Placement::processes, 3, [&](int rank) {
    if (rank == 0) std::this_thread::sleep_for(50ms);
    Communicator comm = connect(store, rank, 3, test_options());
    expect_usable(comm);
  });
}

TEST(Connect, TwoGroupsAtOnceThroughPrefixes) {
  const auto store = memory_store();
  run_ranks(Placement::threads, 4, [&](int thread) {
    Communicator comm =
        connect(prefixed_store(store, std::to_string(thread % 2)), thread / 2, 2, test_options());
    std::array value{thread};
    comm.all_reduce(value);
    EXPECT_EQ(value[0], thread % 2 == 0 ? 2 : 4);
  });
}

TEST(Connect, NamesWhoStaysAway) {
  EXPECT_FAILS(connect(CliqueId::create(), 0, 3, impatient()), timeout, {1, 2});
  EXPECT_FAILS(connect(CliqueId::create(), 1, 3, impatient()), timeout, {0});
  EXPECT_FAILS(connect(memory_store(), 2, 3, impatient()), timeout, {0}, {"store"});
  for (const int hasty : {0, 2}) {
    const CliqueId id = CliqueId::create();
    run_ranks(Placement::processes, 2, [&](int process) {
      const int rank = 2 * process;
      EXPECT_FAILS(connect(id, rank, 3, {.timeout = rank == hasty ? 1s : 60s}), timeout, {1});
    });
  }
}

TEST(Connect, RefusesBadArgumentsAtOnce) {
  const CliqueId id = CliqueId::create();
  EXPECT_FAILS(connect(id, 2, 2), invalid_argument, {}, {"rank 2"});
  EXPECT_FAILS(connect(id, 0, 0), invalid_argument, {}, {"size 0"});
  EXPECT_FAILS(connect(id, 0, 65'537), invalid_argument, {}, {"65536"});
  EXPECT_FAILS(in_process(1025), unsupported, {}, {"1024 ranks a host"});
  EXPECT_FAILS(in_process(2, {.timeout = -1ms}), invalid_argument, {}, {"timeout"});
  EXPECT_FAILS(connect(std::shared_ptr<Store>(), 0, 2), invalid_argument, {}, {"null"});
  EXPECT_FAILS(connect(CliqueId(), 0, 2), invalid_argument, {}, {"CliqueId"});
  EXPECT_FAILS(CliqueId::from_string("abc"), invalid_argument, {});
  EXPECT_FAILS(CliqueId::from_string(std::string(256, '0')), invalid_argument, {});
}

TEST(Connect, RanksThatDisagreeOnTheSizeOrShareANumber) {
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 3, [&](int rank) {
    EXPECT_FAILS(connect(id, rank, rank == 2 ? 4 : 3, test_options()), mismatch, {2}, {"size 4"});
  });
  run_ranks(Placement::processes, 3, [&](int process) {
    EXPECT_FAILS(connect(id, std::min(process, 1), 3, test_options()), mismatch, {1}, {"twice"});
  });
}

TEST(Connect, OneRanksCauseReachesAllEvenTheLate) {
  for (const int broken : {0, 1}) {
    const CliqueId id = CliqueId::create();
    run_ranks(Placement::processes, 3, [&](int rank) {
      Options options = test_options();
      if (rank == broken) options.algorithm = static_cast<Algorithm>(77);
      if (rank == 2) std::this_thread::sleep_for(100ms);
      EXPECT_FAILS(connect(id, rank, 3, options), invalid_argument, {broken}, {"77"});
      Communicator comm = connect(id, rank, 3, test_options());
      expect_usable(comm);
    });
  }
}

TEST(Connect, AFailedAllocationReachesAll) {
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 3, [&](int rank) {
    const Limit limit(RLIMIT_FSIZE, rank == 0 ? 1 << 20 : RLIM_INFINITY);
    EXPECT_FAILS(connect(id, rank, 3, test_options()), out_of_memory, {0});
  });
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // they cannot bear this limit
  run_ranks(Placement::processes, 3, [&](int rank) {
    const Limit limit(RLIMIT_AS, rank == 1 ? mapped_bytes() + (1 << 20) : RLIM_INFINITY);
    EXPECT_FAILS(connect(id, rank, 3, test_options()), out_of_memory, {1}, {"rank 1: cannot map"});
  });
#endif
}

// Options::interrupted runs only while a rank waits, so it serves to act in the middle of set-up.
TEST(Connect, ARankThatDiesWhileWaitingIsLost) {
  for (const int victim : {0, 1}) {
    const CliqueId id = CliqueId::create();
    run_ranks(Placement::processes, 2, [&](int rank) {
      Options options = test_options();
      options.interrupted = [&, polls = std::make_shared<int>()] {
        if (rank == victim && ++*polls == 50) die();
        return false;
      };
      EXPECT_FAILS(connect(id, rank, 3, options), peer_lost, {victim});
    });
  }
}

TEST(Connect, CanBeInterrupted) {
  Options options = test_options();
  options.interrupted = [] { return true; };
  const std::string unserved = TcpStoreServer().address();
  for (const int rank : {0, 1}) {
    EXPECT_FAILS(connect(CliqueId::create(), rank, 2, options), aborted, {rank});
    EXPECT_FAILS(connect(memory_store(), rank, 2, options), aborted, {rank});
    EXPECT_FAILS(connect(tcp_store(unserved, "token"), rank, 2, options), aborted, {rank});
  }
}

// Asks rank 0 to be let in as rank 1, and returns the stream once that has ended or been answered.
internal::FrameStream ask_to_join(internal::Fd socket, const internal::Credentials& credentials,
                                  uint32_t version = internal::kProtocolVersion) {
  using namespace internal;
  FrameStream stream({std::move(socket), Connection::Side::dialer, credentials},
                     kMaxBootstrapBytes);
  stream.send(frame_of(BootstrapMessage::join, encode(JoinRequest{version, 1, 2, {}})));
  eventually([&] { return stream.receive() || stream.has_ended(); });
  return stream;
}

internal::Fd reach_root(const CliqueId& id) {
  internal::Fd socket;
  eventually([&] {
    return static_cast<bool>(socket = internal::connect_to(internal::token_in(id).name).socket);
  });
  return socket;
}

TEST(Connect, IgnoresStraysAndGivesThemNothing) {
  using namespace internal;
  const CliqueId id = CliqueId::create();
  const std::vector<std::string> junk{"", "x", std::string(5000, '\0')};
  run_ranks(Placement::threads, 2, [&](int rank) {
    std::vector<Fd> strays;
    while (rank == 1 && strays.size() < 200) {
      Fd stray = connect_to(token_in(id).name).socket;
      if (!stray) continue;
      const std::string& bytes = junk[strays.size() % junk.size()];
      send(stray.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      strays.push_back(std::move(stray));
    }
    if (rank == 1) {
      EXPECT_EQ(ask_to_join(reach_root(id), {{}, token_in(id).name}).proof(),
                Connection::Proof::denied);
    }
    Communicator comm = connect(id, rank, 2, test_options());
    expect_usable(comm);
    for (Fd& stray : strays) {
      char first = 0;
      const ssize_t length = recv(stray.get(), &first, 1, 0);
      EXPECT_TRUE(length == 0 || (length < 0 && errno == ECONNRESET));
    }
  });
}

TEST(Connect, NamesARankOfAnotherVersion) {
  using namespace internal;
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::threads, 2, [&](int rank) {
    if (rank == 0) {
      EXPECT_FAILS(connect(id, 0, 2, test_options()), mismatch, {1}, {"another version"});
      return;
    }
    ask_to_join(reach_root(id), JobKey::of(id).on_host(id), kProtocolVersion + 1);
  });
}

TEST(Connect, TakesMoreRanksThanTheSoftLimitHasDescriptors) {
  const CliqueId id = CliqueId::create();
  constexpr int kRanks = 40;
  run_ranks(Placement::processes, kRanks, [&](int rank) {
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = kRanks - 8;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    Communicator comm = connect(id, rank, kRanks, test_options());
    expect_usable(comm);
  });
}

TEST(Connect, ARootThatRunsOutOfDescriptorsTellsEveryRank) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  const CliqueId id = CliqueId::create();
  constexpr int kRanks = 40;
  run_ranks(Placement::processes, kRanks, [&](int rank) {
    const rlimit limit{kRanks - 8, kRanks - 8};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    EXPECT_FAILS(connect(id, rank, kRanks, test_options()), Code::system, {0}, {"ulimit -n"});
  });
}

TEST(Connect, ARootThatRunsOutBecauseOfStraysDropsThem) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 2, [&](int rank) {
    if (rank == 0) {
      const rlimit hard{32, 32};
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &hard), 0);
    }
    std::vector<internal::Fd> silent;
    while (rank == 1 && silent.size() < 40) silent.push_back(reach_root(id));
    Communicator comm = connect(id, rank, 2, test_options());
    expect_usable(comm);
  });
}

TEST(Connect, NamesAStoppedRankAndNotItsNeighbourOnAnotherHost) {
  REQUIRE_HOSTS();
  const Hosts hosts(2);
  const Folder folder;
  const Gate has_waited;
  Child stopped([&] {
    hosts.enter(1);
    Options options = test_options();
    options.interrupted = [&, polls = std::make_shared<int>()] {
      if (++*polls == 60) has_waited.open(), raise(SIGSTOP);
      return false;
    };
    connect(file_store(folder.path), 1, 3, options);
  });
  hosts.run_ranks({0, 1}, [&](int host) {
    if (host == 1) has_waited.await();
    EXPECT_FAILS(connect(file_store(folder.path), 2 * host, 3, {.timeout = host == 0 ? 60s : 1s}),
                 timeout, {1});
  });
  stopped.kill();
}

#if !defined(__SANITIZE_THREAD__)  // which cannot follow a child whose parent has threads
TEST(Connect, ARankThatDiesWhileWaitingIsLostEvenIfItsForkedChildLives) {
  const CliqueId id = CliqueId::create();
  const Gate noticed;
  run_ranks(Placement::processes, 2, [&](int rank) {
    Options options = test_options();
    options.interrupted = [&, polls = std::make_shared<int>()] {
      if (rank == 0 || ++*polls != 50) return false;
      if (fork() != 0) die();
      noticed.await();
      _exit(0);
    };
    EXPECT_FAILS(connect(id, rank, 3, options), peer_lost, {1});
    noticed.open();
  });
}
#endif

// Whether rank 0 sends anything to a caller that skips the library's own check of the user.
bool answers_a_hello(const CliqueId& id) {
  using namespace internal;
  const JoinToken token = token_in(id);
  const std::string name = "unisono-" + to_hex(token.name);
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(address.sun_path + 1, name.size());
  Fd caller(socket(AF_UNIX, SOCK_STREAM, 0));
  EXPECT_EQ(::connect(caller.get(), reinterpret_cast<const sockaddr*>(&address),
                      offsetof(sockaddr_un, sun_path) + 1 + name.size()),
            0);
  fcntl(caller.get(), F_SETFL, O_NONBLOCK);
  return ask_to_join(std::move(caller), JobKey::of(id).on_host(id)).proof() !=
         Connection::Proof::failed;
}

TEST(Connect, GivesAnotherUserNothingEvenWithTheSecret) {
  if (geteuid() != 0) GTEST_SKIP() << "it needs the right to become another user";
  const CliqueId id = CliqueId::create();
  const Gate refused;
  run_ranks(Placement::processes, 3, [&](int process) {
    if (process == 2) {
      constexpr uid_t kNobody = 65534;
      ASSERT_EQ(setuid(kNobody), 0);
      EXPECT_FAILS(connect(id, 1, 2, test_options()), Code::system, {}, {"another user"});
      EXPECT_FALSE(answers_a_hello(id));
      return refused.open();
    }
    if (process == 1) refused.await();
    Communicator comm = connect(id, process, 2, test_options());
    expect_usable(comm);
  });
}

TEST(Connect, LeavesNoDescriptorsOrThreads) {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  const auto cycle = [] {
    const TcpStoreServer server;
    run_ranks(Placement::threads, 2, [&](int rank) {
      Communicator comm =
          connect(tcp_store(server.address(), server.token()), rank, 2, test_options());
      comm.split(0).barrier(async).on_done([](const Error*) {});
    });
  };
  cycle();
  const auto descriptors = count("/proc/self/fd");
  const auto threads = count("/proc/self/task");
  for (int i = 0; i < 20; ++i) cycle();
  EXPECT_EQ(count("/proc/self/fd"), descriptors);
  eventually([&] { return count("/proc/self/task") <= threads; });
}

}  // namespace
}  // namespace unisono::test
