// unisono bench
#include <filesystem>
#include <future>
#include <sstream>

#include <fmt/format.h>

#include "bench/report.hpp"
#include "bench/threads.hpp"
#include "bootstrap/launcher.hpp"
#include "commands.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "flags.hpp"
#include "names.hpp"
#include "os/cpu.hpp"
#include "run/binding.hpp"
#include "run/job.hpp"

namespace unisono::tools {
namespace {

using internal::Collective;
using internal::parse_size;
using internal::reject;

struct Sweep {
  Task task;
  Options options;
  std::optional<int> ranks;
  bool threads = false;
  bool json = false;
  int devices = 1;
  std::optional<uint64_t> least;
  std::optional<uint64_t> most;
  int factor = 2;
  std::vector<uint64_t> sizes;
  std::chrono::milliseconds budget{150};
};

std::vector<uint64_t> parse_sizes(std::string_view flag, const std::string& text) {
  std::vector<uint64_t> sizes;
  std::istringstream list(text + ',');
  for (std::string item; std::getline(list, item, ',');) sizes.push_back(parse_size(flag, item));
  return sizes;
}

void choose_collective(Task& task, std::string_view text) {
  std::vector<std::string_view> names;
  for (size_t i = 0; i <= static_cast<size_t>(Collective::barrier); ++i) {
    names.push_back(internal::kShapes.at(i).name);
  }
  names.emplace_back("sendrecv");
  const size_t chosen = parse_choice("--collective", text, names);
  task.sendrecv = chosen == names.size() - 1;
  task.collective = task.sendrecv ? Collective::permute : static_cast<Collective>(chosen);
}

// The smallest size of a sweep is one element in each block.
std::vector<uint64_t> sizes_to_run(const Sweep& sweep, int ranks) {
  constexpr uint64_t kLeast = 8;
  constexpr uint64_t kMost = 64 << 20;
  if (sweep.task.collective == Collective::barrier) return {0};
  const internal::Shape& shape = sweep.task.shape();
  const uint64_t unit =
      size_of(sweep.task.dtype) * (shape.in.per_rank || shape.out.per_rank ? ranks : 1);
  for (const uint64_t size : sweep.sizes) {
    if (size != 0 && size < unit)
      reject("--sizes: {} B is too little. This needs {} B at least", size, unit);
  }
  if (!sweep.sizes.empty()) return sweep.sizes;
  const uint64_t least = sweep.least.value_or(std::min(kLeast, sweep.most.value_or(kLeast)));
  const uint64_t most = sweep.most.value_or(std::max(kMost, least));
  if (least > most) reject("--min-size is {} B, more than --max-size, {} B", least, most);
  std::vector<uint64_t> sizes;
  for (uint64_t size = least; size <= most; size = std::max<uint64_t>(size * sweep.factor, 1)) {
    if (size == 0 || size >= unit) sizes.push_back(size);
  }
  if (sizes.empty()) reject("--max-size: this needs {} B at least", unit);
  return sizes;
}

int run_rank(Communicator comm, Sweep sweep) {
  if (sweep.task.gpu) sweep.task.gpu = comm.rank() % sweep.devices;
  const std::string description = comm.to_string();
  const size_t open = description.find('(') + 1;
  std::optional<Report> report;
  if (comm.rank() == 0) {
    report.emplace(sweep.task, comm.size(), description.substr(open, description.size() - open - 1),
                   sweep.json);
  }
  uint64_t wrong = 0;
  for (const uint64_t bytes : sizes_to_run(sweep, comm.size())) {
    const Row row = measure(comm, sweep.task, bytes, sweep.budget);
    wrong += row.wrong;
    if (report) report->add(row);
  }
  if (report) report->finish(wrong);
  return wrong == 0 ? 0 : 1;
}

int run_threads(const Sweep& sweep, int ranks) {
  std::vector<Communicator> group = threads_on(sweep.devices, ranks, sweep.options);
  const std::vector<CpuSet> shares = share_cpus(ranks);
  std::vector<std::future<int>> results;
  results.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    results.push_back(std::async(std::launch::async, [&, rank] {
      if (!shares.empty()) shares[rank].bind();
      return run_rank(std::move(group[rank]), sweep);
    }));
  }
  int status = 0;
  for (std::future<int>& result : results) status |= result.get();
  return status;
}

void choose_platform(Sweep& sweep) {
  const BackendInfo backend = Collectives(sweep.options.backend).info();
  if (backend.platform == "host") return;
  sweep.devices = internal::count_gpus();
  sweep.task.gpu = 0;
}

int run_sweep(Sweep sweep, std::vector<std::string> arguments) {
  constexpr int kMostRanksByDefault = 8;
  const Task& task = sweep.task;
  if (task.shape().reduces && !is_supported(task.dtype, task.op)) {
    reject("--op {} has no meaning on {}", to_string(task.op), to_string(task.dtype));
  }
  if (task.sendrecv && task.in_place) reject("--in-place: sendrecv has no such form");

  choose_platform(sweep);
  if (task.fresh && task.gpu) reject("--fresh is for the host backend");
  if (const auto launch = internal::detect_launch()) {
    if (sweep.threads || sweep.ranks.value_or(launch->size) != launch->size) {
      reject("{} has started {} processes, so leave out --threads and --ranks", launch->launcher,
             launch->size);
    }
    sweep.options.device = launch->rank % sweep.devices;
    return run_rank(connect(sweep.options), sweep);
  }
  const auto cores = task.gpu ? sweep.devices : static_cast<int>(internal::allowed_cpus().size());
  const int ranks = sweep.ranks.value_or(std::clamp(cores, 2, kMostRanksByDefault));
  sizes_to_run(sweep, ranks);  // rejects bad sizes once, before the ranks start
  if (sweep.threads) return run_threads(sweep, ranks);
  arguments[0] = std::filesystem::read_symlink("/proc/self/exe");
  return launch({.command = std::move(arguments), .ranks = ranks});
}

}  // namespace

Action define_bench(CLI::App& app) {
  const auto sweep = std::make_shared<Sweep>();
  app.add_option_function<std::string>(
         "-c,--collective",
         [sweep](const std::string& text) { choose_collective(sweep->task, text); },
         "all_reduce (default), reduce, reduce_scatter, all_gather, all_to_all, broadcast, gather, "
         "scatter, permute, barrier or sendrecv")
      ->type_name("NAME");
  add_flag_value(app, "-n,--ranks", "N", sweep->ranks, parse_ranks,
                 "How many ranks (default: one a core or GPU, from 2 to 8)");
  app.add_flag("--threads", sweep->threads, "Ranks are threads")
      ->excludes(app.add_flag("--processes")->description("Ranks are processes (default)"));
  add_flag_value(app, "-d,--dtype", "TYPE", sweep->task.dtype, parse_dtype,
                 "Such as f32 (default), bf16 or int64");
  add_flag_value(app, "-o,--op", "OP", sweep->task.op, parse_op,
                 "Such as sum (default), max or avg");
  auto* least = add_flag_value(app, "-b,--min-size", "SIZE", sweep->least, parse_size,
                               "The first size (default: 8)");
  auto* most = add_flag_value(app, "-e,--max-size", "SIZE", sweep->most, parse_size,
                              "The last size (default: 64M)");
  auto* factor = add_flag_value(
      app, "-f,--factor", "N", sweep->factor,
      [](std::string_view flag, std::string_view text) {
        return internal::parse_int(flag, text, 2, 1024);
      },
      "From one size to the next (default: 2)");
  add_flag_value(app, "-s,--sizes", "LIST", sweep->sizes, parse_sizes,
                 "Just these sizes, such as 8,1K,4M")
      ->excludes(least, most, factor);
  app.add_option("--backend", sweep->options.backend, "host (default), cuda, nccl or nvshmem")
      ->type_name("NAME");
  app.add_flag("--symmetric", sweep->task.symmetric, "Buffers are symmetric memory");
  app.add_flag("--in-place", sweep->task.in_place, "The output is the input");
  app.add_flag("--fresh", sweep->task.fresh,
               "Write the input before each call, and read the output after it");
  add_flag_value(app, "--algorithm", "NAME", sweep->options.algorithm, parse_algorithm,
                 "Prefer inline, one-shot, two-shot, direct, vendor or multimem");
  add_flag_value(app, "--time", "TIME", sweep->budget, internal::parse_duration,
                 "How long to measure each size (default: 150ms)");
  app.add_flag("--json", sweep->json, "Print JSON");
  return
      [sweep](const std::vector<std::string>& arguments) { return run_sweep(*sweep, arguments); };
}

}  // namespace unisono::tools
