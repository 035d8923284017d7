"""One flag for each of a model's settings, derived from the Settings class."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from engine.errors import MoeboxError
from engine.settings import MAX_TEMPLATE_CHARS, Settings, flag_name, parse_settings

FROM_FILE = "chat_template"  # the flag names a file, and the setting is its text


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `settings: Settings` parameter with the flags that fill it."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in Settings.model_fields if (value := arguments.pop(name)) is not None}
        if FROM_FILE in given:
            given[FROM_FILE] = _read_template(Path(given[FROM_FILE]))
        command(settings=parse_settings(given), **arguments)

    own = [each for each in inspect.signature(command, eval_str=True).parameters.values() if each.name != "settings"]
    parameters = [*own, *map(_flag, Settings.model_fields)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(name: str) -> inspect.Parameter:
    """Every flag is taken as text, so that Settings alone judges it."""
    field = Settings.model_fields[name]
    choices = get_args(get_args(field.annotation)[0])
    metavar = "FILE" if name == FROM_FILE else "|".join(choices) or "N"
    option = typer.Option(flag_name(name), help=field.description, metavar=metavar)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
    )


def _read_template(path: Path) -> str:
    remedy = f"give {flag_name(FROM_FILE)} a Jinja template, saved as UTF-8"
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_TEMPLATE_CHARS + 1)
    except OSError as error:
        raise MoeboxError(f"cannot read {path} ({error.strerror})", remedy) from error
    except UnicodeDecodeError as error:
        raise MoeboxError(f"{path} is not UTF-8 text", remedy) from error
