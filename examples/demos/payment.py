"""Takes a payment with examples/payments.py, through a SIGKILL and a deploy, and then skips three days.

    pip install '.[web]'
    python examples/demos/payment.py

The model is a script, and this program is the payment provider. All else is real: Temporal, the workers, and the HTTP
API that the provider calls back. Nothing is left on the machine.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

sys.path.insert(0, str(Path(__file__).parents[1]))

from payments import make_agent

from outlast import Client, Worker
from outlast.models import ScriptedModel, call
from outlast.testing import TimeSkippingWorker

OUTLAST = [sys.executable, "-m", "outlast"]
MODEL = ScriptedModel(
    [
        call("charge", customer="c-17", cents=4200),
        call("sleep", duration="3d"),
        call("email", customer="c-17", text="Thank you for paying. Is all well?"),
        "Paid, and followed up.",
    ]
)
received: dict[str, list[dict]] = {"/payments": [], "/emails": []}


class Provider(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        received[self.path].append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_: object) -> None:
        pass


def start(stack: ExitStack, *command: str) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process


def call_back(url: str) -> int:
    with urlopen(Request(url, b'{"status": "paid", "cents": 4200}'), timeout=30) as answer:
        return answer.status


async def show(stack: ExitStack) -> None:
    provider = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Provider))
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    os.environ["PAYMENTS_URL"] = f"http://127.0.0.1:{provider.server_port}"
    async with await Client.connect() as client:
        api = start(stack, *OUTLAST, "serve", "--port", "0")
        os.environ["OUTLAST_PUBLIC_URL"] = api.stdout.readline().decode().partition("#")[0].strip()
        first_worker = start(stack, sys.executable, __file__, "worker")

        turn = await client.send("payments", "Customer c-17 owes $42.")
        status = await turn.run.wait()
        print(f"1. The provider has the payment. The run is {status.state}, until {status.wake_at}.")

        first_worker.kill()
        print("2. The worker is killed with SIGKILL.")

        edited = make_agent(MODEL, days=4)  # The turn keeps the prompt that it began with.
        async with TimeSkippingWorker(edited) as worker:
            print("3. A new version of the agent is deployed.")
            (payment,) = received["/payments"]
            code = await asyncio.to_thread(call_back, payment["notify"])
            print(f"4. The provider calls back over HTTP, and gets {code}.")

            await worker.skip("71h")
            status = await turn.run.status()
            print(f"5. 71 hours later the run is {status.state}, with {len(received['/emails'])} emails sent.")

            await worker.skip("1h")
            print(f"6. An hour after that, it answers: {await turn.result()}")
    print(f"The provider got {len(received['/payments'])} payment and {len(received['/emails'])} email.")


def main() -> None:
    if sys.argv[1:] == ["worker"]:
        asyncio.run(Worker(make_agent(MODEL)).run())
        return
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        for name in ("OUTLAST_STORE", "OUTLAST_PUBLIC_URL", "OUTLAST_WEBHOOK_URL", "TEMPORAL_ADDRESS"):
            os.environ.pop(name, None)  # Time must not be skipped for real runs.
        os.environ |= {"OUTLAST_HOME": home, "TEMPORAL_CONFIG_FILE": os.path.join(home, "none.toml")}
        stack.callback(subprocess.run, [*OUTLAST, "server", "stop"], capture_output=True)
        asyncio.run(show(stack))


if __name__ == "__main__":
    main()
