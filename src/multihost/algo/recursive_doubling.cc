// Writes, merges and exchanges call summaries, and copies a small call's result out of the last
// one.
#include "multihost/algo/recursive_doubling.hpp"

namespace unisono::internal {
namespace {

static_assert(kSummaryBytes <= kMaxMessageBytes);

struct RecordHead {
  Subtree ranks;
  uint64_t bytes;
};

size_t padded(size_t bytes) { return (bytes + 15) / 16 * 16; }

SummaryHeader& summary_header(std::byte* summary) {
  return *reinterpret_cast<SummaryHeader*>(summary);
}
const SummaryHeader& summary_header(const std::byte* summary) {
  return *reinterpret_cast<const SummaryHeader*>(summary);
}

// Appends a record to `summary`, and returns where the record's data goes.
std::byte* add_record(std::byte* summary, Subtree ranks, size_t bytes) {
  SummaryHeader& header = summary_header(summary);
  auto* head = new (summary + header.bytes) RecordHead{ranks, bytes};
  header.bytes += sizeof(RecordHead) + padded(bytes);
  return reinterpret_cast<std::byte*>(head + 1);
}

// A rank's block for itself need not travel, unless it is reduced on the way.
bool omits_own_block(const Call& call) { return call.shape().in.per_rank && !call.shape().reduces; }

}  // namespace

CallDescriptor descriptor_of(const Call& call) {
  return {call.refusal != nullptr ? Signature::refusing(call)
                                  : Signature::of(call, Algorithm::one_shot),
          call.block_bytes(), call.checksum};
}

RecursiveDoubling::RecursiveDoubling(NetContext& net)
    : net_(net),
      steps_(doubling_steps(net.host(), net.map().hosts())),
      most_partials_(most_partials_in_a_step(net.map())) {}

SummaryHeader RecursiveDoubling::run(const Call& call) {
  Team& team = net_.team();
  team.set_last_algorithm(Algorithm::one_shot);
  const Clock::time_point arrival = Clock::now();
  const Round round = team.next_round();
  write_own(call, round.stage(net_.local_rank()));
  net_.meet(round);

  const std::byte* summary = net_.leads() ? exchange_with_hosts(call, round) : round.stage(0);
  if (net_.local_size() > 1) {
    const Round result = team.next_round();
    if (net_.leads()) copy({summary, summary_header(summary).bytes}, result.stage(0));
    net_.meet(result);
    summary = result.stage(0);
  }
  SummaryHeader header = summary_header(summary);
  if (header.shortest_stay == stay_ && stay_ != UINT64_MAX) team.count_last_arrival();
  stay_ = (static_cast<uint64_t>((Clock::now() - arrival).count()) * kMaxRanks) + net_.rank();
  if (header.descriptor.checksum != 0) header.agrees = 0;
  if (header.agrees != 0 && header.has_inputs != 0) deliver(call, summary);
  return header;
}

// Whether every merged summary fits its buffer, provided that no rank's record is longer than
// `record_bytes`.
bool RecursiveDoubling::fits(const Call& call, size_t record_bytes) const {
  const Shape& shape = call.shape();
  if (shape.reduces && call.custom == nullptr)
    record_bytes = count_of(record_bytes, call.dtype) * size_of(accumulator_of(call.dtype));
  const size_t records = shape.reduces        ? most_partials_
                         : shape.in.root_only ? 1
                                              : net_.map().ranks();
  return record_bytes == 0 || sizeof(RecordHead) + padded(record_bytes) <=
                                  (kSummaryBytes - sizeof(SummaryHeader)) / records;
}

// Writes this rank's summary, with its input if that fits. Uneven blocks are padded to this rank's
// longest, but a user's function must not be given padding.
void RecursiveDoubling::write_own(const Call& call, std::byte* to) const {
  const size_t stride = call.block_bytes();
  const int blocks = call.shape().in.per_rank ? net_.map().ranks() : 1;
  const size_t bytes = stride * (blocks - (omits_own_block(call) ? 1 : 0));
  const bool carries_input =
      stride <= kSummaryBytes && fits(call, bytes) && (call.custom == nullptr || !call.in.list);
  new (to) SummaryHeader{descriptor_of(call),
                         sizeof(SummaryHeader),
                         call.refusal == nullptr,
                         carries_input,
                         stay_,
                         call.custom != nullptr ? call.custom->hash : 0};
  if (!carries_input || stride == 0 || (call.shape().in.root_only && call.root != net_.rank()))
    return;

  std::byte* data = add_record(to, {net_.rank(), 1}, bytes);
  for (int block = 0; block < blocks; ++block) {
    if (block == net_.rank() && omits_own_block(call)) continue;
    const ConstBytes in = call.in.block(block);
    copy(in, data);
    std::memset(data + in.size(), 0, stride - in.size());
    data += stride;
  }
}

const std::byte* RecursiveDoubling::exchange_with_hosts(const Call& call, const Round& round) {
  const NetStaging& staging = net_.staging();
  std::byte* theirs = staging.summary_buffer(2);
  size_t merges = 0;
  const std::byte* ours = round.stage(0);
  const auto merge_into_ours = [&](std::span<const std::byte* const> summaries) {
    merge(call, summaries, staging.summary_buffer(merges % 2));
    ours = staging.summary_buffer(merges++ % 2);
  };
  if (net_.local_size() > 1) {
    for (int local_rank = 0; local_rank < net_.local_size(); ++local_rank)
      net_.team().sources()[local_rank] = round.stage(local_rank);
    merge_into_ours(net_.team().sources());
  }
  for (const Step& step : steps_) {
    const int peer = net_.map().leader_of(step.peer);
    if (step.sends) net_.send(peer, {ours, summary_header(ours).bytes});
    if (step.receives) net_.receive(peer, {theirs, kSummaryBytes});
    net_.complete();
    if (step.is_final) return theirs;
    if (step.receives) merge_into_ours(std::array<const std::byte*, 2>{ours, theirs});
  }
  return ours;
}

void RecursiveDoubling::read_records(const std::byte* summary) {
  for (size_t at = sizeof(SummaryHeader); at < summary_header(summary).bytes;) {
    const auto* head = reinterpret_cast<const RecordHead*>(summary + at);
    records_.push_back({head->ranks, {reinterpret_cast<const std::byte*>(head + 1), head->bytes}});
    at += sizeof(RecordHead) + padded(head->bytes);
  }
}

// One of `summaries` includes this rank's own. So if they all agree, `call` describes every one of
// them.
void RecursiveDoubling::merge(const Call& call, std::span<const std::byte* const> summaries,
                              std::byte* to) {
  const Shape& shape = call.shape();
  SummaryHeader all = summary_header(summaries[0]);
  for (const std::byte* summary : summaries.subspan(1)) {
    const SummaryHeader& next = summary_header(summary);
    const bool is_as_long = next.descriptor.block_bytes == all.descriptor.block_bytes;
    if (next.agrees == 0 || next.descriptor.signature != all.descriptor.signature ||
        next.custom_op != all.custom_op || !(is_as_long || shape.uneven()))
      all.agrees = 0;
    if (next.has_inputs == 0 || (shape.reduces && !is_as_long)) all.has_inputs = 0;
    all.descriptor.block_bytes = std::max(all.descriptor.block_bytes, next.descriptor.block_bytes);
    all.descriptor.checksum += next.descriptor.checksum;
    all.shortest_stay = std::min(all.shortest_stay, next.shortest_stay);
  }
  all.bytes = sizeof(SummaryHeader);
  new (to) SummaryHeader(all);
  if (all.agrees == 0 || all.has_inputs == 0) return;

  records_.clear();
  for (const std::byte* summary : summaries) read_records(summary);
  std::ranges::sort(records_, {}, [](const Record& record) { return record.ranks.first; });
  if (!shape.reduces) {
    for (const Record& record : records_)
      copy(record.data, add_record(to, record.ranks, record.data.size()));
    return;
  }

  const Reducer reducer{call.dtype, call.op, net_.map().ranks(), call.custom};
  const size_t count =
      call.block_bytes() / call.element_bytes() * (shape.in.per_rank ? reducer.ranks : 1);
  parts_.clear();
  pointers_.clear();
  forest_.clear();
  for (const Record& record : records_) {
    parts_.push_back(record.ranks);
    pointers_.push_back(record.data.data());
    append_subtree(forest_, record.ranks, reducer.ranks);
  }
  size_t end = 0;
  for (const Subtree node : forest_) {
    const size_t first = end;
    while (end < parts_.size() && parts_[end].first < node.first + node.count) ++end;
    reducer.fold(std::span(parts_).subspan(first, end - first),
                 std::span(pointers_).subspan(first, end - first), 0, count,
                 add_record(to, node, count * reducer.element_bytes(node)));
  }
}

void RecursiveDoubling::deliver(const Call& call, const std::byte* summary) {
  const int me = net_.rank();
  records_.clear();
  read_records(summary);
  for (const auto& [ranks, data] : records_) {
    const Bytes out = call.shape().reduces ? call.out.block(me) : call.destination(ranks.first);
    if (!omits_own_block(call)) {
      const size_t offset = call.shape().in.per_rank ? data.size() / net_.map().ranks() * me : 0;
      copy(data.subspan(offset, out.size()), out.data());
    } else if (ranks.first == me) {
      copy(call.in.block(me), out.data());
    } else {
      const size_t stride = data.size() / (net_.map().ranks() - 1);
      copy(data.subspan(stride * (me > ranks.first ? me - 1 : me), out.size()), out.data());
    }
  }
  if (call.collective == Collective::permute && !call.source)
    std::ranges::fill(call.out.block(me), std::byte{0});
}

}  // namespace unisono::internal
