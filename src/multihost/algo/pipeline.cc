// Runs large reductions, all_gather and broadcast across hosts, a chunk at a time.
//
// In a reduction, each slice of a chunk goes up a tree of hosts to its owner, and is reduced on the
// way, in the order of the reduction tree. Results go down the same tree. Up to 8 hosts, that is
// one exchange each way.
//
// A chunk goes through four steps: stage_input, combine, exchange and collect. The ranks of a host
// meet between steps, and work on different chunks at once. So while the leader has chunks on the
// network, the other ranks reduce the next. A rank that is alone on its host needs only exchange.
#include "multihost/algo/algorithms.hpp"
#include "multihost/algo/chunk_plan.hpp"

namespace unisono::internal {
namespace {

class Pipeline {
 public:
  Pipeline(NetContext& net, const Call& call, size_t longest)
      : net_(net),
        map_(net.map()),
        tree_(net.tree()),
        call_(call),
        shape_(call.shape()),
        reducer_{call.dtype, call.op, map_.ranks(), call.custom},
        plan_(tree_, call, longest),
        layout_(plan_.layout(map_.size_of_host(net.host()))),
        is_direct_(plan_.is_direct(net.local_size())),
        exchange_steps_(plan_.phases().size() * plan_.depth()),
        in_flight_(std::min(plan_.chunks(), exchange_steps_ + 4)),
        started_by_(plan_.depth()) {}

  // Chunk c is staged at time c and combined at c + 1. It enters its first phase at c + 2, each
  // later one depth() steps on, and is collected one step after the last has ended. Without other
  // ranks to overlap with, the steps of 1 are left out.
  void run() {
    const size_t lag = net_.local_size() > 1 ? 1 : 0;
    for (size_t time = 0; time < plan_.chunks() + exchange_steps_ + (3 * lag); ++time) {
      if (lag != 0) net_.meet(net_.team().next_round());
      if (InFlight* chunk = at(time, 0)) stage_input(*chunk = {plan_.chunk(time), time});
      if (const InFlight* chunk = at(time, lag)) combine(*chunk);
      if (net_.leads() && time >= 2 * lag) exchange(time - (2 * lag));
      if (const InFlight* chunk = at(time, (3 * lag) + exchange_steps_)) collect(*chunk);
    }
  }

 private:
  struct Partial {
    size_t slice;
    Subtree ranks;
    const std::byte* data;
  };

  struct InFlight : Chunk {
    size_t index = 0;
    std::vector<Partial> held = {};  // by the leader, to be sent or reduced
  };

  // The chunk that started `age` steps before `time`, if there is one.
  InFlight* at(size_t time, size_t age) {
    const bool exists = time >= age && time - age < plan_.chunks();
    return exists ? &in_flight_[(time - age) % in_flight_.size()] : nullptr;
  }

  std::byte* staged(const ChunkPlan::Ring& ring, size_t lane, size_t turn) const {
    return net_.staging().pipeline_memory() + ring.at(lane, turn);
  }

  // Calls `visit(rank, at)` with the byte offset in the chunk of each rank's window. If the call
  // has only one block, that counts as this rank's.
  template <class Visit>
  void for_each_window(const Chunk& chunk, const Visit& visit) const {
    if (!plan_.has_blocks()) return visit(net_.rank(), 0);
    size_t at = 0;
    for (const Slice& slice : chunk.slices) {
      for (const int rank : map_.ranks_on(slice.owner)) {
        visit(rank, at);
        at += plan_.window_of(rank, chunk).size();
      }
    }
  }

  void pack(const Chunk& chunk, std::byte* to) const {
    for_each_window(chunk, [&](int rank, size_t at) {
      if (shape_.in.per_rank || rank == net_.rank())
        copy(window(call_.in.block(rank), chunk.offset, chunk.window_bytes), to + at);
    });
  }

  // ---- The steps within a host.

  const std::vector<Subtree>& pieces() const { return tree_.partials(0, net_.host()); }

  void stage_input(const InFlight& chunk) const {
    if (shape_.reduces && std::ranges::count(pieces(), Subtree{net_.rank(), 1}) == 0)
      pack(chunk, staged(layout_.inputs, net_.local_rank(), chunk.index));
  }

  // Computes this host's partial results. The leader is busy with the network, so the other ranks
  // share the reduction.
  void combine(const InFlight& chunk) {
    if (is_direct_) return;
    if (!shape_.reduces) return pack(chunk, staged(layout_.results, 0, chunk.index));
    for (size_t lane = 0; lane < pieces().size(); ++lane) {
      const Subtree piece = pieces()[lane];
      std::byte* partial = staged(layout_.partials, lane, chunk.index);
      if (piece == Subtree{net_.rank(), 1}) pack(chunk, partial);
      if (piece.count == 1 || net_.leads()) continue;
      const int first_local = net_.team().member().local_rank_of(piece.first).value();
      parts_.clear();
      data_.clear();
      for (int i = 0; i < piece.count; ++i) {
        parts_.push_back({piece.first + i, 1});
        data_.push_back(staged(layout_.inputs, first_local + i, chunk.index));
      }
      const size_t first = chunk.count() * (net_.local_rank() - 1) / (net_.local_size() - 1);
      const size_t end = chunk.count() * net_.local_rank() / (net_.local_size() - 1);
      reducer_.fold(parts_, data_, first, end - first, partial + (first * element_of(piece)));
    }
  }

  void collect(const InFlight& chunk) const {
    for_each_window(chunk, [&](int rank, size_t at) {
      if (rank != net_.rank() && (is_direct_ || !shape_.out.per_rank)) return;
      const Bytes out = window(call_.out.block(rank), chunk.offset, chunk.window_bytes);
      const Caching caching = net_.team().caching_for(call_);
      if (!is_direct_)
        return copy({staged(layout_.results, 0, chunk.index) + at, out.size()}, out.data(),
                    caching);
      if (!shape_.reduces)
        copy(window(call_.in.block(rank), chunk.offset, out.size()), out.data(), caching);
    });
  }

  // ---- The leader's exchange with other hosts.

  size_t element_of(Subtree ranks) const { return reducer_.element_bytes(ranks); }

  // Memory that lasts for depth() steps.
  std::byte* take_work(size_t bytes) { return std::exchange(work_, work_ + bytes); }

  // Where `slice` lies in the caller's own input or output.
  template <class Operand>
  auto* in_place(const Operand& operand, const Chunk& chunk, const Slice& slice) const {
    if (plan_.has_blocks()) return operand.block(map_.leader_of(slice.owner)).data() + chunk.offset;
    return operand.block(0).data() + chunk.offset + (slice.first * plan_.element_bytes());
  }

  Bytes result_of(const InFlight& chunk, const Slice& slice) const {
    const size_t bytes = slice.count * plan_.element_bytes();
    if (!is_direct_ || (shape_.out.root_only && net_.host() != plan_.root_host()))
      return {staged(layout_.results, 0, chunk.index) + (slice.first * plan_.element_bytes()),
              bytes};
    // A host that only sends a slice sends it from its input.
    const bool is_source =
        !shape_.reduces && net_.host() == (shape_.rooted() ? plan_.root_host() : slice.owner);
    if (is_source) return {const_cast<std::byte*>(in_place(call_.in, chunk, slice)), bytes};
    return {in_place(call_.out, chunk, slice), bytes};
  }

  void exchange(size_t time) {
    uint64_t& started = started_by_[time % plan_.depth()];
    net_.complete(started);
    work_ = staged(layout_.work, 0, time);
    const std::vector<Phase>& phases = plan_.phases();
    for (size_t next = 0; next <= phases.size(); ++next) {
      InFlight* chunk = at(time, next * plan_.depth());
      if (chunk == nullptr) continue;
      if (next == 0 && shape_.reduces) hold_own_partials(*chunk);
      if (next > 0 && phases[next - 1].kind == Phase::Kind::up)
        reduce_held(*chunk, phases[next - 1].level);
      if (next < phases.size()) start_phase(*chunk, phases[next]);
    }
    started = net_.started();
  }

  void hold_own_partials(InFlight& chunk) const {
    for (size_t index = 0; index < chunk.slices.size(); ++index) {
      const Slice& slice = chunk.slices[index];
      for (size_t lane = 0; slice.count != 0 && lane < pieces().size(); ++lane) {
        const Subtree piece = pieces()[lane];
        chunk.held.push_back({index, piece,
                              is_direct_ ? in_place(call_.in, chunk, slice)
                                         : staged(layout_.partials, lane, chunk.index) +
                                               (slice.first * element_of(piece))});
      }
    }
  }

  // Partial results are sent in the order in which they are held.
  void start_phase(InFlight& chunk, Phase phase) {
    size_t next_held = 0;
    const auto start = [&](const Message& message) {
      const int peer = map_.leader_of(message.peer);
      const Slice& slice = chunk.slices[message.slice];
      if (phase.kind != Phase::Kind::up) {
        const Bytes result = result_of(chunk, slice);
        return message.is_send ? net_.send(peer, result) : net_.receive(peer, result);
      }
      const size_t bytes = slice.count * element_of(message.part);
      if (!message.is_send) {
        std::byte* inbox = take_work(bytes);
        chunk.held.push_back({message.slice, message.part, inbox});
        return net_.receive(peer, {inbox, bytes});
      }
      while (chunk.held[next_held].slice != message.slice) ++next_held;
      net_.send(peer, {std::exchange(chunk.held[next_held++].data, nullptr), bytes});
    };
    for_each_message(tree_, phase, net_.host(), plan_.root_host(), chunk.slices, start);
    std::erase_if(chunk.held, [](const Partial& partial) { return partial.data == nullptr; });
  }

  // Replaces the partial results of the parts of this host's group with those of the whole group.
  void reduce_held(InFlight& chunk, int level) {
    std::vector<Partial> held = std::exchange(chunk.held, {});
    std::ranges::sort(held, {},
                      [](const Partial& it) { return std::pair(it.slice, it.ranks.first); });
    for (auto next = held.begin(); next != held.end();) {
      const size_t index = next->slice;
      const Slice& slice = chunk.slices[index];
      for (const Subtree node : tree_.partials(level, net_.host())) {
        parts_.clear();
        data_.clear();
        for (int covered = 0; covered < node.count; covered += next++->ranks.count) {
          parts_.push_back(next->ranks);
          data_.push_back(next->data);
        }
        const bool is_final = level == tree_.top_level();
        std::byte* out =
            is_final ? result_of(chunk, slice).data() : take_work(slice.count * element_of(node));
        reducer_.fold(parts_, data_, 0, slice.count, out);
        if (!is_final) chunk.held.push_back({index, node, out});
      }
    }
  }

  NetContext& net_;
  const HostMap& map_;
  const HostTree& tree_;
  const Call& call_;
  const Shape& shape_;
  Reducer reducer_;
  ChunkPlan plan_;
  ChunkPlan::Layout layout_;
  bool is_direct_;
  size_t exchange_steps_;
  std::vector<InFlight> in_flight_;
  std::vector<uint64_t> started_by_;  // NetContext::started() after each of the last steps
  std::byte* work_ = nullptr;
  std::vector<Subtree> parts_;
  std::vector<const std::byte*> data_;
};

}  // namespace

void run_pipeline(NetContext& net, const Call& call, size_t longest) {
  net.team().set_last_algorithm(Algorithm::two_shot);
  Pipeline(net, call, longest).run();
}

}  // namespace unisono::internal
