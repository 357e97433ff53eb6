/* The pair buffers of src/shm/pair_buffers.hpp: a rank reads only what its peer wrote for the same
 * round, although any round may be rejected and the writer never waits for the reader.
 *
 * Key steps: SWAP SWAP_ONLY_IF_AGREED */
#define ROUNDS 5

byte buffers[2];
byte flags[4];
bool uses_buffers[4];

active [2] proctype rank() {
  byte round, swapped;
  bool wanted, agreed;
  for (round : 1 .. ROUNDS) {
    if
    :: wanted = true; buffers[_pid ^ swapped] = 2 * round + _pid
    :: wanted = false
    fi;
    uses_buffers[2 * _pid + round % 2] = wanted;
    flags[2 * _pid + round % 2] = round;
    flags[2 * (1 - _pid) + round % 2] == round;
    agreed = wanted && uses_buffers[2 * (1 - _pid) + round % 2];
    assert(!agreed || buffers[(1 - _pid) ^ swapped] == 2 * round + 1 - _pid);
#if defined(NO_SWAP_ONLY_IF_AGREED)
    swapped = swapped ^ wanted
#elif !defined(NO_SWAP)
    swapped = swapped ^ agreed
#endif
  }
}
