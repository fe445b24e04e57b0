"""Asking the person at the terminal to approve a call."""

import select
import sys
import termios

from tracelake.core.display import note

_ANSWER_SECONDS = 300


def ask_in_terminal(call: str) -> bool:
    """Anything but a typed yes is a no."""
    if not sys.stdin.isatty():
        note("A call needs approval, and there is no terminal to ask in. It is denied.")
        return False
    # What was typed before the question is no answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    note(f"The agent asks for:\n{call}\nAllow it? [y/N]")
    answered, _, _ = select.select([sys.stdin], [], [], _ANSWER_SECONDS)
    return bool(answered) and sys.stdin.readline().strip().lower() in ("y", "yes")
