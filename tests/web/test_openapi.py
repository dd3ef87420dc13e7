"""Schemathesis, against the description that the server gives of itself."""

import asyncio
import collections
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.models import call
from outlast.web import create_app
from tests.support.tools import append
from tests.web.serving import TOKEN, listening, settled

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.timeout(400)
async def test_no_generated_request_gets_a_server_error_or_an_undescribed_answer(api, world, client, serve, start):
    def model(request):
        return call("append", line="a") if request.messages[0].text == "Ask." else "Done."

    await serve(model, tools=[append], approvals={"append": "ask"})
    await settled(api, await start(run=f"{world.name}-ended"))
    await settled(api, await start("Ask.", run=f"{world.name}-waits"))
    app, answers = create_app(client, token=TOKEN, workspace_root=world.folder), collections.Counter()

    async def counted(scope, receive, send):
        async def count(message):
            answers[message.get("status")] += 1
            await send(message)

        await app(scope, receive, count)

    async with listening(counted) as url:
        process = world.spawn(
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{url}/v1/openapi.json", "--url", url),
            *("--header", f"Authorization: Bearer {TOKEN}", "--checks", CHECKS, "--phases", "coverage,fuzzing"),
            *("--seed", 9, "--max-examples", 5, "--no-shrink", "--generation-database", "none"),
            *("--suppress-health-check", "all", "--warnings", "off", "--request-timeout", 60),
            env={
                "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py")),
                "FUZZED_AGENT": world.name,
                "NO_PROXY": "127.0.0.1",
            },
            stdout=subprocess.PIPE,
            text=True,
        )
        report, _ = await asyncio.to_thread(process.communicate)
    print(report, answers)
    assert process.returncode == 0
    assert min(answers[each] for each in (200, 202, 400, 409)) >= 10
    assert not [each for each in answers if each and each >= 500]
    assert not [each for each in await client.runs(all=True) if each.state == "error"]
