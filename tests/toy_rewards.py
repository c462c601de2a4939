"""Reward functions for whole runs on tiny models."""

import os
import signal
import time
from itertools import count

SLOW_SECONDS = 21
_calls = count(1)


def low_numbers(response, row):
    words = response.split()
    return sum(word.isdigit() and int(word) < 200 for word in words) / max(len(words), 1)


def fails_in_third_step(response, row):
    return 1 / 0 if next(_calls) == 17 else low_numbers(response, row)


def ctrl_c_in_second_step(response, row):
    if next(_calls) == 9:
        os.kill(os.getpid(), signal.SIGINT)
    return low_numbers(response, row)


def slow_once(response, row):
    if next(_calls) == 9:
        time.sleep(SLOW_SECONDS)
    return low_numbers(response, row)


def distinct_letters(response, row):
    return len(set(response)) / 26
