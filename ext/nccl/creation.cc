// NCCL makes its communicator on a thread of its own, since it would wait for ever for a rank that
// never comes. Meanwhile the ranks hold a roll call on the host, which names such a rank. Once NCCL
// is done, they make the Communicator that stands beside its own.
#include "creation.hpp"

#include <algorithm>
#include <set>

#include <climits>

#include <unisono/connect.hpp>

#include "calls.hpp"
#include "companion.hpp"
#include "rendezvous.hpp"

namespace unisono::nccl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How long after NCCL has met all ranks we may still be looking for them, and the reverse.
constexpr auto kLag = 5s;

void run_on_nccl_alone(const Error& cause) {
  say_once(std::string("cannot start, so this communicator runs on NCCL alone: ") + cause.what());
}

bool is_blocking(const ncclConfig_t* config, bool otherwise = true) {
  if (const char* forced = std::getenv("NCCL_COMM_BLOCKING"))
    return std::strtol(forced, nullptr, 0) != 0;
  return config != nullptr ? config->blocking != 0 : otherwise;
}

// One rank's part in making a communicator.
struct Creation {
  bool has_real_ended(std::chrono::milliseconds patience = 0ms) const {
    return real_result.wait_for(patience) == std::future_status::ready;
  }

  // Ends the roll call once it is clear that some rank will not answer it.
  Options roll_call_options() const {
    const auto ended_at =
        std::make_shared<std::atomic<Clock::time_point>>(Clock::time_point::max());
    return {.interrupted =
                [result = real_result, ended_at, owner = polled] {
                  if (owner->is_aborting()) return true;
                  if (result.wait_for(0s) != std::future_status::ready) return false;
                  *ended_at = std::min(ended_at->load(), Clock::now());
                  return result.get() != ncclSuccess || Clock::now() - ended_at->load() > kLag;
                },
            .name = "nccl"};
  }

  // Calls `make` in a group of NCCL's on another thread, and returns once it has. `parent` is that
  // of a split.
  ncclResult_t start_real(const std::function<ncclResult_t(ncclComm_t*)>& make, ncclComm_t parent) {
    const auto started = std::make_shared<std::promise<ncclResult_t>>();
    std::future<ncclResult_t> first = started->get_future();
    real_result =
        on_own_thread([&make, started, parent, real = real, owner = polled, context = context] {
          make_current(context);
          UNISONO_REAL(ncclGroupStart);
          started->set_value(make(real.get()));
          ncclResult_t result = UNISONO_REAL(ncclGroupEnd);
          if (owner->is_blocking) return result;
          if (result != ncclSuccess && result != ncclInProgress) return result;
          result = parent != nullptr ? owner->await_real(parent) : ncclSuccess;
          return result != ncclSuccess || *real == nullptr ? result : owner->await_real(*real);
        });
    const ncclResult_t result = first.get();
    return result == ncclInProgress ? ncclSuccess : result;
  }

  // `call_roll` gives a communicator of all who take part. `make_ours` gives the new one.
  ncclResult_t finish(const std::function<std::shared_ptr<Communicator>()>& call_roll,
                      const std::function<Communicator(Communicator&)>& make_ours) const {
    make_current(context);
    try {
      const std::shared_ptr<Communicator> all = call_roll();
      while (!has_real_ended(20ms)) {
        if (const Health health = all ? all->health() : Health(); !health)
          throw Error(*health.error);
      }
      if (real_result.get() != ncclSuccess || !all) return real_result.get();
      if (Communicator ours = make_ours(*all)) companion->adopt(std::move(ours));
    } catch (const Error& error) {
      const bool is_absence = error.code() == Code::timeout || error.code() == Code::peer_lost;
      if (is_absence && !has_real_ended(error.code() == Code::timeout ? 0s : kLag)) {
        // The program may abort a non-blocking communicator next, which frees it.
        polled->stop_polling();
        if (!polled->is_blocking) real_result.wait();
        return polled->tell(error);
      }
      if (real_result.get() == ncclSuccess) run_on_nccl_alone(error);
    }
    return real_result.get();
  }

  std::shared_ptr<Companion> companion;
  std::shared_ptr<Companion> polled;  // what the program asks about this work: it, or its parent
  void* context = current_context();
  std::shared_ptr<ncclComm_t> real = std::make_shared<ncclComm_t>();
  std::shared_future<ncclResult_t> real_result = {};
};

// The ranks' numbers in the job, if a launcher such as torchrun has given each its own.
std::vector<int> gather_job_ranks(Communicator& all) {
  const char* variable = std::getenv("RANK");
  const int own = variable != nullptr ? static_cast<int>(std::strtol(variable, nullptr, 10)) : -1;
  std::vector<int> ranks(all.size());
  all.all_gather({&own, 1}, ranks);
  const std::set distinct(ranks.begin(), ranks.end());
  return distinct.size() == ranks.size() && *distinct.begin() >= 0 ? ranks : std::vector<int>();
}

}  // namespace

ncclResult_t get_unique_id(ncclUniqueId* id) {
  const ncclResult_t result = UNISONO_REAL(ncclGetUniqueId, id);
  try {
    if (result == ncclSuccess && depth_in_nccl == 0) add_store_to(*id);
  } catch (const Error& error) {
    run_on_nccl_alone(error);
  }
  return result;
}

ncclResult_t init(const Init& init) {
  const auto make = [&](ncclComm_t* comm) {
    if (init.id_count != 1 || init.ids == nullptr)
      return UNISONO_REAL(ncclCommInitRankScalable, comm, init.size, init.rank, init.id_count,
                          init.ids, init.config);
    return UNISONO_REAL(ncclCommInitRankConfig, comm, init.size, *init.ids, init.rank, init.config);
  };
  if (depth_in_nccl != 0 || init.comm == nullptr) return make(init.comm);
  const auto companion = std::make_shared<Companion>(is_blocking(init.config));
  Creation creation{companion, companion};
  if (const ncclResult_t result = creation.start_real(make, nullptr))
    return *init.comm = nullptr, result;
  companion->stand_beside(*init.comm = std::atomic_ref(*creation.real));

  const auto work = on_own_thread([creation, init, id = *init.ids] {
    std::shared_ptr<Store> store;
    const auto call_roll = [&]() -> std::shared_ptr<Communicator> {
      if (init.size == 1) return nullptr;
      return std::make_shared<Communicator>(
          connect(store = store_in(id), init.rank, init.size, creation.roll_call_options()));
    };
    const ncclResult_t result = creation.finish(call_roll, [&](Communicator& all) {
      Options options = creation.companion->options();
      options.job_ranks = gather_job_ranks(all);
      options.interrupted = [own = creation.companion.get()] { return own->is_aborting(); };
      return connect(store, init.rank, init.size, options);
    });
    // NCCL has freed a blocking communicator that failed, or is still inside it.
    if (creation.companion->is_blocking && result != ncclSuccess) {
      creation.companion->retire();
      *init.comm = nullptr;
    }
    return result;
  });
  if (!companion->is_blocking) companion->set_work(work);
  return conclude(work, companion->is_blocking);
}

ncclResult_t init_all(ncclComm_t* comms, int count, const int* devices) {
  const ncclResult_t result = UNISONO_REAL(ncclCommInitAll, comms, count, devices);
  if (result != ncclSuccess) return result;
  // The ranks' options differ, so each connects by itself.
  const std::shared_ptr<Store> store = memory_store();
  std::vector<std::jthread> ranks;
  ranks.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    ranks.emplace_back([=] {
      const auto companion = std::make_shared<Companion>(is_blocking(nullptr));
      companion->stand_beside(comms[rank]);
      Options options = companion->options();
      options.device = devices != nullptr ? devices[rank] : rank;
      try {
        if (count > 1) companion->adopt(connect(store, rank, count, options));
      } catch (const Error& error) {
        run_on_nccl_alone(error);
      }
    });
  }
  return result;
}

ncclResult_t split(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t* config) {
  const auto make = [&](ncclComm_t* child) {
    return UNISONO_REAL(ncclCommSplit, parent, color, key, child, config);
  };
  const std::shared_ptr<Companion> above = Companion::of(parent);
  if (!above || comm == nullptr) return make(comm);
  *comm = nullptr;
  Creation creation{std::make_shared<Companion>(is_blocking(config, above->is_blocking)), above};
  if (const ncclResult_t result = above->admit()) return result;
  if (const ncclResult_t result = creation.start_real(make, parent)) return result;

  const auto work = on_own_thread([creation, color, key, comm] {
    const auto call_roll = [&] {
      std::shared_ptr<Communicator> all = creation.polled->communicator();
      if (all) all->barrier();
      return all;
    };
    const ncclResult_t result = creation.finish(call_roll, [&](Communicator& all) {
      Options options = creation.companion->options();
      options.name.clear();
      return all.split(color == NCCL_SPLIT_NOCOLOR ? no_color : color & INT_MAX, key, options);
    });
    if (result != ncclSuccess || *creation.real == nullptr) return result;
    creation.companion->stand_beside(*creation.real);
    return std::atomic_ref(*comm) = *creation.real, result;
  });
  if (above->is_blocking) return conclude(work, true);
  above->set_work(work);
  return conclude(work, false), ncclSuccess;  // as NCCL does, though the parent is in progress
}

}  // namespace unisono::nccl
