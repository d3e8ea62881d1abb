"""A scripted OpenAI-compatible server on loopback."""

import itertools
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ids = itertools.count(1)


@dataclass
class Raw:
    """A reply sent as it is. The body is bytes, or an iterable of bytes to stream."""

    body: object
    status: int = 200


def sse(*deltas, finish="stop"):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    chunks.append({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}})
    return Raw(b"".join(b"data: %s\n\n" % json.dumps(chunk).encode() for chunk in chunks) + b"data: [DONE]\n\n")


def calls(*pairs):
    """A reply with several (name, arguments) calls."""
    pieces = [
        {"id": f"call{next(_ids)}", "index": index, "type": "function", "function": {"name": name, "arguments": text}}
        for index, (name, text) in enumerate((name, json.dumps(arguments)) for name, arguments in pairs)
    ]
    return sse({"role": "assistant", "tool_calls": pieces}, finish="tool_calls")


def call(name, /, **arguments):
    return calls((name, arguments))


def read(path, **arguments):
    return call("read_file", path=str(path), **arguments)


def write(path, content, **arguments):
    return call("write_file", path=str(path), content=content, **arguments)


def edit(path, old, new, **arguments):
    return call("edit_file", path=str(path), old=old, new=new, **arguments)


def shell(command, **arguments):
    return call("shell", command=command, **arguments)


def after(deed, reply):
    """A reply that comes once something has been done, as by a user while the model thinks."""

    def respond(request):
        deed()
        return reply

    return respond


def text_of(request):
    """All the words in a request's messages, after the system prompt."""
    contents = [message["content"] for message in request["messages"][1:]]
    parts = [part for one in contents for part in ([{"text": one}] if isinstance(one, str) else one)]
    return "\n".join(part.get("text", "") for part in parts)


def error(status, message):
    return Raw(json.dumps({"error": {"message": message}}).encode(), status)


def history_fault(messages):
    """Tell what the strictest real servers would reject in a conversation, if anything."""
    roles, unanswered = [message["role"] for message in messages], []
    if "system" in roles[1:] or "user" not in roles:
        return "there must be a user message, and no system message but the first"
    for message in messages:
        if not isinstance(message.get("content"), str | list):
            return "content must not be null"
        if message.get("tool_call_id") != (unanswered.pop(0) if unanswered else None):
            return "each call must be followed by its result, and by nothing else"
        for made in message.get("tool_calls", []):
            unanswered.append(made["id"])
            try:
                json.loads(made["function"]["arguments"])
            except ValueError:
                return "arguments must be valid JSON"
    return "a call has no result" if unanswered else None


class ScriptedServer(ThreadingHTTPServer):
    """Answers each chat request with the script's next item: text, a Raw, or a function of the request giving one.

    When the script has run out it answers "done". `reject(request)` may return a Raw that is sent instead, and
    `routes` maps other paths to their JSON. A `strict` server answers a malformed history with 400.
    """

    daemon_threads = True

    def __init__(self, *script, port=0, strict=False):
        super().__init__(("127.0.0.1", port), Handler)
        self.script, self.reject, self.strict = list(script), lambda request: None, strict
        self.routes = {"/v1/models": {"data": [{"id": "scripted"}]}}
        self.requests, self.bodies, self.seen, self.arrived, self.answered = [], [], [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on purpose in many tests."""

    @property
    def results(self):
        """The tool results in the latest request."""
        return [message["content"] for message in self.requests[-1]["messages"] if message["role"] == "tool"]

    def answer(self, body):
        self.arrived.append(time.perf_counter())
        self.bodies.append(body)
        self.requests.append(request := json.loads(body))
        if self.strict and (fault := history_fault(request["messages"])):
            return error(400, fault)
        item = self.reject(request) or (self.script.pop(0) if self.script else "done")
        item = item(request) if callable(item) else item
        return sse({"role": "assistant", "content": item}) if isinstance(item, str) else item


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append((self.command, self.path, self.headers, body))
        if chat := self.path.partition("?")[0].endswith("/chat/completions"):
            reply = self.server.answer(body)
        elif self.path in self.server.routes:
            route = self.server.routes[self.path]
            route = route(json.loads(body or "{}")) if callable(route) else route
            reply = route if isinstance(route, Raw) else Raw(json.dumps(route).encode())
        else:
            reply = error(404, "not found")
        self.send_response(reply.status)
        self.send_header("Content-Type", "text/event-stream" if chat and reply.status == 200 else "application/json")
        self.send_header("Retry-After-Ms", "1")
        if isinstance(reply.body, bytes):
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)
        else:
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for piece in itertools.chain(reply.body, [b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                self.wfile.flush()
        if chat:
            self.server.answered.append(time.perf_counter())

    do_POST = do_GET

    def log_message(self, *_):
        pass
