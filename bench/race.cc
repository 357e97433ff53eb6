// Races Unisono against one MPI, in the same processes. bench/race runs it with each MPI.
//
// How fast two cores exchange a cache line can change fivefold from one moment to the next, so
// times from separate runs cannot be compared. The contenders take turns in short bursts, and the
// result is the median of the ratios of neighbouring bursts.
//
// Usage: race [--quick] [--slow-link] ROW... [BYTES...], with the rows of contest_for(). Prints
// lines of: row, bytes, the baseline's µs, the contender's µs, the ratio.
#include <sched.h>

#include <cstdio>
#include <future>
#include <map>
#include <thread>

#include "bare_loop.hpp"
#include "lane.hpp"

namespace race {
namespace {

using unisono::Communicator;
using Burst = std::function<double()>;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Runs the same ranks as threads of rank 0's process. Each thread is bound to the cores of the
// process that it replaces.
class Threads {
 public:
  Threads(Communicator& world, const Work& work) : world_(world), cores_(world.size()) {
    cpu_set_t own;
    sched_getaffinity(0, sizeof(own), &own);
    world.all_gather({&own, sizeof(own), unisono::DType::u8},
                     {cores_.data(), cores_.size() * sizeof(own), unisono::DType::u8});
    if (world.rank() != 0) return;
    cpu_set_t all = own;
    for (const cpu_set_t& cores : cores_) CPU_OR(&all, &all, &cores);
    group_ = start_on(all, [&] { return unisono::in_process(world.size()); }).get();
    for (Communicator& comm : group_) lanes_.emplace_back(comm, work);
  }

  // The other processes sleep in the barrier meanwhile.
  double time() {
    std::vector<std::future<double>> times;
    times.reserve(lanes_.size());
    if (!lanes_.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    for (size_t rank = 0; rank < lanes_.size(); ++rank) {
      times.push_back(start_on(cores_[rank], [this, rank] { return lanes_[rank].time_unisono(); }));
    }
    double micros = 0;
    for (std::future<double>& time : times) micros = time.get();
    world_.barrier();
    return micros;
  }

 private:
  template <class Body>
  static auto start_on(cpu_set_t cores, Body body) -> std::future<decltype(body())> {
    return std::async(std::launch::async, [=] {
      sched_setaffinity(0, sizeof(cores), &cores);
      return body();
    });
  }

  Communicator& world_;
  std::vector<cpu_set_t> cores_;
  std::vector<Communicator> group_;
  std::vector<Lane> lanes_;
};

// The baseline and the contender.
std::pair<Burst, Burst> contest_for(const std::string& row, Communicator& world,
                                    const Work& usual) {
  const auto unisono_on = [&](const Work& work) -> Burst {
    return [lane = std::make_shared<Lane>(world, work)] { return lane->time_unisono(); };
  };
  Work work = usual;
  const std::map<std::string, Collective> collectives{
      {"all-gather", Collective::all_gather},
      {"reduce-scatter", Collective::reduce_scatter},
      {"all-to-all", Collective::all_to_all},
      {"skewed", Collective::skewed},
      {"broadcast", Collective::broadcast},
      {"ping-pong", Collective::ping_pong},
      {"own-op", Collective::own_op},
      {"async", Collective::async},
      {"overlap", Collective::overlap},
      {"halo", Collective::halo},
      {"exchange", Collective::group},
      {"reduce", Collective::reduce},
      {"gather", Collective::gather},
      {"scatter", Collective::scatter},
      {"fixed-broadcast", Collective::fixed_broadcast}};
  if (collectives.contains(row)) work.collective = collectives.at(row);
  if (row == "skewed-or-even") work.collective = Collective::all_to_all;
  if (row == "halo-or-group") work.collective = Collective::group;
  work.in_place = row == "symmetric-in-place" || row == "threads-in-place";
  const auto lane = std::make_shared<Lane>(world, work);
  const Burst mpi = [lane] { return lane->time_mpi(); };
  const Burst plain = [lane] { return lane->time_unisono(); };

  if (row == "ordinary" || collectives.contains(row)) return {mpi, plain};
  if (row == "symmetric" || row == "symmetric-in-place")
    return work.symmetric = true, std::pair(mpi, unisono_on(work));
  if (row == "threads" || row == "threads-in-place")
    return {mpi, [threads = std::make_shared<Threads>(world, work)] { return threads->time(); }};
  if (row == "bare-loop" && world.size() == 2)
    return {mpi, [loop = std::make_shared<BareLoop>(world, work)] { return loop->time(); }};

  // For the remaining rows, the baseline is Unisono's own plain f32 call.
  if (row == "bf16" || row == "f16") {
    work.dtype = row == "f16" ? unisono::DType::f16 : unisono::DType::bf16;
  } else if (row == "unaligned") {
    work.misalignment = 5;
  } else if (row == "odd-count") {
    work.extra_elements = 1;
  } else if (row == "skewed-or-even") {
    work.collective = Collective::skewed;
  } else if (row == "halo-or-group") {
    work.collective = Collective::halo;
  } else if (row == "async-or-blocking") {
    work.collective = Collective::async;
  } else if (row == "in-place") {
    work.in_place = true;
  } else {
    throw std::invalid_argument("there is no row " + row + " for this many ranks");
  }
  return {plain, unisono_on(work)};
}

void run(const std::string& row, Communicator& world, const Work& work) {
  const auto [baseline, contender] = contest_for(row, world, work);
  std::vector<double> theirs;
  std::vector<double> ours;
  std::vector<double> ratios;
  const int full_turns = work.has_slow_link ? 5 : work.bytes > (16 << 20) ? 11 : 31;
  for (int turns = work.quick ? 1 : full_turns; turns > 0; --turns) {
    theirs.push_back(baseline());
    ours.push_back(contender());
    ratios.push_back(theirs.back() / ours.back());
  }
  if (world.rank() != 0) return;
  std::printf("%s %zu %.3f %.3f %.3f\n", row.c_str(), work.bytes, median(theirs), median(ours),
              median(ratios));
}

}  // namespace
}  // namespace race

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  try {
    race::Work work{0, false};
    std::vector<std::string> rows;
    std::vector<size_t> sizes;
    for (const std::string argument : std::span(argv + 1, argv + argc)) {
      if (argument == "--quick") {
        work.quick = true;
      } else if (argument == "--slow-link") {
        work.has_slow_link = true;
      } else if (argument.find_first_not_of("0123456789") == std::string::npos) {
        sizes.push_back(std::max<size_t>(std::stoull(argument), 1));
      } else {
        rows.push_back(argument);
      }
    }
    if (sizes.empty() && work.quick) sizes = {8, 256 << 10};
    if (sizes.empty()) sizes = {8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20};
    auto world = unisono::connect_mpi(MPI_COMM_WORLD);
    for (const std::string& row : rows) {
      for (const size_t bytes : sizes) {
        work.bytes = bytes;
        race::run(row, world, work);
      }
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "race: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
