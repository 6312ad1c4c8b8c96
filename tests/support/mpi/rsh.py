"""Stands in for ssh: `rsh.py HOST COMMAND…` on one node, and `rsh.py` alone on the other."""

import socket
import subprocess
import sys
import time

PORT = 22

if len(sys.argv) == 1:
    connection, _ = socket.create_server(("", PORT)).accept()
    subprocess.run(["sh", "-c", connection.makefile().read()], check=True)
else:
    while (client := socket.socket()).connect_ex((sys.argv[1], PORT)):
        time.sleep(0.05)
    client.sendall(" ".join(sys.argv[2:]).encode())
    client.shutdown(socket.SHUT_WR)
    client.recv(1)
