"""A model server on loopback. It speaks three protocols and is as strict as the strictest host."""

import contextlib
import itertools
import json
import select
import socket
import threading
import urllib.request
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.wires import WIRES, Refusal, check
from support.workshop import wait_for

HANG_UP = object()  # as a reply: close the connection without a word


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments or their raw text[, id])
    thinking: str = ""
    finish: str | None = None  # stop, tool_calls, length, refusal, or a wire's own word
    usage: tuple | None = (10, 5)  # prompt, completion[, cached]
    delay: float = 0  # before the first byte
    chunks: list | int | None = None  # the pieces of the text, or how many to make
    chunk_delay: float = 0
    hang: bool = False  # stay open after the text, until the client leaves
    cut: bool = False  # end cleanly, without the closing events
    drop: bool = False  # break the connection instead of the closing events

    def pieces(self):
        if self.chunks is not None and not isinstance(self.chunks, int):
            return list(self.chunks)
        step = max(1, -(-len(self.text) // (self.chunks or 2)))
        return [self.text[at : at + step] for at in range(0, len(self.text), step)]


@dataclass
class Fail:
    status: int
    message: str = "failed"
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    """A body sent as it is. Plain bytes as a reply mean the same."""

    body: str | bytes
    content_type: str | None = None  # else guessed from the first character
    status: int = 200
    headers: dict = field(default_factory=dict)

    @classmethod
    def events(cls, *events):
        return cls("".join(map(_frame, events)))


@dataclass
class Round:
    path: str
    headers: object  # looked up in any letter case
    body: dict
    messages: list  # role, content as text, tool_calls (id, name, arguments), tool_call_id, images
    tools: list

    @property
    def model(self):
        return self.body["model"]

    @property
    def last(self):
        return self.messages[-1]["content"]


class ModelServer:
    def __init__(self):
        self.models = {"m": 32768}
        self.pages = {}  # path -> JSON or Fail, for any other GET or a model list of your own
        self.hanging = 0  # replies that are being held open now
        self.reset()
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._connections = set()

    def reset(self):
        self.requests = []
        self.refused = []
        self.gets = []
        self.respond = lambda request: f"echo: {request.last}"
        self._replies = deque()

    def script(self, *replies):
        self._replies.extend(replies)

    def __enter__(self):
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def drain(self):
        """Wait until all that a client sent before it died has been read."""
        urllib.request.urlopen(f"{self.url}/v1/models").close()  # accepted after any of theirs
        wait_for(lambda: not self._connections)

    def _reply_to(self, request):
        with self._lock:
            self.requests.append(request)
            if self._replies:
                return self._replies.popleft()
        return self.respond(request)


class _Http(ThreadingHTTPServer):
    request_queue_size = 512

    def server_bind(self):  # the inherited one looks up the host's name, which can be slow
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def process_request(self, connection, address):
        self.owner._connections.add(connection)
        super().process_request(connection, address)

    def close_request(self, connection):
        super().close_request(connection)
        self.owner._connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.owner = self.server.owner
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.owner.gets.append(path)
        if path in self.owner.pages:
            page = self.owner.pages[path]
            self.answer(page if isinstance(page, Fail | Raw) else Raw(json.dumps(page)))
        elif path == "/v1/models":
            data = [
                {"id": name, "context_length": window, "max_input_tokens": window}
                for name, window in self.owner.models.items()
            ]
            self.answer(Raw(json.dumps({"object": "list", "data": data, "has_more": False})))
        else:
            self.answer(Fail(404, f"no such page: {path}"))

    do_HEAD = do_GET

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionError("the client was stopped or killed before its request was whole")
        path = self.path.partition("?")[0]
        if path not in WIRES:
            return self.answer(Fail(404, f"no such page: {path}"))
        read, write = WIRES[path]
        try:
            body = json.loads(data)
            request = Round(path, self.headers, body, *read(body))
            check(request.messages, request.tools)
        except (Refusal, KeyError, TypeError, ValueError) as error:
            reason = str(error) if isinstance(error, Refusal) else f"malformed: {error!r}"
            self.owner.refused.append(reason)
            return self.answer(Fail(400, reason))
        reply = self.owner._reply_to(request)
        if reply is HANG_UP:
            self.close_connection = True
        elif isinstance(reply, str | Say):
            self.stream(Say(reply) if isinstance(reply, str) else reply, write)
        else:
            self.answer(Raw(reply) if isinstance(reply, bytes) else reply)

    def answer(self, reply):
        headers = reply.headers
        if isinstance(reply, Fail):
            error = {"type": "error", "error": {"type": "error", "message": reply.message}}
            reply = Raw(json.dumps(error), status=reply.status)
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        guess = {b"<": "text/html", b"{": "application/json"}.get(body[:1], "text/event-stream")
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type or guess)
        self.send_header("Content-Length", len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, say, write):
        calls = [
            (
                given[0] if given else f"call_{next(self.owner._ids)}",
                name,
                arguments if isinstance(arguments, str) else json.dumps(arguments),
            )
            for name, arguments, *given in say.calls
        ]
        content, closing = write(say, calls, say.finish or ("tool_calls" if calls else "stop"))
        self.owner._stopped.wait(say.delay)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in content:
            self.send_chunk(_frame(event))
            if say.chunk_delay:
                self.owner._stopped.wait(say.chunk_delay)
        if say.hang:
            self.hang()
        if say.hang or say.drop:
            self.close_connection = True
            return
        if not say.cut:
            self.send_chunk("".join(map(_frame, closing)))
        self.send_chunk("")

    def send_chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def hang(self):
        with self.owner._lock:
            self.owner.hanging += 1
        while not self.owner._stopped.is_set():
            if select.select([self.connection], [], [], 0.05)[0]:
                break
        with self.owner._lock:
            self.owner.hanging -= 1


def _frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
