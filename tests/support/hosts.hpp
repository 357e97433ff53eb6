// Network namespaces on a bridge, as hosts. The namespaces have no names, so they vanish with this
// process.
#pragma once

#include <string>
#include <vector>

#include "support/folder.hpp"
#include "support/group.hpp"

#define REQUIRE_HOSTS()                        \
  if (!::unisono::test::Hosts::are_possible()) \
  GTEST_SKIP() << "it needs the right to make network namespaces"

namespace unisono::test {

class Hosts {
 public:
  static bool are_possible();

  // Each host has the interface `eth0`.
  explicit Hosts(int count, bool ipv6 = false);

  std::string address_of(int host) const;
  // Moves this process into the network namespace of `host`. All hosts share a home folder.
  void enter(int host) const;
  void shell(int host, const std::string& commands) const;
  // Drops the incoming packets that match an nftables expression.
  void drop(int host, const std::string& which = "") const { filter(host, which + " drop"); }
  // Applies an nftables rule to the incoming packets.
  void filter(int host, const std::string& rule) const;
  // Removes all of the host's filters.
  void mend(int host) const { shell(host, "nft flush ruleset"); }

  // Gives the ranks that start from now on this UNISONO_TRANSPORT.
  Hosts& over(const char* transport) { return transport_ = transport, *this; }

  // A process for each rank, on the host that `layout` gives for it.
  void run_ranks(const std::vector<int>& layout, const std::function<void(int)>& body) const;
  // Like run_ranks, with the ranks connected.
  void run(const std::vector<int>& layout, const std::function<void(Communicator&)>& body,
           const Options& options = test_options()) const;

  // The bytes that this process's host has sent so far.
  static uint64_t bytes_sent();
  // Likewise, the TCP segments that carried new data.
  static uint64_t segments_sent();

 private:
  bool ipv6_;
  Folder home_;
  const char* transport_ = nullptr;
  internal::Fd bridge_;
  std::vector<internal::Fd> hosts_;
};

}  // namespace unisono::test
