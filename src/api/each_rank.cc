// Runs a call on several local ranks, with one thread for each.
#include "api/each_rank.hpp"

#include "core/errors.hpp"
#include "os/task.hpp"

namespace unisono::internal {

void on_each_rank(std::string_view name, std::span<Backend* const> ranks,
                  FunctionRef<void(size_t)> call) {
  std::vector<std::optional<Error>> errors(ranks.size());
  const auto run = [&](size_t i) { errors[i] = caught([&] { call(i); }); };
  std::vector<std::optional<Task>> tasks(ranks.size());
  for (size_t i = 1; i < ranks.size(); ++i) {
    const auto cause = caught([&] { tasks[i].emplace([&, i] { run(i); }); });
    if (!cause) continue;
    errors[i] = blame(name, ranks[i]->rank(), *cause);
    ranks[i]->health().fail(*errors[i]);
  }
  // The calling thread runs a rank too, since it may be the only thread that can see an interrupt.
  if (!ranks.empty()) run(0);
  for (std::optional<Task>& task : tasks) {
    if (task) task->join();
  }
  for (const auto& error : errors) {
    if (error) throw Error(*error);
  }
}

}  // namespace unisono::internal
