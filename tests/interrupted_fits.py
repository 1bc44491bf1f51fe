"""Starts fits in another process, and stops each while its files hold rows that no checkpoint covers."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import cloudpickle

import bnnrg
from bnnrg.inference import checkpoint, loop


def interrupt_fits(fits, **environment):
    """Each fit is (model, data, method, out, step). It stops before any checkpoint from that step on."""
    process = subprocess.run(
        [sys.executable, __file__], input=cloudpickle.dumps(fits), env=os.environ | environment
    )
    assert process.returncode == -signal.SIGKILL


def run_until_step(model, data, method, out, stop_step, stop):
    save_state = checkpoint.Checkpoint.save_state

    def save_or_stop(self, state, step_count, seconds):
        if step_count >= stop_step:
            stop()
        save_state(self, state, step_count, seconds)

    with mock.patch.object(checkpoint.Checkpoint, "save_state", save_or_stop):
        bnnrg.fit(model, data, method, out=out)
    sys.exit(f"{out} ended before step {stop_step}")


if __name__ == "__main__":
    loop.CHECKPOINT_SECONDS = 0
    *interrupted_fits, killed_fit = pickle.load(sys.stdin.buffer)
    for fit in interrupted_fits:
        with suppress(KeyboardInterrupt):
            run_until_step(*fit, lambda: signal.default_int_handler(signal.SIGINT, None))
    run_until_step(*killed_fit, lambda: os.kill(os.getpid(), signal.SIGKILL))
