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

namespace unisono::internal {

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

// A Store for a single connect(), built on non-blocking MPI collectives. They are polled, so that
// connect() keeps its time-out and can be interrupted.
//
// The store knows no key's name, and acts on which rank is calling. Each id that rank 0 sets is
// broadcast, and get() on another rank returns the latest one. The key that rank 0 sets to the
// empty text gets a value once the ranks are known to span hosts. Set-up takes that as a request to
// listen on TCP, and only then does rank 0 set a second id.
class MpiStore final : public Store {
 public:
  MpiStore(MPI_Comm comm, int rank) : comm_(comm), is_root_(rank == 0) {
    state_->hosts = {host_identity(), ~host_identity()};
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, state_->hosts.data(), 2, MPI_UINT64_T, MPI_BAND, comm,
                             requests_.data()),
              "MPI_Iallreduce");
  }

  // MPI cannot cancel a collective, and may still write to the buffer of an abandoned one. So the
  // buffers are leaked if any request is unfinished.
  ~MpiStore() override {
    if (requests_ == std::array{MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL})
      delete state_;
  }

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds /*timeout*/) override {
    if (value.empty()) request_key_ = key;
    if (!is_root_ || value.empty()) return;
    value.copy(state_->texts.at(started_).data(), sizeof(Text) - 1);
    start_broadcast();
    progress();
  }

  std::optional<std::string> get(std::string_view key,
                                 std::chrono::milliseconds /*timeout*/) override {
    progress();
    if (is_root_ && key == request_key_) return spans_hosts() ? "spans hosts" : "";
    for (std::size_t count = started_; count > 0; --count) {
      if (requests_.at(count) == MPI_REQUEST_NULL) return state_->texts.at(count - 1).data();
    }
    return std::nullopt;
  }

  bool is_private() const override { return true; }

  // Every rank takes part in each broadcast, even one that has no use for the value.
  void progress() {
    while (!is_root_ && started_ < broadcasts()) start_broadcast();
    int done = 0;
    for (MPI_Request& request : requests_)
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  }

  // Completes every request. Call this only after connect() has succeeded, when all ranks are sure
  // to get here.
  void finish() {
    check_mpi(MPI_Wait(requests_.data(), MPI_STATUS_IGNORE), "MPI_Wait");
    while (started_ < broadcasts()) start_broadcast();
    for (MPI_Request& request : requests_)
      check_mpi(MPI_Wait(&request, MPI_STATUS_IGNORE), "MPI_Wait");
  }

 private:
  using Text = std::array<char, 512>;

  struct State {
    std::array<std::uint64_t, 2> hosts;
    std::array<Text, 2> texts;
  };

  // False until the all-reduce of the host identities has ended.
  bool spans_hosts() const {
    return requests_[0] == MPI_REQUEST_NULL && state_->hosts[0] != ~state_->hosts[1];
  }

  std::size_t broadcasts() const { return spans_hosts() ? 2 : 1; }

  void start_broadcast() {
    Text& text = state_->texts.at(started_++);
    check_mpi(MPI_Ibcast(text.data(), sizeof(Text), MPI_CHAR, 0, comm_, &requests_.at(started_)),
              "MPI_Ibcast");
  }

  MPI_Comm comm_;
  bool is_root_;
  std::string request_key_;
  State* state_ = new State();
  std::array<MPI_Request, 3> requests_{MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
  std::size_t started_ = 0;
};

}  // namespace unisono::internal

namespace unisono::inline abi3 {

/// Connects the ranks of `comm`, which keep their MPI rank numbers and may be on any hosts. The
/// call is collective over `comm`. It uses `comm` only on this thread and only until it returns, so
/// it blocks whatever Options::blocking_creation says. Throws as connect() does, `unsupported` for
/// an intercommunicator, and `system` if an MPI call fails.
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
  const auto store = std::make_shared<internal::MpiStore>(comm, rank);
  // MPI makes progress only inside MPI calls, so every wait of the set-up polls the requests.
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

}  // namespace unisono::inline abi3
