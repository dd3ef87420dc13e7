"""A program that confines itself and then becomes a command. It starts before each one, so it imports little.

landlock_launcher.py network|no-network rPATH… wPATH… -- PROGRAM ARGUMENT…
"""

import ctypes
import os
import struct
import sys

SYSTEM_CALLS = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
"""By machine: the number by which seccomp knows it, and those of `socket` and `socketpair`."""
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _IO_URING_SETUP = 444, 445, 446, 425
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_EVERY_RIGHT = (1 << 15) - 1
_FIRST_WITH_SCOPES, _OWN_SIGNALS_AND_SOCKETS = 6, 3
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_AF_INET, _AF_INET6, _AF_NETLINK, _SOCK_DGRAM = 2, 10, 16, 2
_FIRST_FOREIGN_CALL = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def _call(function: str, *arguments: int | bytes) -> int:
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(_libc, function)(*values))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def version() -> int:
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def _restrict_files(rules: list[str]) -> None:
    handled = struct.pack("QQQ", _EVERY_RIGHT, 0, _OWN_SIGNALS_AND_SOCKETS * (version() >= _FIRST_WITH_SCOPES))
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for rule in rules:
        rights = _EVERY_RIGHT & ~_MAKE_DEVICES if rule[0] == "w" else _EXECUTE | _READ_FILE | _READ_DIR
        if not os.path.isdir(rule[1:]):
            rights &= _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, os.open(rule[1:], os.O_PATH)), 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)


def _restrict_sockets(has_network: bool) -> None:
    """Landlock alone would leave UDP open, and the sockets of Docker and of an SSH agent."""
    machine, socket, socketpair = SYSTEM_CALLS[os.uname().machine]
    load, mask, if_equal, if_at_least, give = 0x20, 0x54, 0x15, 0x35, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x0005000D)  # The second is EACCES.
    number, architecture, first_argument, second_argument = 0, 4, 16, 24
    # Each step is an operation, how many steps to skip if its test holds and if it does not, and a value.
    families = [(load, 0, 0, first_argument)]
    for family in (_AF_INET, _AF_INET6, _AF_NETLINK) if has_network else ():
        families += [(if_equal, 0, 1, family), allow]
    steps = [
        *((load, 0, 0, architecture), (if_equal, 1, 0, machine), refuse),
        *((load, 0, 0, number), (if_at_least, 0, 1, _FIRST_FOREIGN_CALL), refuse),
        *((if_equal, 0, 1, _IO_URING_SETUP), refuse),  # It can open sockets too.
        *((if_equal, 0, len(families) + 1, socket), *families, refuse),
        # One of a pair of datagram sockets could send to any named socket. Type 3 is taken for type 2.
        *((if_equal, 0, 4, socketpair), (load, 0, 0, second_argument), (mask, 0, 0, 0xE)),
        *((if_equal, 0, 1, _SOCK_DGRAM), refuse, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def _drop_capabilities() -> None:
    _call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))


def main(network: str, *arguments: str) -> None:
    import _signal  # type: ignore[import-not-found]  # `signal` would load `enum`, which takes milliseconds.

    end = arguments.index("--")
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _restrict_files(list(arguments[:end]))
    _restrict_sockets(network == "network")
    _drop_capabilities()
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and the command would inherit that.
        _signal.signal(number, _signal.SIG_DFL)
    os.execv(arguments[end + 1], arguments[end + 1 :])


if __name__ == "__main__":
    main(*sys.argv[1:])
