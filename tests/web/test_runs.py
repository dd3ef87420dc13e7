"""Starting, steering and looking at runs over HTTP."""

import asyncio
import base64

from outlast import Agent, Worker, tool
from outlast.models import ScriptedModel, call
from tests.support.tools import append, look
from tests.support.world import until
from tests.web.serving import refusal, settled


def echo(request):
    return request.messages[-1].text


async def test_a_run_is_started_answered_and_continued(api, world, client, serve, start):
    await serve([call("append", line="a"), "Done.", "Again."], tools=[append], approvals={"append": "ask"})
    run = await start(run=world.name, context={"tenant": "acme"}, labels={"team": "billing"}, by="ops", priority=1)
    record = (await client.run(world.name)._stored()).record
    assert (record.context, record.labels, record.priority) == ({"tenant": "acme"}, {"team": "billing"}, 1)

    status = await settled(api, run)
    assert (status["state"], status["health"]["word"]) == ("waiting_approval", "needs approval")
    answer = {"call": status["pending"][0]["call"], "by": "ops", "why": "fine"}
    assert (await api.post(f"{run}/approve", json=answer)).status_code == 202
    assert refusal(await api.post(f"{run}/deny", json=answer)) == (409, "conflict")
    assert (await settled(api, run))["result"] == "Done."
    assert world.lines() == ["a"]
    (resolved,) = world.events(world.name, "input.resolved")
    assert (resolved.by, resolved.detail) == ("ops", "fine")

    sent = await api.post(f"{run}/send", json={"message": "More."})
    status = await settled(api, run)
    assert (status["result"], status["turn"]) == ("Again.", 2)
    said = [each.command for event in world.events(world.name) for each in event.messages or ()]
    assert said[-1] == sent.headers["Outlast-Command"]
    assert status | {"operations": []} == (await client.run(world.name).status()).plain() | {"operations": []}
    world.check(world.name)


async def test_each_decision_reaches_the_run(api, world, serve, start):
    tries = []

    @tool
    def pay() -> None:
        tries.append(1)
        raise ConnectionError

    script = [call("append", line="a"), call("pay"), call("ask_user", question="More?"), "Paid."]
    await serve(script, tools=[append, pay, "ask_user"], approvals={"append": "ask"}, limits={"max_steps": 3})
    run = await start(run=world.name)

    async def decide(kind, command, **fields):
        (pending,) = (await settled(api, run))["pending"]
        assert pending["kind"] == kind
        named = {"call": pending["call"]} if command in ("deny", "resolve") else {}
        answer = await api.post(f"{run}/{command}", json=named | fields)
        assert answer.status_code == 202, answer.text
        return pending

    await decide("approval", "deny", why="No.")
    first = await decide("uncertain", "resolve", outcome="retry")
    await settled(api, run)
    stale = {"call": first["call"], "outcome": "retry", "step": first["step"]}
    assert refusal(await api.post(f"{run}/resolve", json=stale)) == (409, "conflict")
    await decide("uncertain", "resolve", outcome=" Done ", result="paid")
    question = (await settled(api, run))["pending"][0]["call"]
    await decide("question", "send", message="No.", call=question)
    assert refusal(await api.post(f"{run}/send", json={"message": "Yes.", "call": question})) == (409, "conflict")
    await settled(api, run)
    for too_much in ({"duration": 1e308}, {"cost_usd": 1e308}, {"duration": "soon"}):
        assert refusal(await api.post(f"{run}/extend", json=too_much)) == (400, "invalid")
    assert refusal(await api.post(f"{run}/extend", json={"call": "max_tokens"})) == (409, "conflict")
    await decide("limit", "extend", steps=5, duration="5m", call="max_steps")

    assert (await settled(api, run))["result"] == "Paid."
    assert (world.lines(), len(tries)) == ([], 2)


async def test_a_run_is_paused_resumed_interrupted_and_cancelled(api, world, serve, start):
    await serve(lambda request: call("look", line="x", gate=f"gate{request.replies}"), tools=[look])
    run = await start()
    await world.until_line("x", "looks")

    await api.post(f"{run}/pause")
    world.open_gate("gate0")
    assert (await settled(api, run))["state"] == "paused"
    await api.post(f"{run}/resume")
    await until(lambda: len(world.lines("looks")) == 2)
    assert (await api.get(run, params={"wait": 0.05})).json()["state"] == "running"
    await api.post(f"{run}/interrupt")
    assert (await settled(api, run))["state"] == "interrupted"
    await api.post(f"{run}/send", json={"message": "On."})
    await api.post(f"{run}/cancel", json={"why": "enough"})
    assert (await settled(api, run))["state"] == "cancelled"


async def test_a_post_repeated_with_its_key_is_applied_once(api, world, serve):
    await serve(echo)
    body, key = {"agent": world.name, "message": "One."}, {"Idempotency-Key": '"order 17/a"'}
    answers = await asyncio.gather(*(api.post("/v1/runs", json=body, headers=key) for _ in range(5)))
    (run,) = {each.json()["run"] for each in answers}
    await settled(api, f"/v1/runs/{run}")
    assert (await api.post("/v1/runs", json=body, headers=key)).json()["result"] == "One."
    assert refusal(await api.post("/v1/runs", json=body | {"message": "Two."}, headers=key)) == (409, "conflict")

    for _ in range(2):
        await api.post(f"/v1/runs/{run}/send", json={"message": "Two."}, headers={"Idempotency-Key": "second"})
        assert (await settled(api, f"/v1/runs/{run}"))["turn"] == 2
    assert (await api.post("/v1/runs", json=body)).json()["run"] != run


async def test_only_an_agent_that_a_worker_serves_is_started(api, world):
    def agent(name):
        return Agent(name=name, model=ScriptedModel(echo))

    async def listed():
        return [each["name"] for each in (await api.get("/v1/agents")).json()["items"]]

    async def started(name):
        return await api.post("/v1/runs", json={"agent": name, "message": "Hi."})

    assert refusal(await started("one")) == (409, "not_served")
    async with Worker(agent("one"), agent("two"), task_queue=f"shared/{world.name}", grace=0):
        assert await listed() == ["one", "two"]
        assert (await settled(api, f"/v1/runs/{(await started('two')).json()['run']}"))["result"] == "Hi."
        assert "served: one, two" in (await started("three")).json()["error"]["message"]
    assert await listed() == []
    async with Worker(agent("one"), task_queue=f"shared/{world.name}", grace=0):
        assert await listed() == ["one"]
    assert len((await api.get("/v1/runs?all=true")).json()["items"]) == 1


async def test_a_run_whose_worker_has_gone_can_still_be_cancelled(api, world, start):
    agent = Agent(name=world.name, model=ScriptedModel([call("ask_user", question="?")]), tools=["ask_user"])
    async with Worker(agent, grace=0):
        await settled(api, run := await start())
    assert (await api.post(f"{run}/cancel")).json()["state"] == "cancelled"


async def test_attachments_and_history_reach_the_model(api, serve, start):
    seen = []
    await serve(lambda request: seen.append(request.messages) or "Seen.")
    data = bytes(range(250, 256)) + b"x"
    attachments = [
        {"media_type": "Image/PNG", "data": base64.b64encode(data).decode()},
        {"name": "a.bin", "data": base64.urlsafe_b64encode(data).decode().rstrip("=") + "\r\n"},
    ]
    history = [{"role": "user", "content": "Before."}, {"role": "assistant", "content": "Yes."}]
    await settled(api, await start(attachments=attachments, history=history))

    assert [each.text for each in seen[0]] == ["Before.", "Yes.", "Go."]
    assert [(each.type, each.data) for each in seen[0][-1].parts[1:]] == [("image", data), ("file", data)]


async def test_lists_come_in_pages_and_the_inbox_clips_nothing(api, world, serve, start):
    line = "long " * 500
    child = Agent(
        name="helper",
        description="Helps.",
        model=ScriptedModel([call("append", line=line)]),
        tools=[append],
        approvals={"append": "ask"},
    )
    await serve(lambda request: "Done." if echo(request) == "End." else call("helper", task="Go."), tools=[child])
    for number in range(5):
        await settled(
            api,
            await start(
                "End." if number < 3 else "Ask.", run=f"{world.name}-{number}", labels={"odd": str(number % 2)}
            ),
        )

    async def every(path, **params):
        found, after = [], {}
        while after is not None:
            page = (await api.get(path, params=params | after)).json()
            assert 0 < len(page["items"]) <= params["limit"]
            found, after = found + page["items"], page["next"] and {"after": page["next"]}
        return found

    runs = [each["run"][-1] for each in await every("/v1/runs", all=True, agent=world.name, limit=2)]
    assert runs == list("43210")
    assert [each["run"][-1] for each in await every("/v1/runs", state=" Complete", label="odd=0", limit=1)] == [
        "2",
        "0",
    ]
    assert [each["agent"] for each in await every("/v1/runs", parent=f"{world.name}-3", limit=9)] == ["helper"]
    inbox = await every("/v1/inbox", limit=1)
    assert [(each["run"][-1], each["pending"][0]["arguments"]) for each in inbox] == [
        ("3", {"line": line}),
        ("4", {"line": line}),
    ]


async def test_the_log_is_paged_backwards_and_forwards(api, world, serve, start):
    await serve([*(call("look", line=str(each)) for each in range(4)), "Done."], tools=[look])
    await settled(api, run := await start(run=world.name))
    log = [each.plain() for each in world.events(world.name)]

    for direction, place in (("before", {}), ("after", {"after": 0})):
        pages = []
        while place is not None:
            page = (await api.get(f"{run}/events", params={"limit": 6} | place)).json()
            pages.insert(0 if direction == "before" else len(pages), page["items"])
            place = page["next"] and {direction: page["next"]}
        assert [event for page in pages for event in page] == log
        assert len(pages) == -(-len(log) // 6) > 2
    for place in ({"before": 1}, {"after": 10**6}):
        assert (await api.get(f"{run}/events", params=place)).json() == {"items": [], "next": None}
