// The custom calls that replace XLA's collectives. unisono/jax/_rewrite.py defines their arguments,
// and unisono/jax/_runtime.py compiles and loads this file.
#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include <unisono/unisono.hpp>

namespace unisono::jax {
namespace {

namespace ffi = xla::ffi;
using Numbers = ffi::Span<const int64_t>;

// Must match _Kind in _rewrite.py.
enum class Kind : int32_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  permute,
  pass,
  gate
};

// Returns the communicator of `rank` among `devices`, or null with a message in `why`.
using Connector = Communicator* (*)(const int64_t* devices, int size, int rank, char* why,
                                    size_t room);
Connector connector = nullptr;

// One partition's communicator for a collective, and its peers if the collective is a permute.
struct Place {
  Communicator* comm;
  std::optional<int> source = {};
  std::vector<int> targets = {};
};

struct Arrangement {
  Numbers devices;  // the device of each partition
  Numbers groups;   // the partitions of all groups, concatenated
  Numbers starts;   // each group's offset in `groups`, and then the total length
  Numbers pairs;    // a permute's sources and targets; its one group is all partitions
};

Place find_place(const Arrangement& arrangement, uint32_t partition) {
  const auto& [devices, groups, starts, pairs] = arrangement;
  const auto index = std::ranges::find(groups, partition) - groups.begin();
  if (index == std::ssize(groups))
    throw Error(Code::invalid_argument, "a partition is in no group");
  const int64_t* end = std::upper_bound(starts.begin(), starts.end(), index);
  const auto rank = static_cast<int>(index - end[-1]);
  const auto size = static_cast<int>(end[0] - end[-1]);
  std::vector<int64_t> members;
  for (const int64_t member : std::span(groups.begin() + index - rank, size))
    members.push_back(devices[member]);

  std::array<char, 1024> why{};
  Place place{connector(members.data(), size, rank, why.data(), why.size())};
  if (place.comm == nullptr) throw Error(Code::system, why.data());
  for (size_t at = 0; at < pairs.size(); at += 2) {
    if (pairs[at] == partition) place.targets.push_back(static_cast<int>(pairs[at + 1]));
    if (pairs[at + 1] == partition) place.source = static_cast<int>(pairs[at]);
  }
  return place;
}

// Caches find_place. `key` identifies the arrangement. The cache is per thread, so that devices
// share no lock.
const Place& place_of(int64_t key, const Arrangement& arrangement, uint32_t partition) {
  thread_local std::map<std::pair<int64_t, uint32_t>, Place> known;
  const auto found = known.find({key, partition});
  if (found != known.end()) return found->second;
  return known.try_emplace({key, partition}, find_place(arrangement, partition)).first->second;
}

ffi::Error run(ffi::RemainingArgs args, ffi::RemainingRets results, Kind kind, int32_t op,
               ffi::Span<const int32_t> dtypes, int64_t key, Numbers devices, Numbers groups,
               Numbers starts, Numbers pairs) {
  const auto buffer = [&](const ffi::AnyBuffer& any, size_t index) {
    return Buffer(any.untyped_data(), any.element_count(), static_cast<DType>(dtypes[index]));
  };
  const auto in = [&](size_t index) { return buffer(*args.get<ffi::AnyBuffer>(index + 1), index); };
  const auto out = [&](size_t index) {
    return buffer(**results.get<ffi::AnyBuffer>(index), index);
  };

  uint32_t partition = 0;
  std::memcpy(&partition, args.get<ffi::AnyBuffer>(0)->untyped_data(), sizeof(partition));
  const size_t count = dtypes.size();
  if (results.size() > count)
    std::memcpy((*results.get<ffi::AnyBuffer>(count))->untyped_data(), &partition,
                sizeof(partition));
  if (kind == Kind::pass) {
    const ffi::AnyBuffer from = *args.get<ffi::AnyBuffer>(1);
    if (from.size_bytes() != 0) std::memmove(out(0).data(), from.untyped_data(), from.size_bytes());
  }
  if (kind == Kind::pass || kind == Kind::gate) return ffi::Error::Success();

  try {
    const Place& place = place_of(key, {devices, groups, starts, pairs}, partition);
    Communicator& comm = *place.comm;
    if (kind == Kind::all_to_all && count > 1) {
      std::vector<ConstBuffer> from;
      std::vector<Buffer> to;
      for (size_t index = 0; index < count; ++index)
        from.emplace_back(in(index)), to.push_back(out(index));
      comm.all_to_all(from, to);
      return ffi::Error::Success();
    }
    for (size_t index = 0; index < count; ++index) {
      if (kind == Kind::all_reduce) comm.all_reduce(in(index), out(index), static_cast<Op>(op));
      if (kind == Kind::all_gather) comm.all_gather(in(index), out(index));
      if (kind == Kind::reduce_scatter)
        comm.reduce_scatter(in(index), out(index), static_cast<Op>(op));
      if (kind == Kind::all_to_all) comm.all_to_all(in(index), out(index));
      if (kind == Kind::permute) comm.permute(in(index), out(index), place.source, place.targets);
    }
    return ffi::Error::Success();
  } catch (const Error& error) {
    return ffi::Error::Internal("unisono: " + std::string(to_string(error.code())) + ": " +
                                error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("unisono: ") + error.what());
  }
}

}  // namespace
}  // namespace unisono::jax

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(unisono::jax::Kind);

#pragma GCC visibility push(default)

extern "C" void unisono_jax_set_connector(unisono::jax::Connector connector) {
  unisono::jax::connector = connector;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(unisono_jax_collective, unisono::jax::run,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<unisono::jax::Kind>("kind")
                                  .Attr<int32_t>("op")
                                  .Attr<xla::ffi::Span<const int32_t>>("dtypes")
                                  .Attr<int64_t>("key")
                                  .Attr<unisono::jax::Numbers>("devices")
                                  .Attr<unisono::jax::Numbers>("groups")
                                  .Attr<unisono::jax::Numbers>("starts")
                                  .Attr<unisono::jax::Numbers>("pairs"));

#pragma GCC visibility pop
