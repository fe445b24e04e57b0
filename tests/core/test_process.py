import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, signal, sys
from tracelake.core.process import stop_on_sigterm

async def serve():
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
    try:
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        print("cancelled" if asyncio.current_task().cancelling() and is_running else "torn down")

signal.signal(signal.SIGINT, getattr(signal, sys.argv[1]))
stop_on_sigterm()
with asyncio.Runner() as runner:
    try:
        is_running = True
        runner.run(serve())
    except KeyboardInterrupt:
        is_running = False
"""


@pytest.mark.parametrize("ctrl_c", ["default_int_handler", "SIG_IGN"])
def test_sigterm_cancels_an_event_loop_s_work_in_a_background_job_too(ctrl_c):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, ctrl_c], text=True, timeout=60) == "cancelled\n"
