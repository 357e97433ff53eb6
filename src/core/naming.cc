// Derives names and job ranks, and words the note that messages end with.
#include "core/naming.hpp"

#include <set>

#include "core/errors.hpp"
#include "core/repeat.hpp"
#include "core/text.hpp"

namespace unisono::internal {
namespace {

constexpr std::string_view kNoteStart = " [group";

}  // namespace

int job_rank_of(const Options& options, int rank) {
  return rank >= 0 && rank < std::ssize(options.job_ranks) ? options.job_ranks[rank] : rank;
}

void check_job_ranks(const Options& options, int size) {
  std::vector<int> ranks = options.job_ranks;
  if (ranks.empty()) return;
  if (std::ssize(ranks) != size)
    reject("Options::job_ranks has {} numbers for {} ranks", ranks.size(), size);
  if (const auto twice = find_repeat(ranks)) reject("Options::job_ranks has {} twice", *twice);
  if (ranks[0] < 0) reject("Options::job_ranks has the negative number {}", ranks[0]);
}

void name_after(const Options& parent, std::span<const int> parent_ranks, std::string_view how,
                Options& options) {
  if (options.name.empty())
    options.name =
        fmt::format("{}{}{}", parent.name, parent.name.empty() || how.empty() ? "" : "/", how);
  options.job_ranks.clear();
  for (const int rank : parent_ranks) options.job_ranks.push_back(job_rank_of(parent, rank));
}

std::string group_note(const Options& options, int rank, std::span<const int> others) {
  constexpr size_t kMostRanks = 8;
  constexpr size_t kMostNameBytes = 80;
  std::set<int> ranks{rank};
  for (const int other : others.first(std::min(others.size(), kMostRanks))) ranks.insert(other);
  std::string numbers;
  if (std::ranges::any_of(ranks, [&](int each) { return job_rank_of(options, each) != each; })) {
    for (const int each : ranks) {
      numbers += fmt::format("{}rank {} is {}", numbers.empty() ? ": in the job, " : ", ", each,
                             job_rank_of(options, each));
    }
  }
  if (options.name.empty() && numbers.empty()) return {};
  return fmt::format("{} {}{}]", kNoteStart,
                     options.name.empty() ? "with no name" : quote(options.name, kMostNameBytes),
                     numbers);
}

Error with_group_note(const Error& error, const Options& options, int rank) {
  const std::string text = error.what();
  if (text.find(kNoteStart) != std::string::npos) return error;
  return {error.code(),
          text + group_note(options, rank, error.ranks()),
          {error.ranks().begin(), error.ranks().end()}};
}

}  // namespace unisono::internal
