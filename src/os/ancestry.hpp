// What /proc says about this process and its ancestors.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace unisono::internal {

// The whole of /proc/`process`/`name`, or nothing.
std::string read_process_file(const std::string& process, const char* name);

struct Ancestor {
  int pid = 0;
  // These two are empty if they cannot be read.
  std::string title;        // the first word of the command line, or what has replaced it
  std::string environment;  // as at its exec(): NAME=value entries, each ended by a zero byte

  // The value that the process started with. It is empty if the variable was not set.
  std::string_view variable(std::string_view name) const;

  // The path of a file that the process has mapped now, and whose name starts with `name`. It is
  // empty if there is none.
  std::string mapped_file(const std::string& name) const;
};

// This process, its parent, and so on, as far as /proc shows them.
std::vector<Ancestor> read_ancestry();

}  // namespace unisono::internal
