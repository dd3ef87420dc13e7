"""Reading `[stages.NAME]`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from outlast.agent.edges import NextEdges, WayOut, check_graph
from outlast.agent.files import prompt_of
from outlast.agent.models import Models
from outlast.agent.regions import OwnRegion, RegionForResults, RegionNames, Regions
from outlast.agent.tables import Context, Many, Omittable, Table, named_tables, naming, read_table
from outlast.agent.toolbox import Approval, Toolbox
from outlast.agent.values import BadValueError, Choice, Count, Flag, Trimmed, Words, count
from outlast.core.spec import CONVERSATION, END, FanOut, ModelSpec, RecordedRule, StageSpec
from outlast.errors import UsageError


class FanOutTable(Table):
    agent: Any = None
    prompt: Words = "{item}"
    items: Many[Words] = ()
    region: OwnRegion = ""
    glob: Trimmed[Words] = ""
    into: RegionForResults = CONVERSATION
    concurrency: Omittable[Count] = None
    on_failure: Choice[Literal["report", "fail"]] = "report"

    @model_validator(mode="after")
    def _gives_distinct_tasks(self) -> Self:
        if len(self.model_fields_set & {"items", "region", "glob"}) != 1:
            raise BadValueError("needs exactly one of `items`, `region` and `glob`.")
        if "{item}" not in self.prompt:
            raise BadValueError("every item would get the same task. Put {item} in it.", ".prompt")
        if "items" in self.model_fields_set and not self.items:
            raise BadValueError("the list is empty. Add an item.", ".items")
        # Windows' rules know both kinds of slash, so this holds on any worker.
        if (path := PureWindowsPath(self.glob)).anchor or ".." in path.parts or "\0" in self.glob:
            raise BadValueError('must stay inside the workspace, as "src/**/*.py" does.', ".glob")
        return self


def _tool_pattern(value: object, info: Context) -> str:
    toolbox: Toolbox = info.context["toolbox"]
    if toolbox.sleep and isinstance(value, str) and value.strip().lower() == "sleep":
        return "sleep"
    if not isinstance(value, str) or value.strip().lower() != "ask_user":
        return toolbox.pattern(value)
    if not toolbox.ask_user:
        raise BadValueError("the agent has no such tool. Add it to `tools`.")
    return "ask_user"


class StageTable(Table):
    """`[stages.NAME]`. Its fields of type `Any` are read later, in the same way as the agent's own."""

    prompt: Any = ""
    prompt_file: Any = None
    model: Any = None
    params: Any = None
    tools: Many[Annotated[str, PlainValidator(_tool_pattern)]] = ()
    approvals: Any = None
    regions: RegionNames = ()
    max_iterations: Omittable[Count] = None
    max_visits: Omittable[Count] = None
    stuck_after: Omittable[Annotated[int, PlainValidator(lambda value: count(value, least=2))]] = None
    interactive: Flag = False
    next: NextEdges = ()
    on_error: Omittable[WayOut] = None
    on_max_iterations: Omittable[WayOut] = None
    on_stuck: Omittable[WayOut] = None
    fan_out: Omittable[FanOutTable] = None

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.on_max_iterations and self.max_iterations is None:
            raise BadValueError("the stage has no `max_iterations`. Set that too.", ".on_max_iterations")
        if self.stuck_after and not self.on_stuck:
            raise BadValueError("the stage has no `on_stuck`. Name where it should go then.", ".stuck_after")
        into = self.fan_out.into if self.fan_out else CONVERSATION
        if "regions" in self.model_fields_set and into not in (*self.regions, CONVERSATION):
            raise BadValueError(f"the stage must see `{into}` to merge it. Add it.", ".regions")
        return self


@dataclass
class Stages:
    """Reads stages against the rest of their agent."""

    folder: Path
    models: Models
    agents_models: tuple[ModelSpec, ...]
    toolbox: Toolbox
    regions: Regions
    approvals: dict[str, dict[str, Approval]] = field(default_factory=dict)
    """The approval rules by stage, including those that are functions."""

    def read(self, tables: object) -> dict[str, StageSpec]:
        named = named_tables(tables, "stages")
        stages = {}
        for name, given in named.items():
            where = f"stages.{name}"
            if name.lower() == END:
                raise UsageError(f"`{where}`: an edge to `{END}` completes the turn. Give the stage another name.")
            table = read_table(StageTable, given, where, stages=named, regions=self.regions, toolbox=self.toolbox)
            stages[name] = self._stage(name, table, where)
        check_graph(stages)
        return stages

    def _stage(self, name: str, table: StageTable, where: str) -> StageSpec:
        models = self.models.read(table.model, f"{where}.model") if "model" in table.model_fields_set else ()
        if "params" in table.model_fields_set:
            models = self.models.with_params(models or self.agents_models, table.params, f"{where}.params")
        self.approvals[name] = self.toolbox.approvals(table.approvals, f"{where}.approvals")
        fields = table.fields_but("prompt", "prompt_file", "model", "params", "approvals")
        if "tools" in fields:
            fields["tools"] = tuple(dict.fromkeys(table.tools))
        if "regions" in fields:
            fields["regions"] = tuple(each for each in table.regions if each != CONVERSATION)
        if table.fan_out:
            fields["fan_out"] = self._fan_out(table.fan_out, f"{where}.fan_out")
        prompt = prompt_of(table.prompt, table.prompt_file, self.folder, f"{where}.")
        return StageSpec(prompt=prompt, models=models, approvals=policies(self.approvals[name]), **fields)

    def _fan_out(self, table: FanOutTable, where: str) -> FanOut:
        with naming(f"`{where}.agent`"):
            if not (child := self.toolbox.subagent(table.agent)):
                raise UsageError('name the agent that takes each item, such as "worker.toml".')
        return FanOut(agent=child.name, **table.fields_but("agent"))


def policies(rules: Mapping[str, Approval]) -> dict[str, RecordedRule]:
    """Return the rules as a spec records them, with `by_arguments` in place of each function."""
    return {pattern: rule if isinstance(rule, str) else "by_arguments" for pattern, rule in rules.items()}
