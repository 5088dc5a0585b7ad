"""The scripted model's answer, spelled in each dialect as one document or as a stream."""

import json
import re
from collections.abc import Callable
from typing import Any

from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway.dialects import Endpoint, estimate_tokens
from pinfold.protocols.gateway.scripted import MODEL, ToolUse, decide
from pinfold.protocols.gateway.usage import Tokens

Json = dict[str, Any]
#: The whole reply, and the same as events.
Forms = tuple[Json, list[Json]]


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def _chat(answer: str | ToolUse, tokens: Tokens, model: str, serial: str) -> Forms:
    head = {"id": f"chatcmpl-{serial}", "created": 0, "model": model}
    usage = {"prompt_tokens": tokens.input, "completion_tokens": tokens.output, "total_tokens": tokens.total}
    message: Json
    deltas: list[Json]
    if isinstance(answer, str):
        finish, message = "stop", {"content": answer}
        deltas = [{"content": word} for word in _words(answer)]
    else:
        function = {"name": answer.name, "arguments": json.dumps(answer.arguments)}
        call = {"id": f"call_{serial}", "type": "function", "function": function}
        finish, message = "tool_calls", {"content": None, "tool_calls": [call]}
        deltas = [{"tool_calls": [{"index": 0, **call}]}]
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    chunk = head | {"object": "chat.completion.chunk"}
    steps = [({"role": "assistant"}, None), *((delta, None) for delta in deltas), ({}, finish)]
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, [
        *(chunk | {"choices": [{"index": 0, "delta": d, "finish_reason": f}]} for d, f in steps),
        chunk | {"choices": [], "usage": usage},
    ]


def _responses(answer: str | ToolUse, tokens: Tokens, model: str, serial: str) -> Forms:
    at: Json = {"item_id": f"item_{serial}", "output_index": 0}
    item: Json = {"id": at["item_id"], "status": "completed"}
    empty: Json
    middle: list[Json]
    if isinstance(answer, str):
        part = {"type": "output_text", "text": answer, "annotations": []}
        item |= {"type": "message", "role": "assistant", "content": [part]}
        empty, at = {"content": []}, at | {"content_index": 0}
        middle = [
            {"type": "response.content_part.added", "part": part | {"text": ""}},
            *({"type": "response.output_text.delta", "delta": word} for word in _words(answer)),
            {"type": "response.output_text.done", "text": answer},
            {"type": "response.content_part.done", "part": part},
        ]
    elif answer.is_search:
        item |= {"type": "tool_search_call", "call_id": f"call_{serial}", "execution": "client"}
        item, empty, middle = item | {"arguments": answer.arguments}, {}, []
    elif answer.script:
        item |= {"type": "custom_tool_call", "call_id": f"call_{serial}", "name": answer.name}
        item |= {"input": answer.script} | ({"namespace": answer.namespace} if answer.namespace else {})
        empty = {"input": ""}
        middle = [
            {"type": "response.custom_tool_call_input.delta", "delta": answer.script},
            {"type": "response.custom_tool_call_input.done", "input": answer.script},
        ]
    else:
        arguments = json.dumps(answer.arguments)
        item |= {"type": "function_call", "call_id": f"call_{serial}", "name": answer.name}
        item |= {"arguments": arguments} | ({"namespace": answer.namespace} if answer.namespace else {})
        empty = {"arguments": ""}
        middle = [
            {"type": "response.function_call_arguments.delta", "delta": arguments},
            {"type": "response.function_call_arguments.done", "arguments": arguments},
        ]
    usage = {
        "input_tokens": tokens.input,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": tokens.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens.total,
    }
    head = {"id": f"resp_{serial}", "object": "response", "created_at": 0, "model": model}
    whole = head | {"status": "completed", "output": [item], "usage": usage}
    begun = {"status": "in_progress"}
    events: list[Json] = [
        {"type": "response.created", "response": head | begun | {"output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | begun | empty},
        *(at | event for event in middle),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _messages(answer: str | ToolUse, tokens: Tokens, model: str, serial: str) -> Forms:
    block: Json
    empty: Json
    if isinstance(answer, str):
        stop, block, empty = "end_turn", {"type": "text", "text": answer}, {"text": ""}
        deltas = [{"type": "text_delta", "text": word} for word in _words(answer)]
    else:
        block = {"type": "tool_use", "id": f"toolu_{serial}", "name": answer.name, "input": answer.arguments}
        stop, empty = "tool_use", {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}]
    head = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": model}
    ended = {"stop_reason": stop, "stop_sequence": None}
    usage = {"input_tokens": tokens.input, "output_tokens": tokens.output}
    begun: Json = {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage | {"output_tokens": 1},
    }
    return head | ended | {"content": [block], "usage": usage}, [
        {"type": "message_start", "message": head | begun},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ended, "usage": {"output_tokens": tokens.output}},
        {"type": "message_stop"},
    ]


def _gemini(answer: str | ToolUse, tokens: Tokens, model: str, serial: str) -> Forms:
    def reply(part: Json, usage: Json, **ended: str) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": [part]}, **ended}
        return {
            "candidates": [candidate],
            "usageMetadata": usage,
            "modelVersion": model,
            "responseId": serial,
        }

    whole: Json
    if isinstance(answer, str):
        whole, pieces = {"text": answer}, [{"text": word} for word in _words(answer)]
    else:
        whole = {"functionCall": {"id": f"call_{serial}", "name": answer.name, "args": answer.arguments}}
        pieces = [whole]
    begun = {"promptTokenCount": tokens.input, "totalTokenCount": tokens.input}
    usage = begun | {"candidatesTokenCount": tokens.output, "totalTokenCount": tokens.total}
    events = [*(reply(piece, begun) for piece in pieces[:-1]), reply(pieces[-1], usage, finishReason="STOP")]
    return reply(whole, usage, finishReason="STOP"), events


_SPELLINGS: dict[Dialect, Callable[[str | ToolUse, Tokens, str, str], Forms]] = {
    Dialect.OPENAI_CHAT: _chat,
    Dialect.OPENAI_RESPONSES: _responses,
    Dialect.ANTHROPIC_MESSAGES: _messages,
    Dialect.GEMINI: _gemini,
}


def scripted_reply(endpoint: Endpoint, body: bytes, serial: str) -> tuple[str, list[bytes]]:
    """The content type and the chunks that answer a rewritten request. `serial` makes its ids unique."""
    if not endpoint.billed:
        key = "totalTokens" if endpoint.dialect is Dialect.GEMINI else "input_tokens"
        return "application/json", [json.dumps({key: estimate_tokens(len(body))}).encode()]
    request = json.loads(body)
    answer = decide(request)
    written = answer if isinstance(answer, str) else json.dumps(answer.arguments)
    tokens = Tokens(estimate_tokens(len(body)), estimate_tokens(len(written)))
    whole, events = _SPELLINGS[endpoint.dialect](answer, tokens, request.get("model", MODEL), serial)
    if not endpoint.streams(request):
        return "application/json", [json.dumps(whole).encode()]
    if endpoint.dialect is Dialect.OPENAI_CHAT:
        frames = [*(f"data: {json.dumps(event)}\n\n" for event in events), "data: [DONE]\n\n"]
    elif endpoint.dialect is Dialect.GEMINI:
        frames = [f"data: {json.dumps(event)}\r\n\r\n" for event in events]
    else:
        frames = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
    return "text/event-stream", [frame.encode() for frame in frames]
