comm.send(data, /*target=*/1, /*tag=*/7);
int sender = comm.recv(data, unisono::any_source, 7).source();
comm.group({Transfer::send(out, next), Transfer::recv(in, previous)});
