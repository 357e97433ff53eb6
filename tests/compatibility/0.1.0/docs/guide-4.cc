unisono::Future done = comm.all_reduce(gradients, unisono::async);
compute_next_layer();
done.wait();
