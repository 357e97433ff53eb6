// One rank's wait for the value, in which it is the proposer whenever no rank before it is.
#pragma once

#include <map>
#include <span>
#include <string>

#include "multihost/fault/acceptor.hpp"
#include "shm/member.hpp"

namespace unisono::internal {

// The new contact of each survivor, by its old rank. It throws unless this rank is one of them.
std::map<int, std::string> elect_survivors(const Member& member, Acceptor& acceptor,
                                           std::span<const AcceptorAddress> boxes,
                                           const Options& options);

}  // namespace unisono::internal
