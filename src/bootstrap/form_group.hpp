// Forms a group, on any number of hosts, from ranks that have connected to the bootstrap root.
#pragma once

#include <memory>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/job_key.hpp"
#include "core/backend.hpp"

namespace unisono::internal {

// If one rank fails, all ranks throw its error.
std::unique_ptr<Backend> form_group(Attempt& attempt, Bootstrap& bootstrap, const JobKey& key,
                                    const CliqueId& root);

}  // namespace unisono::internal
