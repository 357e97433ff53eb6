unisono::CliqueCache cliques;
unisono::cuda::AllReducePlan plan({0, 1, 2, 3});
plan.prepare(cliques);

// On each device's thread:
plan.initialize(device);
plan.execute(device, in, out, unisono::Op::sum, stream);
cudaStreamSynchronize(stream);
if (auto health = plan.health(device); !health) throw *health.error;
