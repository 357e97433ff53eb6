// Sends and receives.
#include <array>
#include <numeric>
#include <set>
#include <thread>

#include "api/access.hpp"
#include "host/host_backend.hpp"
#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

using enum Code;
using reference::Data;

constexpr size_t kLarge = 300'001;

Data message(size_t bytes, uint64_t seed) {
  return reference::random_values(DType::u8, bytes, seed);
}

UNISONO_IN_EVERY_PLACEMENT(Transfers);

TEST_P(Transfers, OfEverySizeArrive) {
  run(3, [](Communicator& comm) {
    for (const size_t bytes : {0, 1, 4063, 4064, 4065, 32768, 131072, 131073, 3'000'000}) {
      Data data = comm.rank() == 0 ? message(bytes, 1) : Data(bytes);
      if (comm.rank() > 0) {
        EXPECT_EQ(comm.recv(data, comm.rank() - 1).source(), comm.rank() - 1);
      }
      if (comm.rank() < 2) comm.send(data, comm.rank() + 1);
      EXPECT_TRUE(data == message(bytes, 1)) << bytes;
    }
  });
}

TEST_P(Transfers, MayBeShorterThanAReceiveUpToACount) {
  run(2, [](Communicator& comm) {
    for (const size_t bytes : {0, 1, 4065, 131073, 3'000'000}) {
      for (const int source : {0, any_source}) {
        Data expected = message(bytes, 1);
        if (comm.rank() == 0) {
          comm.send(expected, 1);
          continue;
        }
        Data room(bytes + 100, std::byte{7});
        expected.resize(room.size(), std::byte{7});
        size_t count = 1234;
        EXPECT_EQ(
            comm.recv_up_to(room, count, source, 0, source == 0 ? Executor() : async).source(), 0);
        EXPECT_EQ(count, bytes);
        EXPECT_TRUE(room == expected) << bytes;
      }
    }
    std::vector<float> large(500'000 - comm.rank());
    size_t count = 0;
    EXPECT_FAILS(comm.rank() == 0 ? comm.send(large, 1) : comm.recv_up_to(large, count, 0),
                 mismatch, {0, 1}, {"sent 500000", "expected up to 499999"});
  });
}

TEST_P(Transfers, KeepTheirOrderWithinATag) {
  run(3, [](Communicator& comm) {
    const auto bytes = [](int i) { return i % 7 == 3 ? 5000U : 8U; };
    for (int i = 0; i < 500; ++i) {
      Data data = comm.rank() == 0 ? message(bytes(i), i) : Data(bytes(i));
      if (comm.rank() == 0) comm.send(data, 2, 5);
      if (comm.rank() != 2) continue;
      comm.recv(data, 0, 5);
      ASSERT_TRUE(data == message(bytes(i), i)) << i;
    }
  });
}

TEST_P(Transfers, MayBeReceivedInAnyOrderOfTags) {
  run(3, [](Communicator& comm) {
    std::vector<int> values(200);
    if (comm.rank() == 0) {
      std::iota(values.begin(), values.end(), 0);
      std::vector<Future> sends;
      sends.reserve(values.size());
      for (const int& tag : values) sends.push_back(comm.send({&tag, 1}, 2, tag, async));
      for (const Future& send : sends) send.wait();
    }
    for (int tag = 199; comm.rank() == 2 && tag >= 0; --tag) {
      comm.recv({&values[tag], 1}, 0, tag);
      ASSERT_EQ(values[tag], tag);
    }
  });
}

TEST_P(Transfers, FromAnySourceSayWhich) {
  run(4, [](Communicator& comm) {
    for (const size_t bytes : {size_t{4}, kLarge}) {
      Data data = message(bytes, comm.rank());
      const int tag = static_cast<int>(bytes);
      if (comm.rank() != 0) comm.send(data, 0, tag);
      std::set<int> sources;
      for (int i = 0; comm.rank() == 0 && i < 3; ++i) {
        int source = -1;
        if (i == 0) source = comm.recv(data, any_source, tag).source();
        if (i == 1) source = comm.recv(data, any_source, tag, async).source();
        if (i == 2) comm.group({Transfer::recv(data, any_source, tag, &source)});
        EXPECT_TRUE(data == message(bytes, source));
        EXPECT_TRUE(sources.insert(source).second);
      }
    }
  });
}

TEST_P(Transfers, InAGroupCannotDeadlock) {
  run(8, [](Communicator& comm) {
    const Data mine = message(kLarge, comm.rank());
    std::vector<Data> theirs(8, Data(kLarge));
    std::vector<Transfer> transfers;
    transfers.reserve(16);
    for (int peer = 0; peer < 8; ++peer) transfers.push_back(Transfer::send(mine, peer));
    for (int peer = 0; peer < 8; ++peer) transfers.push_back(Transfer::recv(theirs[peer], peer));
    comm.group(transfers, comm.rank() % 2 == 0 ? async : Executor()).wait();
    for (int peer = 0; peer < 8; ++peer) EXPECT_TRUE(theirs[peer] == message(kLarge, peer));
    comm.group({});
  });
}

TEST_P(Transfers, ProgressWhenOnlyPolledAndApartFromCollectives) {
  run(3, [](Communicator& comm) {
    Data data = comm.rank() == 0 ? message(kLarge, 1) : Data(kLarge);
    Future future;
    if (comm.rank() == 0) future = comm.send(data, 2, async);
    comm.barrier();
    if (comm.rank() == 2) {
      future = comm.recv(data, 0, async);
      eventually([&] { return future.ready(); });
      EXPECT_TRUE(data == message(kLarge, 1));
    }
    comm.barrier();
    eventually([&] { return future.ready(); });
  });
}

TEST_P(Transfers, FromSeveralThreadsAtOnce) {
  run(3, [](Communicator& comm) {
    run_ranks(Placement::threads, 3, [&](int tag) {
      const int previous = (comm.rank() + 2) % 3;
      for (int i = 0; i < 50; ++i) {
        const std::vector<int> sent(i * 100, (comm.rank() * 10) + tag);
        std::vector<int> received(sent.size());
        comm.group({Transfer::send(sent, (comm.rank() + 1) % 3, tag),
                    Transfer::recv(received, previous, tag)});
        EXPECT_THAT(received, testing::Each((previous * 10) + tag));
      }
    });
  });
}

// The first few hold all the sender's FIFOs, so the later ones must go another way.
TEST_P(Transfers, OfMiddleSizeMayBeReceivedInAnyOrder) {
  run(2, [](Communicator& comm) {
    for (const size_t count : {2'000, 65'536, 65'537}) {
      std::vector<std::vector<int>> sent(12);
      std::vector<Future> sends;
      for (int tag = 0; tag < 12; ++tag) {
        sent[tag].assign(count, tag + comm.rank());
        sends.push_back(comm.send(sent[tag], 1 - comm.rank(), tag, async));
      }
      for (int tag = 11; tag >= 0; --tag) {
        std::vector<int> received(count);
        comm.recv(received, 1 - comm.rank(), tag);
        EXPECT_EQ(std::ranges::count(received, tag + 1 - comm.rank()), count);
      }
      for (const Future& send : sends) send.wait();
    }
  });
}

TEST_P(Transfers, ThatDifferAreAMismatchForBoth) {
  run(2, [&](Communicator& comm) {
    std::vector<float> large(comm.rank() == 0 ? 500'000 : 499'999, 1);
    EXPECT_FAILS(comm.rank() == 0 ? comm.send(large, 1) : comm.recv(large, 0), mismatch, {0, 1},
                 {"sent 500000 elements of f32", "expected 499999"});
    EXPECT_FAILS(comm.barrier(), mismatch, {0, 1});
  });
}

// The send has returned by then, so no retry could pair the right calls.
TEST_P(Transfers, ThatDifferLetNoLaterCallRun) {
  run(2, [&](Communicator& comm) {
    std::array small{7};
    if (comm.rank() == 0) {
      comm.send(Buffer(small.data(), 4, opaque_dtype("datetime")), 1);
    } else {
      EXPECT_FAILS(comm.recv(Buffer(small.data(), 4, DType::u8), 0), mismatch, {0, 1},
                   {"expected 4 elements of u8"});
    }
    EXPECT_FAILS(comm.all_reduce(small), mismatch, {0, 1}, {"send with tag 0"});
    EXPECT_EQ(small[0], 7);
  });
}

TEST_P(Transfers, RefuseBadArgumentsAlone) {
  run(2, [](Communicator& comm) {
    std::array<int, 4> data{};
    const std::vector me{comm.rank()};
    EXPECT_FAILS(comm.send(data, 2), invalid_argument, me, {"target is 2"});
    EXPECT_FAILS(comm.send(data, any_source), invalid_argument, me);
    EXPECT_FAILS(comm.recv(data, 0, -1, async).wait(), invalid_argument, me, {"tag is -1"});
    EXPECT_FAILS(comm.group({Transfer::send(data, 0), Transfer::recv(data, 0)}), invalid_argument,
                 me, {"overlaps"});
    expect_usable(comm);
  });
}

TEST_P(Transfers, TimeOutNamingThePeer) {
  const Gate given_up;
  run(3, [&](Communicator& comm) {
    std::array<int, 1> value{};
    if (comm.rank() != 0) given_up.await();
    EXPECT_FAILS(comm.recv(value, 2, 9, with_timeout(100ms)), timeout, {2},
                 {"recv from rank 2 with tag 9"});
    given_up.open();
  });
}

TEST(Mail, TimeOutAmidOtherTraffic) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    std::array<int, 1> value{};
    std::array<int, 1> never{};
    Future stuck;
    if (comm.rank() == 0) stuck = comm.recv(never, 1, 9, async.with_timeout(100ms));
    const auto chatter = [&] {
      while (true) comm.rank() == 0 ? comm.recv(value, 1) : comm.send(value, 0);
    };
    EXPECT_FAILS(chatter(), timeout, {1}, {"tag 9"});
  });
}

TEST(Mail, NeedOnlyTheirOwnPeer) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    Data small = message(8, comm.rank());
    Data large = message(kLarge, comm.rank());
    if (comm.rank() == 2) {
      comm.send(small, 0);
      comm.send(large, 0, 1);
      die();
    }
    if (comm.rank() == 1) {
      eventually([&] { return !comm.health(); });
      std::this_thread::sleep_for(50ms);
      comm.send(small, 0, 2);
      EXPECT_FAILS(comm.recv(small, 0), peer_lost, {2});
      return;
    }
    comm.recv(large, 2, 1);
    EXPECT_EQ(comm.recv(small, any_source, 2).source(), 1);
    comm.recv(small, 2);
    EXPECT_TRUE(small == message(8, 2) && large == message(kLarge, 2));
    EXPECT_FAILS(comm.recv(small, 2), peer_lost, {2});
  });
}

TEST(Mail, FromAnySourceEndsWhenOneIsDeadAndTheRestWait) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    std::array<int, 1> value{};
    if (comm.rank() == 1) die();
    EXPECT_FAILS(comm.recv(value, comm.rank() == 0 ? any_source : 0), peer_lost, {1});
  });
}

TEST(Mail, FromAnySourceOutlastsAnExitWhileOthersCompute) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    std::array<int, 2> values{};
    if (comm.rank() == 2) die();
    if (comm.rank() == 1) {
      comm.recv({values.data(), 1}, any_source);
      comm.send({values.data(), 1}, 0);
      return;
    }
    const Future reply = comm.recv({values.data(), 1}, any_source, async);
    std::this_thread::sleep_for(300ms);
    comm.send({&values[1], 1}, 1);
    EXPECT_EQ(reply.source(), 1);
  });
}

TEST(Mail, ASmallSendNoticesADeadTarget) {
  const CliqueId id = CliqueId::create();
  Child doomed([&] {
    const Communicator comm = connect(id, 1, 2, test_options());
    die();
  });
  Communicator comm = connect(id, 0, 2, test_options());
  doomed.join();
  std::array<int, 1> value{};
  EXPECT_FAILS(comm.send(value, 1), peer_lost, {1});
}

TEST(Mail, WithNobodyLeftAreLost) {
  std::array<int, 1> value{};
  for (const bool sends : {false, true}) {
    auto group = in_process(2, test_options());
    group.pop_back();
    EXPECT_FAILS(sends ? group[0].send(value, 1) : group[0].recv(value, any_source), peer_lost,
                 {1});
  }
}

}  // namespace
}  // namespace unisono::test
