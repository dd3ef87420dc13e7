"""`outlast chat`, on a real terminal."""


def test_a_conversation_is_one_run_and_goes_on_later_with_its_history(sh):
    argv = ("chat", sh.world.agent_file("scripted:echo"), "--id", run := sh.world.name)
    assert "needs a terminal" in sh(*argv).exits(2).err

    for typed in (["never sent\x03", "first\r", "secnd\x1b[D\x1b[Do\r"], ["\x1b[A\x1b[A again\r"]):
        terminal = sh.terminal(*argv)
        for keys in typed:
            terminal.expect(">")
            terminal.type(keys)
            terminal.expect("Done in" if keys.endswith("\r") else "never sent")
        terminal.expect(">")
        terminal.type("\x04")
        terminal.expect(f"--id={run}")
        assert terminal.end() == 0

    said = [entry.message.text for entry in sh.world.check(run).conversation if entry.message.role == "user"]
    assert said == ["first", "second", "first again"]
