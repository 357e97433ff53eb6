#include "inspect/json.hpp"

#include <array>
#include <fstream>

#include <nlohmann/json.hpp>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::tools {
namespace {

using Json = nlohmann::ordered_json;
using Seconds = std::chrono::duration<double>;

constexpr std::array<std::string_view, 5> kWaitKinds{"collective", "transfer", "stream", "connect",
                                                     "shrink"};

Json json_of_rank(const RankReport& rank) {
  Json waits = Json::array();
  for (const WaitReport& wait : rank.waits) {
    waits.push_back({{"kind", kWaitKinds.at(static_cast<size_t>(wait.kind))},
                     {"call", wait.call},
                     {"seconds", Seconds(wait.waited).count()},
                     {"sequence", wait.sequence},
                     {"peers", wait.peers},
                     {"async", wait.is_async}});
  }
  const std::optional<internal::Millis> waited = rank.longest_wait();
  return {{"rank", rank.rank},
          {"pid", rank.pid ? Json(*rank.pid) : Json()},
          {"state", rank.state()},
          {"call", rank.call.empty() ? Json() : Json(rank.call)},
          {"sequence", rank.sequence},
          {"in_call", rank.doing == RankReport::Doing::collective},
          {"waited_seconds", waited ? Json(Seconds(*waited).count()) : Json()},
          {"job_rank", rank.job_rank},
          {"host", rank.host},
          {"process", rank.process},
          {"enqueued", rank.enqueued},
          {"waits", waits},
          {"totals",
           {{"calls", rank.totals.calls},
            {"transfers", rank.totals.transfers},
            {"bytes", rank.totals.bytes},
            {"last_arrivals", rank.totals.last_arrivals},
            {"waited_seconds", Seconds(rank.totals.waited).count()},
            {"elapsed_seconds", Seconds(rank.totals.elapsed).count()}}}};
}

template <class Duration>
Duration duration_in(const Json& seconds) {
  constexpr double kLongest = 1e9;
  return std::chrono::round<Duration>(Seconds(std::clamp(seconds.get<double>(), 0.0, kLongest)));
}

void read_state(const Json& json, RankReport& rank) {
  using enum RankReport::Doing;
  using enum RankReport::Life;
  for (const auto life : {running, absent, stopped, left, dead}) {
    for (const auto doing : {nothing, collective, transfer, stream, connect, shrink}) {
      rank.life = life;
      rank.doing = json.at("in_call").get<bool>() ? collective : doing;
      if (json.at("state") == rank.state()) return;
    }
  }
  internal::reject("a rank has the unknown state {}", json.at("state").dump());
}

RankReport rank_in(const Json& json) {
  RankReport rank{json.at("rank"), json.at("job_rank")};
  if (!json.at("pid").is_null()) rank.pid = json.at("pid").get<int>();
  if (!json.at("call").is_null()) rank.call = json.at("call");
  rank.host = json.at("host");
  rank.process = json.at("process");
  rank.sequence = json.at("sequence");
  rank.enqueued = json.at("enqueued");
  read_state(json, rank);
  for (const Json& wait : json.at("waits")) {
    const auto* kind = std::ranges::find(kWaitKinds, wait.at("kind").get<std::string>());
    if (kind == kWaitKinds.end()) internal::reject("a wait is of an unknown kind");
    rank.waits.push_back({static_cast<WaitReport::Kind>(kind - kWaitKinds.begin()), wait.at("call"),
                          duration_in<internal::Millis>(wait.at("seconds")), wait.at("sequence"),
                          wait.at("peers"), wait.at("async")});
  }
  const Json& totals = json.at("totals");
  rank.totals = {totals.at("calls"),
                 totals.at("transfers"),
                 totals.at("bytes"),
                 totals.at("last_arrivals"),
                 duration_in<std::chrono::nanoseconds>(totals.at("waited_seconds")),
                 duration_in<std::chrono::nanoseconds>(totals.at("elapsed_seconds"))};
  return rank;
}

}  // namespace

std::string json_of(const Survey& found, const std::vector<JobReport>& jobs, bool indents) {
  Json all{{"groups", Json::array()}, {"jobs", Json::array()}};
  for (const GroupReport& group : found.groups) {
    Json ranks = Json::array();
    for (const RankReport& rank : group.ranks) ranks.push_back(json_of_rank(rank));
    all["groups"].push_back({{"size", group.size},
                             {"ranks", ranks},
                             {"verdict", verdict_on(group).text},
                             {"id", group.id},
                             {"name", group.name},
                             {"failure", group.failure ? Json(*group.failure) : Json()},
                             {"timed_out_on", group.timed_out_on}});
  }
  for (const JobReport& job : jobs) {
    Json groups = Json::array();
    for (const GroupReport* group : job.groups) groups.push_back(group - found.groups.data());
    all["jobs"].push_back({{"groups", groups},
                           {"verdict", job.verdict.text},
                           {"at_fault", job.verdict.at_fault},
                           {"waited_seconds", Seconds(job.verdict.longest_wait).count()}});
  }
  return all.dump(indents ? 2 : -1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

void merge_json(const std::string& path, Survey& into) {
  std::ifstream file(path);
  if (!file) internal::reject("{}", internal::os_error("cannot read " + path).what());
  const std::optional<Error> error = internal::caught([&] {
    const Json all =
        Json::parse(file, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
          // Copying a value takes stack for each level.
          constexpr int kDeepest = 64;
          if (depth > kDeepest) internal::reject("it is nested over {} deep", kDeepest);
          return true;
        });
    for (const Json& json : all.at("groups")) {
      GroupReport group{json.at("size"), json.at("id"), json.at("name")};
      if (!json.at("failure").is_null()) group.failure = json.at("failure").get<std::string>();
      json.at("timed_out_on").get_to(group.timed_out_on);
      for (const Json& rank : json.at("ranks")) group.ranks.push_back(rank_in(rank));
      std::ranges::sort(group.ranks, {}, &RankReport::rank);
      into.add(std::move(group));
    }
  });
  if (error) {
    internal::reject("{} is not the output of `unisono inspect --json`, of 0.2.0 or later: {}",
                     path, internal::printable(error->what()));
  }
}

}  // namespace unisono::tools
