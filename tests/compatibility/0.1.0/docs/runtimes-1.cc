unisono::Collectives collectives;
collectives.initialize_topology({.node_id = id, .node_count = 2, .devices_per_process = 2, .store = store});

unisono::CliqueCache cliques(collectives);
auto row = cliques.acquire({2 * id, 2 * id + 1});
row->communicator(device).all_reduce(values);
