comm.all_reduce(values);                           // a vector, array or span
comm.all_reduce({&loss, 1}, unisono::Op::avg);     // a pointer and a count
comm.all_reduce({pointer, count, unisono::DType::bf16});
comm.all_reduce(unisono::Buffer(values).slice(16, 32));
