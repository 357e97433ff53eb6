#!/usr/bin/env bash
# unisono run
# shellcheck disable=SC2016
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

has_lines() { [[ -f $1 && $(wc -l <"$1") == "$2" ]]; }

none_alive() {
  local pid
  while read -r pid; do
    ! grep -qs '^State:.[^Z]' "/proc/$pid/status" || return 1
  done <"$1"
}

expect 0 'sum of 4 ranks: 10' "$unisono" run -n 4 "$build/bin/hello"
expect 0 '^-n\|--\|\[a,b\]\|\|bench\|$' "$unisono" run -n 1 -- printf '%s|' -n -- '[a,b]' '' bench
expect 0 '^--prefix\|--\|-n\|$' "$unisono" run -n 1 printf '%s|' --prefix -- -n
expect 0 '^1500ms$' "$unisono" run -n 1 --timeout 1.5s printenv UNISONO_TIMEOUT
expect 0 '^\[0\] typed$' "$unisono" run -n 3 --prefix cat <<<typed

"$unisono" run -n 3 --prefix sh -c 'echo a$UNISONO_RANK; echo e >&2; printf b' >out 2>err
[[ $(sort out | tr '\n' ,) == '[0] a0,[0] b,[1] a1,[1] b,[2] a2,[2] b,' ]] || fail "$(cat out)"
has_lines err 3 || fail "$(cat err)"
expect 141 '' bash -o pipefail -c '"$0" run -n 2 --prefix yes | head -n 1' "$unisono"

expect 2 'ranks is required' "$unisono" run true
expect 2 "--ranks: '0' is not a whole number from 1 to 1024" "$unisono" run -n 0 true
expect 2 'name a program' "$unisono" run -n 2
expect 2 'no option --bogus' "$unisono" run -n 2 --bogus true
expect 2 "--grace: 'x' is not a duration" "$unisono" run -n 2 --grace x true
expect 127 "cannot run './missing'" "$unisono" run -n 2 ./missing

# A low soft limit on descriptors binds only the ranks. A low hard one is a clear error.
expect 0 'sum of 40 ranks' bash -c 'ulimit -Sn 32; "$0" run -n 40 --prefix "$1"' "$unisono" "$build/bin/hello"
expect 0 '^32$' bash -c 'ulimit -Sn 32; "$0" run -n 1 sh -c "ulimit -Sn"' "$unisono"
expect 1 'ulimit -Hn' bash -c 'ulimit -n 32; "$0" run -n 20 true' "$unisono"

# The first failure gives the exit status, and the other ranks are ended even if they ignore
# SIGTERM.
expect 7 'rank 1 exited with status 7' "$unisono" run -n 3 --grace 100ms \
  sh -c 'trap "" TERM; [ $UNISONO_RANK = 1 ] && exit 7; exec sleep 600'
expect 137 'rank 0 was ended by signal 9' "$unisono" run -n 1 sh -c 'kill -9 $$'

expect 0 'rank 1 exited with status 7; the others go on' "$unisono" run -n 2 --grace 1ms --max-failures 1 \
  sh -c '[ $UNISONO_RANK = 1 ] && exit 7; sleep 0.2'
expect 7 '' "$unisono" run -n 3 --max-failures 1 sh -c 'exit 7'
# A restarted rank keeps its place and its prefix. It is not restarted without end, nor alone.
expect 0 '\[1\] back 1 2$' "$unisono" run -n 2 --prefix --max-restarts 2 sh -c '
  [ $UNISONO_RANK = 0 ] && { until [ -e back ]; do sleep 0.01; done; exit; }
  [ $UNISONO_RESTARTS = 2 ] || exit 7; echo back $UNISONO_RANK $UNISONO_RESTARTS; touch back'
expect 7 'status 7; starting it again' "$unisono" run -n 2 --grace 1ms --max-restarts 1 \
  sh -c '[ $UNISONO_RANK = 1 ] && exit 7; exec sleep 600'
expect 7 '^unisono run: rank 0 exited with status 7$' "$unisono" run -n 1 --max-restarts 1 sh -c 'exit 7'
expect 2 'would leave no rank' "$unisono" run -n 2 --max-failures 2 true
expect 0 '^0 1 127.0.0.1 [0-9]+$' "$unisono" run -n 1 sh -c 'echo $RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT'

allowed='grep Cpus_allowed_list /proc/self/status'
cores=$(env -u OMP_NUM_THREADS nproc)
distinct() { "$unisono" run "$@" sh -c "$allowed" | sort -u | wc -l; }
[[ $(distinct -n "$cores") == "$cores" ]] || fail 'ranks share cores'
[[ $(distinct -n "$cores" --no-bind) == 1 && $(distinct -n $((cores + 1))) == 1 ]] || fail 'bound'

"$unisono" run -n 2 sh -c 'trap "echo got >>signals; kill \$!; exit 0" TERM; sleep 600 & echo >>ready; wait' &
eventually has_lines ready 2
kill -TERM $!
wait $! || fail 'ranks that end well on a signal are no failure'
has_lines signals 2 || fail 'the signal was not passed on'

# A signal reaches a rank once, whether it went to the launcher or to the whole process group.
count_signals='
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
while True:
    print(flush=True, file=open("heard", "a"))
    if signal.sigwait([signal.SIGUSR1, signal.SIGUSR2]) == signal.SIGUSR2: break'
setsid "$unisono" run -n 1 python3 -c "$count_signals" &
heard=1
for target in "-$!" "$!" "-$!"; do
  eventually has_lines heard $((heard++))
  sleep 0.1
  kill -USR1 -- "$target"
done
eventually has_lines heard 4
kill -USR2 $!
wait $!
has_lines heard 4 || fail 'a signal came twice'

# Under nohup, a hang-up does not end the restarts.
expect 0 'back$' setsid -w nohup "$unisono" run -n 2 --max-restarts 1 sh -c '
  [ $UNISONO_RANK = 0 ] && { until [ -e again ]; do sleep 0.01; done; exit; }
  [ $UNISONO_RESTARTS = 0 ] && { kill -HUP 0; sleep 0.1; exit 7; }; echo back; touch again'

# A progress bar is shown before its line ends.
"$unisono" run -n 1 --prefix sh -c 'printf "\r1%%\r2%%"; until [ -e seen ]; do sleep 0.01; done' >bar &
eventually grep -q '2%' bar
touch seen
wait $!
[[ $(cat bar) == $'\r[0] 1%\r[0] 2%' ]] || fail "$(cat -v bar)"

expect 0 "left running: 'sh'" "$unisono" run -n 1 --grace 60s sh -c '(sleep 1; touch saved; true) & exit 0'
[[ -e saved ]] || fail 'the work that a rank left running was lost'

# No orphans: not when the job ends, nor when either process of the launcher is killed.
with_grandchild='echo $PPID >supervisor; setsid sleep 600 & echo $! >>pids; echo $$ >>pids'
expect 1 "ending 'sleep' .*raise --grace" "$unisono" run -n 2 --grace 300ms --prefix sh -c "$with_grandchild"
none_alive pids || fail 'a grandchild outlived the job'
for victim in front supervisor; do
  rm pids
  "$unisono" run -n 2 sh -c "$with_grandchild; wait" &
  echo $! >front
  eventually has_lines pids 4
  kill -KILL "$(cat "$victim")"
  wait "$(cat front)" && fail 'a killed job reported success'
  cat supervisor >>pids
  eventually none_alive pids
done
