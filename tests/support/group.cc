#include "support/group.hpp"

#include <array>
#include <thread>

#include "core/errors.hpp"
#include "support/hosts.hpp"

namespace unisono::test {
namespace {

void run_threads(int first, int end, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int rank = first; rank < end; ++rank) {
    threads.emplace_back([&, rank] {
      SCOPED_TRACE("on rank " + std::to_string(rank));
      if (const auto error = internal::caught([&] { body(rank); })) {
        ADD_FAILURE() << "it threw " << to_string(error->code()) << ": " << error->what();
      }
    });
  }
}

// gMock matches again to explain a failure, and a collective must run only once.
class FailsMatcher {
 public:
  using is_gtest_matcher = void;

  FailsMatcher(Code code, std::vector<int> ranks, std::vector<std::string> phrases)
      : code_(code), ranks_(std::move(ranks)), phrases_(std::move(phrases)) {}

  bool MatchAndExplain(const std::function<void()>& body, std::ostream* out) const {
    if (!std::exchange(ran_, true)) {
      try {
        body();
      } catch (const Error& thrown) {
        error_ = thrown;
      }
    }
    if (!error_) return false;
    const std::vector<int> ranks(error_->ranks().begin(), error_->ranks().end());
    const std::string message = error_->what();
    if (out != nullptr) {
      *out << "which threw " << to_string(error_->code()) << testing::PrintToString(ranks) << ": "
           << message;
    }
    return error_->code() == code_ && ranks == ranks_ &&
           std::ranges::all_of(phrases_, [&](const std::string& phrase) {
             return message.find(phrase) != std::string::npos;
           });
  }

  void DescribeTo(std::ostream* out) const {
    *out << "throws " << to_string(code_) << testing::PrintToString(ranks_) << " saying "
         << testing::PrintToString(phrases_);
  }
  void DescribeNegationTo(std::ostream* out) const { DescribeTo(&(*out << "never ")); }

 private:
  Code code_;
  std::vector<int> ranks_;
  std::vector<std::string> phrases_;
  mutable bool ran_ = false;
  mutable std::optional<Error> error_;
};

}  // namespace

std::string name_of(Placement placement) {
  return std::array{"threads", "processes", "mixed", "hosts"}.at(static_cast<size_t>(placement));
}

Options test_options() { return {.timeout = 60s}; }

void run_ranks(Placement placement, int size, const std::function<void(int)>& body) {
  if (placement == Placement::threads) return run_threads(0, size, body);
  const int each = placement == Placement::mixed ? 2 : 1;
  std::vector<Child> children;
  for (int first = 0; first < size; first += each) {
    children.emplace_back([&] { run_threads(first, std::min(first + each, size), body); });
  }
}

void run_group(Placement placement, int size, const std::function<void(Communicator&)>& body,
               const Options& options) {
  if (placement == Placement::hosts) {
    std::vector<int> layout(size);
    for (int rank = 0; rank < size; ++rank) layout[rank] = rank % 2;
    return Hosts(2).run(layout, body, options);
  }
  const bool threads = placement == Placement::threads;
  std::vector<Communicator> group =
      threads ? in_process(size, options) : std::vector<Communicator>();
  const CliqueId id = CliqueId::create();
  run_ranks(placement, size, [&](int rank) {
    Communicator comm = threads ? std::move(group[rank]) : connect(id, rank, size, options);
    body(comm);
  });
}

void Placed::SetUp() {
  if (GetParam() != Placement::hosts) return;
  REQUIRE_HOSTS();
}

testing::Matcher<std::function<void()>> Fails(Code code, const std::vector<int>& ranks,
                                              const std::vector<std::string>& phrases) {
  return FailsMatcher(code, ranks, phrases);
}

void expect_usable(Communicator& comm) {
  std::array value{comm.rank() + 1};
  comm.all_reduce(value);
  EXPECT_EQ(value[0], comm.size() * (comm.size() + 1) / 2);
}

}  // namespace unisono::test
