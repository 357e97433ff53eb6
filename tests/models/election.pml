/* The Paxos agreement on the survivors of a shrink, as in src/elastic/election.cc. Two ranks
 * propose, at once or any time apart. Any request or reply may be lost or rejected, and any rank may
 * end at any step, also after it has decided. A proposer may or may not come by the evidence of each
 * end. No two ever decide on different values.
 *
 * Key steps: MAJORITY ADOPT_ACCEPTED KEEP_PROMISE EVIDENCE VOTERS_STAY ANNOUNCE_BEFORE_PROMISE */
#define RANKS 4

bool ended[RANKS];
bool voted[RANKS]; /* the commitment that the rank has announced to its witnesses */
byte promised[RANKS], accepted[RANKS], value[RANKS];
byte decided;

#if defined(NO_EVIDENCE) /* a refused connection counts as a death */
#define ABSTAINS(rank) (rank != _pid)
#elif defined(NO_VOTERS_STAY)
#define ABSTAINS(rank) ended[rank]
#else
#define ABSTAINS(rank) (ended[rank] && !voted[rank])
#endif

/* Evidence may arrive at any time, and so the worst time is just before the votes are counted. */
inline end_phase() {
  electorate = RANKS - ABSTAINS(0) - ABSTAINS(1) - ABSTAINS(2) - ABSTAINS(3);
#ifdef NO_MAJORITY
  electorate = 0;
#endif
  has_quorum = 2 * votes > electorate;
  electorate = 0;
  peer = 0;
  votes = 0;
  latest = 0
}

/* Ranks 0 and 1 propose. Each uses its rank plus 1 as its ballot and as its initial value. A step of
 * a proposer that has ended stands for a message that was slow. */
active [2] proctype proposer() {
  byte ballot = _pid + 1, proposal = _pid + 1;
  byte peer, votes, latest, electorate;
  bool has_quorum;
  do
  :: atomic {
      peer < RANKS ->
      if
      :: !ended[peer] && ballot >= promised[peer] ->
#ifndef NO_ANNOUNCE_BEFORE_PROMISE
        voted[peer] = true;
#endif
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
      :: !ended[peer] ->
#else
      :: !ended[peer] && ballot >= promised[peer] ->
#endif
        voted[peer] = true;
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
      break
    }
  od
}

active [RANKS] proctype killer() {
  ended[_pid - 2] = true
}
