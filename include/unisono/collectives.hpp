// The layer for runtimes that drive several devices from one process, and many groups at once.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <unisono/clique.hpp>
#include <unisono/communicator.hpp>
#include <unisono/export.h>
#include <unisono/options.hpp>
#include <unisono/store.hpp>

namespace unisono::inline abi2 {

/// One entry of the registry.
struct BackendInfo {
  std::string name;
  std::string platform;  ///< Whose memory it works on.
  int priority = 0;      ///< A platform's default is its available backend with the highest.
  bool available = false;
  std::string reason;  ///< Why it is or is not available.
};

/// How a job's devices are spread over its nodes. A node is a process.
struct Topology {
  int node_id = 0;
  int node_count = 1;
  int devices_per_process = 1;

  /// Shared by the nodes of this job and no other running one. One node needs none.
  std::shared_ptr<Store> store = nullptr;

  /// If empty, device d is on node d / devices_per_process.
  std::map<DeviceId, int> device_to_node = {};
};

/// A rank that lives in this process.
struct DeviceRank {
  int device;  ///< Its ordinal in this process, as in Options::device.
  int rank;
};

/// Owns memory from Collectives::allocate. Move-only; const methods are thread-safe.
class Memory {
 public:
  Memory() noexcept = default;
  Memory(Memory&&) noexcept = default;
  Memory& operator=(Memory&&) noexcept = default;
  ~Memory() = default;

  void* data() const noexcept { return data_.get(); }
  std::size_t bytes() const noexcept { return data_ ? bytes_ : 0; }

  /// As many elements of `dtype` as fit.
  Buffer as(DType dtype) const noexcept {
    return {data(), size_of(dtype) == 0 ? 0 : bytes() / size_of(dtype), dtype};
  }

 private:
  friend class Collectives;
  friend class Communicator;

  std::shared_ptr<void> data_;
  std::size_t bytes_ = 0;
};

/// One backend, and what it has been told about the job. Copies share that. Thread-safe.
///
/// Options::backend does not choose the backend here. Methods throw `invalid_argument` for bad
/// arguments.
class UNISONO_API Collectives {
 public:
  /// Every backend, available or not, by platform and then by falling priority.
  static std::vector<BackendInfo> backends();

  /// The backend of that name, or with no name the default of the "host" platform. Throws
  /// `unsupported`, with the reason, if it is not available.
  explicit Collectives(std::string_view name = {});

  /// The default backend of `platform`. Throws `unsupported`, with each reason, if there is none.
  static Collectives for_platform(std::string_view platform);

  // Declared so that a move copies, and leaves no empty handle.
  Collectives(const Collectives&) = default;
  Collectives& operator=(const Collectives&) = default;
  ~Collectives() = default;

  BackendInfo info() const;

  /// Describes the job, once, and waits for nobody. Until then every device counts as local.
  void initialize_topology(Topology topology);

  /// The members of `key` that live in this process, in rank order.
  std::vector<DeviceRank> local_ranks(const CliqueKey& key) const;

  /// The default callback. It makes up the id of a clique whose members are all local. For any
  /// other, the node of rank 0 puts one in the topology's store, and the rest wait for it as
  /// `options` say.
  CliqueIdCallback clique_id_callback(const Options& options = {}) const;

  /// The whole job, with one rank for each node. It needs a topology.
  Communicator create_communicator(const Options& options = {});

  /// The communicators of `ranks`, in that order, made together so that one thread can ask for all.
  /// The clique's other ranks must ask too, with the same `id`; without one, the default callback
  /// gives it. Throws as connect() does.
  std::vector<Communicator> create_communicators(const CliqueKey& key,
                                                 const std::optional<CliqueId>& id,
                                                 std::span<const DeviceRank> ranks,
                                                 const Options& options = {});

  /// The same, for local_ranks(key).
  std::vector<Communicator> create_communicators(const CliqueKey& key,
                                                 const Options& options = {}) {
    return create_communicators(key, std::nullopt, local_ranks(key), options);
  }

  /// Communicator::split on all of `parents` at once, each with its own color and key. With no
  /// `keys`, ranks keep their order. With no `options`, each takes its parent's.
  static std::vector<Communicator> split_communicators(std::span<Communicator> parents,
                                                       std::span<const int> colors,
                                                       std::span<const int> keys = {},
                                                       const std::optional<Options>& options = {});

  /// Communicator::allocate_on_device on all of `comms` at once.
  static std::vector<SymmetricBuffer> allocate_on_devices(std::span<Communicator> comms,
                                                          std::size_t count, DType dtype);

  /// Memory on this backend's platform, aligned to a page on the host and to 256 bytes on a GPU,
  /// with unspecified contents. It needs no communicator and no other process. On nccl it is from
  /// ncclMemAlloc: see Communicator::register_memory. Throws `out_of_memory`.
  Memory allocate(std::size_t bytes, int device = 0) const;

  /// A blocking collective of the topology's nodes, for nvshmem alone: a symmetric array of `bytes`
  /// on the GPU Options::device. It starts NVSHMEM if need be, and needs no communicator. Any later
  /// one may use the array. Throws as create_communicator and Communicator::allocate do.
  SymmetricBuffer allocate_symmetric(std::size_t bytes, const Options& options = {});

  /// False for nvshmem until it has started in this process, and again after finalize(). The other
  /// backends have nothing to start.
  bool is_initialized() const;

  /// Ends what the backend keeps for the whole process, which a later communicator starts anew.
  /// Only nvshmem keeps anything: there, all its processes call this, with their communicators and
  /// symmetric arrays gone, and wait for each other as `options` say.
  void finalize(const Options& options = {}) const;

 private:
  friend struct internal::Access;

  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace unisono::inline abi2
