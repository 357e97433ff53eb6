#include "inspect/table.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "core/text.hpp"
#include "inspect/straggler.hpp"

namespace unisono::tools {
namespace {

std::string per_second(uint64_t total, const Statistics& totals) {
  const double seconds = std::chrono::duration<double>(totals.elapsed).count();
  double rate = seconds > 0 ? static_cast<double>(total) / seconds : 0;
  std::string_view unit;
  for (const std::string_view larger : {"k", "M", "G"}) {
    if (rate < 999.5) break;
    rate /= 1000;
    unit = larger;
  }
  return fmt::format("{:.{}f}{}", rate, rate < 9.95 && total != 0 ? 1 : 0, unit);
}

std::string name_call_of(const RankReport& rank) {
  if (!rank.waits.empty()) {
    const WaitReport& wait = *std::ranges::min_element(rank.waits, {}, &WaitReport::is_async);
    return fmt::format("{}{}{}", wait.is_async ? "async " : "", wait.call,
                       wait.sequence != 0 ? fmt::format(" #{}", wait.sequence) : "");
  }
  if (rank.call.empty()) return "-";
  return fmt::format("{}{} #{}", rank.doing == RankReport::Doing::collective ? "" : "after ",
                     rank.call, rank.sequence);
}

void print_group(const GroupReport& group, bool with_hosts) {
  const auto here = static_cast<int>(group.ranks.size());
  fmt::print("{} of {}{}\n",
             group.name.empty() ? "A group" : "Group " + internal::quote(group.name, 80) + ",",
             group.size, here < group.size ? fmt::format(", with {} seen here", here) : "");
  constexpr auto kRow = "{:>6} {:>7} {:>8}  {:<11}  {:<26} {:>8} {:>8} {:>8} {:>8} {:>5}{}\n";
  fmt::print(kRow, "rank", "in job", "pid", "state", "call", "waited", "calls/s", "bytes/s",
             "waiting", "last", with_hosts ? "  host" : "");
  for (const RankReport& rank : group.ranks) {
    const Statistics& totals = rank.totals;
    const std::optional<internal::Millis> waited = rank.longest_wait();
    fmt::print(
        kRow, rank.rank, rank.job_rank, rank.pid ? std::to_string(*rank.pid) : "-", rank.state(),
        internal::printable(name_call_of(rank)), waited ? internal::format_duration(*waited) : "-",
        per_second(totals.calls + totals.transfers, totals), per_second(totals.bytes, totals),
        fmt::format("{:.0f}%", 100 * waiting_share(totals)),
        fmt::format("{:.0f}%", 100 * last_share(totals)),
        with_hosts ? "  " + internal::printable(rank.host) : "");
  }
}

bool is_active(const GroupReport& group) {
  return group.size > 1 && std::ranges::any_of(group.ranks, [](const RankReport& rank) {
           return rank.totals.calls + rank.totals.transfers != 0;
         });
}

void print_job(const JobReport& job, Shown shown) {
  std::set<std::string> hosts;
  std::set<std::string> processes;
  for (const GroupReport* group : job.groups) {
    for (const RankReport& rank : group->ranks) {
      hosts.insert(rank.host);
      if (rank.pid) processes.insert(rank.process);
    }
  }
  size_t hidden = 0;
  for (const GroupReport* group : job.groups) {
    if (shown == Shown::all || has_news(*group) || (shown == Shown::active && is_active(*group))) {
      print_group(*group, hosts.size() > 1);
    } else {
      ++hidden;
    }
  }
  if (hidden != 0) {
    fmt::print("{} of this job of {} {} nothing to report. --all shows {}.\n",
               hidden == 1 ? "1 group" : fmt::format("{} groups", hidden),
               processes.size() == 1 ? "1 process" : fmt::format("{} processes", processes.size()),
               hidden == 1 ? "has" : "have", hidden == 1 ? "it" : "them");
  }
  fmt::print("Verdict: {}.\n", internal::printable(job.verdict.text));
}

}  // namespace

void print_jobs(const std::vector<JobReport>& jobs, Shown shown) {
  if (jobs.empty()) fmt::print("No communicator is open.\n");
  for (const JobReport& job : jobs) {
    if (&job != jobs.data()) fmt::print("\n");
    print_job(job, shown);
  }
}

}  // namespace unisono::tools
