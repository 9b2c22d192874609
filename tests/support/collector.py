"""An OTLP receiver on loopback, which decodes the protobuf that it is sent."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    name: str
    attributes: dict
    resource: dict
    proto: object


def _value(value):
    if value.HasField("array_value"):
        return [_value(it) for it in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


def _table(attributes):
    return {it.key: _value(it.value) for it in attributes}


class Collector:
    def __enter__(self):
        self.spans, self.bodies, self.headers = [], [], []
        self._http = HTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def named(self, name):
        return sorted((it for it in self.spans if it.name == name), key=_start)

    def outline(self):
        """The names, each indented under its parent's, in the order of their starts."""
        ids = {it.proto.span_id for it in self.spans}

        def lines(span, depth):
            yield "  " * depth + span.name
            for child in sorted(self.spans, key=_start):
                if child.proto.parent_span_id == span.proto.span_id:
                    yield from lines(child, depth + 1)

        roots = [it for it in self.spans if it.proto.parent_span_id not in ids]
        return [line for root in sorted(roots, key=_start) for line in lines(root, 0)]


def _start(span):
    return span.proto.start_time_unix_nano


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        owner, body = self.server.owner, self.rfile.read(int(self.headers["Content-Length"]))
        assert self.path == "/v1/traces"
        owner.bodies.append(body)
        owner.headers.append(self.headers)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = _table(group.resource.attributes)
            for span in (span for scope in group.scope_spans for span in scope.spans):
                owner.spans.append(Span(span.name, _table(span.attributes), resource, span))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
