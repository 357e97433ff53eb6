#pragma once

#include <gtest/gtest.h>

#include "net/address.hpp"

namespace unisono::test {

// A bare TCP connection, which proves nothing.
inline internal::Fd dial_as_stray(const internal::Address& address) {
  int error = 0;
  internal::Fd socket = internal::start_connecting(address, error);
  pollfd connected{socket.get(), POLLOUT, 0};
  EXPECT_TRUE(socket && internal::poll_for({&connected, 1}, std::chrono::minutes(1)));
  return socket;
}

}  // namespace unisono::test
