// The simple ways to form a group, built on Collectives. Each `connect` returns once all ranks have
// arrived. If set-up fails on one rank, all ranks throw its cause. If a rank never arrives, the
// others throw `timeout` and name it.
#pragma once

#include <memory>
#include <vector>

#include <unisono/clique.hpp>
#include <unisono/communicator.hpp>
#include <unisono/export.h>
#include <unisono/options.hpp>
#include <unisono/store.hpp>

namespace unisono::inline abi3 {

/// Connects as the launcher's environment says: that of `unisono run`, torchrun, Open MPI, MPICH or
/// Slurm. With no launcher it gives a group of one. A half-set environment is `invalid_argument`.
UNISONO_API Communicator connect(const Options& options = {});

/// Connects through a store that all ranks share. Keys left by earlier groups do no harm.
UNISONO_API Communicator connect(std::shared_ptr<Store> store, int rank, int size,
                                 const Options& options = {});

/// Connects the ranks that hold `id`.
UNISONO_API Communicator connect(const CliqueId& id, int rank, int size,
                                 const Options& options = {});

/// Waits until a running group calls Communicator::grow on the same store, and becomes one of its
/// last ranks. The backend and the name are the group's. Throws `timeout` if no group asks.
UNISONO_API Communicator join(std::shared_ptr<Store> store, const Options& options = {});
/// The same on the job's own store: that of `unisono run`, or UNISONO_STORE.
UNISONO_API Communicator join(const Options& options = {});

/// A whole group in this process, in rank order. Give each communicator to one thread.
UNISONO_API std::vector<Communicator> in_process(int size, const Options& options = {});

}  // namespace unisono::inline abi3
