#include "multihost/net_staging.hpp"

namespace unisono::internal {

// A chunk is long enough to pay for its round trips, and has room for an element for each rank.
Depot::Depot(Segment& segment, const HostMap& map)
    : seats_(segment.size()),
      chunk_bytes_(std::max<size_t>(512 << 10, std::bit_ceil(map.ranks() * size_of(DType::c128)))),
      memory_(segment.annex((chunks_ * chunk_bytes_) + (3 * kCargoBytes) + sizeof(Verdict) +
                            (map.ranks() * sizeof(Dossier)))) {}

}  // namespace unisono::internal
