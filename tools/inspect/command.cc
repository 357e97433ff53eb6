// unisono inspect
#include <memory>
#include <thread>

#include <climits>
#include <fmt/format.h>

#include "commands.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "flags.hpp"
#include "inspect/json.hpp"
#include "inspect/survey.hpp"
#include "inspect/table.hpp"
#include "os/private_file.hpp"

namespace unisono::tools {
namespace {

constexpr int kStuck = 3;

struct Inspection {
  // Prints the survey, and returns the exit status.
  int show(const Survey& found) {
    const std::vector<JobReport> jobs = find_jobs(found);
    if (json) {
      fmt::print("{}\n", json_of(found, jobs, /*indents=*/!watches));
    } else {
      print_jobs(jobs, all ? Shown::all : watches ? Shown::active : Shown::news);
    }
    if (found.other_versions != 0)
      fmt::print(stderr, "unisono: left out {} from another version\n", found.other_versions);
    // A job can hang before it connects, as in a launcher's or a framework's own set-up.
    const bool is_empty = files.empty() && jobs.empty() && found.other_versions == 0;
    if (const auto early = is_empty ? find_unconnected(pid) : std::nullopt) {
      if (!json)
        fmt::print("Process {} has run for {}, and is not connected.\n", early->pid,
                   internal::format_duration(early->age));
      if (fail_after && early->age >= *fail_after && !has_seen_groups) return kStuck;
    }
    const auto is_stuck = [&](const JobReport& job) {
      return fail_after && (job.verdict.longest_wait >= *fail_after || job.verdict.has_timed_out);
    };
    return std::ranges::any_of(jobs, is_stuck) ? kStuck : 0;
  }

  // Ends with the process, or without a PID once there have been groups and are none.
  int watch() {
    constexpr size_t kMostKept = 30;
    for (std::deque<Survey> earlier{survey(pid)};;) {
      std::this_thread::sleep_for(interval.value_or(std::chrono::seconds(2)));
      if (pid && !is_running(*pid)) return 0;
      Survey now;
      internal::caught([&] { now = survey(pid); });  // the process may have ended just now
      has_seen_groups |= !earlier.back().groups.empty();
      Survey change = now;
      change.subtract(earlier);
      const int status = show(change);
      if (!json) fmt::print("\n");
      const bool has_ended = !pid && now.groups.empty() && !earlier.back().groups.empty();
      if (status != 0 || has_ended || std::fflush(stdout) != 0) return status;
      earlier.push_back(std::move(now));
      if (earlier.size() > kMostKept) earlier.pop_front();
    }
  }

  int run() {
    using internal::Millis;
    watches |= interval.has_value();
    if (interval == Millis(0)) internal::reject("--interval: it must be more than 0");
    if (fail_after && *fail_after < Millis(500))
      internal::reject("--fail-after: it must be at least 500ms, since shorter waits are normal");
    if (files.empty()) return watches ? watch() : show(survey(pid));
    if (pid || watches) internal::reject("--merge reads files, and takes no PID and no --watch");
    Survey merged;
    for (const std::string& file : files) merge_json(internal::typed_path(file), merged);
    return show(merged);
  }

  std::optional<int> pid;
  std::optional<internal::Millis> fail_after;
  std::optional<internal::Millis> interval;
  std::vector<std::string> files;
  bool json = false;
  bool all = false;
  bool watches = false;
  bool has_seen_groups = false;
};

}  // namespace

Action define_inspect(CLI::App& app) {
  const auto asked = std::make_shared<Inspection>();
  add_flag_value(
      app, "pid", "PID", asked->pid,
      [](std::string_view name, std::string_view text) {
        return internal::parse_int(name, text, 1, INT_MAX);
      },
      "Only the groups of this process and of those that it started");
  app.add_flag("--json", asked->json, "Print JSON");
  app.add_flag("--all", asked->all, "Also show the groups that have nothing to report");
  app.add_flag("--watch", asked->watches, "Show the latest rates again and again");
  add_flag_value(app, "--interval", "TIME", asked->interval, internal::parse_duration,
                 "How often --watch does so (default: 2s)");
  add_flag_value(app, "--fail-after", "TIME", asked->fail_after, internal::parse_duration,
                 "Exit with status 3 if a rank has waited this long, or timed out");
  app.add_option("--merge", asked->files, "Read the --json of several hosts, and not this host")
      ->type_name("FILE");
  return [asked](const auto& /*arguments*/) { return asked->run(); };
}

}  // namespace unisono::tools
