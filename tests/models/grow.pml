/* The end of a grow, as in src/api/grow.cc. The new group has formed, of three members and two
 * newcomers. The members' last step on the old group may fail on any of them, and so may the
 * barrier on the new one. Any rank may end at any time. A shrink needs a majority of all but those
 * that have left as plain members, and the two groups never both have one.
 *
 * Key steps: STAY_IN_OLD STAY_IN_NEW NEWCOMERS_CONFIRM */
#define MEMBERS 3
#define RANKS 5

mtype = { undecided, old, new, nowhere };
mtype side[RANKS] = undecided;
bool ended[RANKS];
byte stays_in_old, stays_in_new; /* a bit for each rank that stays in that group's electorate */
byte chosen;                     /* members that have entered the barrier */
bool old_goes_on, new_goes_on;

active [RANKS] proctype rank() {
  {
    if
    :: _pid < MEMBERS ->
      if
      :: atomic {
#ifndef NO_STAY_IN_OLD
          stays_in_old = stays_in_old | 1 << _pid;
#endif
          chosen++;
          side[_pid] = new
        }
      :: atomic {
#ifndef NO_STAY_IN_NEW
          stays_in_new = stays_in_new | 1 << _pid;
#endif
          side[_pid] = old
        }
      fi
    :: else ->
      if
#ifdef NO_NEWCOMERS_CONFIRM
      :: side[_pid] = new
#else
      :: atomic { chosen == MEMBERS -> side[_pid] = new }
#endif
      :: side[_pid] = nowhere
      fi
    fi
  } unless { ended[_pid] }
}

/* Those that vote stay in the electorate, as election.pml shows that they must. */
inline shrink(group, size, stays, goes_on) {
  for (peer : 0 .. size - 1) {
    votes = votes + (side[peer] == group && !ended[peer]);
    electorate = electorate + ((stays >> peer & 1) || (!ended[peer] && (side[peer] == group || side[peer] == undecided)))
  }
  if
  :: 2 * votes > electorate ->
    goes_on = true;
    for (peer : 0 .. size - 1) { stays = stays | (side[peer] == group && !ended[peer]) << peer }
  :: else
  fi;
  assert(!(old_goes_on && new_goes_on));
  peer = 0; votes = 0; electorate = 0
}

active proctype world() {
  byte peer, votes, electorate;
end:
  do
  :: d_step { shrink(old, MEMBERS, stays_in_old, old_goes_on) }
  :: d_step { shrink(new, RANKS, stays_in_new, new_goes_on) }
  :: ended[0] = true
  :: ended[1] = true
  :: ended[2] = true
  :: ended[3] = true
  od
}
