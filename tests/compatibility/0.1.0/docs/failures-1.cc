try {
  comm.all_reduce(gradients);
} catch (const unisono::Error&) {
  comm = comm.shrink({.timeout = 30s});
  reassign_work(comm.parent_ranks());
}
