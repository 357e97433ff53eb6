// The declarations that the docs' code fragments assume. tests/scripts/docs.sh compiles the
// fragments after this header.
#pragma once

#include <algorithm>
#include <chrono>
#include <iostream>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <unisono/cuda.hpp>
#include <unisono/unisono.hpp>

using namespace std::chrono_literals;
using unisono::Compare;
using unisono::SignalOp;
using unisono::Transfer;

extern unisono::Communicator comm;
extern std::shared_ptr<unisono::Store> store;
extern std::vector<float> values, gradients, data, in, out, mine, from_rank_0, from_rank_1, message;
extern unisono::SymmetricArray<float> inbox;
extern unisono::SymmetricArray<uint64_t> flags;
extern float loss, *device_floats;
extern size_t count, n;
extern uint64_t step;
extern int rank, size, next, previous, local_rank, node, device;
extern void *stream, **streams, *pointer;

void compute_next_layer();
void reassign_work(std::span<const int> parent_ranks);
void cudaSetDevice(int device);
void cudaStreamSynchronize(void* stream);
