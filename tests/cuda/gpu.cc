// The tests' access to a GPU, and the ranks of a test of AllReducePlan.
#include "gpu.hpp"

#include <dlfcn.h>

#include "core/errors.hpp"
#include "core/token.hpp"

namespace unisono::test {

using reference::Data;

bool is_simulated() { return dlsym(RTLD_DEFAULT, "simulator_take_traffic") != nullptr; }

// Asks in a child process, because a process that has started the driver cannot fork.
bool has_switch_for(int ranks) {
  const Shared<bool> found;
  Child([&] {
    int devices = 0;
    int multicast = 0;
    if (cuInit(0) != CUDA_SUCCESS) return;
    EXPECT_CUDA(cuDeviceGetCount(&devices));
    EXPECT_CUDA(cuDeviceGetAttribute(&multicast, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0));
    *found = devices >= ranks && multicast != 0;
  }).join();
  return *found;
}

int ordinal_for(int rank) {
  int devices = 1;
  EXPECT_CUDA(cuInit(0));
  EXPECT_CUDA(cuDeviceGetCount(&devices));
  return rank % devices;
}

Gpu::Gpu(int own_rank, int ranks, int ordinal) : rank(own_rank), size(ranks) {
  CUdevice device = 0;
  EXPECT_CUDA(cuDeviceGet(&device, ordinal));
  EXPECT_CUDA(cuDevicePrimaryCtxRetain(&context_, device));
  enter();
  EXPECT_CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  EXPECT_CUDA(cuMemAlloc(&arena_, kArenaBytes));
}

// Freeing waits for the whole device, and so for any other rank's kernel on it.
Gpu::~Gpu() {
  synchronize();
  EXPECT_CUDA(cuStreamDestroy(stream));
  EXPECT_CUDA(cuMemFree(arena_));
}

void Gpu::synchronize() const {
  enter();
  EXPECT_CUDA(cuStreamSynchronize(stream));
}

Buffer Gpu::at(size_t offset, size_t count, DType dtype) const {
  return {reinterpret_cast<void*>(arena_ + offset), count, dtype};
}

void Gpu::upload(const Data& data, size_t offset) const {
  enter();
  EXPECT_CUDA(cuMemcpyAsync(arena_ + offset, reinterpret_cast<CUdeviceptr>(data.data()),
                            data.size(), stream));
  synchronize();
}

// A copy to pageable memory blocks inside the driver, where it could keep a peer from launching. So
// wait for the stream's earlier work first.
Data Gpu::download(size_t offset, size_t bytes) const {
  Data data(bytes);
  synchronize();
  EXPECT_CUDA(
      cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(data.data()), arena_ + offset, bytes, stream));
  synchronize();
  return data;
}

Graph::Graph(const Gpu& gpu, const std::function<void()>& enqueue, CUstreamCaptureMode mode)
    : stream_(gpu.stream) {
  CUgraph graph = nullptr;
  EXPECT_CUDA(cuStreamBeginCapture(stream_, mode));
  enqueue();
  EXPECT_CUDA(cuStreamEndCapture(stream_, &graph));
  if (graph == nullptr) throw Error(Code::system, "the capture was invalidated");
  EXPECT_CUDA(cuGraphInstantiate(&replay_, graph, 0));
  EXPECT_CUDA(cuGraphDestroy(graph));
}

void check_on(const Gpu& gpu, const Case& trial,
              const std::function<void(ConstBuffer, Buffer)>& all_reduce) {
  std::vector<Data> inputs;
  for (int rank = 0; rank < gpu.size; ++rank) {
    const bool exact = trial.exact && trial.dtype > DType::u64;
    const auto values = exact           ? reference::exact_values
                        : trial.hostile ? reference::hostile_values
                                        : reference::random_values;
    inputs.push_back(values(trial.dtype, trial.count, (trial.seed * 8) + rank));
  }
  const size_t bytes = inputs[0].size();
  const uint64_t word = internal::scramble((trial.seed * 8) + gpu.rank);
  const auto skew = [&](int shift) {
    return (word >> shift) % 2 == 0 ? 0 : (word >> (shift + 1)) % 16;
  };
  const size_t in = 64 + skew(8);
  const size_t out = word % 3 == 0 ? in : 192 + (bytes / 16 * 16) + skew(16);

  Data memory(out + bytes + 64, std::byte{0xa5});
  std::ranges::copy(inputs[gpu.rank], &memory[in]);
  gpu.upload(memory, 0);
  all_reduce(gpu.at(in, trial.count, trial.dtype), gpu.at(out, trial.count, trial.dtype));
  const Data after = gpu.download(0, memory.size());

  const std::span result(&after[out], bytes);
  ASSERT_EQ(reference::count_differences(trial.dtype, result,
                                         reference::reduce(trial.dtype, trial.op, inputs)),
            0U)
      << "wrong result: " << to_string(trial.op) << " of " << trial.count << ' '
      << to_string(trial.dtype) << ", seed " << trial.seed;
  std::ranges::copy(result, &memory[out]);
  ASSERT_EQ(reference::count_differences(DType::u8, memory, after), 0U)
      << "it wrote outside its output";
}

void PlannedRank::execute(size_t count, DType dtype, Op op) const {
  plan.execute(device, gpu.at(0, count, dtype), gpu.at(0, count, dtype), op, gpu.stream);
}

void PlannedRank::check(const Case& trial) const {
  check_on(gpu, trial, [&](ConstBuffer in, Buffer out) {
    plan.execute(device, in, out, trial.op, gpu.stream);
    plan.join(device, gpu.stream);
  });
}

void PlannedRank::finish() const {
  plan.join(device, gpu.stream);
  gpu.synchronize();
  if (const auto error = plan.health(device).error) throw Error(*error);
}

void run_planned(const Setting& setting, const std::function<void(const PlannedRank&)>& body) {
  const int ranks = setting.ranks;
  const int each = setting.placement == Placement::threads ? ranks
                   : setting.placement == Placement::mixed ? 2
                                                           : 1;
  std::vector<DeviceId> devices(ranks);
  for (int rank = 0; rank < ranks; ++rank) devices[rank] = rank;
  const CliqueKey key(devices);
  const CliqueId id = CliqueId::create();

  std::vector<Child> children;
  for (int first = 0; first < ranks; first += each) {
    children.emplace_back([&] {
      std::vector<DeviceRank> local;
      for (int rank = first; rank < std::min(first + each, ranks); ++rank)
        local.push_back({ordinal_for(rank), rank});
      const auto clique = std::make_shared<Clique>(
          key, Collectives().create_communicators(key, id, local, {.timeout = setting.timeout}));
      cuda::AllReducePlan plan(key, setting.plan);
      plan.prepare(clique);
      const StartingLine done;
      run_ranks(Placement::threads, static_cast<int>(local.size()), [&](int index) {
        const auto [ordinal, rank] = local[index];
        const Gpu gpu(rank, ranks, ordinal);
        if (setting.initializes) plan.initialize(rank);
        const auto error =
            internal::caught([&] { body({gpu, plan, rank, clique->communicator(rank)}); });
        done.await(static_cast<int>(local.size()));
        if (error) throw Error(*error);
      });
    });
  }
}

}  // namespace unisono::test
