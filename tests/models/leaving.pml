/* Leaving a zero-copy call, as in src/shm/algo/direct.cc: once a rank's call has returned or
 * thrown, no other thread touches that rank's buffers. The group may fail at any moment.
 *
 * Key steps: MARK_INSIDE RECHECK AWAIT_PEER_ACCESS CLOSING_ROUND */
#define RANKS 3

bool failed;
bool inside[RANKS];
bool has_returned[RANKS];
byte arrived[2];

#define COMPLETE(round) (arrived[round] == RANKS)

active [RANKS] proctype rank() {
  byte peer;
  arrived[0]++;
  COMPLETE(0) || failed;
  if
  :: !COMPLETE(0) -> goto give_up
  :: else
  fi;

#ifndef NO_MARK_INSIDE
  inside[_pid] = true;
#endif
#ifndef NO_RECHECK
  if
  :: failed -> inside[_pid] = false; goto give_up
  :: else
  fi;
#endif
  for (peer : 0 .. RANKS - 1) { assert(!has_returned[peer]) }
  inside[_pid] = false;

#ifndef NO_CLOSING_ROUND
  arrived[1]++;
  COMPLETE(1) || failed;
  if
  :: !COMPLETE(1) -> goto give_up
  :: else
  fi;
#endif
  goto leave;

give_up:
  skip;
#ifndef NO_AWAIT_PEER_ACCESS
  for (peer : 0 .. RANKS - 1) { !inside[peer] }
#endif
leave:
  has_returned[_pid] = true
}

active proctype failure() {
  if
  :: failed = true
  :: skip
  fi
}
