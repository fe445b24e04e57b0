"""Setting a process up for model work."""

import ctypes
import platform

import torch

from tracelake.core.process import collect_less_often

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    collect_less_often()
    # glibc returns each step's activations to the kernel, and faulting them in again can take as long as the step.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
