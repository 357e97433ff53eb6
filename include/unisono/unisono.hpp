// The whole C++ interface, except <unisono/mpi.hpp> and <unisono/cuda*.hpp>.
#pragma once

#include <unisono/buffer.hpp>
#include <unisono/clique.hpp>
#include <unisono/clique_cache.hpp>
#include <unisono/collectives.hpp>
#include <unisono/communicator.hpp>
#include <unisono/connect.hpp>
#include <unisono/error.hpp>
#include <unisono/executor.hpp>
#include <unisono/future.hpp>
#include <unisono/narrow_float.hpp>
#include <unisono/options.hpp>
#include <unisono/reduction.hpp>
#include <unisono/store.hpp>
#include <unisono/symmetric.hpp>
#include <unisono/transfer.hpp>
#include <unisono/types.hpp>
#include <unisono/version.hpp>
