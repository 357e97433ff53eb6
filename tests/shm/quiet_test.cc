// A blocking call allocates nothing, and makes no system call unless it has to wait. This is a
// program of its own because it replaces operator new.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <thread>

#include "support/group.hpp"
#include "support/trial.hpp"

namespace {
thread_local size_t allocations = 0;

void* counted(void* memory) {
  ++allocations;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) { return counted(std::malloc(bytes)); }
[[gnu::noinline]] void* operator new(size_t bytes, std::align_val_t alignment) {
  return counted(std::aligned_alloc(static_cast<size_t>(alignment), bytes));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace unisono::test {
namespace {

// Every kind of blocking call, with buffers made beforehand.
class Calls {
 public:
  explicit Calls(Communicator& comm) : comm_(comm) {
    for (const Collective collective : all_collectives()) {
      for (const size_t count : {0, 1, 100, 200'000}) {
        for (const bool other_form : {false, true}) {
          trials_.emplace_back(Scenario{.collective = collective,
                                        .count = count,
                                        .in_place = other_form,
                                        .uneven = other_form},
                               comm.rank(), comm.size());
        }
      }
    }
  }

  void make_collectives() {
    for (const Trial& trial : trials_) trial.start(comm_);
  }

  void make_transfers() {
    const int next = (comm_.rank() + 1) % comm_.size();
    for (const size_t count : {1, 100'000}) {
      comm_.group({Transfer::send({in_.data(), count}, next),
                   Transfer::recv({out_.data(), count}, any_source)});
    }
  }

  void verify() const {
    for (const Trial& trial : trials_) trial.verify();
  }

 private:
  Communicator& comm_;
  std::deque<Trial> trials_;
  std::vector<int> in_ = std::vector<int>(100'000);
  std::vector<int> out_ = in_;
};

// From now on, a system call of this thread that is not in `calls` ends the process.
void allow_only(const std::vector<unsigned>& calls) {
  std::vector<sock_filter> rules{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const unsigned call : calls) {
    rules.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  }
  rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS));
  const sock_fprog program{static_cast<unsigned short>(rules.size()), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

UNISONO_ON_ONE_HOST(Quiet);

TEST_P(Quiet, NoAllocationEvenAtFirstUseOrWhileWaiting) {
  run(3, [](Communicator& comm) {
    Calls calls(comm);
    const size_t before = allocations;
    std::this_thread::sleep_for(comm.rank() * 20ms);
    calls.make_collectives();
    std::this_thread::sleep_for(comm.rank() * 20ms);
    calls.make_transfers();
    EXPECT_EQ(allocations, before);
    calls.verify();
  });
}

TEST_P(Quiet, NoAllocationInARepeatedAsyncCall) {
  run(2, [](Communicator& comm) {
    std::array<float, 3> values{};
    std::array<float, 3> edge{};
    size_t before = 0;
    for (int round = 0; round < 100; ++round) {
      if (round == 10) before = allocations;
      comm.all_reduce(values, Op::sum, async).wait();
      const Future receive = comm.recv(edge, 1 - comm.rank(), 0, async);
      comm.send(values, 1 - comm.rank(), 0, async).wait();
      receive.wait();
    }
    EXPECT_LE(allocations, before + 2);  // a rare overlap with the helper takes one more Request
  });
}

TEST_P(Quiet, NoAllocationOnSymmetricMemory) {
  run(3, [](Communicator& comm) {
    auto values = comm.allocate<float>(100'000);
    auto signal = comm.allocate<uint64_t>(1);
    const size_t before = allocations;
    comm.all_reduce(values);
    std::this_thread::sleep_for(comm.rank() * 20ms);
    comm.put_signal(values.slice(0, 1), values.slice(1, 1), signal.data(), 1, SignalOp::set,
                    (comm.rank() + 1) % 3);
    comm.wait_signal(signal.data(), Compare::eq, 1, any_source);
    EXPECT_EQ(allocations, before);
  });
}

// A group of one never waits. Two ranks may wait, by yielding and sleeping. getrusage() tells a
// waiter whether its yields let another thread run.
TEST(SystemCalls, AreOnlyForWaiting) {
  for (const int size : {1, 2}) {
    for (const Algorithm algorithm :
         {Algorithm::automatic, Algorithm::one_shot, Algorithm::two_shot}) {
      run_group(Placement::processes, size,
                [&](Communicator& comm) {
                  Calls calls(comm);
                  if (size == 1) allow_only({SYS_exit_group});
                  if (size == 2)
                    allow_only({SYS_exit_group, SYS_sched_yield, SYS_futex, SYS_clock_gettime,
                                SYS_getrusage});
                  calls.make_collectives();
                  calls.make_transfers();
                  _exit(testing::Test::HasFailure() ? 1 : 0);
                },
                {.timeout = 60s, .algorithm = algorithm});
    }
  }
}

}  // namespace
}  // namespace unisono::test
