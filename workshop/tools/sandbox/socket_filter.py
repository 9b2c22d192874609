"""A seccomp program that leaves a command only the sockets that its own network confines.

A Unix socket is reached through its file, even on a read-only mount, and a VM's socket ignores
network namespaces. So neither kind can be made. A connected pair, which many runtimes need, can.
"""

import errno
import os
import socket
import struct

from workshop.tools.base import ToolError

# Each processor has its audit number, and its numbers for the calls socket and socketpair.
_PROCESSORS = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
_IO_URING_SETUP = 425  # A ring can make sockets without a system call.
_X32_CALLS = 0x40000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _PROCESSOR, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM


def program() -> bytes:
    if (machine := os.uname().machine) not in _PROCESSORS:
        raise ToolError(f"the sandbox has no socket filter for {machine} processors")
    processor, make_socket, make_pair = _PROCESSORS[machine]
    families = _allow_only(socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    # A datagram socket could send to any address, even as one of a pair.
    kinds = _step(_AND, 0xF) + _allow_only(socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
    refuse = _step(_RETURN, _REFUSE)
    calls = [
        _step(_LOAD, _CALL),
        _when(_IF_AT_LEAST, _X32_CALLS, refuse),
        _when(_IF_EQUAL, _IO_URING_SETUP, refuse),
        _when(_IF_EQUAL, make_socket, _step(_LOAD, _FIRST_ARGUMENT) + families),
        _when(_IF_EQUAL, make_pair, _step(_LOAD, _SECOND_ARGUMENT) + kinds),
        _step(_RETURN, _ALLOW),
    ]
    return _step(_LOAD, _PROCESSOR) + _when(_IF_EQUAL, processor, b"".join(calls)) + refuse


def _allow_only(*values: int) -> bytes:
    allowed = (_when(_IF_EQUAL, value, _step(_RETURN, _ALLOW)) for value in values)
    return b"".join(allowed) + _step(_RETURN, _REFUSE)


def _when(test: int, value: int, steps: bytes) -> bytes:
    return _step(test, value, otherwise_skip=len(steps) // 8) + steps


def _step(operation: int, value: int, otherwise_skip: int = 0) -> bytes:
    return struct.pack("HBBI", operation, 0, otherwise_skip, value)
