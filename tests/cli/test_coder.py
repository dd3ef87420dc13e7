import re

import pytest

from tests.real import coder
from tests.support.mock_model import PROTOCOLS, MockModel, Step, call


def programmer(request):
    """Each move is made from what the tool before it returned."""
    last = request.results[-1].text if request.results else ""
    match request.replies:
        case 0 | 4:
            return call("shell", command=coder.TEST_COMMAND)
        case 1:
            function = re.search(r"FAILED \S+::test_(ordinal)\b", last)[1]
            return Step("I will find that function.", calls=[call("search", pattern=rf"def {function}\(")])
        case 2:
            path, line = re.search(r"(\S+\.py)\W+(\d+)", last).groups()
            return call("read_file", path=path, offset=int(line), limit=40)
        case 3:
            assert coder.WRONG in last
            return call("edit_file", path=coder.SOURCE, old_string=coder.WRONG, new_string=coder.RIGHT)
    return f"Fixed: {re.search(r'[0-9]+ passed', last)[0]}."


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_coder_mends_a_real_project(sh, sdist, protocol):
    project = coder.unpack_with_fault(sdist, sh.world.workspace)
    assert coder.run_tests(project).returncode == 1
    with MockModel(programmer, key="sk-for-the-coder-test") as mock:
        options = ("--model", f"{protocol}:mock", "--yes", "--id", sh.world.name)
        done = sh("run", coder.AGENT, coder.PROMPT, *options, cwd=project, env=mock.env() | coder.with_our_python())
    assert done.exits(0).out == "Fixed: 455 passed.\n"
    assert {each.protocol for each in mock.requests} == {protocol} and not mock.rejected
    assert coder.run_tests(project).returncode == 0
    assert [each for each in sh.world.ends(sh.world.name) if not each.startswith("model")] == [
        "shell failed tool_error",
        *(f"{tool} completed" for tool in ("search", "read_file", "edit_file", "shell")),
    ]
    sh.world.check(sh.world.name)
