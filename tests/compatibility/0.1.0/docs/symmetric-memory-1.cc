auto activations = comm.allocate<float>(count);        // a SymmetricArray<float>
auto raw = comm.allocate(count, unisono::DType::bf16); // a SymmetricBuffer
comm.all_reduce(activations);                          // no staging
