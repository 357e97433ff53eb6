// A group's name and its ranks' numbers in the job, which Options carries.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

namespace unisono::internal {

// The name of a group that the library keeps for itself. Traces and `unisono inspect` leave it out.
inline constexpr std::string_view kInternalGroup = "(unisono)";

int job_rank_of(const Options& options, int rank);

// Throws `invalid_argument` unless Options::job_ranks suits a group of `size`.
void check_job_ranks(const Options& options, int size);

// Names a new group whose ranks are `parent_ranks` of another. `how` is added to the parent's name.
void name_after(const Options& parent, std::span<const int> parent_ranks, std::string_view how,
                Options& options);

// The end of a message of `rank` about `others`, such as " [group 'tp'; in the job, rank 0 is 2]".
// Empty for a group with no name whose ranks are the job's.
std::string group_note(const Options& options, int rank, std::span<const int> others);

// `error` with its group_note(), unless it has one already.
Error with_group_note(const Error& error, const Options& options, int rank);

}  // namespace unisono::internal
