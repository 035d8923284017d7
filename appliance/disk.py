"""What to tell the owner of a disk that refuses a write."""

import errno
import os
from pathlib import Path

from appliance.errors import StatusError
from appliance.outage import Outage

FULL = "free some space on its disk, such as with `moebox rm NAME`"
REMEDIES = {
    errno.ENOSPC: FULL,
    errno.EDQUOT: FULL,
    errno.EROFS: "mount its disk for writing. If the kernel made it read-only, `dmesg` says why",
    errno.EACCES: "run Moebox as the data folder's owner, or mend that with `chown -R` and `chmod -R u+w`",
}


class DiskFault(Outage, StatusError):
    status = 507

    @classmethod
    def of(cls, deed: str, error: OSError) -> "DiskFault":
        """`deed` is what could not be done, such as "write FILE"."""
        remedy = REMEDIES.get(error.errno or 0, "check the path, its permissions and its disk")
        return cls(f"cannot {deed} ({error.strerror or error})", remedy)


def require_writable(*paths: Path) -> None:
    """Of those that are there. It writes nothing."""
    for path in paths:
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            number = errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES
            raise DiskFault.of(f"write to {path}", OSError(number, os.strerror(number)))
