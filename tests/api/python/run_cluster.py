"""Runs a cluster's processes inside a new network namespace, and stops them all at the end.

The argument is a JSON list of stages: {"tasks": [{"command", "environment"}], "wait": bool}.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def main():
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    started = []
    try:
        for stage in json.loads(sys.argv[1]):
            processes = [
                subprocess.Popen(task["command"], env={**os.environ, **task["environment"]})
                for task in stage["tasks"]
            ]
            started += processes
            while stage["wait"]:
                finished = all(process.poll() is not None for process in processes)
                for process in started:
                    if process.poll():
                        sys.exit(f"{process.args} ended with {process.returncode}")
                if finished:
                    break
                time.sleep(0.1)
    finally:
        for process in started:
            process.kill()
            process.wait()


if __name__ == "__main__":
    main()
