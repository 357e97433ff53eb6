/* The agreement on one host, as in src/local/shrink.cc. Any rank may die or run out of time at any
 * step. All who go on hold the same list, and a minority never leaves out the living.
 *
 * Key steps: COMPARE_AND_SWAP LIST_BEFORE_CLAIM MAJORITY */
#define RANKS 3

bool called[RANKS];
bool dead[RANKS];
byte lists[RANKS];
byte first_to_decide; /* a rank plus 1 */
byte group;           /* as the first to go on saw it */

#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1))
#define LIVING (!dead[0] | !dead[1] << 1 | !dead[2] << 2)

active [RANKS] proctype rank() {
  byte peer, callers, absent, chosen;
  {
    called[_pid] = true;
    for (peer : 0 .. RANKS - 1) {
      if
      :: dead[peer]
      :: else ->
        if
        :: called[peer] -> callers = callers | 1 << peer
        :: else -> absent++
        fi
      fi
    }
    if
#ifdef NO_MAJORITY
    :: true ->
#else
    :: COUNT(callers) > absent ->
#endif
#ifndef NO_LIST_BEFORE_CLAIM
      lists[_pid] = callers;
#endif
#ifdef NO_COMPARE_AND_SWAP
      first_to_decide = _pid + 1;
#else
      first_to_decide = (first_to_decide == 0 -> _pid + 1 : first_to_decide);
#endif
      lists[_pid] = callers
    :: else
    fi;
    if
    :: first_to_decide != 0 ->
      atomic {
        chosen = lists[first_to_decide - 1];
        assert(COUNT(chosen) > COUNT(LIVING & ~chosen));
        assert(group == 0 || group == chosen);
        group = chosen
      }
    :: else
    fi;
    called[_pid] = false
  } unless { dead[_pid] }
}

active proctype killer() {
  do
  :: !dead[0] -> dead[0] = true
  :: !dead[1] -> dead[1] = true
  :: break
  od
}
