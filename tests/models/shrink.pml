/* The agreement on a shrink's survivors on one host, as in src/elastic/survivors.cc. Any rank may die
 * or time out at any step. All ranks that continue hold the same list of survivors, and that list
 * is always longer than the list of living ranks that it leaves out.
 *
 * Key steps: COMPARE_AND_SWAP LIST_BEFORE_CLAIM MAJORITY */
#define RANKS 3

bool called[RANKS];
bool dead[RANKS];
byte lists[RANKS];
byte first_to_decide; /* a rank plus 1 */
byte group;           /* the survivors, as seen by the first rank to continue */

#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1))
#define LIVING (!dead[0] | !dead[1] << 1 | !dead[2] << 2)

active [RANKS] proctype rank() {
  byte peer, callers, absent, chosen;
  {
    called[_pid] = true;
    do
    :: d_step {
        peer < RANKS;
        callers = callers | (!dead[peer] && called[peer]) << peer;
        absent = absent + (!dead[peer] && !called[peer]);
        peer++
      }
    :: peer == RANKS -> break
    od;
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
#ifdef NO_LIST_BEFORE_CLAIM
      lists[_pid] = callers
#endif
    :: else
    fi;
    if
    :: first_to_decide != 0 ->
      atomic {
        chosen = lists[first_to_decide - 1];
        assert(COUNT(chosen) > COUNT(LIVING & ~chosen));
        assert(group == 0 || group == chosen);
        group = chosen;
        chosen = 0
      }
    :: else
    fi;
    d_step { called[_pid] = false; callers = 0; absent = 0 }
  } unless { dead[_pid] }
}

active proctype killer() {
  do
  :: !dead[0] -> dead[0] = true
  :: !dead[1] -> dead[1] = true
  :: break
  od
}
