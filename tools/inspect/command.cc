// unisono inspect
#include <array>
#include <memory>

#include <climits>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "core/text.hpp"
#include "flags.hpp"
#include "inspect/verdict.hpp"

namespace unisono::tools {
namespace {

const char* state_of(const RankReport& rank) {
  if (rank.life == RankReport::Life::running) {
    return std::array{"outside", "in call", "in transfer", "in connect", "in shrink"}.at(
        static_cast<size_t>(rank.doing));
  }
  return std::array{"absent", "", "stopped", "left", "dead"}.at(static_cast<size_t>(rank.life));
}

void print_as_json(const Survey& found) {
  using Json = nlohmann::ordered_json;
  Json groups = Json::array();
  for (const GroupReport& group : found.groups) {
    Json ranks;
    for (const RankReport& rank : group.ranks) {
      const double seconds =
          std::chrono::duration<double>(rank.waited.value_or(internal::Millis())).count();
      ranks.push_back({{"rank", rank.rank},
                       {"pid", rank.pid ? Json(*rank.pid) : Json()},
                       {"state", state_of(rank)},
                       {"call", rank.call.empty() ? Json() : Json(rank.call)},
                       {"sequence", rank.sequence},
                       {"in_call", rank.doing == RankReport::Doing::collective},
                       {"waited_seconds", rank.waited ? Json(seconds) : Json()}});
    }
    groups.push_back({{"size", group.size}, {"ranks", ranks}, {"verdict", verdict_on(group)}});
  }
  fmt::print("{}\n", Json{{"groups", groups}}.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_as_table(const Survey& found) {
  if (found.groups.empty()) fmt::print("No communicator is open.\n");
  for (const GroupReport& group : found.groups) {
    const auto here = static_cast<int>(group.ranks.size());
    fmt::print("{}A group of {}{}\n", &group == found.groups.data() ? "" : "\n", group.size,
               here < group.size ? fmt::format(", with {} on this host", here) : "");
    fmt::print("{:>6} {:>8}  {:<12} {:<30} {}\n", "rank", "pid", "state", "call", "waited");
    for (const RankReport& rank : group.ranks) {
      const bool is_current = rank.doing == RankReport::Doing::collective;
      const std::string call =
          rank.call.empty()
              ? "-"
              : fmt::format("{}{} #{}", is_current ? "" : "after ", rank.call, rank.sequence);
      fmt::print("{:>6} {:>8}  {:<12} {:<30} {}\n", rank.rank,
                 rank.pid ? std::to_string(*rank.pid) : "-", state_of(rank), call,
                 rank.waited ? internal::format_duration(*rank.waited) : "-");
    }
    fmt::print("Verdict: {}.\n", verdict_on(group));
  }
}

}  // namespace

Action define_inspect(CLI::App& app) {
  const auto pid = std::make_shared<std::optional<int>>();
  add_flag_value(
      app, "pid", "PID", *pid,
      [](std::string_view name, std::string_view text) {
        return internal::parse_int(name, text, 1, INT_MAX);
      },
      "Only the groups of this process and of those that it started");
  const CLI::Option* json = app.add_flag("--json")->description("Print JSON");
  return [pid, json](const auto& /*arguments*/) {
    const Survey found = survey(*pid);
    (json->count() != 0 ? print_as_json : print_as_table)(found);
    if (found.other_versions != 0)
      fmt::print(stderr, "unisono: left out {} from another version\n", found.other_versions);
    return 0;
  };
}

}  // namespace unisono::tools
