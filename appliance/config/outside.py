"""Lists what a config file needs from the host, so that the installer can show just that to a container.

Usage: python -m appliance.config.outside FILE. Each line of the output is KIND=VALUE.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from appliance.config.file import VARIABLE, Reader, is_inline
from appliance.config.schema import Secret, given
from appliance.settings.files import FROM_FILE
from engine.errors import EXIT_REFUSED, MoeboxError


def needs(reader: Reader) -> Iterator[tuple[str, object]]:
    config = reader.config
    yield from reader.launch().model_dump(exclude_none=True).items()
    for secret in (*given(config.daemon).values(), *config.keys):
        if isinstance(secret, Secret) and secret.file is not None:
            yield "file", reader.path(secret.file)
        if isinstance(secret, Secret) and secret.env and VARIABLE.fullmatch(secret.env):
            yield "env", secret.env
    for model in config.models:
        if (ref := reader.source(model)).is_local:
            yield "model", ref.location
        for name, text in given(model.settings).items():
            if name in FROM_FILE and not is_inline(text):
                yield "file", reader.path(text)


if __name__ == "__main__":
    try:
        for kind, value in needs(Reader(Path(sys.argv[1]))):
            print(kind, str(value).replace("\n", r"\n"), sep="=")
    except MoeboxError as error:
        print(f"moebox: {error}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
