/* The agreement across hosts, as in src/network/election. Two ranks propose at once, any motion or
 * reply may be lost, as across a cut, and up to two ranks die. No two living ranks ever hold
 * different decrees.
 *
 * Key steps: MAJORITY ADOPT_ACCEPTED KEEP_PROMISE PROOF_OF_DEATH */
#define RANKS 4

bool dead[RANKS];
byte promised[RANKS], accepted[RANKS], value[RANKS];
byte decree[2];

#ifdef NO_MAJORITY
#define QUORUM (ayes > 0)
#else
#define QUORUM (2 * ayes > RANKS - deaths)
#endif

inline mourn() {
  if
  :: !(known_dead >> peer & 1) -> known_dead = known_dead | 1 << peer; deaths++
  :: else
  fi
}

/* Ranks 0 and 1. A proposer's ballot, and its own list of survivors, are both its rank plus 1. */
active [2] proctype proposer() {
  byte ballot = _pid + 1, draft = _pid + 1;
  byte peer, ayes, latest, known_dead, deaths;
  for (peer : 0 .. RANKS - 1) {
    atomic {
      if
      :: !dead[peer] && ballot >= promised[peer] ->
        promised[peer] = ballot;
        if
        :: ayes++;
#ifndef NO_ADOPT_ACCEPTED
          if
          :: accepted[peer] > latest -> latest = accepted[peer]; draft = value[peer]
          :: else
          fi
#endif
        :: skip
        fi
#ifdef NO_PROOF_OF_DEATH
      :: mourn()
#else
      :: dead[peer] -> mourn()
#endif
      :: skip
      fi
    }
  }
  if
  :: QUORUM -> ayes = 0
  :: else -> goto give_up
  fi;
  for (peer : 0 .. RANKS - 1) {
    atomic {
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
      :: dead[peer] -> mourn()
      :: skip
      fi
    }
  }
  if
  :: QUORUM -> decree[_pid] = draft
  :: else
  fi;
  assert(dead[0] || dead[1] || decree[0] == 0 || decree[1] == 0 || decree[0] == decree[1]);
give_up:
  skip
}

active proctype killer() {
  byte victim;
  select (victim : 0 .. RANKS - 1);
  dead[victim] = true;
  select (victim : 0 .. RANKS - 1);
  dead[victim] = true
}
