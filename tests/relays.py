"""What may stand between a registry and its coordinator: a relay or a proxy, on loopback."""

import base64
import select
import socket
import socketserver
import ssl
import threading
import time


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to one port. It can drop idle connections, go silent, or speak HTTP CONNECT."""

    daemon_threads = True

    def __init__(self, target, *, idle=None, proxy=False, login=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = int(target.rpartition(":")[2])
        self.idle, self.proxy, self.login = idle, proxy, login
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.asked, self.connections, self.partitions, self.partitioned = [], 0, 0, False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def partition(self):
        """Lose every byte until `heal`. Connections made before it never recover."""
        self.partitions, self.partitioned = self.partitions + 1, True

    def heal(self):
        self.partitions, self.partitioned = self.partitions + 1, False

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # either end may be killed


class Inspector(Relay):
    """A firewall that ends TLS itself, with the key and certificate in `pem`."""

    def __init__(self, target, pem):
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(pem)
        super().__init__(target)

    def finish_request(self, request, address):
        with self.tls.wrap_socket(request, server_side=True) as secured:
            secured.recv(1)


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, near = self.server, self.request
        relay.connections += 1
        if relay.proxy:
            relay.asked.append((request := near.recv(4096)).split()[1].decode())
            if relay.login and base64.b64encode(relay.login.encode()) not in request:
                return near.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        era, last = relay.partitions, time.monotonic()
        with socket.create_connection(("127.0.0.1", relay.port)) as far:
            while relay.idle is None or time.monotonic() - last < relay.idle:
                for end in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := end.recv(2**16)):
                        return None
                    if era == relay.partitions and not relay.partitioned:
                        (far if end is near else near).sendall(data)
                    last = time.monotonic()
