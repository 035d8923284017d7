"""The tools of OpenAI's responses. A model knows only functions, so the other kinds are shown to it as functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from engine.server.protocols.fields import Fields, ToolList, by_type
from engine.server.protocols.tools import Function, Hosted, Name, Offered
from engine.text.replies.format import Tool


class Syntax(Fields):
    inert = Fields.inert | {"syntax"}

    definition: str = ""


class Custom(Offered):
    """Takes free text, which becomes a function's one argument."""

    name: Name
    description: str = ""
    format: Syntax = Syntax()

    def tool(self) -> Tool:
        grammar = f", in this grammar:\n{self.format.definition}" if self.format.definition else ""
        text = {"type": "string", "description": f"The tool's whole input as plain text{grammar}"}
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return Tool(self.name, self.description, schema)


class Namespace(Fields):
    name: Name
    description: str = ""
    tools: ToolList[
        Annotated[Function | Custom | Hosted, by_type("function", Hosted, function=Function, custom=Custom)]
    ]


Declared = Annotated[
    Function | Custom | Namespace | Hosted,
    by_type("function", Hosted, function=Function, custom=Custom, namespace=Namespace),
]


@dataclass(frozen=True)
class Offer:
    tool: Tool  # as the model sees it
    declared: Function | Custom
    namespace: str | None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def flatten(tools: Sequence[Declared], namespace: Namespace | None = None) -> Iterator[Offer | Hosted]:
    """A namespace's description is shown once, before that of its first tool."""
    space, preface = (namespace.name, namespace.description) if namespace else (None, "")
    for each in tools:
        if isinstance(each, Namespace):
            yield from flatten(each.tools, each)
        elif isinstance(each, Hosted):
            yield each
        else:
            description, preface = "\n\n".join(filter(None, [preface, each.description])), ""
            yield Offer(replace(each.tool(), name=flat_name(space, each.name), description=description), each, space)
