// What a group across hosts costs: the time to connect and to close, memory, and bytes on the wire.
// bench/hosts runs it.
//
// Usage: footprint HOSTS, each of which has the interface eth0.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

// The proportional set size: a shared page is divided among the processes that map it.
double mebibytes_in_use() {
  std::ifstream usage("/proc/self/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; usage >> word && word != "Pss:";) {
  }
  usage >> kibibytes;
  return kibibytes / 1024;
}

double bytes_sent() {
  double bytes = 0;
  std::ifstream("/sys/class/net/eth0/statistics/tx_bytes") >> bytes;
  return bytes;
}

void measure(int hosts) {
  using unisono::Op;
  std::vector<float> values(4 << 20, 1.0F);
  const double at_first = mebibytes_in_use();
  const auto start = std::chrono::steady_clock::now();
  auto comm = unisono::connect();
  // Take the minimum time: the last rank to start has waited for no other rank.
  double millis =
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  comm.all_reduce({&millis, 1}, Op::min);
  const auto mean = [&](double value) {
    comm.all_reduce({&value, 1}, Op::avg);
    return value;
  };
  const double connected = mean(mebibytes_in_use() - at_first);

  const double before = bytes_sent();
  comm.barrier();
  comm.all_reduce(values);
  comm.barrier();
  const double least =
      2.0 * static_cast<double>(values.size() * sizeof(float)) * (hosts - 1) / hosts;
  const double sent = mean(bytes_sent() - before);
  const double busy = mean(mebibytes_in_use() - at_first);

  // One rank closes a group in which all have exchanged data, while the others sleep.
  constexpr int kCloses = 10;
  std::chrono::duration<double, std::milli> closing{};
  for (int count = 0; count < kCloses; ++count) {
    auto part = comm.split(0);
    part.all_reduce({values.data(), 1 << 16});
    comm.barrier();
    std::this_thread::sleep_for(std::chrono::milliseconds(comm.rank() == 0 ? 20 : 60));
    const auto before_close = std::chrono::steady_clock::now();
    part = {};
    closing = std::max<decltype(closing)>(closing, std::chrono::steady_clock::now() - before_close);
  }
  if (comm.rank() != 0) return;
  std::printf(
      "%d ranks on %d hosts: connect %.0f ms; the slowest of %d closes %.1f ms; %.1f MiB a rank, "
      "and %.1f after a 16 MiB all-reduce, "
      "which sent %.3f times the least possible\n",
      comm.size(), hosts, millis, kCloses, closing.count(), connected, busy, sent / least);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    measure(argc > 1 ? std::stoi(argv[1]) : 2);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "footprint: %s\n", error.what());
    return 1;
  }
}
