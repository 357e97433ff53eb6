#pragma once

#include <string>
#include <vector>

#include "os/handles.hpp"

namespace unisono::tools {

// Passes the ranks' output on in whole lines, each with a prefix. A line with a carriage return
// is a progress bar, and goes on at once.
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
    char last = '\n';  // that has been passed on
  };

  bool pass_on(Stream& stream);

  std::vector<Stream> streams_;
};

}  // namespace unisono::tools
