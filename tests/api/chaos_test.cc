// Random calls under random kills, stops, delays and aborts, and across hosts also under flapping
// links and firewalls that drop or reject. Every call must give the right result or one of the
// contract's errors, after which the ranks shrink and go on. Newcomers join meanwhile, and are
// struck too. Some ranks wake only much later. No group may ever have two successors.
// scripts/chaos runs it longer.
//
// The seed fixes the layouts, the calls and the faults, but not where in a call each fault lands.

#include <csignal>
#include <deque>
#include <mutex>
#include <numeric>
#include <thread>

#include "core/text.hpp"
#include "os/ticker.hpp"
#include "support/hosts.hpp"
#include "support/trial.hpp"
#include "support/usage.hpp"

namespace unisono::test {
namespace {

constexpr int kMostChaoticRanks = 6;
constexpr int kMostChaoticProcesses = 16;
constexpr auto kChaosTimeout = 300ms;

class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(internal::scramble(seed + 1)) {}

  uint64_t roll() { return internal::scramble(++state_); }
  int below(int end) { return static_cast<int>(roll() % end); }
  bool one_in(int chances) { return below(chances) == 0; }

 private:
  uint64_t state_;
};

// State that the processes of one job share with the test. They go by the order in which they were
// started, and sets of them are bit masks.
struct Board {
  std::atomic<uint32_t> connected;
  std::atomic<uint32_t> gone;  // killed, or about to end
  std::atomic<uint32_t> to_abort;
  std::atomic<int> is_over;
  std::atomic<bool> was_cut;  // so that a connection to a living rank may have broken
  std::array<std::atomic<uint32_t>, 4096> groups;  // the members, after each number of changes
  std::atomic<uint64_t> calls;
  std::atomic<uint64_t> shrinks;
  std::atomic<uint64_t> grows;
};

class Player {
 public:
  Player(std::shared_ptr<Store> store, int number, uint64_t seed, Board& board)
      : store_(std::move(store)),
        seed_(seed),
        board_(board),
        number_(number),
        bit_(1U << number),
        own_dice_(seed + bit_) {}

  void start(int size) {
    comm_ =
        connect(store_, number_, size, test_options()).split(0, 0, {.timeout = 10 * kChaosTimeout});
    members_.resize(size);
    std::iota(members_.begin(), members_.end(), 0);
    run();
  }

  // A set-up may fail, if one of its ranks is struck. The newcomer then asks again.
  void enter() {
    while (!comm_ && !has_left() && board_.is_over == 0)
      internal::caught([&] { adopt(join(store_, {.timeout = kChaosTimeout})); });
    if (comm_) run();
    board_.gone |= bit_;
  }

 private:
  // The ranks of a new group learn who is in it. A rank on which that fails leaves the job, since
  // it cannot tell which group the others go on with.
  void adopt(Communicator grown) {
    const std::array own{static_cast<uint64_t>(number_), generation_};
    std::vector<uint64_t> all(2UL * grown.size());
    if (internal::caught([&] { grown.all_gather(own, all, with_timeout(kChaosTimeout)); })) {
      board_.gone |= bit_;
      return;
    }
    members_.clear();
    for (size_t at = 0; at < all.size(); at += 2) members_.push_back(static_cast<int>(all[at]));
    generation_ = all[1];
    enter_next_group();
    board_.grows += grown.rank() == 0 ? 1 : 0;
    const std::scoped_lock lock(mutex_);
    comm_ = std::move(grown);
  }

  // Returns whether this rank is the first to get there.
  bool enter_next_group() {
    uint32_t group = 0;
    for (const int member : members_) group |= 1U << member;
    const uint32_t rival = board_.groups.at(++generation_).exchange(group);
    EXPECT_TRUE(rival == 0 || rival == group) << "two groups: " << rival << ", " << group;
    return rival == 0;
  }

  bool has_left() const { return (board_.gone & bit_) != 0; }

  // Returns whether the group has grown. A set-up that fails leaves it as it was.
  bool grow() {
    Communicator grown;
    const std::optional<Error> error = internal::caught([&] { grown = comm_.grow(0, store_); });
    if (error && std::string_view(error->what()).find("did not form") == std::string_view::npos)
      throw Error(*error);
    if (!grown) return false;
    adopt(std::move(grown));
    return true;
  }

  void run() {
    const internal::Ticker aborter("aborter", 2ms, [&] {
      const std::scoped_lock lock(mutex_);
      if ((board_.to_abort.fetch_and(~bit_) & bit_) != 0) comm_.abort();
    });
    board_.connected |= bit_;
    while (const std::optional<Error> error = internal::caught([&] { work(); })) {
      judge(*error);
      if (!shrink()) break;
    }
    board_.gone |= bit_;
  }

  void work() {
    for (Dice dice(seed_ ^ (generation_ << 32)); !testing::Test::HasFailure() && !has_left();) {
      if (dice.one_in(8)) {
        const uint64_t colors = dice.roll();
        Communicator part =
            comm_.split(static_cast<int>(colors >> comm_.rank()) & 1, -comm_.rank());
        is_in_part_ = true;
        make_calls(part, dice, 16);
        is_in_part_ = false;
      }
      make_calls(comm_, dice, 64);
      std::array is_over{board_.is_over.load()};
      comm_.all_reduce(is_over, Op::max, with_timeout(kChaosTimeout));
      if (is_over[0] != 0) return;
      if (grow()) dice = Dice(seed_ ^ (generation_ << 32));
    }
  }

  void make_calls(Communicator& comm, Dice& dice, int count) {
    std::deque<std::pair<Trial, Future>> queued;
    std::optional<Error> failure = internal::caught([&] {
      for (int index = 0; index < count; ++index) {
        const size_t most_bytes = dice.one_in(200) ? 1 << 20 : dice.one_in(10) ? 1 << 14 : 64;
        auto& [trial, future] = queued.emplace_back(
            std::piecewise_construct,
            std::tuple(Scenario::random(dice.roll(), most_bytes), comm.rank(), comm.size()),
            std::tuple());
        if (own_dice_.one_in(2000)) std::this_thread::sleep_for(own_dice_.below(3000) * 1us);
        const Executor executor = own_dice_.one_in(30) ? async : Executor();
        future = trial.start(comm, executor.with_timeout(kChaosTimeout));
      }
    });
    // A blocking call that threw has no result, but the calls queued before it may have results.
    if (failure) queued.pop_back();
    for (const auto& [trial, future] : queued) {
      const auto error = internal::caught([&] { future.wait(); });
      if (error) failure = error;
      if (!error) trial.verify(), ++board_.calls;
    }
    if (failure) throw Error(*failure);
  }

  void judge(const Error& error) {
    const Code code = error.code();
    EXPECT_TRUE(code == Code::peer_lost || code == Code::timeout || code == Code::aborted)
        << error.what();
    EXPECT_FALSE(error.ranks().empty()) << error.what();
    // Skip the check in a communicator from split(): its ranks are numbered differently, and a live
    // rank that destroys it in order to shrink also counts as lost.
    if (std::exchange(is_in_part_, false) || code != Code::peer_lost || board_.was_cut) return;
    for (const int rank : error.ranks())
      EXPECT_NE(board_.gone & (1U << members_.at(rank)), 0U) << "it is alive: " << error.what();
  }

  bool shrink() {
    Communicator next;
    if (const auto error =
            internal::caught([&] { next = comm_.shrink({.timeout = kChaosTimeout}); })) {
      EXPECT_EQ(error->code(), Code::aborted) << error->what();
      return false;
    }
    std::vector<int> members;
    for (const int parent : next.parent_ranks()) members.push_back(members_.at(parent));
    EXPECT_EQ(members.at(next.rank()), number_);
    members_ = std::move(members);
    board_.shrinks += enter_next_group() ? 1 : 0;
    const std::scoped_lock lock(mutex_);
    comm_ = std::move(next);
    return true;
  }

  std::mutex mutex_;  // keeps the aborting thread out while `comm_` is replaced
  std::shared_ptr<Store> store_;
  Communicator comm_;
  uint64_t seed_;
  Board& board_;
  int number_;
  uint32_t bit_;
  Dice own_dice_;
  std::vector<int> members_;
  uint64_t generation_ = 0;
  bool is_in_part_ = false;
};

struct Toll {
  uint64_t faults() const { return kills + stops + aborts + sleepers + outages; }

  uint64_t jobs = 0;
  uint64_t kills = 0;
  uint64_t stops = 0;
  uint64_t aborts = 0;
  uint64_t sleepers = 0;
  uint64_t outages = 0;
  uint64_t calls = 0;
  uint64_t shrinks = 0;
  uint64_t grows = 0;
};

void strike_network(Dice& dice, const Hosts& hosts, Board& board, Toll& toll) {
  constexpr std::array kRules{"drop", "reject", "reject with tcp reset"};
  const int host = dice.below(3);
  const int kind = dice.below(kRules.size() + 1);
  const auto length = dice.one_in(3) ? 4 * kChaosTimeout : dice.below(50) * 1ms;
  if (kind == 2 || length > kChaosTimeout) board.was_cut = true;
  const std::string chain =
      "nft add table inet cut; nft add chain inet cut in '{ type filter hook input priority 0; }'";
  const bool is_link = std::cmp_equal(kind, kRules.size());
  hosts.shell(host, is_link ? "ip link set eth0 down"
                            : chain + "; nft add rule inet cut in iifname eth0 meta l4proto tcp " +
                                  kRules.at(kind));
  std::this_thread::sleep_for(length);
  hosts.shell(host, is_link ? "ip link set eth0 up" : "nft delete table inet cut");
  ++toll.outages;
}

void strike(Dice& dice, const std::vector<Child>& ranks, Board& board, Toll& toll) {
  const int victim = dice.below(static_cast<int>(ranks.size()));
  const int kind = dice.one_in(10) ? 1 : dice.below(20);
  const auto pause = kind == 0 ? 4 * kChaosTimeout : dice.below(20) * 1ms;
  if ((board.gone & (1U << victim)) != 0) return;
  if (kind == 1) {
    kill(ranks[victim].pid(), SIGSTOP);  // until another stop ends, or the job does
    ++toll.sleepers;
  } else if (kind < 6) {
    kill(ranks[victim].pid(), SIGSTOP);
    std::this_thread::sleep_for(pause);
    kill(ranks[victim].pid(), SIGCONT);
    ++toll.stops;
  } else if (kind < 12) {
    board.to_abort |= 1U << victim;
    ++toll.aborts;
  } else {
    board.gone |= 1U << victim;
    kill_child(ranks[victim].pid());
    ++toll.kills;
  }
}

void run_job(uint64_t seed, const Hosts* hosts, int longest_calm, Toll& toll) {
  SCOPED_TRACE("with the seed " + std::to_string(seed));
  Dice dice(seed);
  const int size = 2 + dice.below(kMostChaoticRanks - 1);
  const Shared<Board> board;
  const Folder folder;
  std::vector<Child> ranks;
  ranks.reserve(kMostChaoticProcesses);
  const auto start_process = [&] {
    ranks.emplace_back([&, number = static_cast<int>(ranks.size()), host = dice.below(3)] {
      if (hosts != nullptr) hosts->enter(host);
      const Usage before = Usage::now();
      {
        Player player(file_store(folder.path), number, seed, *board);
        number < size ? player.start(size) : player.enter();
      }
      // Not checked across hosts, where UCX keeps some handles for the life of the process.
      if (hosts == nullptr) expect_no_more_handles_than(before);
    });
  };
  for (int rank = 0; rank < size; ++rank) start_process();
  eventually([&] { return board->connected == (1U << size) - 1; });
  for (int left = 12; left > 0 && std::popcount(board->connected & ~board->gone) > 1; --left) {
    const auto alive = std::ssize(ranks) - std::popcount(board->gone.load());
    if (alive <= size && ranks.size() < kMostChaoticProcesses && dice.one_in(2)) start_process();
    // Half of the faults follow the previous one at once, while the ranks still recover.
    std::this_thread::sleep_for(dice.below(dice.one_in(2) ? 3000 : longest_calm * 1000) * 1us);
    hosts != nullptr&& dice.one_in(3) ? strike_network(dice, *hosts, *board, toll)
                                      : strike(dice, ranks, *board, toll);
  }
  board->is_over = 1;
  // The sleepers wake to find that the others have gone on, and have often ended.
  const auto has_ended_or_sleeps = [](const Child& rank) {
    return rank.has_ended() || rank.is_stopped();
  };
  eventually([&] { return std::ranges::all_of(ranks, has_ended_or_sleeps); });
  for (const Child& rank : ranks) kill(rank.pid(), SIGCONT);
  eventually([&] { return std::ranges::all_of(ranks, &Child::has_ended); });
  for (Child& rank : ranks) rank.kill();
  ++toll.jobs;
  toll.calls += board->calls;
  toll.shrinks += board->shrinks;
  toll.grows += board->grows;
}

void run_jobs(const Hosts* hosts, int faults) {
  const auto setting = [](const char* name, int usual) {
    const auto text = internal::environment_variable(name);
    return text ? internal::parse_int(name, *text, 0, INT32_MAX) : usual;
  };
  faults = setting("CHAOS_FAULTS", faults);
  const int calls = setting("CHAOS_CALLS", 0);
  Toll toll;
  for (uint64_t seed = setting("CHAOS_SEED", 0);
       !testing::Test::HasFailure() &&
       (std::cmp_less(toll.faults(), faults) || std::cmp_less(toll.calls, calls));
       ++seed)
    run_job(seed, hosts, hosts != nullptr ? 600 : calls != 0 ? 400 : 60, toll);
  fmt::print(
      "{} jobs, {} kills, {} stops, {} late wakers, {} aborts, {} outages, {} shrinks, {} grows, "
      "{} right calls\n",
      toll.jobs, toll.kills, toll.stops, toll.sleepers, toll.aborts, toll.outages, toll.shrinks,
      toll.grows, toll.calls);
  EXPECT_GT(toll.calls, 0U);
}

TEST(Chaos, OnOneHost) { run_jobs(nullptr, 100); }

TEST(Chaos, AcrossHosts) {
  REQUIRE_HOSTS();
  const Hosts hosts(3);
  run_jobs(&hosts, 15);
}

TEST(Chaos, AcrossHostsThatLosePackets) {
  REQUIRE_HOSTS();
  const Hosts hosts(3);
  for (const int host : {0, 1, 2}) hosts.drop(host, "numgen random mod 100 < 1");
  run_jobs(&hosts, 10);
}

TEST(Soak, NothingGrowsOverTenThousandConnects) {
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 2, [&](int rank) {
    const auto cycle = [&](int count) {
      for (int index = 0; index < count; ++index) {
        Communicator comm = connect(id, rank, 2, test_options());
        comm.barrier(index % 2 == 0 ? async : Executor()).wait();
      }
    };
    cycle(100);
    const Usage before = Usage::now();
    cycle(kIsSanitized ? 500 : 10'000);
    expect_no_more_handles_than(before);
    // A sanitizer holds on to what is freed.
    if (!kIsSanitized) {
      EXPECT_LE(Usage::now().resident_bytes, before.resident_bytes + (256 << 10));
    }
  });
}

}  // namespace
}  // namespace unisono::test
