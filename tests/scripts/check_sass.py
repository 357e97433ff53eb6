"""Checks the kernels' machine code, as `cuobjdump --dump-sass` prints it.

The PTX can ask for loads in a row and still get one at a time. So this follows the scoreboards: a
load sets one, and the first instruction that waits for it ends the run of loads in flight.
"""

import re
import sys

FEWEST_IN_FLIGHT = 4


def runs_of_loads(kernel):
    pending = []
    for text, control in re.findall(r"\*/\s+([^;\n]+);.*\n\s+/\* 0x(\w{16}) \*/", kernel):
        sets, awaits = int(control, 16) >> 46 & 7, int(control, 16) >> 52 & 63
        if any(awaits >> scoreboard & 1 for scoreboard in pending):
            yield len(pending)
            pending = []
        # Match plain loads only. Loads marked STRONG poll flags.
        if re.search(r"\bLDG\.E\.128 ", text):
            pending.append(sets)


kernels = re.findall(r"Function : (\w+)(.*?)\.{10}", sys.stdin.read(), re.DOTALL)
assert kernels and len(kernels) % 6 == 0, [name for name, _ in kernels]
for name, code in kernels:
    runs = list(runs_of_loads(code))
    assert runs and min(runs) >= FEWEST_IN_FLIGHT, f"{name} keeps {runs} loads in flight"
    if name.endswith("packets"):
        # The only fence allowed is for reporting a fault, once after each of the two waits.
        assert len(re.findall(r"MEMBAR\.\w+\.SYS", code)) <= 2, "packets must need no fence"
