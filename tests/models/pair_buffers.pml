/* The trays of src/shm/pair_buffers.hpp: a rank reads only what its peer put there for the same round, though
 * any round may be rejected, and nobody waits for the reader.
 *
 * Key steps: SWAP SWAP_ONLY_IF_AGREED */
#define ROUNDS 5

byte trays[2];
byte flags[4];
bool uses_trays[4];

active [2] proctype rank() {
  byte round, swapped;
  bool wanted, agreed;
  for (round : 1 .. ROUNDS) {
    if
    :: wanted = true; trays[_pid ^ swapped] = 2 * round + _pid
    :: wanted = false
    fi;
    uses_trays[2 * _pid + round % 2] = wanted;
    flags[2 * _pid + round % 2] = round;
    flags[2 * (1 - _pid) + round % 2] == round;
    agreed = wanted && uses_trays[2 * (1 - _pid) + round % 2];
    assert(!agreed || trays[(1 - _pid) ^ swapped] == 2 * round + 1 - _pid);
#if defined(NO_SWAP_ONLY_IF_AGREED)
    swapped = swapped ^ wanted
#elif !defined(NO_SWAP)
    swapped = swapped ^ agreed
#endif
  }
}
