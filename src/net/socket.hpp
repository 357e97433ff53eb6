// Waiting on non-blocking sockets, and what every listener of ours does about strangers.
#pragma once

#include <poll.h>

#include <cstddef>
#include <span>

#include "core/deadline.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// A listener keeps this many clients that have not shown the secret yet, and then drops the oldest.
// A real client that is dropped connects again.
inline constexpr size_t kMostStrangers = 64;

// Whether any descriptor became ready within `longest`. A signal ends the wait early.
bool poll_for(std::span<pollfd> watched, Millis longest);

// Waits until `fd` has `events`, an error or an end. False if the deadline passed first.
bool await_socket(const Fd& fd, short events, const Deadline& deadline);

// The next client, or nothing if none waits. Throws if the process is out of descriptors.
Fd accept_client(const Fd& listener);

}  // namespace unisono::internal
