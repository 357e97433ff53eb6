comm.all_gather(mine, {from_rank_0, from_rank_1});
