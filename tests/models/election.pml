/* The agreement across hosts, as in src/network/election. Two ranks propose at once, any motion or
 * reply may be lost, as across a cut, and two other ranks may die. The two proposers never hold
 * different decrees. docs/failures.md says what more deaths, among more ranks, can do.
 *
 * Key steps: MAJORITY ADOPT_ACCEPTED KEEP_PROMISE PROOF_OF_DEATH EARLIER_DEATHS_ONLY */
#define RANKS 4

bool dead[RANKS];
byte promised[RANKS], accepted[RANKS], value[RANKS];
byte decree;

#ifdef NO_PROOF_OF_DEATH
#define KNOWN_LIVING 1
#else
#define KNOWN_LIVING (RANKS - dead[2] - dead[3])
#endif

/* A proposer may have missed any of the deaths so far. */
inline count_the_living() {
  if
  :: living = KNOWN_LIVING
  :: KNOWN_LIVING < RANKS -> living = KNOWN_LIVING + 1
  :: living = RANKS
  fi
}

inline close_step() {
#ifdef NO_EARLIER_DEATHS_ONLY
  count_the_living();
#endif
#ifdef NO_MAJORITY
  living = 0;
#endif
  has_quorum = 2 * ayes > living;
  peer = 0;
  ayes = 0;
  latest = 0;
  count_the_living()
}

/* Ranks 0 and 1. A proposer's ballot, and its own list of survivors, are both its rank plus 1. */
active [2] proctype proposer() {
  byte ballot = _pid + 1, draft = _pid + 1;
  byte peer, ayes, latest, living;
  bool has_quorum;
  atomic { count_the_living() }
  do
  :: atomic {
      peer < RANKS ->
      if
      :: !dead[peer] && ballot >= promised[peer] ->
        promised[peer] = ballot;
        if
        :: ayes++;
#ifndef NO_ADOPT_ACCEPTED
          draft = (accepted[peer] > latest -> value[peer] : draft);
          latest = (accepted[peer] > latest -> accepted[peer] : latest)
#endif
        :: skip
        fi
      :: skip
      fi;
      peer++
    }
  :: atomic { peer == RANKS -> close_step(); break }
  od;
end_without_quorum:
  has_quorum;
  do
  :: atomic {
      peer < RANKS ->
      if
#ifdef NO_KEEP_PROMISE
      :: !dead[peer] ->
#else
      :: !dead[peer] && ballot >= promised[peer] ->
#endif
        promised[peer] = ballot;
        accepted[peer] = ballot;
        value[peer] = draft;
        if
        :: ayes++
        :: skip
        fi
      :: skip
      fi;
      peer++
    }
  :: atomic {
      peer == RANKS -> close_step();
      assert(!has_quorum || decree == 0 || decree == draft);
      decree = (has_quorum -> draft : decree);
      living = 0;
      break
    }
  od
}

active [2] proctype killer() {
  dead[_pid] = true
}
