"""The texts and rewards of the lookup task, which both sides of a benchmark use. Each digit is one token."""

import random

INSTRUCTIONS = "Look up the records."
PROMPT_DIGITS, KEY_DIGITS, RECORD_DIGITS = 192, 20, 64


def digits(seed: str, count: int) -> str:
    return "".join(random.Random(seed).choices("0123456789", k=count))


def prompt(task_id: str) -> str:
    return digits(task_id, PROMPT_DIGITS)


def record(key: str) -> str:
    return digits(key, RECORD_DIGITS)


def reward(text: str) -> float:
    """Noise, so that no group has equal rewards and every episode is trained on."""
    return random.Random(text).random()
