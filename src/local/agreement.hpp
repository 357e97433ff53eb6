// What happens when the flags of a call's first round are not all alike.
#pragma once

#include "base/call.hpp"
#include "local/team.hpp"

namespace unisono::internal {

// Throws a Rejection that says who differs in what. If the calls match after all, it returns
// whether the algorithms do too. All ranks read the same flags, so all come to the same end.
bool settle_differences(Team& team, const Round& round, const Call& call);

// Takes the turn of a call that has a refusal, and throws the Rejection that the others do.
[[noreturn]] void refuse(Team& team, const Call& call);

}  // namespace unisono::internal
