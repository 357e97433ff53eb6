// Follows the parent pids in /proc.
#include "os/ancestry.hpp"

#include <fstream>
#include <sstream>

namespace unisono::internal {

std::string read_process_file(const std::string& process, const char* name) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + process + '/' + name).rdbuf();
  return text.str();
}

std::string_view Ancestor::variable(std::string_view name) const {
  for (std::string_view rest = environment; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find('\0'));
    if (entry.starts_with(name) && entry.substr(name.size()).starts_with('='))
      return entry.substr(name.size() + 1);
    rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
  }
  return {};
}

std::string Ancestor::mapped_file(const std::string& name) const {
  std::istringstream maps(read_process_file(std::to_string(pid), "maps"));
  for (std::string line; std::getline(maps, line);) {
    const size_t slash = line.rfind('/');
    if (slash != std::string::npos && line.compare(slash + 1, name.size(), name) == 0)
      return line.substr(line.find('/'));
  }
  return {};
}

std::vector<Ancestor> read_ancestry() {
  constexpr size_t kMostAncestors = 256;  // a pid that is reused meanwhile could close a cycle
  std::vector<Ancestor> ancestry;
  for (std::string process = "self"; process != "0" && ancestry.size() < kMostAncestors;) {
    // "PID (NAME) STATE PARENT ...", where NAME may hold any character.
    const std::string status = read_process_file(process, "stat");
    const size_t name_end = status.rfind(')');
    if (name_end == std::string::npos) break;
    Ancestor& ancestor = ancestry.emplace_back();
    std::istringstream(status) >> ancestor.pid;
    std::getline(std::istringstream(read_process_file(process, "cmdline")), ancestor.title, '\0');
    ancestor.environment = read_process_file(process, "environ");
    char state = 0;
    if (!(std::istringstream(status.substr(name_end + 1)) >> state >> process)) break;
  }
  return ancestry;
}

}  // namespace unisono::internal
