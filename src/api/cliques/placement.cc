// Validates a Topology, and finds this node's ranks in a clique.
#include "api/cliques/placement.hpp"

#include "core/errors.hpp"

namespace unisono::internal {

Placement::Placement(Topology topology) : topology_(std::move(topology)) {
  const auto& [node_id, node_count, each, store, device_to_node] = topology_;
  if (node_count < 1 || node_count > kMaxRanks) {
    reject("Topology::node_count is {}, and must be from 1 to {}", node_count, kMaxRanks);
  }
  if (node_id < 0 || node_id >= node_count) {
    reject("Topology::node_id is {}, but the nodes are 0 to {}", node_id, node_count - 1);
  }
  if (each < 1) reject("Topology::devices_per_process is {}, and must be positive", each);
  if (node_count > 1 && !store)
    reject("Topology::store is null, and {} nodes need one", node_count);

  std::map<int, int> counts;
  for (const auto& [device, node] : device_to_node) {
    if (device < 0 || node < 0 || node >= node_count) {
      reject(
          "Topology::device_to_node puts device {} on node {}. Devices start at 0, and the nodes "
          "are 0 to {}",
          device, node, node_count - 1);
    }
    if (node == node_id) ordinals_[device] = counts[node];
    if (++counts[node] > each) {
      reject("Topology::device_to_node puts more than devices_per_process, {}, on node {}", each,
             node);
    }
  }
}

std::vector<DeviceRank> Placement::local_ranks(const CliqueKey& key) const {
  const int each = topology_.devices_per_process;
  const bool listed = !topology_.device_to_node.empty();
  std::vector<DeviceRank> ranks;
  for (int rank = 0; rank < key.size(); ++rank) {
    const DeviceId device = key.devices()[rank];
    if (listed ? !topology_.device_to_node.contains(device)
               : device / each >= topology_.node_count) {
      reject("the topology has no device {}", device);
    }
    if (listed ? ordinals_.contains(device) : device / each == topology_.node_id) {
      ranks.push_back({listed ? ordinals_.at(device) : static_cast<int>(device % each), rank});
    }
  }
  return ranks;
}

}  // namespace unisono::internal
