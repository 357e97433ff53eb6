/* Sleeping and waking, as in src/core/doorbell.hpp: no sleeper misses its wake-up. The model has no
 * time-out, which would hide a lost wake-up. A waker's store may stay in its core's store buffer
 * until a fence.
 *
 * Key steps: RECHECK FENCE COUNT_RINGS */
#define WAKERS 2
#define SLEEPERS 2

byte word; /* bit 0: armed; the rest count the rings */
bool condition[WAKERS];
bool buffered[WAKERS];
bool asleep[SLEEPERS];

active [WAKERS] proctype waker() {
  byte seen, other;
  buffered[_pid] = true;
#ifndef NO_FENCE
  condition[_pid];
#endif
  seen = word;
  if
  :: seen & 1 ->
    atomic {
      if
#ifdef NO_COUNT_RINGS
      :: word == seen -> word = 0
#else
      :: word == seen -> word = seen + 1
#endif
      :: else -> seen = 0
      fi
    }
    if
    :: seen != 0 -> atomic { for (other : 0 .. SLEEPERS - 1) { asleep[other] = false } }
    :: else
    fi
  :: else
  fi
}

active [WAKERS] proctype store_buffer() {
  buffered[_pid - WAKERS] -> condition[_pid - WAKERS] = true
}

/* Each sleeper waits for a different waker, and all share one bell. */
active [SLEEPERS] proctype sleeper() {
  byte token;
  byte own = _pid - 2 * WAKERS;
  do
  :: condition[own] -> break
  :: else ->
    atomic { word = word | 1; token = word }
#ifndef NO_RECHECK
    if
    :: condition[own] -> break
    :: else
    fi;
#endif
    asleep[own] = (word == token); /* the futex call */
    !asleep[own]
  od
}
