"""A small RTSP server (RFC 2326) on loopback. It asks for a password, and sends MPEG-TS in RTP (RFC 2250) over TCP."""

import struct
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.client import parse_headers
from socketserver import StreamRequestHandler, ThreadingTCPServer

DESCRIPTION = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=door\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:video\r\n"


@contextmanager
def rtsp_camera(recording, login):
    "Yield the server's host and port, and a list of the transports that viewers ask for."
    transports = []

    class Camera(StreamRequestHandler):
        def answer(self, method, headers):
            if headers["Authorization"] != f"Basic {b64encode(login.encode()).decode()}":
                return '401 Unauthorized\r\nWWW-Authenticate: Basic realm="door"', ""
            if method == "DESCRIBE":
                return "200 OK\r\nContent-Type: application/sdp", DESCRIPTION
            if method == "SETUP":
                transports.append(transport := headers["Transport"])
                status = f"200 OK\r\nSession: 1\r\nTransport: {transport}"
                return status if "TCP" in transport else "461 Unsupported Transport", ""
            return "200 OK", ""

        def play(self):
            for number, start in enumerate(range(0, len(recording), 7 * 188)):
                packet = struct.pack("!BBHII", 0x80, 33, number, 0, 1) + recording[start : start + 7 * 188]
                self.wfile.write(struct.pack("!cBH", b"$", 0, len(packet)) + packet)

        def handle(self):
            with suppress(ConnectionError):
                while request := self.rfile.readline().decode("latin-1").split():
                    headers = parse_headers(self.rfile)
                    status, body = self.answer(request[0], headers)
                    head = f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\nContent-Length: {len(body)}"
                    self.wfile.write(f"{head}\r\n\r\n{body}".encode())
                    if request[0] == "PLAY":
                        return self.play()
            return None

    with ThreadingTCPServer(("127.0.0.1", 0), Camera) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", transports
        finally:
            server.shutdown()
