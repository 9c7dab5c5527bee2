"""A model provider on loopback. It speaks the wire formats of OpenAI (chat and responses), Anthropic and Google."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-very-private-0123"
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
    """A tool call."""

    name: str
    arguments: dict = field(default_factory=dict)


@dataclass
class Reply:
    """A reply in any format: its thinking, text and tool call, and how it ends, as a key of `_ENDINGS`."""

    text: str = ""
    ends: str = "done"
    thinking: str = ""
    call: Call | None = None
    model: str = "small"
    id: str = "1"


_ENDINGS = {  # For chat completions, responses, Anthropic and Google.
    "done": ("stop", "completed", "end_turn", "STOP"),
    "cut off": ("length", "max_output_tokens", "max_tokens", "MAX_TOKENS"),
    "refused": ("content_filter", "content_filter", "refusal", "SAFETY"),
    "malformed": (None, None, None, "MALFORMED_FUNCTION_CALL"),
    "suspended": (None, "queued", "pause_turn", None),
    "window full": (None, None, "model_context_window_exceeded", None),
}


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

    request_queue_size = 128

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
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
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
        whole, events, ending = speak(_as_reply(reply))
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

    do_GET = do_POST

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


def _as_reply(given):
    if isinstance(given, Reply):
        return given
    return Reply(call=given) if isinstance(given, Call) else Reply(given.text if isinstance(given, Cut) else given)


def _halves(text):
    first, space, rest = text.partition(" ")
    return [first, space + rest] if text else []


def _chat(reply):
    head = {"id": "chat-1", "created": 1, "model": reply.model}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 10}
    message, reason = {"content": reply.text}, _ENDINGS[reply.ends][0]
    deltas = [{"reasoning_content": half} for half in _halves(reply.thinking)]
    deltas += [{"content": half} for half in _halves(reply.text)]
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if call := reply.call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        deltas += [{"tool_calls": [{"index": 0, "id": f"call-{call.name}", "type": "function", "function": function}]}]
        message, reason = message | deltas[-1], "tool_calls" if reason == "stop" else reason

    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, list(map(chunk, deltas)), [chunk({}, reason), chunk({}) | {"choices": [], "usage": usage}, "[DONE]"]


def _responses(reply):
    begun = {"id": f"r{reply.id}", "object": "response", "created_at": 1, "model": reply.model, "output": []}
    output, events = [], [{"type": "response.created", "response": begun | {"status": "in_progress"}}]

    def add(item, done, kind="", text="", **place):
        place |= {"item_id": item["id"], "output_index": len(output)}
        events.append({"type": "response.output_item.added", "output_index": len(output), "item": item})
        events.extend({"type": f"response.{kind}.delta", "delta": half, **place} for half in _halves(text))
        output.append(item | done)

    if thought := reply.thinking:
        item, done = {"type": "reasoning", "id": "t1", "summary": []}, [{"type": "summary_text", "text": thought}]
        add(item, {"summary": done}, "reasoning_summary_text", thought, summary_index=0)
    if text := reply.text:
        item = {"type": "message", "id": "m1", "role": "assistant", "status": "in_progress", "content": []}
        done = {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
        add(item, done, "output_text", text, content_index=0, logprobs=[])
    if call := reply.call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        add({"type": "function_call", "id": "f1", "call_id": f"call-{call.name}", **function}, {})
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": 10}
    whole = begun | {"status": (reason := _ENDINGS[reply.ends][1]), "output": output, "usage": usage}
    if reason == "queued":
        whole |= {"background": True, "usage": None}
    elif reason != "completed":
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    ending = [{"type": "response.output_item.done", "output_index": at, "item": item} for at, item in enumerate(output)]
    ending.append({"type": f"response.{whole['status']}", "response": whole})
    for number, event in enumerate(events + ending):
        event["sequence_number"] = number
    return whole, events, ending


def _anthropic(reply):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    begun = {"id": f"m{reply.id}", "type": "message", "role": "assistant", "model": reply.model, "usage": usage}
    content, events = [], [{"type": "message_start", "message": begun | {"content": []}}]

    def add(block, empty, deltas):
        index = len(content)
        if index:
            events.append({"type": "content_block_stop", "index": index - 1})
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events.extend({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        content.append(block)

    for kind, text, more in (("thinking", reply.thinking, {"signature": "c2ln"}), ("text", reply.text, {})):
        if text:
            deltas = [{"type": f"{kind}_delta", kind: half} for half in _halves(text)]
            add({"type": kind, kind: text, **more}, {kind: ""}, deltas)
    reason = _ENDINGS[reply.ends][2]
    if call := reply.call:
        block = {"type": "tool_use", "id": f"call-{call.name}", "name": call.name, "input": call.arguments}
        add(block, {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}])
        reason = "tool_use" if reason == "end_turn" else reason
    ending = [{"type": "content_block_stop", "index": len(content) - 1}] if content else []
    ending += [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}, {"type": "message_stop"}]
    return begun | {"content": content, "stop_reason": reason}, events, ending


def _google(reply):
    def piece(*parts, **more):
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, **more}],
            "usageMetadata": {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS},
            "modelVersion": reply.model,
        }

    parts = [{"text": half, "thought": True} for half in _halves(reply.thinking)]
    parts += [{"text": half} for half in _halves(reply.text)]
    parts += [{"functionCall": {"name": call.name, "args": call.arguments}} for call in [reply.call] if call]
    reason = _ENDINGS[reply.ends][3]
    return piece(*parts, finishReason=reason), list(map(piece, parts)), [piece({"text": ""}, finishReason=reason)]


_FORMATS = {"/chat/completions": _chat, "/responses": _responses, "/messages": _anthropic, "/models/": _google}
