"""Runs a real harness where it can reach nothing but the mock model: `sealed.py PORT COMMAND...`.

The harness gets a network namespace with only loopback. A process that stays outside carries the connections that are
made to PORT there over to the same port here. Where namespaces are not allowed, the command is simply run.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

NEW_NET, NEW_USER = 0x40000000, 0x10000000
SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41


def isolate():
    user, group = os.geteuid(), os.getegid()
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(NEW_NET | NEW_USER * bool(user)):
        return False
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH14x", b"lo", UP_AND_RUNNING))
    return True


def can_isolate():
    """Tried in a child, since some systems hand out a namespace and then refuse its set-up."""
    if not (child := os.fork()):
        with suppress(OSError):
            os._exit(0 if isolate() else 1)
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def carry(channel, port):
    os.closerange(0, 3)
    for descriptor in socket.recv_fds(channel, 1, 1)[1]:
        listener = socket.socket(fileno=descriptor)
        while True:
            inside, outside = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in ((inside, outside), (outside, inside)):
                threading.Thread(target=copy, args=ends).start()


if __name__ == "__main__":
    port, (ours, theirs) = int(sys.argv[1]), socket.socketpair()
    if not os.fork():
        ours.close()
        carry(theirs, port)
        os._exit(0)
    if can_isolate() and isolate():
        with socket.create_server(("127.0.0.1", port)) as listener:
            socket.send_fds(ours, [b"."], [listener.fileno()])
    os.execv(sys.argv[2], sys.argv[2:])
