// The public methods of Collectives: choosing a backend, and creating communicators and memory with
// it.
#include "api/cliques/collectives.hpp"

#include <climits>

#include "api/access.hpp"
#include "api/each_rank.hpp"
#include "api/options.hpp"
#include "bootstrap/clique_id.hpp"
#include "bootstrap/rendezvous.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono {

using namespace internal;

namespace {

BackendInfo describe(const Registration& backend) {
  BackendInfo info{
      std::string(backend.name), std::string(backend.platform), backend.priority, true, {}};
  if (const auto obstacle = caught([&] { info.reason = backend.probe(); })) {
    info.available = false;
    info.reason = obstacle->what();
  }
  return info;
}

// Creates a communicator of the backend `with` that has one rank for each node of the topology.
Communicator connect_nodes(std::string_view call, const std::shared_ptr<const Placement>& known,
                           const Registration& with, const Options& options, Creation creation) {
  if (!known) reject("{}: call initialize_topology first", call);
  const Topology& job = known->topology();
  return create_rank(with, job.node_id, job.node_count,
                     rendezvous_by_store(job.store, job.node_count), options, creation);
}

// Throws if any of `comms` is empty.
std::vector<Backend*> backends_of(std::span<Communicator> comms) {
  std::vector<Backend*> backends;
  backends.reserve(comms.size());
  for (const Communicator& comm : comms) backends.push_back(&Access::engine(comm).backend());
  return backends;
}

}  // namespace

std::vector<DeviceRank> Collectives::State::local_ranks(const CliqueKey& key) const {
  if (const auto known = placement()) return known->local_ranks(key);
  std::vector<DeviceRank> ranks;
  for (const DeviceId device : key.devices()) {
    if (device > INT_MAX) reject("device {} needs a topology that gives it an ordinal", device);
    ranks.push_back({static_cast<int>(device), static_cast<int>(ranks.size())});
  }
  return ranks;
}

std::string Collectives::State::rendezvous_name(const CliqueKey& key) const {
  return to_hex(seed.name) + key.to_string();
}

CliqueId Collectives::State::default_id(const CliqueKey& key, const Options& options) const {
  const std::vector<DeviceRank> local = local_ranks(key);
  if (local.empty()) reject("no member of the clique of {} lives in this process", key.to_string());
  // If all ranks are local, the id depends only on the key and the seed. Threads can then create
  // their ranks separately and still get the same id.
  if (std::ssize(local) == key.size()) return derive_id(rendezvous_name(key), to_hex(seed.secret));
  Attempt attempt = start_attempt(local[0].rank, key.size(), options);
  return look_up_id(*placement()->topology().store, key, attempt);
}

std::vector<BackendInfo> Collectives::backends() {
  std::vector<BackendInfo> infos;
  for (const Registration& backend : registry()) infos.push_back(describe(backend));
  return infos;
}

Collectives::Collectives(std::string_view name)
    : state_(std::make_shared<State>(backend_named(name))) {}

Collectives Collectives::for_platform(std::string_view platform) {
  return Collectives(default_backend(registry(), platform).name);
}

BackendInfo Collectives::info() const { return describe(state_->backend); }

void Collectives::initialize_topology(Topology topology) {
  auto placement = std::make_shared<const Placement>(std::move(topology));
  const std::scoped_lock lock(state_->mutex);
  if (state_->known_placement)
    reject("this Collectives has a topology already. Make another for a new job");
  state_->known_placement = std::move(placement);
}

std::vector<DeviceRank> Collectives::local_ranks(const CliqueKey& key) const {
  return state_->local_ranks(key);
}

CliqueIdCallback Collectives::clique_id_callback(const Options& options) const {
  return
      [state = state_, options](const CliqueKey& key) { return state->default_id(key, options); };
}

Communicator Collectives::create_communicator(const Options& options) {
  return connect_nodes("create_communicator", state_->placement(), state_->backend, options,
                       creation_of(options));
}

SymmetricBuffer Collectives::allocate_symmetric(size_t bytes, const Options& options) {
  if (state_->backend.allocate_symmetric == nullptr) {
    throw Error(Code::unsupported,
                fmt::format("allocate_symmetric: the backend {} has symmetric memory only within a "
                            "communicator. Use its allocate or allocate_on_device",
                            state_->backend.name));
  }
  const Communicator nodes =
      connect_nodes("allocate_symmetric", state_->placement(), default_backend(registry(), "host"),
                    options, Creation::blocking);
  Engine& engine = Access::engine(nodes);
  Options resolved = engine.options();
  resolved.device = state_->backend.resolve_device(options.device);
  auto array = state_->backend.allocate_symmetric(engine.backend(), resolved, bytes);
  const Buffer own(array->copy_of(nodes.rank()), bytes, DType::u8);
  return Access::symmetric(std::move(array), own);
}

bool Collectives::is_initialized() const {
  return state_->backend.has_started == nullptr || state_->backend.has_started();
}

std::vector<Communicator> Collectives::create_communicators(const CliqueKey& key,
                                                            const std::optional<CliqueId>& id,
                                                            std::span<const DeviceRank> ranks,
                                                            const Options& options) {
  if (id) token_in(*id);
  const auto find_id = [state = state_, key, id](const Options& own) {
    return id ? *id : state->default_id(key, own);
  };
  return create_ranks(state_->backend, key.size(), ranks,
                      rendezvous_by_id(id ? id->to_string() : state_->rendezvous_name(key), find_id,
                                       key.size(), state_->store()),
                      options, creation_of(options));
}

std::vector<Communicator> Collectives::split_communicators(std::span<Communicator> parents,
                                                           std::span<const int> colors,
                                                           std::span<const int> keys,
                                                           const std::optional<Options>& options) {
  if (colors.size() != parents.size() || (!keys.empty() && keys.size() != parents.size())) {
    reject("split_communicators: {} communicators have {} colors and {} keys", parents.size(),
           colors.size(), keys.size());
  }
  std::vector<Communicator> parts(parents.size());
  on_each_rank("split", backends_of(parents), [&](size_t i) {
    const int key = keys.empty() ? 0 : keys[i];
    parts[i] =
        options ? parents[i].split(colors[i], key, *options) : parents[i].split(colors[i], key);
  });
  return parts;
}

std::vector<SymmetricBuffer> Collectives::allocate_on_devices(std::span<Communicator> comms,
                                                              size_t count, DType dtype) {
  std::vector<SymmetricBuffer> arrays(comms.size());
  on_each_rank("allocate", backends_of(comms),
               [&](size_t i) { arrays[i] = comms[i].allocate_on_device(count, dtype); });
  return arrays;
}

void Collectives::finalize(const Options& options) const {
  Options resolved;
  if (const auto refusal = resolve_options(options, resolved)) throw Error(*refusal);
  if (state_->backend.finalize != nullptr) state_->backend.finalize(resolved.timeout);
}

Memory Collectives::allocate(size_t bytes, int device) const {
  check_device(device);
  Memory memory;
  if (bytes != 0)
    memory.data_ = state_->backend.allocate(bytes, state_->backend.resolve_device(device));
  memory.bytes_ = bytes;
  return memory;
}

}  // namespace unisono
