// Header-only, so that the library links no MPI and works with any.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <mpi.h>

#include <unisono/unisono.hpp>

namespace unisono {
namespace internal {

inline void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  throw Error(Code::system,
              std::string("connect_mpi: ") + function + " returned " + std::to_string(status));
}

// Equal on the ranks of one host: the same boot of a kernel, and the same network namespace.
inline std::uint64_t host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return std::hash<std::string>()(
      boot + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

// The little that set-up asks of a store, from collectives that are polled, so that it waits as the
// options say. Rank 0 gives two values, and asks whether any rank is on another host.
class MpiStore final : public Store {
 public:
  explicit MpiStore(MPI_Comm comm) : comm_(comm) {
    state_->hosts = {host_identity(), ~host_identity()};
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, state_->hosts.data(), 2, MPI_UINT64_T, MPI_BAND, comm,
                             requests_.data()),
              "MPI_Iallreduce");
  }

  // MPI cannot cancel a collective, and may yet write to the buffer of one that we gave up on.
  ~MpiStore() override {
    if (requests_ == std::array{MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL})
      delete state_;
  }

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds /*timeout*/) override {
    if (key.ends_with("/far")) return;
    value.copy(state_->texts.at(started_).data(), sizeof(Text) - 1);
    start_broadcast();
  }

  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override {
    progress();
    const bool spans = requests_[0] == MPI_REQUEST_NULL && state_->hosts[0] != ~state_->hosts[1];
    if (key.ends_with("/far")) return spans ? std::optional<std::string>("") : std::nullopt;
    const std::size_t index = key.ends_with("/hall") ? 1 : 0;
    if (index == 1 && !spans) return std::nullopt;
    if (started_ == index) start_broadcast();
    const auto end = std::chrono::steady_clock::now() + timeout;
    for (; requests_.at(index + 1) != MPI_REQUEST_NULL; progress()) {
      if (std::chrono::steady_clock::now() >= end) return std::nullopt;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return state_->texts.at(index).data();
  }

  void progress() {
    int done = 0;
    for (MPI_Request& request : requests_)
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  }

  // Once all ranks have connected, and so have started these.
  void finish() {
    for (MPI_Request& request : requests_)
      check_mpi(MPI_Wait(&request, MPI_STATUS_IGNORE), "MPI_Wait");
  }

 private:
  using Text = std::array<char, 512>;

  struct State {
    std::array<std::uint64_t, 2> hosts;
    std::array<Text, 2> texts;
  };

  void start_broadcast() {
    Text& text = state_->texts.at(started_++);
    check_mpi(MPI_Ibcast(text.data(), sizeof(Text), MPI_CHAR, 0, comm_, &requests_.at(started_)),
              "MPI_Ibcast");
    progress();
  }

  MPI_Comm comm_;
  State* state_ = new State();
  std::array<MPI_Request, 3> requests_{MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
  std::size_t started_ = 0;
};

}  // namespace internal

/// Connects the ranks of `comm`, with the same numbers. They may be on any hosts.
/// Collective over `comm`, which is used on this thread only, and not afterwards; so it waits,
/// whatever Options::blocking_creation says. Throws as connect() does, `unsupported` for an
/// intercommunicator, and `system` if an MPI call fails.
inline Communicator connect_mpi(MPI_Comm comm, Options options = {}) {
  using internal::check_mpi;
  int started = 0;
  int ended = 0;
  check_mpi(MPI_Initialized(&started), "MPI_Initialized");
  check_mpi(MPI_Finalized(&ended), "MPI_Finalized");
  if (started == 0 || ended != 0 || comm == MPI_COMM_NULL) {
    throw Error(Code::invalid_argument,
                "connect_mpi: pass a valid communicator, between MPI_Init and MPI_Finalize");
  }
  int is_inter = 0;
  int rank = 0;
  int size = 0;
  check_mpi(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) throw Error(Code::unsupported, "connect_mpi: got an intercommunicator");
  check_mpi(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  if (options.async_execution) options.blocking_creation = true;
  const auto store = std::make_shared<internal::MpiStore>(comm);
  // MPI moves only inside its calls, so every wait of the set-up makes one.
  options.interrupted = [weak = std::weak_ptr(store), caller = std::this_thread::get_id(),
                         interrupted = options.interrupted] {
    if (const auto alive = std::this_thread::get_id() == caller ? weak.lock() : nullptr)
      alive->progress();
    return interrupted && interrupted();
  };
  Communicator connected = connect(store, rank, size, options);
  store->finish();
  return connected;
}

}  // namespace unisono
