// The NCCL double's data movement. Every operation is made of transfers between two ranks. A
// group's collectives take their steps in order, and its sends and receives move alongside.
#include <list>

#include "double.hpp"
#include "reference/reference.hpp"

namespace nccl_double {
namespace {

using unisono::reference::Data;

struct Transfer {
  // A send ends only once its last piece has been taken.
  bool push() {
    if (box->full) return false;
    if (started && moved == in.size()) return done = true;
    const size_t piece = std::min(in.size() - moved, box->data.size());
    std::ranges::copy(in.subspan(moved, piece), box->data.begin());
    box->label = label;
    moved += piece;
    box->full = true;
    return started = true;
  }

  bool pull() {
    if (!box->full) return false;
    if (box->label != label) return false;
    const size_t piece = std::min(out.size() - moved, box->data.size());
    std::copy_n(box->data.begin(), piece, out.begin() + moved);
    moved += piece;
    done = moved == out.size();
    box->full = false;
    return true;
  }

  Mailbox* box;
  decltype(Mailbox::label) label;
  bool sends;
  std::span<const std::byte> in;
  std::span<std::byte> out;
  size_t moved = 0;
  bool started = false;
  bool done = false;
};

class Group {
 public:
  explicit Group(ncclComm& comm) : comm_(comm) {}

  void run(std::span<const Operation> operations) {
    for (const Operation& operation : operations) {
      if (operation.kind == Kind::send) send(operation, operation.peer, operation.in);
      if (operation.kind == Kind::receive) receive(operation, operation.peer, operation.out);
    }
    for (const Operation& operation : operations) perform(operation);
    complete(point_to_point_);
  }

 private:
  void add(const Operation& operation, int from, int to, Transfer transfer) {
    Shared& shared = comm_.area->shared();
    if (operation.kind == Kind::send || operation.kind == Kind::receive) {
      transfer.box = &shared.point_to_point[from][to];
      transfer.label = {static_cast<size_t>(Kind::send), operation.bytes};
      return point_to_point_.push_back(transfer);
    }
    transfer.box = &shared.collective[from][to];
    transfer.label = {static_cast<size_t>(operation.kind), operation.bytes,
                      static_cast<size_t>(operation.dtype), static_cast<size_t>(operation.op),
                      static_cast<size_t>(operation.peer)};
    if (simulator::has_defect("nccl_careless")) transfer.label[2] = transfer.label[3] = 0;
    step_.push_back(transfer);
  }

  void send(const Operation& operation, int to, std::span<const std::byte> in) {
    add(operation, comm_.rank, to, {nullptr, {}, true, in, {}});
  }

  void receive(const Operation& operation, int from, std::span<std::byte> out) {
    add(operation, from, comm_.rank, {nullptr, {}, false, {}, out});
  }

  // Of the transfers that use the same end of a mailbox, only the first may move.
  static bool progress(std::list<Transfer>& transfers) {
    std::vector<std::pair<Mailbox*, bool>> taken;
    bool moved = false;
    for (Transfer& transfer : transfers) {
      const std::pair end(transfer.box, transfer.sends);
      if (std::ranges::find(taken, end) != taken.end()) continue;
      taken.push_back(end);
      moved |= transfer.sends ? transfer.push() : transfer.pull();
    }
    transfers.remove_if([](const Transfer& transfer) { return transfer.done; });
    return moved;
  }

  // Moves data until all of `transfers` are done. Returns false if the communicator was aborted.
  bool complete(const std::list<Transfer>& transfers) {
    for (Pause pause; !transfers.empty() && !*comm_.aborted;) {
      const bool moved = progress(step_);
      if (progress(point_to_point_) || moved) {
        pause = {};
      } else {
        pause();
      }
    }
    return !*comm_.aborted;
  }

  // Receives an operand from every rank, completes the step, and reduces the operands into `out`.
  void reduce_into(const Operation& operation, std::span<std::byte> out) {
    std::vector<Data> terms(comm_.size, Data(out.size()));
    for (int rank = 0; rank < comm_.size; ++rank) receive(operation, rank, terms[rank]);
    if (!complete(step_)) return;
    for (Data& term : terms) {
      for (size_t at = 0; operation.factor != 1 && at < term.size(); at += sizeof(float))
        *reinterpret_cast<float*>(&term[at]) *= operation.factor;
    }
    while (terms.size() > 2 && operation.op == unisono::Op::sum &&
           simulator::has_defect("nccl_in_order")) {
      terms[1] = unisono::reference::reduce(operation.dtype, operation.op,
                                            std::vector{terms[0], terms[1]});
      terms.erase(terms.begin());
    }
    std::ranges::copy(unisono::reference::reduce(operation.dtype, operation.op, terms),
                      out.begin());
  }

  // The part of `whole` that belongs to `rank`, when it is split evenly among the ranks.
  template <class Byte>
  std::span<Byte> part(const Operation& operation, std::span<Byte> whole, int rank) const {
    const size_t element = size_of(operation.dtype);
    const auto start = [&](int of) { return whole.size() / element * of / comm_.size * element; };
    return whole.subspan(start(rank), start(rank + 1) - start(rank));
  }

  void reduce_scatter(const Operation& operation, std::span<std::byte> out) {
    for (int rank = 0; rank < comm_.size; ++rank)
      send(operation, rank, part(operation, operation.in, rank));
    reduce_into(operation, out);
  }

  void all_gather(const Operation& operation, std::span<const std::byte> in) {
    for (int rank = 0; rank < comm_.size; ++rank) {
      send(operation, rank, in);
      receive(operation, rank, part(operation, operation.out, rank));
    }
  }

  void perform(const Operation& operation) {
    const bool is_root = operation.peer == comm_.rank;
    switch (operation.kind) {
      case Kind::all_reduce:
        reduce_scatter(operation, part(operation, operation.out, comm_.rank));
        all_gather(operation, part(operation, operation.out, comm_.rank));
        break;
      case Kind::reduce:
        send(operation, operation.peer, operation.in);
        if (is_root) reduce_into(operation, operation.out);
        break;
      case Kind::reduce_scatter:
        reduce_scatter(operation, operation.out);
        break;
      case Kind::all_gather:
        all_gather(operation, operation.in);
        break;
      case Kind::broadcast:
        for (int rank = 0; is_root && rank < comm_.size; ++rank)
          send(operation, rank, operation.in);
        receive(operation, operation.peer, operation.out);
        break;
      case Kind::send:
      case Kind::receive:
        break;
    }
    complete(step_);
  }

  ncclComm& comm_;
  std::list<Transfer> step_;
  std::list<Transfer> point_to_point_;
};

}  // namespace

void run(ncclComm& comm, std::span<const Operation> operations) { Group(comm).run(operations); }

}  // namespace nccl_double
