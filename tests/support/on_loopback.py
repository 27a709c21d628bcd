"""The command inside a new network namespace, whose loopback is down until it is brought up."""

import fcntl
import socket
import struct

from tellback.cli import main

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def bring_loopback_up():
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))


if __name__ == "__main__":
    bring_loopback_up()
    main()
