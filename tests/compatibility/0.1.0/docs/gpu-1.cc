auto comm = unisono::connect({.backend = "cuda", .device = local_rank});
comm.all_reduce({device_floats, count}, unisono::on(stream));
cudaStreamSynchronize(stream);
if (auto health = comm.health(); !health) throw *health.error;
