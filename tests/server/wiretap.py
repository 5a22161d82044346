"""A proxy between a decoder and a prefiller, which passes bytes only when the test says so.

It is written from the protocol's description in docs/disaggregation.md.
"""

import contextlib
import json
import socket

from harness import GENERATE, PATIENCE
from split import KV
from xxhash import xxh3_128_intdigest

CLAIM_BYTES, GREETING_BYTES, READ_BYTES, CHECKSUM_BYTES = 44, 12, 164, 16
RENEW, READ, OK = b"\0", b"\1", b"\0"
# Of the tiny model, for a prompt of 40 tokens: a frame is a layer's 3 blocks of 2 heads.
LAYERS, FRAME_BYTES = 3, 3 * 2 * (2 * 16 * 16 * 4) + CHECKSUM_BYTES


def receive(connection, count):
    """Fewer bytes only if the peer closes."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while len(data) < count and (piece := connection.recv(count - len(data))):
            data += piece
    return data


def dial(ticket):
    return socket.create_connection((ticket["remote_host"], ticket["remote_port"]), PATIENCE)


def sealed(data, number):
    return data + xxh3_128_intdigest(data, number).to_bytes(CHECKSUM_BYTES, "little")


class Wiretap:
    def __init__(self, http, decoder, prefiller):
        self.http, self.decoder, self.prefiller = http, decoder, prefiller

    def pass_claim(self):
        self.prefiller.sendall(receive(self.decoder, CLAIM_BYTES))
        self.decoder.sendall(receive(self.prefiller, GREETING_BYTES + 1))

    def pass_read(self):
        """Passes all that comes before the first frame."""
        self.pass_claim()
        assert receive(self.decoder, 1) == READ
        self.prefiller.sendall(READ + receive(self.decoder, READ_BYTES))
        assert receive(self.prefiller, 1) == OK
        self.decoder.sendall(OK)

    def take_frames(self):
        self.pass_read()
        frames = [receive(self.prefiller, FRAME_BYTES) for _ in range(LAYERS)]
        assert frames == [sealed(frame[:-CHECKSUM_BYTES], i) for i, frame in enumerate(frames)]
        return frames

    def pass_rest(self):
        """Until the prefiller's end closes. Returns the count of bytes."""
        count = 0
        while piece := receive(self.prefiller, 1 << 16):
            self.decoder.sendall(piece)
            count += len(piece)
        self.decoder.close()
        return count

    def outcome(self):
        reply = self.http.getresponse()
        return reply.status, json.load(reply)


@contextlib.contextmanager
def wiretap(decoder, body):
    """Sends a request with a ticket, redirected to a tap."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        host, port = listener.getsockname()
        ticket = body[KV] | {"remote_host": host, "remote_port": port}
        with (
            decoder.send(GENERATE, body | {KV: ticket}) as http,
            listener.accept()[0] as near,
            dial(body[KV]) as far,
        ):
            near.settimeout(PATIENCE)
            # A fixed buffer does not grow to swallow a whole transfer.
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            yield Wiretap(http, near, far)
