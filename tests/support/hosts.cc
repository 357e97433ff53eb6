#include "support/hosts.hpp"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <sstream>

#include "core/errors.hpp"

namespace unisono::test {
namespace {

using internal::Fd;

// UCX looks for interfaces under /sys, which shows the namespace that mounted it.
bool mount_own_sysfs() {
  return unshare(CLONE_NEWNS) == 0 &&
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("sysfs", "/sys", "sysfs", 0, nullptr) == 0;
}

Fd make_namespace() {
  const Gate made;
  Child holder([&] {
    EXPECT_EQ(unshare(CLONE_NEWNET), 0);
    made.open();
    pause();
  });
  made.await();
  Fd space(open(fmt::format("/proc/{}/ns/net", holder.pid()).c_str(), O_RDONLY));
  holder.kill();
  return space;
}

// Ranks call this while their threads run. A fork could inherit a sanitizer's lock, held for good.
void shell_in(const Fd& space, const std::string& commands) {
  const std::string net = fmt::format("--net=/proc/self/fd/{}", space.get());
  const std::string script = "PATH=$PATH:/usr/sbin:/sbin; " + commands;
  std::array<const char*, 6> words{"nsenter", net.c_str(), "sh", "-ec", script.c_str()};
  pid_t pid = 0;
  ASSERT_EQ(
      posix_spawnp(&pid, words[0], nullptr, nullptr, const_cast<char**>(words.data()), environ), 0);
  int status = -1;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  EXPECT_EQ(status, 0) << commands;
}

}  // namespace

bool Hosts::are_possible() {
  const Shared<bool> possible;
  Child([&] { *possible = unshare(CLONE_NEWNET) == 0 && mount_own_sysfs(); }).join();
  return *possible;
}

Hosts::Hosts(int count, bool ipv6) : ipv6_(ipv6), bridge_(make_namespace()) {
  std::string wiring = "ip link add name switch up type bridge mcast_snooping 0";
  for (int host = 0; host < count; ++host) {
    wiring += fmt::format(
        "; ip link add port{} up master switch type veth peer name eth0 netns /proc/self/fd/{}",
        host, hosts_.emplace_back(make_namespace()).get());
  }
  shell_in(bridge_, wiring);
  for (int host = 0; host < count; ++host) {
    shell(host,
          fmt::format("ip link set lo up; ip address add {}/{} dev eth0 {}; ip link set eth0 up",
                      address_of(host), ipv6 ? 64 : 24, ipv6 ? "nodad" : ""));
  }
  // The kernel takes a moment to see that a link is up, which would use up a test's short time-out.
  for (int host = 0; host < count; ++host)
    shell(host,
          "for i in $(seq 500); do ip link show eth0 | grep -q 'state UP' && break; sleep 0.01; "
          "done");
}

std::string Hosts::address_of(int host) const {
  return (ipv6_ ? "fd00::" : "10.0.0.") + std::to_string(host + 1);
}

void Hosts::enter(int host) const {
  if (setns(hosts_.at(host).get(), CLONE_NEWNET) != 0 || !mount_own_sysfs())
    throw internal::os_error("cannot enter a namespace");
  setenv("HOME", home_.path.c_str(), 1);
  setenv("UCX_TLS", "tcp", /*replace=*/0);
  if (transport_ != nullptr) setenv("UNISONO_TRANSPORT", transport_, 1);
}

void Hosts::shell(int host, const std::string& commands) const {
  shell_in(hosts_.at(host), commands);
}

void Hosts::filter(int host, const std::string& rule) const {
  shell(host,
        "nft 'add table inet faults; add chain inet faults in { type filter hook input priority 0; "
        "}; add rule inet faults in iifname eth0 " +
            rule + "'");
}

void Hosts::run_ranks(const std::vector<int>& layout, const std::function<void(int)>& body) const {
  std::vector<Child> children;
  children.reserve(layout.size());
  for (int rank = 0; rank < std::ssize(layout); ++rank) {
    children.emplace_back([&] {
      SCOPED_TRACE("on rank " + std::to_string(rank));
      enter(layout[rank]);
      if (const auto error = internal::caught([&] { body(rank); }))
        ADD_FAILURE() << "it threw " << error->what();
    });
  }
}

void Hosts::run(const std::vector<int>& layout, const std::function<void(Communicator&)>& body,
                const Options& options) const {
  const Folder folder;
  run_ranks(layout, [&](int rank) {
    Communicator comm =
        connect(file_store(folder.path), rank, static_cast<int>(layout.size()), options);
    body(comm);
  });
}

uint64_t Hosts::bytes_sent() {
  uint64_t bytes = 0;
  std::ifstream("/sys/class/net/eth0/statistics/tx_bytes") >> bytes;
  return bytes;
}

// The file's first line has the names of the counters, and its second their values.
uint64_t Hosts::segments_sent() {
  std::ifstream file("/proc/self/net/netstat");
  std::string names;
  std::getline(file, names);
  std::istringstream words(names);
  for (std::string name, value; words >> name && file >> value;) {
    if (name == "TCPOrigDataSent") return std::stoull(value);
  }
  throw std::runtime_error("the kernel does not count segments");
}

}  // namespace unisono::test
