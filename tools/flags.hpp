// Flags whose values need a parser, such as sizes and durations.
#pragma once

#include <string>
#include <string_view>

#include <CLI/CLI.hpp>

namespace unisono::tools {

// Sets `target` to `parse(name, text)`, where `name` is the last of `names`.
template <class T, class Parse>
CLI::Option* add_flag_value(CLI::App& app, const std::string& names, const std::string& kind,
                            T& target, Parse parse, const std::string& help) {
  const std::string name = names.substr(names.rfind(',') + 1);
  return app
      .add_option_function<std::string>(
          names, [&target, parse, name](const std::string& text) { target = parse(name, text); },
          help)
      ->type_name(kind);
}

}  // namespace unisono::tools
