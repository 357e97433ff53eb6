// The public cuda::AllReducePlan, which runs the all-reduce kernels on the devices of a clique.
#include <map>

#include <unisono/cuda.hpp>

#include "api/access.hpp"
#include "api/each_rank.hpp"
#include "cuda/kernel_call.hpp"
#include "cuda/rank.hpp"
#include "cuda/support.hpp"
#include "host/host_backend.hpp"

namespace unisono::cuda {

using namespace internal;

struct AllReducePlan::State {
  struct Local {
    Engine* engine = nullptr;
    std::unique_ptr<PlanRank> rank;  // written inside Engine::in_turn()
    std::atomic<bool> ready{false};
  };

  void require_clique() const {
    guard.throw_if_inherited();
    if (!clique) reject("this plan has no clique yet. Call prepare first");
  }

  // Finds how the clique's GPUs are connected, once. Returns nothing if they cannot run Unisono's
  // kernels.
  std::optional<GpuTopology> survey() {
    const std::scoped_lock lock(survey_mutex);
    if (surveyed) return topology;
    // If all ranks are in this process, the query runs on a temporary group, so that it does not
    // interleave with the clique's own calls.
    std::vector<std::unique_ptr<Backend>> apart;
    if (std::ssize(locals) == key.size()) {
      apart = make_thread_group(SegmentSpec::for_ranks(key.size()),
                                locals.begin()->second.engine->options());
    } else if (initializing != 0) {
      reject("is_supported: this clique spans processes, so ask before any device is initialized");
    }
    std::vector<Engine*> engines;
    std::vector<Backend*> controls;
    for (const auto& [device, own] : locals) {
      Backend& backend = engines.emplace_back(own.engine)->backend();
      controls.push_back(apart.empty() ? &backend : apart[backend.rank()].get());
    }
    const auto obstacle = caught([&] {
      on_each_rank("is_supported", controls, [&](size_t i) {
        const auto ask = [&] {
          return survey_gpus(*controls[i], engines[i]->options(), wants_multicast(options));
        };
        const GpuTopology found = apart.empty() ? engines[i]->in_turn(ask) : ask();
        if (i == 0) topology = found;
      });
    });
    if (obstacle && obstacle->code() != Code::unsupported) throw Error(*obstacle);
    surveyed = true;
    return topology;
  }

  Local& local(DeviceId device) {
    require_clique();
    const auto found = locals.find(device);
    if (found == locals.end())
      reject("device {} is no local member of the clique of {}", device, key.to_string());
    return found->second;
  }

  Local& initialized(DeviceId device) {
    Local& own = local(device);
    if (!own.ready) reject("call initialize for device {} first", device);
    return own;
  }

  CliqueKey key;
  PlanOptions options;
  ForkGuard guard = {};
  std::shared_ptr<Clique> clique = {};
  std::map<DeviceId, Local> locals = {};
  std::mutex survey_mutex = {};
  std::atomic<int> initializing{0};  // incremented under `survey_mutex`
  bool surveyed = false;
  std::optional<GpuTopology> topology = {};
};

AllReducePlan::AllReducePlan(CliqueKey key, PlanOptions options)
    : state_(std::make_unique<State>(std::move(key), std::move(options))) {
  check_options(state_->options);
}

AllReducePlan::~AllReducePlan() {
  if (state_->guard.inherited()) abandon(state_);
}

bool AllReducePlan::is_supported(DType dtype, Op op) const noexcept {
  const int ranks = state_->key.size();
  if (!state_->options.enabled) return false;
  if (state_->options.kernel) return ranks >= 2 && ranks <= max_ranks && size_of(dtype) != 0;
  return cuda::is_supported(ranks, dtype, op,
                            state_->options.strategy.value_or(Strategy::one_shot));
}

bool AllReducePlan::suits(size_t count, DType dtype, Op op) {
  state_->require_clique();
  if (!is_supported(dtype, op) || count > PTRDIFF_MAX / size_of(dtype)) return false;
  const std::optional<GpuTopology> topology = state_->survey();
  if (!topology) return false;
  if (options().kernel) return true;
  const Buffer shape(nullptr, count, dtype);
  return choice_for(key().size(), *topology, options(),
                    state_->locals.begin()->second.engine->options().vendor_above)
      .beats_nccl(all_reduce_call(shape, shape, op, {}), false);
}

const CliqueKey& AllReducePlan::key() const noexcept { return state_->key; }
const PlanOptions& AllReducePlan::options() const noexcept { return state_->options; }

void AllReducePlan::prepare(std::shared_ptr<Clique> clique) {
  if (!clique || clique->key() != key())
    reject("this plan needs the clique of {}", key().to_string());
  if (state_->clique) return;
  if (options().enabled && !is_supported(DType::f32, Op::sum)) {
    throw Error(Code::unsupported, fmt::format("the kernels are for 2 to {} ranks, not {}",
                                               max_ranks, state_->key.size()));
  }
  for (const Communicator& comm : clique->communicators()) {
    state_->locals[state_->key.devices()[comm.rank()]].engine = &Access::engine(comm);
  }
  state_->clique = std::move(clique);
}

void AllReducePlan::initialize(DeviceId device) {
  State::Local& own = state_->local(device);
  if (!options().enabled) throw Error(Code::unsupported, "PlanOptions::enabled is false");
  (std::scoped_lock(state_->survey_mutex), ++state_->initializing);
  const auto cause = caught([&] {
    own.engine->in_turn([&] {
      if (own.ready) return;
      own.rank = start_plan_rank(own.engine->backend(), own.engine->options(), state_->options);
      own.ready = true;
    });
  });
  --state_->initializing;
  if (cause) throw Error(*cause);
}

void AllReducePlan::execute(DeviceId device, ConstBuffer in, Buffer out, Op op, Stream stream) {
  const State::Local& own = state_->initialized(device);
  Backend& control = own.engine->backend();
  if (const auto error = own.rank->failure(/*asks_driver=*/false)) throw Error(*error);
  const auto cause = caught([&] {
    check_in_and_out(in, out);
    if (!options().kernel)
      require_kernel(key().size(), out.dtype(), op,
                     options().strategy.value_or(Strategy::one_shot));
    own.rank->run(all_reduce_call(in, out, op, own.engine->options().timeout), stream);
  });
  if (!cause) return;
  const Error error = blame("all_reduce on the GPU", control.rank(), *cause);
  control.health().fail(error);
  throw Error(error);
}

void AllReducePlan::join(DeviceId device, Stream stream) {
  state_->initialized(device).rank->join(stream);
}

Health AllReducePlan::health(DeviceId device) const {
  const State::Local& own = state_->local(device);
  return {own.ready ? own.rank->failure(/*asks_driver=*/true)
                    : own.engine->backend().health().status().failure};
}

}  // namespace unisono::cuda
