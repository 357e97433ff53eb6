// `unisono nccl`: runs a program with the layer of ext/nccl in front of NCCL.
#include <glob.h>
#include <unistd.h>

#include <filesystem>

#include <CLI/CLI.hpp>

#include "commands.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

// It is beside the library, which in a wheel is within the package. The command is then in the
// environment's bin, or if auditwheel has moved it, beside the package.
std::string find_layer() {
  const auto prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* folder : {".", "../lib", "../unisono/lib", ("../" UNISONO_LIBRARY_FOLDER),
                             "../lib*/python3*/*-packages/unisono/lib"}) {
    glob_t found{};
    const bool exists =
        glob((prefix / folder / "libunisono_nccl.so").c_str(), 0, nullptr, &found) == 0;
    const std::string path = exists ? std::filesystem::canonical(found.gl_pathv[0]).string() : "";
    globfree(&found);
    if (path.find_first_of(" :") != std::string::npos)
      reject("LD_PRELOAD cannot name '{}', for its space or colon. Install elsewhere", path);
    if (exists) return path;
  }
  throw Error(
      Code::unsupported,
      "this Unisono has no NCCL layer. Build it with nvcc, and the nccl.h of 2.28.7 or later");
}

}  // namespace

Action define_nccl(CLI::App& app) {
  CLI::Option* vendor =
      app.add_flag("--vendor")->description("Leave all data to NCCL, and only check its calls");
  CLI::Option* above =
      app.add_option("--vendor-above", "Leave larger float reductions to NCCL, such as 4M")
          ->type_name("SIZE")
          ->excludes(vendor);
  CLI::Option* timeout =
      app.add_option("--timeout", "How long a call waits for a rank (default: 10min)")
          ->type_name("TIME");
  app.prefix_command()->footer(
      "The program and its arguments come last: unisono nccl torchrun train.py");
  return [=, &app](const std::vector<std::string>& /*arguments*/) -> int {
    std::vector<std::string> words = app.remaining();
    if (!words.empty() && words[0] == "--") words.erase(words.begin());
    if (words.empty()) reject("name a program, as in: unisono nccl torchrun train.py");
    if (words[0].starts_with('-')) reject("there is no option {}", words[0]);
    constexpr const char* kAbove = "UNISONO_NCCL_VENDOR_ABOVE";
    const std::optional<std::string> size = *vendor && vendor->as<bool>() ? "0"
                                            : *above                      ? above->as<std::string>()
                                                     : environment_variable(kAbove);
    size ? setenv(kAbove,
                  std::to_string(parse_size(*above ? "--vendor-above" : kAbove, *size)).c_str(), 1)
         : unsetenv(kAbove);
    if (*timeout) setenv("UNISONO_TIMEOUT", timeout->as<std::string>().c_str(), 1);
    const char* name = *timeout ? "--timeout" : "UNISONO_TIMEOUT";
    if (const auto text = environment_variable("UNISONO_TIMEOUT");
        text && parse_duration(name, *text).count() <= 0)
      reject("{} is {}, and must be positive", name, *text);
    const std::optional<std::string> others = environment_variable("LD_PRELOAD");
    setenv("LD_PRELOAD", (find_layer() + (others ? ':' + *others : "")).c_str(), 1);

    std::vector<char*> command;
    command.reserve(words.size() + 1);
    for (std::string& word : words) command.push_back(word.data());
    command.push_back(nullptr);
    execvp(command[0], command.data());
    throw os_error(fmt::format("cannot run '{}'", words[0]));
  };
}

}  // namespace unisono::tools
