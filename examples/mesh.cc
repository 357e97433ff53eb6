// A small runtime: four devices in a 2x2 mesh, each driven by a thread, in 1, 2 or 4 processes.
// Every device is in two cliques, its row and its column. The matrix A is cut into four tiles, and
// the product Ax is a sum along the rows followed by a gather along the columns.
// Run it with: unisono run -n 2 ./mesh
#include <array>
#include <future>
#include <iostream>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

using unisono::CliqueKey;
using unisono::DeviceId;

constexpr int kDevices = 4;
constexpr size_t kTile = 32;

int64_t matrix(size_t row, size_t column) {
  return static_cast<int64_t>((row * 7) + (column * column % 13));
}
int64_t vector(size_t index) { return static_cast<int64_t>(index % 5) - 2; }

int64_t row_times_vector(size_t row, size_t first, size_t end) {
  int64_t sum = 0;
  for (size_t column = first; column < end; ++column) sum += matrix(row, column) * vector(column);
  return sum;
}

// Returns whether the device ends up with the right product.
bool run_device(unisono::CliqueCache& cliques, DeviceId device) {
  const DeviceId row = device / 2;
  const DeviceId column = device % 2;
  // Any order of acquiring is safe, and only the members of a clique take part in creating it.
  const auto down = cliques.acquire(CliqueKey{column, column + 2});
  const auto across = cliques.acquire(CliqueKey{2 * row, (2 * row) + 1});

  std::array<int64_t, kTile> part{};
  for (size_t i = 0; i < kTile; ++i) {
    part.at(i) = row_times_vector((row * kTile) + i, column * kTile, (column + 1) * kTile);
  }
  std::array<int64_t, 2 * kTile> product{};
  across->communicator(device).all_reduce(part);
  down->communicator(device).all_gather(part, product);

  for (size_t i = 0; i < product.size(); ++i) {
    if (product.at(i) != row_times_vector(i, 0, product.size())) return false;
  }
  return true;
}

// A real runtime has a coordination service. Here, process 0 serves a store and tells the others.
std::shared_ptr<unisono::Store> share_store(unisono::Communicator& job,
                                            std::optional<unisono::TcpStoreServer>& server) {
  std::array<char, 64> address{};
  std::array<char, 64> token{};
  if (job.rank() == 0) {
    server.emplace();
    server->address().copy(address.data(), address.size() - 1);
    server->token().copy(token.data(), token.size() - 1);
  }
  job.broadcast(address, 0);
  job.broadcast(token, 0);
  return unisono::tcp_store(address.data(), token.data());
}

}  // namespace

int main() {
  auto job = unisono::connect();
  if (kDevices % job.size() != 0) {
    std::cerr << "run this with 1, 2 or 4 processes\n";
    return 2;
  }
  const int each = kDevices / job.size();
  std::optional<unisono::TcpStoreServer> server;
  unisono::Collectives collectives;
  collectives.initialize_topology({.node_id = job.rank(),
                                   .node_count = job.size(),
                                   .devices_per_process = each,
                                   .store = share_store(job, server)});
  unisono::CliqueCache cliques(collectives);

  std::vector<std::future<bool>> devices;
  devices.reserve(each);
  for (int ordinal = 0; ordinal < each; ++ordinal) {
    devices.push_back(std::async(std::launch::async, run_device, std::ref(cliques),
                                 (job.rank() * each) + ordinal));
  }
  int right = 0;
  for (std::future<bool>& device : devices) right += device.get() ? 1 : 0;
  job.all_reduce({&right, 1});
  if (job.rank() == 0) std::cout << right << " devices hold the right product\n";
  return right == kDevices ? 0 : 1;
}
