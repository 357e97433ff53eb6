// Connecting through a store that is slow, or that another job is using.
#include <mutex>
#include <thread>

#include "support/folder.hpp"
#include "support/group.hpp"
#include "support/hosts.hpp"

namespace unisono::test {
namespace {

// Needs `lag` for each request, and honours its time-out.
class LaggingStore final : public Store {
 public:
  LaggingStore(const std::filesystem::path& folder, std::chrono::milliseconds lag)
      : inner_(file_store(folder)), lag_(lag) {}

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds timeout) override {
    take_time(timeout);
    inner_->set(key, value, 0ms);
  }
  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override {
    take_time(timeout);
    return inner_->get(key, 0ms);
  }

 private:
  void take_time(std::chrono::milliseconds timeout) const {
    std::this_thread::sleep_for(std::min(timeout, lag_));
    if (timeout < lag_) throw Error(Code::timeout, "too little time");
  }

  std::shared_ptr<Store> inner_;
  std::chrono::milliseconds lag_;
};

TEST(SlowStore, ThatNeedsOverASecondConnects) {
  const Folder folder;
  run_ranks(Placement::threads, 2, [&](int rank) {
    Communicator comm =
        connect(std::make_shared<LaggingStore>(folder.path, 1100ms), rank, 2, test_options());
    expect_usable(comm);
  });
}

TEST(SlowStore, ConnectsAcrossHosts) {
  REQUIRE_HOSTS();
  const Folder folder;
  Hosts(2).run_ranks({0, 1}, [&](int rank) {
    Communicator comm =
        connect(std::make_shared<LaggingStore>(folder.path, 120ms), rank, 2, test_options());
    expect_usable(comm);
  });
}

TEST(SlowStore, DoesNotPutOffTheTimeOut) {
  const Folder folder;
  EXPECT_FAILS(connect(std::make_shared<LaggingStore>(folder.path, 1h), 0, 2, {.timeout = 900ms}),
               Code::timeout, {}, {"too little time"});
}

// Shows each write only after 100 ms, as a replica might.
class StaleStore final : public Store {
 public:
  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds /*timeout*/) override {
    const std::scoped_lock lock(mutex_);
    writers_.emplace_back([this, key = std::string(key), value = std::string(value)] {
      std::this_thread::sleep_for(100ms);
      inner_->set(key, value, 0ms);
    });
  }
  std::optional<std::string> get(std::string_view key,
                                 std::chrono::milliseconds /*timeout*/) override {
    return inner_->get(key, 0ms);
  }

 private:
  std::shared_ptr<Store> inner_ = memory_store();
  std::mutex mutex_;
  std::vector<std::jthread> writers_;
};

TEST(SharedStore, AStaleIdIsNoSecondRank0) {
  const auto store = std::make_shared<StaleStore>();
  for (int job = 0; job < 2; ++job) {
    run_ranks(Placement::threads, 2, [&](int rank) {
      Communicator comm = connect(store, rank, 2, test_options());
      expect_usable(comm);
    });
  }
}

// Processes 0 and 1 are the ranks 0 and 1 of one job of 3, and process 2 is rank 0 of another.
void claim_rank_0_twice(const Folder& folder, const Gate& has_joined, int process) {
  Options options = test_options();
  options.interrupted = [&, polls = std::make_shared<int>()] {
    if (process == 1 && ++*polls == 50) has_joined.open();
    return false;
  };
  if (process == 2) has_joined.await();
  EXPECT_FAILS(connect(file_store(folder.path), process % 2, 3, options), Code::mismatch, {0},
               {"two processes claim to be rank 0"});
}

TEST(SharedStore, ASecondRank0IsAnErrorInBothJobs) {
  const Folder folder;
  const Gate has_joined;
  run_ranks(Placement::processes, 3,
            [&](int process) { claim_rank_0_twice(folder, has_joined, process); });
}

TEST(SharedStore, ASecondRank0OnAnotherHostIsToo) {
  REQUIRE_HOSTS();
  const Folder folder;
  const Gate has_joined;
  Hosts(2).run_ranks({0, 0, 1},
                     [&](int process) { claim_rank_0_twice(folder, has_joined, process); });
}

}  // namespace
}  // namespace unisono::test
