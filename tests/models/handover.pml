/* Who runs a request, as in src/queue/: each runs once, alone and in ticket order, whether or not
 * anybody waits for it. Two callers make blocking and async calls. The model has no time-out, which
 * would hide a lost wake-up. doorbell.pml covers the sleeps themselves.
 *
 * Key steps: CLAIM TELL ANNOUNCE */
#define CALLERS 2
#define ALL 3 /* calls: one by the first caller, and two by the second */
#define NONE 255

byte issued, finished;
byte unstarted = NONE; /* the ticket of the first listed request, until it is claimed */
bool listed[ALL];
byte told;
byte ran;

inline first_listed(ticket) {
  ticket = 0;
  do
  :: ticket < ALL && !listed[ticket] -> ticket++
  :: else -> break
  od;
  ticket = (ticket == ALL -> NONE : ticket)
}

inline run_call(ticket) {
  atomic { assert(ran == ticket); ran++ }
}

inline pass_turn(ticket) {
  finished = ticket + 1;
#ifndef NO_ANNOUNCE
  if
  :: issued != ticket + 1 -> told++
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
      told++;
#endif
      if
      :: work_until(!listed[own])
      :: skip /* nobody waits */
      fi
    fi
  }
}

active proctype helper() {
  byte seen, before, next;
  bool won;
  do
  :: before = seen; seen = told;
    do
    :: unstarted == finished -> run_next()
    :: else -> break
    od;
    if
    :: seen != before /* a nap */
    :: else ->
end:  told != seen
    fi
  od
}

active proctype observer() {
  timeout -> assert(ran == ALL)
}
