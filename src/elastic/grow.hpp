// How a group grows. Once rank 0 has invited the newcomers, all connect as any group
// does. The members' own part is a series of steps on the old communicator.
//
// If a rank is lost in the last of those, some members may go on in the new group and some in the
// old. Each of them stays in the electorate of the group that it turns away from, so only one of
// the two can win a shrink. A newcomer counts only once it knows that all members have chosen its
// group.
#pragma once

#include "core/backend.hpp"
#include "elastic/admission.hpp"

namespace unisono::internal {

// The newcomers answered a moment ago, so one that takes longer than this has died. The members
// should not be held up for their whole time-out.
inline Millis time_to_form(const Options& options) {
  return std::min<Millis>(options.timeout, std::chrono::seconds(30));
}

// A member's side. Unless no newcomer comes, it calls `form` once, which connects this rank of the
// new group and keeps it. If this throws, the caller must drop that group.
void take_in_newcomers(Backend& backend, const Options& options, int at_least,
                       FunctionRef<Store&()> open_store,
                       FunctionRef<Backend&(const Invitation&)> form);

// Returns once every member has chosen the new group.
void confirm_growth(Backend& grown, const Options& options);

}  // namespace unisono::internal
