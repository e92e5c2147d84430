"""On a rank's PYTHONPATH: once a file named after its pid appears in $CHAOS_TRIGGERS, it spoils its next frame."""

import os
import sys
import threading
import time
from pathlib import Path


def spoil_next_frame(trigger):
    transport = sys.modules["kv_transfer.nixl_transport"].NixlTransport
    write = transport.write

    def spoiled(self, peer, offset, *rest):
        transport.write = write
        self._ring[offset] ^= 0x10
        trigger.unlink()
        return write(self, peer, offset, *rest)

    transport.write = spoiled


def watch():
    while "CHAOS_TRIGGERS" not in os.environ:  # the actor sets it
        time.sleep(0.1)
    trigger = Path(os.environ["CHAOS_TRIGGERS"], str(os.getpid()))
    while True:
        while not trigger.exists():
            time.sleep(0.1)
        spoil_next_frame(trigger)
        while trigger.exists():
            time.sleep(0.01)


threading.Thread(target=watch, daemon=True).start()
