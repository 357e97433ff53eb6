// Sizes the network staging memory, and maps it as an extension of the host's segment.
#include "multihost/net_staging.hpp"

namespace unisono::internal {

// A chunk is long enough to amortise its round trips, and has room for one element per rank.
NetStaging::NetStaging(Segment& segment, const HostMap& map)
    : local_size_(segment.size()),
      chunk_bytes_(std::max<size_t>(512 << 10, std::bit_ceil(map.ranks() * size_of(DType::c128)))),
      memory_(segment.extension((chunks_ * chunk_bytes_) + (3 * kSummaryBytes) +
                                sizeof(AgreedFailure) + (map.ranks() * sizeof(KnownState)))) {}

}  // namespace unisono::internal
