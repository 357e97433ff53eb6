// unisono run
#include <memory>

#include <fmt/core.h>

#include <unisono/error.hpp>

#include "base/text.hpp"
#include "commands.hpp"
#include "flags.hpp"
#include "names.hpp"
#include "run/job.hpp"

namespace unisono::tools {

Action define_run(CLI::App& app) {
  const auto job = std::make_shared<Job>();
  app.prefix_command()->footer(
      "The program and its arguments follow the options:\n"
      "  unisono run -n 4 ./train --epochs 3");
  add_flag_value(app, "-n,--ranks", "N", job->ranks, parse_ranks, "How many ranks to start")
      ->required();
  app.add_flag("--prefix", job->prefix, "Start each line of output with its rank");
  app.add_flag_callback("--no-bind", [job] { job->bind = false; }, "Do not bind ranks to cores");
  add_flag_value(app, "--timeout", "TIME", job->timeout, internal::parse_duration,
                 "How long a rank waits for a late one (default: 10min)");
  add_flag_value(app, "--grace", "TIME", job->grace, internal::parse_duration,
                 "After a rank fails, how long the others get to end (default: 3s)");

  return [job, &app](const auto& /*arguments*/) {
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
    return launch(*job);
  };
}

}  // namespace unisono::tools
