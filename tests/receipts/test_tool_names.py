"""How the plugin finds a tool of Pydantic AI, and calls the functions that go with it."""

import pydantic_ai
from pydantic import BaseModel

from outlast.receipts import receipt
from outlast.receipts.arguments import call_with
from outlast.receipts.frameworks import Subject
from outlast.receipts.naming import Naming


class Invoice(BaseModel):
    number: int


def test_a_marked_tool_is_known_by_its_own_name_and_its_key_gets_its_types():
    theirs = pydantic_ai.Agent()

    @theirs.tool(name="settle_invoice")
    @receipt(key=lambda ctx, invoice: invoice.number)
    def function(ctx: pydantic_ai.RunContext, invoice: Invoice) -> None: ...

    (naming := Naming((), {}, {}, "ask")).learn(())
    subject = Subject("settle_invoice", [{"number": "7"}], is_pydantic_ai=True)

    assert naming.is_named(subject.name)
    assert call_with(naming.options(subject.name).key, subject, subject.values, naming.tools[subject.name]) == 7
