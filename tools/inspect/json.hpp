// The JSON form of a survey. Scripts read it, so it only ever gains keys.
#pragma once

#include <string>

#include "inspect/verdict.hpp"

namespace unisono::tools {

// On one line, unless `indents`.
std::string json_of(const Survey& found, const std::vector<JobReport>& jobs, bool indents);

// Adds the groups in a file that holds the output of json_of().
void merge_json(const std::string& path, Survey& into);

}  // namespace unisono::tools
