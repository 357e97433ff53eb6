// The C interface. examples/in_c.c shows that the header is C.
#include <array>
#include <map>
#include <mutex>

#include <unisono/unisono.h>

#include "support/folder.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

#define EXPECT_OK(call) EXPECT_EQ(call, UNISONO_OK) << unisono_last_error()

std::vector<int> last_ranks() {
  size_t count = 0;
  const int* ranks = unisono_last_error_ranks(&count);
  return {ranks, ranks + count};
}

void run_pair(const std::function<void(unisono_comm*, int)>& body) {
  std::array<unisono_comm*, 2> comms{};
  ASSERT_EQ(unisono_in_process(2, nullptr, comms.data()), UNISONO_OK);
  run_ranks(Placement::threads, 2, [&](int rank) {
    EXPECT_EQ(std::pair(unisono_rank(comms.at(rank)), unisono_size(comms.at(rank))),
              std::pair(rank, 2));
    body(comms.at(rank), rank);
    unisono_comm_destroy(comms.at(rank));
  });
}

void expect_connects(const std::function<unisono_status(int, unisono_comm**)>& connect) {
  run_ranks(Placement::threads, 2, [&](int rank) {
    unisono_comm* comm = nullptr;
    EXPECT_OK(connect(rank, &comm));
    EXPECT_OK(
        unisono_all_reduce(comm, &rank, &rank, 1, UNISONO_I32, UNISONO_MAX, nullptr, nullptr));
    EXPECT_EQ(rank, 1);
    unisono_comm_destroy(comm);
  });
}

TEST(C, AnOpOfYourOwnAndStatistics) {
  run_pair([](unisono_comm* comm, int rank) {
    const auto subtract = [](void* status, const void* left, const void* right, void* out,
                             size_t /*one*/) {
      *static_cast<int*>(out) = *static_cast<const int*>(left) - *static_cast<const int*>(right);
      return *static_cast<int*>(status);
    };
    int status = 0;
    unisono_op op = UNISONO_SUM;
    EXPECT_EQ(unisono_op_create("minus", 4, nullptr, nullptr, &op), UNISONO_INVALID_ARGUMENT);
    EXPECT_OK(unisono_op_create("minus", 4, subtract, &status, &op));
    int value = rank == 0 ? 7 : 3;
    EXPECT_OK(unisono_all_reduce(comm, &value, &value, 1, UNISONO_I32, op, nullptr, nullptr));
    EXPECT_EQ(value, 4);
    uint64_t total = 0;
    EXPECT_OK(unisono_get_statistic(comm, UNISONO_STAT_BYTES, &total));
    EXPECT_EQ(total, 4U);
    EXPECT_EQ(unisono_get_statistic(comm, 6, &total), UNISONO_INVALID_ARGUMENT);
    status = 9;
    EXPECT_EQ(unisono_all_reduce(comm, &value, &value, 1, UNISONO_I32, op, nullptr, nullptr),
              UNISONO_ABORTED);
    EXPECT_THAT(unisono_last_error(), HasSubstr("'minus' threw: the status 9"));
    unisono_op_destroy(op);
  });
}

TEST(C, GrowsANamedGroup) {
  unisono_store* store = nullptr;
  unisono_options* options = nullptr;
  unisono_comm* first = nullptr;
  const int job_rank = 4;
  EXPECT_OK(unisono_memory_store(&store));
  EXPECT_OK(unisono_options_create(&options));
  EXPECT_OK(unisono_options_set_name(options, "dp"));
  EXPECT_OK(unisono_options_set_job_ranks(options, &job_rank, 1));
  EXPECT_OK(unisono_in_process(1, options, &first));
  unisono_comm* none = first;
  EXPECT_OK(unisono_grow(first, 0, store, &none));
  EXPECT_EQ(none, nullptr);
  expect_connects([&](int rank, unisono_comm** comm) {
    const unisono_status status =
        rank == 0 ? unisono_grow(first, 1, store, comm) : unisono_join(store, nullptr, comm);
    EXPECT_STREQ(unisono_comm_name(*comm), "dp");
    EXPECT_EQ(unisono_job_rank(*comm), rank == 0 ? 4 : 0);
    return status;
  });
  unisono_comm_destroy(first);
  unisono_options_destroy(options);
  unisono_store_destroy(store);
}

TEST(C, LabelsAndAWaitWithATimeOut) {
  const Gate timed_out;
  run_pair([&](unisono_comm* comm, int rank) {
    unisono_executor* executor = nullptr;
    unisono_future* future = nullptr;
    EXPECT_OK(unisono_executor_create(&executor));
    EXPECT_OK(unisono_executor_set_timeout(executor, UNISONO_NO_TIMEOUT));
    EXPECT_OK(unisono_executor_set_label(executor, ("step " + std::to_string(rank)).c_str()));
    EXPECT_EQ(unisono_barrier(comm, executor, nullptr), UNISONO_MISMATCH);
    EXPECT_THAT(unisono_last_error(), testing::AllOf(HasSubstr("'step 0'"), HasSubstr("'step 1'")));

    EXPECT_OK(unisono_executor_set_label(executor, nullptr));
    if (rank == 1) timed_out.await();
    EXPECT_OK(unisono_barrier(comm, executor, &future));
    if (rank == 0) {
      EXPECT_EQ(unisono_future_wait_for(future, 50), UNISONO_TIMEOUT);
      timed_out.open();
    }
    EXPECT_OK(unisono_future_wait_for(future, UNISONO_NO_TIMEOUT));
    unisono_future_destroy(future);
    unisono_executor_destroy(executor);
  });
}

TEST(C, EveryCollective) {
  run_pair([](unisono_comm* comm, int rank) {
    const std::array in{(10 * rank) + 1, (10 * rank) + 2};
    std::array<int, 2> out{};
    const auto expect = [&](unisono_status status, std::array<int, 2> on_0,
                            std::array<int, 2> on_1) {
      EXPECT_OK(status);
      EXPECT_EQ(std::exchange(out, {}), rank == 0 ? on_0 : on_1);
    };
    const unisono_dtype i32 = UNISONO_I32;
    expect(unisono_all_reduce(comm, &in, &out, 2, i32, UNISONO_PROD, nullptr, nullptr), {11, 24},
           {11, 24});
    expect(unisono_reduce(comm, &in, rank == 1 ? &out : nullptr, 2, i32, 1, UNISONO_SUM, nullptr,
                          nullptr),
           {}, {12, 14});
    expect(unisono_reduce_scatter(comm, &in, &out, 1, i32, UNISONO_SUM, nullptr, nullptr), {12},
           {14});
    expect(unisono_all_gather(comm, &in, &out, 1, i32, nullptr, nullptr), {1, 11}, {1, 11});
    expect(unisono_all_to_all(comm, &in, &out, 1, i32, nullptr, nullptr), {1, 11}, {2, 12});
    expect(unisono_broadcast(comm, &in, &out, 2, i32, 1, nullptr, nullptr), {11, 12}, {11, 12});
    expect(unisono_gather(comm, &in, &out, 1, i32, 0, nullptr, nullptr), {1, 11}, {});
    expect(unisono_scatter(comm, &in, &out, 1, i32, 1, nullptr, nullptr), {11}, {12});
    const int target = 1;
    expect(unisono_permute(comm, &in, &out, 2, i32, rank == 1 ? 0 : UNISONO_NO_SOURCE, &target,
                           1 - rank, nullptr, nullptr),
           {}, {1, 2});
    expect(unisono_barrier(comm, nullptr, nullptr), {}, {});

    const std::array<size_t, 2> counts{0, 2};
    const std::array<const void*, 2> ins{nullptr, &in};
    const std::array<void*, 2> outs{nullptr, &out};
    expect(unisono_reduce_scatter_uneven(comm, ins.data(), counts.data(), &out, i32, UNISONO_SUM,
                                         nullptr, nullptr),
           {}, {12, 14});
    expect(unisono_all_gather_uneven(comm, &in, outs.data(), counts.data(), i32, nullptr, nullptr),
           {11, 12}, {11, 12});
    expect(unisono_gather_uneven(comm, &in, counts[rank], rank == 0 ? outs.data() : nullptr,
                                 counts.data(), i32, 0, nullptr, nullptr),
           {11, 12}, {});
    expect(unisono_scatter_uneven(comm, ins.data(), rank == 0 ? counts.data() : nullptr, &out,
                                  counts[rank], i32, 0, nullptr, nullptr),
           {}, {1, 2});
    size_t received = 0;
    expect(rank == 0
               ? unisono_send(comm, &in, 1, i32, 1, 0, nullptr, nullptr)
               : unisono_recv_up_to(comm, &out, 2, &received, i32, 0, 0, nullptr, nullptr, nullptr),
           {}, {1, 0});
    EXPECT_EQ(received, rank);
    const std::array<size_t, 2> one_each{1, 1};
    const std::array<const void*, 2> swapped_in{&in[1], in.data()};
    const std::array<void*, 2> in_order{out.data(), &out[1]};
    expect(unisono_all_to_all_uneven(comm, swapped_in.data(), one_each.data(), in_order.data(),
                                     one_each.data(), i32, nullptr, nullptr),
           {2, 12}, {1, 11});

    unisono_comm* part = comm;
    EXPECT_OK(unisono_split(comm, rank == 0 ? UNISONO_NO_COLOR : 3, 0, nullptr, &part));
    EXPECT_EQ(unisono_size(part), rank == 0 ? -1 : 1);
    unisono_comm_destroy(part);
  });
}

TEST(C, TransfersAndFutures) {
  run_pair([](unisono_comm* comm, int rank) {
    int got = -1;
    int sender = -1;
    unisono_future* future = nullptr;
    EXPECT_OK(
        unisono_recv(comm, &got, 1, UNISONO_I32, UNISONO_ANY_SOURCE, 4, &sender, nullptr, &future));
    int ready = 1;
    EXPECT_OK(unisono_future_ready(future, &ready));
    EXPECT_EQ(ready, 0);
    EXPECT_OK(unisono_barrier(comm, nullptr, nullptr));
    EXPECT_OK(unisono_send(comm, &rank, 1, UNISONO_I32, 1 - rank, 4, nullptr, nullptr));
    EXPECT_OK(unisono_future_wait(future));
    EXPECT_EQ(std::pair(got, sender), std::pair(1 - rank, 1 - rank));
    unisono_future_destroy(future);

    got = -1;
    const std::array<unisono_transfer, 2> both{{{1, &rank, 1, UNISONO_I32, 1 - rank, 0, nullptr},
                                                {0, &got, 1, UNISONO_I32, 1 - rank, 0, nullptr}}};
    EXPECT_OK(unisono_group(comm, both.data(), 2, nullptr, nullptr));
    EXPECT_EQ(got, 1 - rank);

    std::atomic<unisono_status> heard = UNISONO_OK;
    EXPECT_OK(unisono_broadcast(comm, &got, &got, 1, UNISONO_I32, rank, nullptr, &future));
    const auto callback = [](void* user, unisono_status status) {
      EXPECT_THAT(unisono_last_error(), HasSubstr("root"));
      *static_cast<std::atomic<unisono_status>*>(user) = status;
    };
    EXPECT_OK(unisono_future_on_done(future, callback, &heard));
    unisono_future_destroy(future);
    eventually([&] { return heard == UNISONO_MISMATCH; });
    EXPECT_OK(unisono_health(comm));
  });
}

TEST(C, SymmetricMemory) {
  run_pair([](unisono_comm* comm, int rank) {
    unisono_array* array = nullptr;
    EXPECT_OK(unisono_allocate(comm, 3, UNISONO_U64, &array));
    auto* words = static_cast<uint64_t*>(unisono_array_data(array));
    const uint64_t mine = 5 + rank;
    EXPECT_OK(unisono_put(comm, &words[1], &mine, 1, UNISONO_U64, 1 - rank, nullptr));
    EXPECT_OK(unisono_fence(comm, nullptr));
    EXPECT_OK(unisono_put_signal(comm, &words[2], &mine, 1, UNISONO_U64, words, 9,
                                 UNISONO_SIGNAL_ADD, 1 - rank, nullptr));
    EXPECT_OK(unisono_quiet(comm, nullptr));
    uint64_t seen = 0;
    EXPECT_OK(unisono_wait_signal(comm, words, UNISONO_GT, 0, 1 - rank, nullptr, &seen));
    EXPECT_THAT((std::array{seen, words[1], words[2]}), ElementsAre(9, 6 - rank, 6 - rank));
    EXPECT_OK(unisono_get(comm, &seen, &words[2], 1, UNISONO_U64, 1 - rank, nullptr));
    void* theirs = nullptr;
    EXPECT_OK(unisono_array_peer(array, 1 - rank, &theirs));
    EXPECT_EQ(std::pair(seen, static_cast<uint64_t*>(theirs)[1]), std::pair(mine, mine));
    EXPECT_EQ(unisono_put(comm, &words[3], &mine, 1, UNISONO_U64, 0, nullptr),
              UNISONO_INVALID_ARGUMENT);
    unisono_array_destroy(array);
  });
}

TEST(C, BadArgumentsStillTakeTheirTurn) {
  run_pair([](unisono_comm* comm, int rank) {
    int value = 0;
    const auto expect = [&](const std::function<unisono_status()>& bad) {
      EXPECT_EQ(rank == 1 ? bad() : unisono_barrier(comm, nullptr, nullptr),
                UNISONO_INVALID_ARGUMENT);
      EXPECT_THAT(last_ranks(), ElementsAre(1)) << unisono_last_error();
    };
    expect([&] {
      return unisono_all_reduce(comm, &value, &value, 1, -3, UNISONO_SUM, nullptr, nullptr);
    });
    expect([&] {
      return unisono_all_to_all(comm, &value, &value, (SIZE_MAX / 2) + 1, UNISONO_U8, nullptr,
                                nullptr);
    });
    expect([&] {
      return unisono_all_gather_uneven(comm, &value, nullptr, nullptr, UNISONO_I32, nullptr,
                                       nullptr);
    });
    expect([&] {
      return unisono_permute(comm, &value, &value, 1, UNISONO_I32, 0, nullptr, 1, nullptr, nullptr);
    });
    expect([&] { return unisono_split(comm, 0, 0, nullptr, nullptr); });
    expect([&] { return unisono_allocate(comm, 1, UNISONO_U8, nullptr); });
    EXPECT_OK(unisono_barrier(comm, nullptr, nullptr));
  });
  EXPECT_EQ(unisono_barrier(nullptr, nullptr, nullptr), UNISONO_INVALID_ARGUMENT);
  EXPECT_STREQ(unisono_last_error(), "the argument 'comm' is NULL");
  EXPECT_EQ(unisono_connect(nullptr, nullptr), UNISONO_INVALID_ARGUMENT);
  EXPECT_EQ(unisono_future_wait(nullptr), UNISONO_INVALID_ARGUMENT);
  EXPECT_STREQ(unisono_status_name(UNISONO_PEER_LOST), "peer_lost");
  EXPECT_STREQ(unisono_status_name(99), "unknown");
  EXPECT_EQ(unisono_version(), version());
}

// Thread-local objects have been destroyed by the time an exit handler runs.
TEST(C, WorksInAnExitHandler) {
  const auto calls = [] {
    unisono_comm* comm = nullptr;
    int value = 0;
    void* const out = &value;
    const size_t count = 1;
    EXPECT_OK(unisono_in_process(1, nullptr, &comm));
    EXPECT_OK(unisono_all_gather_uneven(comm, &value, &out, &count, UNISONO_I32, nullptr, nullptr));
    EXPECT_EQ(unisono_group(comm, nullptr, 1, nullptr, nullptr), UNISONO_INVALID_ARGUMENT);
    EXPECT_THAT(unisono_last_error(), HasSubstr("transfers"));
    unisono_comm_destroy(comm);
  };
  const Child child([&] {
    std::atexit([] { _exit(testing::Test::HasFailure() ? 1 : 0); });
    std::atexit(calls);
    calls();
    std::exit(1);
  });
}

TEST(C, OptionsAndTimeOuts) {
  unisono_options* options = nullptr;
  unisono_executor* executor = nullptr;
  EXPECT_OK(unisono_options_create(&options));
  EXPECT_OK(unisono_options_set_algorithm(options, UNISONO_ONE_SHOT));
  EXPECT_OK(unisono_options_set_backend(options, "host"));
  EXPECT_OK(unisono_executor_create(&executor));
  EXPECT_OK(unisono_executor_set_timeout(executor, 20));
  std::array<unisono_comm*, 2> comms{};
  EXPECT_OK(unisono_in_process(2, options, comms.data()));
  EXPECT_EQ(unisono_barrier(comms[0], executor, nullptr), UNISONO_TIMEOUT);
  EXPECT_EQ(unisono_health(comms[1]), UNISONO_TIMEOUT);
  unisono_algorithm algorithm = UNISONO_AUTOMATIC;
  EXPECT_OK(unisono_last_algorithm(comms[0], &algorithm));
  EXPECT_EQ(algorithm, UNISONO_ONE_SHOT);
  for (unisono_comm* comm : comms) unisono_comm_destroy(comm);

  unisono_clique_id id;
  unisono_comm* comm = nullptr;
  EXPECT_OK(unisono_clique_id_create(&id));
  EXPECT_OK(unisono_options_set_timeout(options, 20));
  EXPECT_EQ(unisono_connect_id(&id, 0, 2, options, &comm), UNISONO_TIMEOUT);
  EXPECT_OK(unisono_options_set_interrupted(options, [](void*) { return 1; }, nullptr));
  EXPECT_EQ(unisono_connect_id(&id, 0, 2, options, &comm), UNISONO_ABORTED);
  EXPECT_EQ(comm, nullptr);
  expect_connects([&](int rank, unisono_comm** made) {
    return unisono_connect_id(&id, rank, 2, nullptr, made);
  });
  unisono_executor_destroy(executor);
  unisono_options_destroy(options);
}

TEST(C, ConnectsThroughAnyStore) {
  struct Own {
    std::mutex mutex;
    std::map<std::string, std::string> entries;
  } own;
  const auto set = [](void* user, const char* key, size_t, const char* value, size_t bytes,
                      int64_t) -> unisono_status {
    auto& self = *static_cast<Own*>(user);
    const std::scoped_lock lock(self.mutex);
    self.entries[key].assign(value, bytes);
    return UNISONO_OK;
  };
  const auto get = [](void* user, const char* key, size_t, unisono_value* value,
                      int64_t) -> unisono_status {
    if (user == nullptr) return UNISONO_SYSTEM;
    auto& self = *static_cast<Own*>(user);
    const std::scoped_lock lock(self.mutex);
    if (!self.entries.contains(key)) return UNISONO_OK;
    return unisono_value_assign(value, self.entries[key].data(), self.entries[key].size());
  };
  const Folder folder;
  unisono_store_server* server = nullptr;
  std::array<unisono_store*, 5> stores{};
  EXPECT_OK(unisono_store_server_create(nullptr, nullptr, &server));
  EXPECT_OK(unisono_custom_store(set, get, &own, stores.data()));
  EXPECT_OK(unisono_memory_store(&stores[1]));
  EXPECT_OK(unisono_file_store(folder.path.c_str(), &stores[2]));
  EXPECT_OK(unisono_tcp_store(unisono_store_server_address(server),
                              unisono_store_server_token(server), &stores[3]));
  EXPECT_OK(unisono_prefixed_store(stores[3], "job/", &stores[4]));
  for (unisono_store* store : stores) {
    expect_connects([&](int rank, unisono_comm** comm) {
      return unisono_connect_store(store, rank, 2, nullptr, comm);
    });
    unisono_store_destroy(store);
  }
  unisono_store_server_destroy(server);

  unisono_comm* comm = nullptr;
  EXPECT_OK(unisono_custom_store(set, get, nullptr, stores.data()));
  EXPECT_EQ(unisono_connect_store(stores[0], 1, 2, nullptr, &comm), UNISONO_SYSTEM);
  EXPECT_THAT(unisono_last_error(), HasSubstr("the store's get function"));
  unisono_store_destroy(stores[0]);
}

}  // namespace
}  // namespace unisono::test
