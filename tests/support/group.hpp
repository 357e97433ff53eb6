// Running a test's body on every rank of a group.
#pragma once

#include <chrono>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <unisono/unisono.hpp>

#include "support/child.hpp"

namespace unisono::test {

using namespace std::chrono_literals;

// `mixed` puts two ranks in each process. `hosts`, which only run_group takes, puts the odd ranks
// on a second host.
enum class Placement { threads, processes, mixed, hosts };

std::string name_of(Placement placement);
inline void PrintTo(Placement placement, std::ostream* out) { *out << name_of(placement); }

// Options with a time-out that ends a broken test.
Options test_options();

// Runs `body(rank)` for each rank at once, and waits for all. An exception fails the test.
void run_ranks(Placement placement, int size, const std::function<void(int)>& body);

// Like run_ranks, with the ranks connected.
void run_group(Placement placement, int size, const std::function<void(Communicator&)>& body,
               const Options& options = test_options());

// For tests that hold in any placement.
class Placed : public testing::TestWithParam<Placement> {
 protected:
  void SetUp() override;

  static void run(int size, const std::function<void(Communicator&)>& body,
                  const Options& options = test_options()) {
    run_group(GetParam(), size, body, options);
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): it names a type
#define UNISONO_IN_PLACEMENTS(Suite, ...)                                                          \
  using Suite = Placed;                                                                            \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                                \
                           testing::Values(Placement::threads, Placement::processes, __VA_ARGS__), \
                           testing::PrintToStringParamName())
#define UNISONO_IN_EVERY_PLACEMENT(Suite) \
  UNISONO_IN_PLACEMENTS(Suite, Placement::mixed, Placement::hosts)
#define UNISONO_ON_ONE_HOST(Suite) UNISONO_IN_PLACEMENTS(Suite, Placement::mixed)
// NOLINTEND(bugprone-macro-parentheses)

// Matches a function that throws this Error, with each of `phrases` in its message.
testing::Matcher<std::function<void()>> Fails(Code code, const std::vector<int>& ranks,
                                              const std::vector<std::string>& phrases = {});

#define EXPECT_FAILS(statement, ...) \
  EXPECT_THAT(std::function<void()>([&] { statement; }), ::unisono::test::Fails(__VA_ARGS__))

// Expects an all-reduce to give the right result.
void expect_usable(Communicator& comm);

}  // namespace unisono::test
