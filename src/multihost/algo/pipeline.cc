// Runs large reductions, all_gather and broadcast across hosts, a chunk at a time.
//
// Each host owns one slice of a chunk. The owner receives that slice of every partial result,
// reduces it, and sends the result to the hosts that need it. That sends the least data that any
// algorithm can, and keeps the order of the reduction tree on any number of hosts.
//
// A chunk goes through four steps: stage_input, combine, exchange and collect. The ranks of a host
// meet between steps, and four chunks are in flight at once. So while the leader has one chunk on
// the network, the other ranks reduce the next.
#include "multihost/algo/algorithms.hpp"
#include "multihost/algo/schedule.hpp"

namespace unisono::internal {
namespace {

class Pipeline {
 public:
  Pipeline(NetContext& net, const Call& call, size_t longest)
      : net_(net),
        map_(net.map()),
        staging_(net.staging()),
        call_(call),
        shape_(call.shape()),
        reducer_{call.dtype, call.op, map_.ranks()},
        element_(shape_.reduces ? size_of(call.dtype) : 1),
        window_(elements_in_window() * element_),
        chunks_((longest + window_ - 1) / window_) {
    for (const int piece : map_.pieces_on(net.host())) {
      const Subtree ranks = map_.pieces()[piece];
      if (ranks.count == 1 && ranks.first == net.rank()) is_alone_ = true;
    }
  }

  void run() {
    // A rank that is alone on its host has nothing to overlap. It takes each chunk through all four
    // steps at once, which keeps the chunk in its cache.
    const size_t lag = net_.local_size() > 1 ? 1 : 0;
    for (size_t time = 0; time < chunks_ + (3 * lag); ++time) {
      net_.meet(net_.team().next_round());
      const auto stage = [&](size_t depth, void (Pipeline::*work)(size_t, size_t)) {
        const size_t chunk = time - (depth * lag);
        if (time >= depth * lag && chunk < chunks_) (this->*work)(chunk * window_, chunk * lag);
      };
      stage(0, &Pipeline::stage_input);
      stage(1, &Pipeline::combine);
      if (net_.leads()) stage(2, &Pipeline::exchange);
      stage(3, &Pipeline::collect);
    }
  }

 private:
  bool has_blocks() const { return shape_.in.per_rank || shape_.out.per_rank; }

  // The window is the part of each block that one chunk holds. It is limited so that every host's
  // inbox can hold the host's slice of all pieces.
  size_t elements_in_window() const {
    const size_t room =
        staging_.chunk_bytes() / (shape_.reduces ? size_of(accumulator_of(call_.dtype)) : 1);
    if (has_blocks()) return room / map_.ranks();
    if (!shape_.reduces) return room;
    return map_.hosts() *
           std::min(room / map_.hosts(), room * map_.fewest_ranks() / map_.pieces().size());
  }

  // Lays out the chunk that starts at `offset` in each block. The chunk holds the window of the
  // call's only block, or else one window per rank, grouped by host. Calls `visit(rank, at)` with
  // each window's byte offset in the chunk, and returns the slice that each host owns.
  template <class Visit>
  Slices lay_out(size_t offset, const Visit& visit) const {
    if (!has_blocks()) {
      visit(net_.rank(), 0);
      const auto idle = shape_.reduces ? std::nullopt : std::optional(map_.host_of(call_.root));
      return Slices::even(std::min(window_, call_.block_bytes() - offset) / element_, map_.hosts(),
                          idle);
    }
    Slices slices{{0}};
    size_t at = 0;
    for (int host = 0; host < map_.hosts(); ++host) {
      for (const int rank : map_.ranks_on(host)) {
        visit(rank, at);
        at += window(shape_.in.per_rank ? call_.in.block(rank) : ConstBytes(call_.out.block(rank)),
                     offset, window_)
                  .size();
      }
      slices.bounds.push_back(at / element_);
    }
    return slices;
  }

  Slices slices_at(size_t offset) const {
    return lay_out(offset, [](int /*rank*/, size_t /*at*/) {});
  }

  void pack(size_t offset, std::byte* to) const {
    lay_out(offset, [&](int rank, size_t at) {
      if (shape_.in.per_rank || rank == net_.rank())
        copy(window(call_.in.block(rank), offset, window_), to + at);
    });
  }

  // Whether the leader reduces its own slice straight from the user's input, without staging it.
  bool reads_in_place() const { return is_alone_ && net_.leads() && !has_blocks(); }

  void pack_partial(size_t offset, std::byte* to) const {
    if (!reads_in_place()) return pack(offset, to);
    const ConstBytes in = window(call_.in.block(0), offset, window_);
    const Slices slices = slices_at(offset);
    const size_t end = slices.bounds[net_.host() + 1] * element_;
    copy(in.first(slices.first(net_.host()) * element_), to);
    copy(in.subspan(end), to + end);
  }

  int local_rank_of(int rank) const { return net_.team().member().local_rank_of(rank).value(); }

  void stage_input(size_t offset, size_t sequence) {
    if (shape_.reduces && !is_alone_) pack(offset, staging_.input(net_.local_rank(), sequence));
  }

  // Computes this host's partial results. The leader is busy with the network, so the other ranks
  // share the reduction.
  void combine(size_t offset, size_t sequence) {
    if (!shape_.reduces) return pack(offset, staging_.result(sequence));
    if (is_alone_) pack_partial(offset, staging_.partial(net_.local_rank(), sequence));
    if (net_.leads()) return;
    const Slices shares = Slices::even(slices_at(offset).bounds.back(), net_.local_size(), 0);
    const size_t first = shares.first(net_.local_rank());
    for (const int piece : map_.pieces_on(net_.host())) {
      const Subtree ranks = map_.pieces()[piece];
      if (ranks.count == 1) continue;
      const int first_local = local_rank_of(ranks.first);
      parts_.clear();
      data_.clear();
      for (int i = 0; i < ranks.count; ++i) {
        parts_.push_back({ranks.first + i, 1});
        data_.push_back(staging_.input(first_local + i, sequence));
      }
      reducer_.fold(
          parts_, data_, first, shares.count(net_.local_rank()),
          staging_.partial(first_local, sequence) + (first * size_of(reducer_.type_of(ranks))));
    }
  }

  void exchange(size_t offset, size_t sequence) {
    const int host = net_.host();
    // Except in an all-reduce, a host may only send, and could run ever further ahead of the
    // others. Waiting for acknowledgements bounds its lead.
    constexpr size_t kMostChunksAhead = 2;
    if (call_.collective != Collective::all_reduce && offset / window_ % kMostChunksAhead == 0 &&
        offset != 0)
      net_.confirm_delivery();
    const int root = map_.host_of(call_.root);
    const Slices slices = slices_at(offset);
    const auto result_of = [&](int owner) {
      return Bytes(staging_.result(sequence) + (slices.first(owner) * element_),
                   slices.count(owner) * element_);
    };
    const auto post_result = [&](const Message& message) {
      post(message, result_of(message.owner));
    };

    if (shape_.reduces) {
      finish_own_slice(slices, offset, sequence, result_of(host).data());
    } else if (shape_.in.root_only) {
      from_root(host, root, slices, post_result);
      net_.complete();
    }
    if (shape_.in.per_rank) return;
    const auto wants = [&](int other) {
      return shape_.out.root_only ? other == root : !shape_.in.root_only || other != root;
    };
    from_owners(host, slices, wants, post_result);
    net_.complete();
  }

  void finish_own_slice(const Slices& slices, size_t offset, size_t sequence, std::byte* result) {
    const int host = net_.host();
    const size_t stride = slices.count(host) * size_of(accumulator_of(call_.dtype));
    const auto slice_of = [&](int piece, int owner) {
      const Subtree ranks = map_.pieces()[piece];
      const size_t element = size_of(reducer_.type_of(ranks));
      std::byte* start = map_.host_of(ranks.first) == host
                             ? staging_.partial(local_rank_of(ranks.first), sequence) +
                                   (slices.first(owner) * element)
                             : staging_.inbox() + (piece * stride);
      return Bytes(start, slices.count(owner) * element);
    };
    to_owners(map_, host, slices, [&](const Message& message) {
      post(message, slice_of(message.piece, message.owner));
    });
    net_.complete();
    data_.clear();
    for (int piece = 0; piece < std::ssize(map_.pieces()); ++piece)
      data_.push_back(slice_of(piece, host).data());
    if (reads_in_place())
      data_[map_.pieces_on(host)[0]] =
          call_.in.block(0).data() + offset + (slices.first(host) * element_);
    reducer_.fold(map_.pieces(), data_, 0, slices.count(host), result);
  }

  void post(const Message& message, Bytes data) const {
    message.is_send ? net_.send(message.peer, data) : net_.receive(message.peer, data);
  }

  void collect(size_t offset, size_t sequence) {
    const Caching caching = net_.team().caching_for(call_);
    lay_out(offset, [&](int rank, size_t at) {
      if (!shape_.out.per_rank && rank != net_.rank()) return;
      const Bytes out = window(call_.out.block(rank), offset, window_);
      copy({staging_.result(sequence) + at, out.size()}, out.data(), caching);
    });
  }

  NetContext& net_;
  const HostMap& map_;
  const NetStaging& staging_;
  const Call& call_;
  const Shape& shape_;
  Reducer reducer_;
  size_t element_;
  size_t window_;
  size_t chunks_;
  bool is_alone_ = false;  // whether this rank forms a piece (see HostMap) by itself
  std::vector<Subtree> parts_;
  std::vector<const std::byte*> data_;
};

}  // namespace

void run_pipeline(NetContext& net, const Call& call, size_t longest) {
  net.team().set_last_algorithm(Algorithm::two_shot);
  Pipeline(net, call, longest).run();
}

}  // namespace unisono::internal
