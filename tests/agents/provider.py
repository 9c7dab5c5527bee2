"""A model provider on loopback. It speaks the wire formats of OpenAI (chat and responses), Anthropic and Google."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 7, 3


@dataclass
class Refusal:
    """An error, whose message quotes the request's address and credentials as careless providers do."""

    status: int
    headers: dict = field(default_factory=dict)
    message: str = "Refused."


@dataclass
class Cut:
    """A reply that stops after its first word, with a dropped connection or else a well-formed end of the body."""

    text: str
    cleanly: bool


@dataclass
class Call:
    """A tool call. Only in chat completions."""

    name: str
    arguments: dict = field(default_factory=dict)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def streams(self):
        return bool(self.body.get("stream")) or "streamGenerateContent" in self.path


class Provider(ThreadingHTTPServer):
    """Gives out `replies` in order, and keeps `requests`. A reply may be a function of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.requests = [], []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def will(self, *replies):
        self.replies += replies
        return f"{self.url}#small"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body, time.monotonic())
        self.server.requests.append(request)
        reply = self.server.replies.pop(0) if self.server.replies else Refusal(400, message="No reply is left.")
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, Refusal):
            quoted = [self.path, *(self.headers[name] for name in ("authorization", "x-api-key", "x-goog-api-key"))]
            error = {"code": reply.status, "message": f"{reply.message} You sent {quoted}."}
            return self.send_json({"error": error}, reply.status, reply.headers)
        speak = next(speak for ending, speak in _FORMATS.items() if ending in self.path)
        whole, events, ending = speak(reply.text if isinstance(reply, Cut) else reply)
        if not request.streams:
            return self.send_json(whole)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events[:-1] if isinstance(reply, Cut) else events + ending:
            named = f"event: {event['type']}\n" if "type" in event else ""
            self.send_chunk(f"{named}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        if isinstance(reply, Cut) and not reply.cleanly:
            self.close_connection = True
        else:
            self.send_chunk(b"")

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def send_json(self, data, status=200, headers=None):
        text = json.dumps(data).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(text), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text)


# Each format gives the reply as one body, as the events of its content, and the events that end its stream.


def _halves(text):
    first, space, rest = text.partition(" ")
    return [first, space + rest]


def _chat(reply):
    head = {"id": "chat-1", "created": 1, "model": "small"}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 10}
    if isinstance(reply, Call):
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        message = {"tool_calls": [{"index": 0, "id": f"call-{reply.name}", "type": "function", "function": function}]}
        deltas, reason = [message], "tool_calls"
    else:
        message, deltas, reason = {"content": reply}, [{"content": half} for half in _halves(reply)], "stop"

    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, list(map(chunk, deltas)), [chunk({}, reason), chunk({}) | {"choices": [], "usage": usage}, "[DONE]"]


def _responses(text):
    item = {"type": "message", "id": "m1", "role": "assistant", "status": "in_progress", "content": []}
    done = item | {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
    begun = {"id": "r1", "object": "response", "created_at": 1, "model": "small", "status": "in_progress", "output": []}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": 10}
    whole = begun | {"status": "completed", "output": [done], "usage": usage}
    place = {"item_id": "m1", "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": begun},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *({"type": "response.output_text.delta", "delta": half, "logprobs": [], **place} for half in _halves(text)),
    ]
    ending = [
        {"type": "response.output_item.done", "output_index": 0, "item": done},
        {"type": "response.completed", "response": whole},
    ]
    for number, event in enumerate(events + ending):
        event["sequence_number"] = number
    return whole, events, ending


def _anthropic(text):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    begun = {"id": "m1", "type": "message", "role": "assistant", "model": "small", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": half}}
            for half in _halves(text)
        ),
    ]
    ending = [
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    return begun | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}, events, ending


def _google(text):
    def piece(text, **more):
        return {
            "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}],
            "usageMetadata": {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS},
            "modelVersion": "small",
        }

    return piece(text, finishReason="STOP"), list(map(piece, _halves(text))), [piece("", finishReason="STOP")]


_FORMATS = {"/chat/completions": _chat, "/responses": _responses, "/messages": _anthropic, "/models/": _google}
