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

namespace unisono::inline abi3 {

/// Describes one backend. See Collectives::backends().
struct BackendInfo {
  std::string name;
  std::string platform;  ///< The kind of memory that the backend works on.
  /// A platform's default is its available backend with the highest priority.
  int priority = 0;
  bool available = false;
  std::string reason;  ///< Why the backend is or is not available.
};

/// How a job's devices are spread over its nodes. A node is a process.
struct Topology {
  int node_id = 0;
  int node_count = 1;
  int devices_per_process = 1;

  /// A store that this job's nodes share, and no other running job uses. A job of one node needs
  /// none.
  std::shared_ptr<Store> store = nullptr;

  /// If empty, device d is on node d / devices_per_process.
  std::map<DeviceId, int> device_to_node = {};
};

/// A rank that lives in this process.
struct DeviceRank {
  int device;  ///< The device's ordinal in this process, as in Options::device.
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

/// A handle on one backend and on the job's topology. Copies share both. Thread-safe.
///
/// Options::backend does not choose the backend here. Methods throw `invalid_argument` for bad
/// arguments.
class UNISONO_API Collectives {
 public:
  /// Every backend, available or not, by platform and then by falling priority.
  static std::vector<BackendInfo> backends();

  /// The backend called `name`, or with no name the default of the "host" platform. Throws
  /// `unsupported`, with the reason, if the backend is not available.
  explicit Collectives(std::string_view name = {});

  /// The default backend of `platform`. If no backend is available, throws `unsupported` with the
  /// reason for each.
  static Collectives for_platform(std::string_view platform);

  // Declared so that a move copies, and leaves no empty handle.
  Collectives(const Collectives&) = default;
  Collectives& operator=(const Collectives&) = default;
  ~Collectives() = default;

  BackendInfo info() const;

  /// Describes the job. Call this once; it waits for no other process. Until then, every device
  /// counts as local.
  void initialize_topology(Topology topology);

  /// The members of `key` that live in this process, in rank order.
  std::vector<DeviceRank> local_ranks(const CliqueKey& key) const;

  /// The default CliqueIdCallback. If all members of a clique are local, the callback creates an
  /// id. Otherwise the node of rank 0 puts an id in the topology's store, and the other nodes wait
  /// for it as `options` say.
  CliqueIdCallback clique_id_callback(const Options& options = {}) const;

  /// A communicator over the whole job, with one rank for each node. Call initialize_topology
  /// first.
  Communicator create_communicator(const Options& options = {});

  /// Creates the communicators of `ranks`, in that order. They connect together, so that one thread
  /// can create them all. The clique's other ranks must make this call too, with the same `id`. If
  /// `id` is empty, the default callback supplies it. Throws as connect() does.
  std::vector<Communicator> create_communicators(const CliqueKey& key,
                                                 const std::optional<CliqueId>& id,
                                                 std::span<const DeviceRank> ranks,
                                                 const Options& options = {});

  /// Creates the communicators of local_ranks(key), with the id from the default callback.
  std::vector<Communicator> create_communicators(const CliqueKey& key,
                                                 const Options& options = {}) {
    return create_communicators(key, std::nullopt, local_ranks(key), options);
  }

  /// Communicator::split on all of `parents` at once, each with its own color and key. With no
  /// `keys`, ranks keep their order. With no `options`, each new communicator takes its parent's.
  static std::vector<Communicator> split_communicators(std::span<Communicator> parents,
                                                       std::span<const int> colors,
                                                       std::span<const int> keys = {},
                                                       const std::optional<Options>& options = {});

  /// Communicator::allocate_on_device on all of `comms` at once.
  static std::vector<SymmetricBuffer> allocate_on_devices(std::span<Communicator> comms,
                                                          std::size_t count, DType dtype);

  /// Allocates memory on this backend's platform, aligned to a page on the host and to 256 bytes on
  /// a GPU, with unspecified contents. The call needs no communicator and no other process. The
  /// nccl backend uses ncclMemAlloc: see Communicator::register_memory. Throws `out_of_memory`.
  Memory allocate(std::size_t bytes, int device = current_device) const;

  /// For the nvshmem backend only: allocates a symmetric array of `bytes` on the GPU that
  /// Options::device names. This is a blocking collective over the topology's nodes. It starts
  /// NVSHMEM if need be, and needs no communicator. Any communicator created later may use the
  /// array. Throws as create_communicator and Communicator::allocate do.
  SymmetricBuffer allocate_symmetric(std::size_t bytes, const Options& options = {});

  /// For the nvshmem backend, false until NVSHMEM has started in this process, and again after
  /// finalize(). The other backends have nothing to start.
  bool is_initialized() const;

  /// Releases the backend's process-wide state, which a later communicator sets up anew. Only the
  /// nvshmem backend has such state. With that backend, every process must call this after
  /// destroying its communicators and symmetric arrays, and the processes wait for each other as
  /// `options` say.
  void finalize(const Options& options = {}) const;

 private:
  friend struct internal::Access;

  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace unisono::inline abi3
