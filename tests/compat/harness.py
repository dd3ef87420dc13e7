"""The least of an ACP agent. To the prompt "Make it." it asks to run a command first."""

import json
import sys


def write(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **fields):
    write(method="session/update", params={"sessionId": "one", "update": {"sessionUpdate": kind, **fields}})


def answer(prompt):
    if prompt.endswith("Make it."):
        update("tool_call", toolCallId="c", title="make", kind="execute", rawInput={"command": "make"})
        options = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
        asked = {"sessionId": "one", "toolCall": {"toolCallId": "c"}, "options": options}
        write(id="ask", method="session/request_permission", params=asked)
        if "allow_once" not in sys.stdin.readline():
            return {"stopReason": "cancelled"}
        update("tool_call_update", toolCallId="c", status="completed")
    update("agent_message_chunk", content={"type": "text", "text": "Made."})
    return {"stopReason": "end_turn"}


if __name__ == "__main__":
    while line := sys.stdin.readline():
        request = json.loads(line)
        if request.get("method") == "session/prompt":
            write(id=request["id"], result=answer(request["params"]["prompt"][0]["text"]))
        elif request.get("method") == "initialize":
            write(id=request["id"], result={"protocolVersion": 1, "agentCapabilities": {"loadSession": True}})
        elif "method" in request and "id" in request:
            write(id=request["id"], result={"sessionId": "one"})
