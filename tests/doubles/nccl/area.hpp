// The memory that a communicator's ranks share. A unique id names a sparse memfd, whose first area
// serves the communicator made from the id. The later areas serve those split from it.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace nccl_double {

inline constexpr int kMostRanks = 16;

// One sender's channel to one receiver. The sender owns the mailbox while it is empty, and the
// receiver while it is full.
struct Mailbox {
  std::atomic<bool> full;
  std::array<size_t, 5> label;  // what both ends must agree on
  std::array<std::byte, 128 << 10> data;
};

// A rank's arguments to an init or a split. They are valid once `round` is that set-up's number.
struct Entry {
  std::atomic<unsigned> round;
  int size, device, color, key;
  unsigned area;  // an unused area, for a new communicator that this rank leads
};

template <class T>
using ByRank = std::array<T, kMostRanks>;

struct Shared {
  std::atomic<unsigned> last_area;  // in the first area only
  // Indexed by the round's parity. Two sets are enough: a rank ends a round only after all other
  // ranks have ended the one before.
  std::array<ByRank<Entry>, 2> entries;
  // What each rank has asked to connect: a bit for each algorithm, and for each peer.
  ByRank<std::atomic<unsigned>> algorithms, targets, sources;
  ByRank<std::atomic<unsigned>> registered_calls;
  ByRank<ByRank<Mailbox>> collective, point_to_point;  // by sender, then receiver
};

struct Id {
  pid_t pid;
  int fd;
  uint64_t nonce;
};

// A process maps each area only once, so that ThreadSanitizer sees all its ranks use the same
// memory.
class Area {
 public:
  // Creates the memfd. This process keeps it open at least until one of its own ranks opens the id.
  static Id create();
  // Null if the process that created the id has closed the file.
  static std::shared_ptr<Area> open(const Id& id);
  static std::shared_ptr<Area> open(const std::shared_ptr<Area>& relative, unsigned index);

  Area(uint64_t nonce, int fd, std::shared_ptr<Area> first, unsigned index);
  Area(const Area&) = delete;
  ~Area();

  Shared& shared() const { return *shared_; }
  unsigned reserve() const { return ++(first_ ? first_->shared_ : shared_)->last_area; }

 private:
  uint64_t nonce_;
  int fd_;                       // owned by the first area
  std::shared_ptr<Area> first_;  // null in the first area
  Shared* shared_;
};

}  // namespace nccl_double
