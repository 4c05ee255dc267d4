"""Runs tokenreel with a fault just before one of its changes to a folder.

    faults.py FOLDER ACTION AT ARGUMENTS...

AT is N for the Nth change of any kind, or link:N for the Nth attempt to commit a record. ACTION is
kill, freeze, fill (the disk is full from then on), slow (pause at each from then on) or count.
"""

import atexit
import errno
import os
import signal
import sys
import threading
import time

from tokenreel.cli import main

folder, action, at = sys.argv[1:4]
kind, _, number = at.rpartition(":")
events = {f"os.{kind}"} if kind else {"os.link", "os.rename", "os.mkdir", "os.remove", "open"}
seen = 0


def hook(event, arguments):
    global seen
    if event not in events or threading.current_thread().name == "tokenreel-beat":
        return
    writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not writes or not str(arguments[0]).startswith(folder):
        return
    seen += 1
    if seen == int(number) and action in ("kill", "freeze"):
        os.kill(os.getpid(), signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    elif seen >= int(number) and action == "fill" and event != "os.remove":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    elif seen >= int(number) and action == "slow":
        time.sleep(0.05)


if action == "count":
    atexit.register(lambda: print(seen))
del sys.argv[1:4]
sys.addaudithook(hook)
main()
