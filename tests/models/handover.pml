/* Who runs a request, as in src/queue/: each runs once, alone and in ticket order, whether or not
 * anybody waits for it. Two callers make blocking and async calls. The model has no time-out, which
 * would hide a lost wake-up. doorbell.pml covers the sleeps themselves.
 *
 * Key steps: CLAIM TELL ANNOUNCE CLEAR_FIRST */
#define CALLERS 2
#define ALL 3 /* calls: one by the first caller, and two by the second */
#define NONE 255

byte issued, finished;
byte unstarted = NONE; /* the ticket of the first listed request, until it is claimed */
bool listed[ALL];
bool due; /* the helper's timer is set, or has just run out */
bool timer;
byte ran;

inline first_listed(ticket) {
  ticket = 0;
  do
  :: ticket < ALL && !listed[ticket] -> ticket++
  :: else -> break
  od;
  ticket = (ticket == ALL -> NONE : ticket)
}

inline tell() {
  if
  :: !due -> atomic { due = true; timer = true }
  :: else
  fi
}

inline run_call(ticket) {
  atomic { assert(ran == ticket); ran++ }
}

inline pass_turn(ticket) {
  finished = ticket + 1;
#ifndef NO_ANNOUNCE
  if
  :: issued != ticket + 1 -> tell()
  :: else
  fi
#endif
}

inline run_next() {
  next = unstarted;
  if
  :: next == finished ->
    atomic {
#ifndef NO_CLAIM
      won = (unstarted == next);
#else
      won = true;
#endif
      unstarted = (won -> NONE : unstarted)
    }
  :: else -> won = false
  fi;
  if
  :: won ->
    if
    :: atomic { due = false; timer = false } /* excuse() */
    :: skip
    fi;
    run_call(next);
    d_step { listed[next] = false; first_listed(unstarted); skip }
    pass_turn(next)
  :: else
  fi;
  next = 0
}

inline work_until(is_over) {
  do
  :: is_over -> break
  :: !(is_over) && unstarted == finished -> run_next()
  od
}

active [CALLERS] proctype caller() {
  byte call, own, next;
  bool won;
  for (call : 0 .. _pid) {
    if
    :: atomic { own = issued; issued++ } /* a blocking call */
      work_until(finished == own);
      run_call(own);
      pass_turn(own)
    :: d_step {
        own = issued; issued++;
        first_listed(next);
        unstarted = (next == NONE -> own : unstarted);
        listed[own] = true; next = 0
      }
#ifndef NO_TELL
      tell();
#endif
      if
      :: work_until(!listed[own])
      :: skip /* nobody waits */
      fi
    fi
  }
}

active proctype helper() {
  byte next;
  bool won;
end:
  do
  :: atomic { timer -> timer = false }
#ifndef NO_CLEAR_FIRST
    due = false;
#endif
    do
    :: unstarted == finished -> run_next()
    :: else -> break
    od;
#ifdef NO_CLEAR_FIRST
    due = false
#endif
  od
}

active proctype observer() {
  timeout -> assert(ran == ALL)
}
