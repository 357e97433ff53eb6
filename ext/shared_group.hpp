// What the PyTorch backend hands to the extension module, for `unisono.torch.communicator()`.
#pragma once

#include <functional>
#include <memory>

#include <unisono/communicator.hpp>

namespace unisono::python {

struct SharedGroup {
  std::shared_ptr<Communicator> communicator;
  // Lets the backend guard the order of its callbacks. Call it without the GIL. It may throw Error.
  std::function<void(bool blocks)> before_collective;
};

}  // namespace unisono::python
