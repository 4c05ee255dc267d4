"""One embedded loader, from the start of its own process: python -m benchmarks.stepper OPTIONS.

It prints what opening cost, and then what its steps did.
"""

import itertools
import json
import sys
import time

from benchmarks.measure import status
from tokenreel import Loader

options = json.loads(sys.argv[1])
steps = options.pop("steps")
resident = status("self", "VmRSS")
started = time.perf_counter()
loader = Loader(**options, device="numpy")
opened = {
    "open_seconds": time.perf_counter() - started,
    "open_mb": status("self", "VmHWM") - resident,
}

cpu = time.process_time()
times = [time.perf_counter()]
times += (time.perf_counter() for _ in itertools.islice(loader.forever(), steps))
stepped = {
    "cpu_us": (time.process_time() - cpu) / steps * 1e6,
    "rows_a_second": steps / (times[-1] - times[0]),
    "pause_ms": max(after - before for before, after in itertools.pairwise(times)) * 1e3,
    "page_tables_mb": status("self", "VmPTE"),
}
print(json.dumps(opened | stepped))
