"""The mock model that every contestant calls: Chat Completions over HTTP, streamed or not.

It searches a request's bytes and never parses them, so that its own cost hides no difference between contestants.
It asks for page after page until the task is done, and answers a request with no tools, a compaction, with a summary.
"""

import asyncio
import json
import re

_TASK = re.compile(rb"Read (\d+) pages, thinking ([\d.]+) s")
_SLEEP = re.compile(rb"Sleep for (\w+)\.")
_PAGE = b"[page number "


def reply_to(body: bytes) -> tuple[dict, float]:
    """The assistant's message, and the seconds to wait first."""
    if b'"tools":' not in body:
        return {"role": "assistant", "content": "Many pages of source code were read."}, 0
    if sleep := _SLEEP.search(body, 0, 2000):
        if b"Slept for" in body:
            return {"role": "assistant", "content": "Awake."}, 0
        return _calling(0, "sleep", duration=sleep[1].decode()), 0
    task = _TASK.search(body)
    at = body.rfind(_PAGE) + len(_PAGE)
    read = int(body[at : body.index(b"]", at)]) + 1 if at >= len(_PAGE) else 0
    if read >= int(task[1]):
        # The contestant checks this, so one that sends less than the whole conversation cannot win by it.
        return {"role": "assistant", "content": f"I can see {body.count(_PAGE)} pages."}, float(task[2])
    return _calling(read, "page", number=read), float(task[2])


def _calling(count: int, name: str, **arguments: object) -> dict:
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{count}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def response_to(body: bytes, message: dict) -> bytes:
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 10, "total_tokens": len(body) // 4 + 10}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    answer = {"id": f"chatcmpl-{len(body)}", "created": 1, "model": "bench", "usage": usage}
    if b'"stream":true' in body:
        answer |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        kind, text = "text/event-stream", f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n"
    else:
        answer |= {"object": "chat.completion", "choices": [choice | {"message": message}]}
        kind, text = "application/json", json.dumps(answer)
    return f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
            message, delay_s = reply_to(body)
            if delay_s:
                await asyncio.sleep(delay_s)
            writer.write(response_to(body, message))
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=2**22, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
