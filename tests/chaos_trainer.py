"""A trainer for the chaos tests: chaos_trainer.py SERVERS RANK WORLD_SIZE.

It prints a mark for each batch, and the longest wait for one, until its standard input closes.
"""

import json
import select
import sys
import time

from tests.support import SMALL, marks
from tokenreel import Loader

servers, rank, world_size = sys.argv[1], *map(int, sys.argv[2:])
batches = Loader(
    "mix", server=servers, rank=rank, world_size=world_size, timeout=120, prefetch_steps=16, **SMALL
).forever()
while not select.select([sys.stdin], [], [], 0.03)[0]:
    asked = time.monotonic()
    print(json.dumps([*marks(batches, 1)[0], round(time.monotonic() - asked, 3)]), flush=True)
