"""The records and codes that translated kernels, the scheduler and Python share."""

import ctypes
import enum

WARP = 32


class State(enum.IntEnum):
    """Where a thread has stopped."""

    READY, DONE, AT_BARRIER, AT_EXCHANGE = range(4)


class Space(enum.IntEnum):
    GENERIC, GLOBAL, SHARED, LOCAL = range(4)


class Access(enum.IntEnum):
    READ, WRITE, ATOMIC = range(3)


class Fault(enum.IntEnum):
    NONE, OUT_OF_BOUNDS, MISALIGNED, DATA_RACE, DIVERGENT_BARRIER, DEADLOCK, TRAP = range(7)


def _words(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Thread(ctypes.Structure):
    """The start of a thread's frame. Its registers and local memory follow."""

    _fields_ = _words("tid_x tid_y tid_z number laneid state statement carry offered mask")


class Launch(ctypes.Structure):
    _fields_ = (
        *_words("kernel parameters parameter_bytes globals frames frame_bytes"),
        *_words("shared shared_bytes dynamic_shared random globaltimer"),
        *_words("nctaid_x nctaid_y nctaid_z ntid_x ntid_y ntid_z ctaid_x ctaid_y ctaid_z"),
        *_words("allocations allocation_count last_start last_end"),
        *_words("shadow clock launch_time block_time barrier_time exchange_time warp_time"),
        *_words("fenced arrived votes group ballot"),
        *_words("fault fault_address fault_statement fault_thread rival_statement rival_thread"),
        ("exchanged", ctypes.c_int64 * WARP),
        ("escape", ctypes.c_int64 * 64),  # a jmp_buf
    )
