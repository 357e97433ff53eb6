// Sizes the network staging memory, and maps it as an extension of the host's segment.
#include "multihost/net_staging.hpp"

namespace unisono::internal {

NetStaging::NetStaging(Segment& segment, const HostMap& map)
    : pipeline_bytes_(segment.size() * kPipelineBytes),
      memory_(segment.extension(pipeline_bytes_ + (3 * kSummaryBytes) + sizeof(AgreedFailure) +
                                sizeof(KnownMotion) + (map.ranks() * sizeof(KnownState)))) {}

}  // namespace unisono::internal
