#pragma once

#include <string>
#include <vector>

#include "os/handles.hpp"

namespace unisono::tools {

// Passes the ranks' output on in whole lines, each with a prefix.
class Relay {
 public:
  // Returns the write end of a new pipe, whose lines go to this process's descriptor `target`.
  internal::Fd add(std::string prefix, int target);

  // Returns when every pipe has been closed.
  void run();

 private:
  struct Stream {
    internal::Fd source;
    std::string prefix;
    int target;
    std::string partial = {};
  };

  static bool pass_on(Stream& stream);

  std::vector<Stream> streams_;
};

}  // namespace unisono::tools
