"""The one reader of the YAML that people write: config files, machine files, profiles and rule files.

A frozen dataclass is the schema. Every scalar is taken as text and judged by its field's type, so YAML's own guesses
(that `550.120` is a number, or `no` a boolean) never apply.
"""

import dataclasses
import difflib
import functools
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Generic, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from engine.errors import MoeboxError
from engine.settings import MAX_YAML_CHARS
from engine.units import format_bytes

T = TypeVar("T")

MAX_DEPTH = 16
MAX_VALUES = 100_000  # with every alias written out
FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Neither of these can be part of a value: a code fence, and tabs that begin a line which has no key.
FILLER = re.compile(r"^(```\w* *$|\t[ \t]*+(?=#|$))", re.MULTILINE)
# Only without spaces, and without a block of text whose own tabs would change, is it clear what tabs indent.
NEEDS_SPACES = re.compile(r"^\t*+ ++[^#\s]|\s[|>][\d+-]{0,2}(?: ++#.{0,200}+)?[ \t]*+$", re.MULTILINE)
# A block of text whose first line begins with a tab. That is YAML, and libyaml refuses it.
TAB_FIRST = re.compile(r"[|>][+-]?(?: ++#.{0,200}+)?[ \n]++(?<= )\t")
# Where a space gives a line its place or sets off a value. To YAML, these others are letters.
WIDE_SPACE = re.compile(r"[ \t]*+(?:-|(?:- ++)?\w++:)?([^\S \t]|[\u200b\u2060\ufeff])")
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Open:
    """Marks a schema that has other programs' keys too. Those are skipped, unless they look like a misspelling."""


def read_text(path: Path, max_bytes: int, remedy: str) -> str:
    """The text of a file that a user has written."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise MoeboxError(f"{path} is larger than {format_bytes(max_bytes)}", remedy)
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise MoeboxError(f"cannot read {path} ({error.strerror})", remedy) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MoeboxError(f"{path}, line {line}: this is not UTF-8 text", "save the file as UTF-8") from None


def read_yaml_text(path: Path) -> str:
    return read_text(path, MAX_YAML_CHARS, "give the path of a YAML file")


class Document(Generic[T]):
    """`value` is the text, read as a `kind`. Where it leaves out a key, `defaults` supplies it."""

    def __init__(self, text: str, source: str, kind: type[T], defaults: T | None = None) -> None:
        self.source = source
        self._lines: dict[tuple[int, str], int] = {}
        self._count = 0
        self.value: T = self._build(self._compose(text), kind, "the file", defaults)

    def line(self, part: object, key: str = "") -> int:
        """Where one of the dataclasses within `value` begins, or where it has `key`."""
        return self._lines[id(part), key]

    def error(self, part: object, cause: str, remedy: str, key: str = "") -> MoeboxError:
        return self.error_at(self.line(part, key), cause, remedy)

    def error_at(self, line: int, cause: str, remedy: str) -> MoeboxError:
        return MoeboxError(f"{self.source}, line {line}: {cause}", remedy)

    def _compose(self, text: str) -> yaml.Node:
        text = FILLER.sub("", text)
        if not NEEDS_SPACES.search(text):
            text = re.sub(r"(?m)^\t+", lambda tabs: tabs[0].expandtabs(2), text)
        if control := re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", text):
            line = text.count("\n", 0, control.start()) + 1
            raise self.error_at(line, f"{control[0]!a} is not text", "give a YAML file, saved as UTF-8")
        loader = yaml.SafeLoader if TAB_FIRST.search(text) else FAST_LOADER
        lines = dict(enumerate(text.splitlines()))  # those within a value are taken out as the parser passes them
        try:
            self._check_events(yaml.parse(text, loader), lines)
            self._check_spaces(lines)
            roots = [root for root in yaml.compose_all(text, loader) if root.tag != NULL]
        except yaml.MarkedYAMLError as error:
            at = _line(error.problem_mark)
            self._check_spaces({index: line for index, line in lines.items() if index < at})
            remedy = "line up the keys of one level, and close every quote and bracket"
            if "escape" in str(error.problem):
                remedy = "between double quotes, write a backslash twice"
            elif re.match(" *\t", lines.get(at - 1, "")):
                raise self.error_at(at, "this is indented with a tab", "indent it with spaces") from None
            cause = f"this is not valid YAML ({error.problem}"
            if error.context_mark and error.context:
                cause += f", {error.context} from line {_line(error.context_mark)}"
            raise self.error_at(at, f"{cause})", remedy) from None
        if not roots:
            raise MoeboxError(f"{self.source} is empty", "check that it was saved, and is not all comments")
        if len(roots) > 1:
            raise self.error_at(_line(roots[1].start_mark), "a second document begins", "remove the `---` above it")
        root: yaml.Node = roots[0]
        return root

    def _check_events(self, events: Iterable[Any], lines: dict[int, str]) -> None:
        """This comes first because libyaml builds a tree by recursion, with no limit."""
        depth = 0
        for event in events:
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self.error_at(_line(event.start_mark), f"this nests over {MAX_DEPTH} deep", "flatten it")
            if (tag := getattr(event, "tag", None)) and not re.fullmatch(r"tag:yaml.org,2002:\w+", tag):
                raise self.error_at(_line(event.start_mark), f"{tag!r:.80} is a YAML tag", "remove it, or quote it")
            if isinstance(event, yaml.ScalarEvent) and event.style:  # quoted, or a block
                end: Any = event.end_mark
                for index in range(_line(event.start_mark), end.line + bool(end.column)):
                    lines.pop(index, None)

    def _check_spaces(self, lines: Mapping[int, str]) -> None:
        for index, line in lines.items():
            if found := WIDE_SPACE.match(line):
                name = f"U+{ord(found[1]):04X} ({unicodedata.name(found[1]).lower()})"
                raise self.error_at(index + 1, f"{name} stands where a plain space belongs", "type spaces in its place")

    def _build(self, node: yaml.Node, kind: Any, name: str, defaults: object = None) -> Any:
        self._spend(node)
        if get_origin(kind) in (Union, UnionType):
            # None is what a key gets by being left out. Of the others, the node's own shape chooses.
            kinds = [each for each in get_args(kind) if each is not NoneType]
            kind = next((each for each in kinds if isinstance(node, _shape(each))), kinds[0])
        if kind is object:
            return None
        if dataclasses.is_dataclass(kind):
            return self._record(node, kind, name, defaults)
        if get_origin(kind) is Mapping:
            entries = self._entries(node, name).items()
            return {key: self._build(value, get_args(kind)[1], key) for key, (_, value) in entries}
        if get_origin(kind) is tuple:
            if not isinstance(node, yaml.SequenceNode):
                raise self._wrong(node, f"{name} is not a list", "start each item with `- `, or write [a, b]")
            return tuple(self._build(item, get_args(kind)[0], f"an item of {name}") for item in node.value)
        return self._scalar(node, kind, name)

    def _record(self, node: yaml.Node, kind: Any, name: str, defaults: object) -> Any:
        fields = _fields(kind)
        values = dict(vars(defaults)) if defaults else {}
        entries = self._entries(node, name)
        for key, (key_node, value) in entries.items():
            if key in fields:
                field, hint = fields[key]
                if value.tag != NULL:
                    values[field.name] = self._build(value, hint, key)
                elif not value.value and hint is not object and _shape(hint) is yaml.ScalarNode:
                    # A list or a block may be empty, but a missing value could widen a rule, or keep a default, unseen.
                    raise self._wrong(key_node, f"{key} has no value", "give it one, or remove the key")
            elif not issubclass(kind, Open) or difflib.get_close_matches(key.lower(), fields, cutoff=0.75):
                raise self._wrong(key_node, f"{key!r:.80} is not a key of {name}", suggestion(key, fields))
        if missing := [
            key
            for key, (field, _) in fields.items()
            if field.name not in values and field.default is field.default_factory is dataclasses.MISSING
        ]:
            keys = ", ".join(f"`{key}:`" for key in missing)
            raise self._wrong(node, f"{name} has no {' and no '.join(missing)}", f"add {keys} with a value")
        record = kind(**values)
        self._lines[id(record), ""] = _line(node.start_mark)
        self._lines |= {(id(record), key): _line(key_node.start_mark) for key, (key_node, _) in entries.items()}
        return record

    def _entries(self, node: yaml.Node, name: str, merges: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._wrong(node, f"{name} has no keys", "write `key: value`, with a space after the colon")
        if merges > MAX_DEPTH:
            raise self._wrong(node, f"this merges over {MAX_DEPTH} deep", "write it out in place of `<<`")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value in node.value:
            self._spend(key_node)
            if key_node.tag == MERGE:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._spend(other)
                    for key, entry in self._entries(other, "what `<<` merges", merges + 1).items():
                        merged.setdefault(key, entry)
            elif (key := self._scalar(key_node, str, "a key")) in own:
                first = _line(own[key][0].start_mark)
                raise self._wrong(key_node, f"{key!r:.80} is given twice, first on line {first}", "keep one")
            else:
                own[key] = key_node, value
        return merged | own

    def _scalar(self, node: yaml.Node, kind: Any, name: str) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._wrong(node, f"{name} is not a single value", "if it is text, put it in quotes")
        try:
            return _adapter(kind).validate_python(node.value)
        except ValidationError as error:
            mistake = error.errors()[0]
        remedy = re.sub(r"^(Input|String)", "it", mistake["msg"]).removeprefix("Value error, ").split(", unable")[0]
        if mistake["type"] == "literal_error":
            remedy = suggestion(node.value, get_args(kind))
        raise self._wrong(node, f"{name} cannot be {node.value!r:.80}", remedy)

    def _spend(self, node: yaml.Node) -> None:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._wrong(node, f"with its aliases, the file has over {MAX_VALUES:,} values", "shorten it")

    def _wrong(self, node: yaml.Node, cause: str, remedy: str) -> MoeboxError:
        return self.error_at(_line(node.start_mark), cause, remedy)


def suggestion(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    known = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:80].lower(), known, n=1)
    return f"did you mean {known[close[0]]}?" if close else otherwise or f"use one of {', '.join(known.values())}"


def _shape(kind: Any) -> type[yaml.Node]:
    if dataclasses.is_dataclass(kind) or get_origin(kind) is Mapping:
        return yaml.MappingNode
    return yaml.SequenceNode if get_origin(kind) is tuple else yaml.ScalarNode


def _line(mark: Any) -> int:
    return int(mark.line) + 1


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[dataclasses.Field[Any], Any]]:
    """By key. A field named after one of Python's keywords ends in an underscore, and its key does not."""
    hints = get_type_hints(kind, include_extras=True)
    return {field.name.removesuffix("_"): (field, hints[field.name]) for field in dataclasses.fields(kind)}


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
