/* The flags and the two stages of src/shm/team.hpp: a rank reads only what its peers staged for the
 * same round, and no round is ever stuck.
 *
 * Key steps: ALTERNATE_STAGES ALTERNATE_FLAGS STAGE_BEFORE_FLAG WAIT_FOR_ALL */
#define RANKS 3
#define ROUNDS 4

#ifdef NO_ALTERNATE_STAGES
#define STAGE(rank) stages[2 * (rank)]
#else
#define STAGE(rank) stages[2 * (rank) + round % 2]
#endif
#ifdef NO_ALTERNATE_FLAGS
#define FLAG(rank) flags[2 * (rank)]
#else
#define FLAG(rank) flags[2 * (rank) + round % 2]
#endif

byte stages[2 * RANKS];
byte flags[2 * RANKS];

active [RANKS] proctype rank() {
  byte round, peer;
  for (round : 1 .. ROUNDS) {
#ifdef NO_STAGE_BEFORE_FLAG
    FLAG(_pid) = round;
    STAGE(_pid) = round;
#else
    STAGE(_pid) = round;
    FLAG(_pid) = round;
#endif
    /* A broadcast from rank 0, where it is most tempting to wait for the root alone. */
#ifdef NO_WAIT_FOR_ALL
    FLAG(0) == round;
#else
    for (peer : 0 .. RANKS - 1) { FLAG(peer) == round }
#endif
    assert(STAGE(0) == round)
  }
}
