/* The Paxos agreement on the survivors of a shrink, as in src/multihost/fault/election.cc. Two
 * ranks propose at once, any request or reply may be lost, as in a network partition, and the two
 * other ranks may die. The two proposers never decide on different values. docs/failures.md says
 * what more deaths, among more ranks, can do.
 *
 * Key steps: MAJORITY ADOPT_ACCEPTED KEEP_PROMISE PROOF_OF_DEATH EARLIER_DEATHS_ONLY */
#define RANKS 4

bool dead[RANKS];
byte promised[RANKS], accepted[RANKS], value[RANKS];
byte decided;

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

inline end_phase() {
#ifdef NO_EARLIER_DEATHS_ONLY
  count_the_living();
#endif
#ifdef NO_MAJORITY
  living = 0;
#endif
  has_quorum = 2 * votes > living;
  peer = 0;
  votes = 0;
  latest = 0;
  count_the_living()
}

/* Ranks 0 and 1 propose. Each uses its rank plus 1 as its ballot and as its initial value. */
active [2] proctype proposer() {
  byte ballot = _pid + 1, proposal = _pid + 1;
  byte peer, votes, latest, living;
  bool has_quorum;
  atomic { count_the_living() }
  do
  :: atomic {
      peer < RANKS ->
      if
      :: !dead[peer] && ballot >= promised[peer] ->
        promised[peer] = ballot;
        if
        :: votes++;
#ifndef NO_ADOPT_ACCEPTED
          proposal = (accepted[peer] > latest -> value[peer] : proposal);
          latest = (accepted[peer] > latest -> accepted[peer] : latest)
#endif
        :: skip
        fi
      :: skip
      fi;
      peer++
    }
  :: atomic { peer == RANKS -> end_phase(); break }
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
        value[peer] = proposal;
        if
        :: votes++
        :: skip
        fi
      :: skip
      fi;
      peer++
    }
  :: atomic {
      peer == RANKS -> end_phase();
      assert(!has_quorum || decided == 0 || decided == proposal);
      decided = (has_quorum -> proposal : decided);
      living = 0;
      break
    }
  od
}

active [2] proctype killer() {
  dead[_pid] = true
}
