"""Usage: vfio-user-client.py SOCKET

Plays a VMM with no guest: shares some RAM, sets a BAR, and prints a line each time that it has read
the same value back. Ends once the daemon hangs up.
"""

import os
import socket
import struct
import sys
import time

VERSION, DMA_MAP, REGION_READ, REGION_WRITE = 1, 2, 9, 10
HEADER = struct.Struct("<HHIII")
READ_AND_WRITE, RAM_SIZE = 3, 1 << 20
# Four bytes of the configuration space.
BAR_1 = struct.pack("<QII", 0x14, 7, 4)
ADDRESS = struct.pack("<I", 0xFEBF1000)

daemon = socket.socket(socket.AF_UNIX)
daemon.connect(sys.argv[1])


def call(request, body, fds=()):
    socket.send_fds(daemon, [HEADER.pack(0, request, HEADER.size + len(body), 0, 0) + body], fds)
    *_, size, _flags, errno = HEADER.unpack(daemon.recv(HEADER.size, socket.MSG_WAITALL))
    assert errno == 0, os.strerror(errno)
    return daemon.recv(size - HEADER.size, socket.MSG_WAITALL) if size > HEADER.size else b""


ram = os.memfd_create("ram")
os.ftruncate(ram, RAM_SIZE)
call(VERSION, bytes(4) + b"{}\0")
call(DMA_MAP, struct.pack("<IIQQQ", 32, READ_AND_WRITE, 0, 0, RAM_SIZE), [ram])
call(REGION_WRITE, BAR_1 + ADDRESS)
while call(REGION_READ, BAR_1) == BAR_1 + ADDRESS:
    print("answered", flush=True)
    time.sleep(0.2)
sys.exit("the BAR has changed")
