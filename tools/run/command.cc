// unisono run
#include <memory>

#include <fmt/format.h>

#include <unisono/error.hpp>

#include "bootstrap/job_key.hpp"
#include "commands.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "flags.hpp"
#include "names.hpp"
#include "net/address.hpp"
#include "run/job.hpp"

namespace unisono::tools {

namespace {

void check_nodes(Job& job, bool has_node_rank) {
  using internal::reject;
  if (job.nodes > 1 && (!has_node_rank || job.store.empty()))
    reject("--nnodes needs --node-rank and --store");
  if (job.node >= job.nodes)
    reject("--node-rank is {}, but the nodes are 0 to {}", job.node, job.nodes - 1);
  internal::check_rank_and_size(0, job.nodes * job.ranks);
  job.store = internal::clean_url(job.store);
  if (job.store.empty() || job.store.starts_with("file://")) return;
  if (!job.store.starts_with("tcp://")) job.store.insert(0, "tcp://");
  if (internal::Address::parse(job.store.substr(6)).port == 0)
    reject("--store needs a port other than 0");
  internal::store_token();  // so that no rank starts without a key
}

}  // namespace

Action define_run(CLI::App& app) {
  const auto job = std::make_shared<Job>();
  app.prefix_command()->footer(
      "The program and its arguments follow the options:\n"
      "  unisono run -n 4 ./train --epochs 3");
  add_flag_value(app, "-n,--ranks", "N", job->ranks, parse_ranks,
                 "How many ranks to start on this node")
      ->required();
  const auto parse_from = [](int least) {
    return [least](std::string_view flag, std::string_view text) {
      return internal::parse_int(flag, text, least, internal::kMaxRanks);
    };
  };
  add_flag_value(app, "--nnodes", "N", job->nodes, parse_from(1),
                 "On how many nodes this is run (default: 1)");
  const auto* node = add_flag_value(app, "--node-rank", "N", job->node, parse_from(0),
                                    "Which of them this is, from 0");
  app.add_option("--store", job->store,
                 "Where they meet: HOST:PORT of node 0, or "
                 "file:///shared/folder")
      ->type_name("ADDRESS");
  app.add_flag("--prefix", job->prefix, "Start each line of output with its rank");
  app.add_flag_callback("--no-bind", [job] { job->bind = false; }, "Do not bind ranks to cores");
  add_flag_value(app, "--timeout", "TIME", job->timeout, internal::parse_duration,
                 "How long a rank waits for a late one (default: 10min)");
  add_flag_value(
      app, "--grace", "TIME", job->grace, internal::parse_duration,
      "How long others get after a rank fails, and children after the last (default: 3s)");
  add_flag_value(app, "--max-failures", "N", job->max_failures, parse_from(0),
                 "How many ranks of this node may fail, for a program that shrinks (default: 0)");
  add_flag_value(app, "--max-restarts", "N", job->max_restarts, parse_from(0),
                 "How often to start a failed rank again, for a program that grows (default: 0)");

  return [job, node, &app](const auto& /*arguments*/) {
    job->command = app.remaining();
    if (!job->command.empty() && job->command[0] == "--") {
      job->command.erase(job->command.begin());
    } else if (!job->command.empty() && job->command[0].starts_with('-')) {
      throw Error(Code::invalid_argument,
                  fmt::format("run: there is no option {}. See --help", job->command[0]));
    }
    if (job->command.empty()) {
      throw Error(Code::invalid_argument, "run: name a program, as in: unisono run -n 4 ./train");
    }
    if (job->timeout == std::chrono::milliseconds(0)) {
      throw Error(Code::invalid_argument, "--timeout: it must be more than 0");
    }
    if (job->max_failures >= job->ranks + (job->nodes > 1 ? 1 : 0))
      internal::reject("--max-failures is {}, which would leave no rank", job->max_failures);
    check_nodes(*job, node->count() != 0);
    return launch(*job);
  };
}

}  // namespace unisono::tools
