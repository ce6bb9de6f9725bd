"""The sandbox has no cluster DNS and no proxy for Services. This answers a Service's name with its pod's address."""

import contextlib
import socket
import socketserver
import struct
import threading

_ADDRESS_QUERY = b"\0\1\0\1"


@contextlib.contextmanager
def name_server(host, find_address):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            question = query[12 : query.index(b"\0", 12) + 5]
            address = find_address(question[1 : 1 + question[0]].decode())
            has_answer = bool(address) and question.endswith(_ADDRESS_QUERY)
            header = query[:2] + struct.pack(">5H", 0x8180 if address else 0x8183, 1, has_answer, 0, 0)
            answer = (
                b"\xc0\x0c" + _ADDRESS_QUERY + struct.pack(">IH", 1, 4) + socket.inet_aton(address)
                if has_answer
                else b""
            )
            connection.sendto(header + question + answer, self.client_address)

    with socketserver.ThreadingUDPServer((host, 53), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()
