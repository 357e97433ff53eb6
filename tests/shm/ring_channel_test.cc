// The two ends of a ring, stepped by one thread.
#include "shm/ring_channel.hpp"

#include "core/scope_exit.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

// A blocking receive gives up its short cut if the sender pauses, and starts again from the first
// byte.
TEST(RingChannel, AReceiveThatStopsHalfwayMayStartAgain) {
  using namespace internal;
  const ScopeExit restore([own = quirks] { quirks = own; });
  quirks.slow_to_regain_lines = true;
  const auto segment = Segment::create(SegmentSpec::for_ranks(2), Sharing::threads);
  RingChannel sender(*segment, 0, 1);
  RingChannel receiver(*segment, 1, 0);
  for (const uint64_t seed : {1, 2, 3}) {
    reference::Data sent = reference::random_values(DType::u8, segment->fifo_bytes() / 2, seed);
    reference::Data received(sent.size());
    BulkTransfer send{sent};
    ASSERT_TRUE(sender.push_stream({}, send) && sender.send_some(send));
    const BulkTransfer start{.data = received, .fifo = send.fifo, .mark = send.mark};
    BulkTransfer receive = start;
    ASSERT_TRUE(receiver.receive_some(receive));
    ASSERT_FALSE(receiver.receive_some(receive));

    while (!send.is_done) sender.send_some(send);
    for (receive = start; !receive.is_done;) receiver.receive_some(receive);
    EXPECT_TRUE(received == sent) << seed;
  }
}

}  // namespace
}  // namespace unisono::test
