// A link with a delay, for kernels without netem. It makes two TAP devices, and passes each frame
// from one to the other after the delay. It runs until it is killed.
//
// Usage: delay_link DEVICE DEVICE MICROSECONDS
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <tuple>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct Frame {
  std::vector<char> buffer;
  size_t bytes;
  int to;
  Clock::time_point due;
};

// With the offloads, a frame holds up to 64 KiB of a TCP stream, as it does on a veth.
int open_tap(const char* name) {
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  std::strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap >= 0 && ioctl(tap, TUNSETIFF, &request) == 0 &&
      ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) == 0)
    return tap;
  std::perror(name);
  std::exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return std::fputs("usage: delay_link DEVICE DEVICE MICROSECONDS\n", stderr), 2;
  const std::chrono::microseconds delay(std::stol(argv[3]));
  std::array<pollfd, 2> taps{{{open_tap(argv[1]), POLLIN, 0}, {open_tap(argv[2]), POLLIN, 0}}};
  std::deque<Frame> frames;
  std::vector<std::vector<char>> spare;
  while (true) {
    const auto wait =
        frames.empty() ? std::chrono::milliseconds(100) : frames[0].due - Clock::now();
    const timespec timeout{0, std::max<long>(wait.count(), 0)};
    ppoll(taps.data(), taps.size(), &timeout, nullptr);
    for (size_t side = 0; side < taps.size(); ++side) {
      while (taps.at(side).revents != 0) {
        if (spare.empty()) spare.emplace_back(65 << 10);
        const ssize_t bytes = read(taps.at(side).fd, spare.back().data(), spare.back().size());
        if (bytes <= 0) break;
        frames.push_back({std::move(spare.back()), static_cast<size_t>(bytes), taps.at(1 - side).fd,
                          Clock::now() + delay});
        spare.pop_back();
      }
    }
    for (; !frames.empty() && frames[0].due <= Clock::now(); frames.pop_front()) {
      // A frame for a device that is down is lost, as on any link.
      std::ignore = write(frames[0].to, frames[0].buffer.data(), frames[0].bytes);
      spare.push_back(std::move(frames[0].buffer));
    }
  }
}
