#pragma once

#include <string>

#include "inspect/survey.hpp"

namespace unisono::tools {

// Who waits for whom, in one sentence.
std::string verdict_on(const GroupReport& group);

}  // namespace unisono::tools
