"""The one kind of error that is shown to a user in place of a traceback."""


class MoeboxError(Exception):
    """Something that the user can mend. `cause` says what happened, with the numbers, and `remedy` what to do next."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"
