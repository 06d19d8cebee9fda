"""What another machine needs in order to judge as this one would: the same code, and the problem's files."""

import hashlib
import os
import zlib
from base64 import b64decode, b64encode
from functools import cache
from pathlib import Path

from warpwright import __version__
from warpwright.errors import UsageError
from warpwright.records import Record

MAX_BYTES = 256 << 20


@cache
def version() -> str:
    """The release, and a hash of the code that verdicts depend on: two commits may share a release's number."""
    package = Path(__file__).parents[1]
    paths = [package / "records.py", package / "candidates/warpkit.py"]
    paths += [path for part in ("evaluator", "problems") for path in sorted((package / part).rglob("*.py"))]
    code = hashlib.sha256(b"\0".join(path.read_bytes().replace(b"\r\n", b"\n") for path in paths))
    return f"{__version__}+{code.hexdigest()[:8]}"


class Parcel(Record):
    """A problem's files, compressed, by their absolute paths on the machine that sends them."""

    files: dict[str, str]

    def unpack(self, root: Path) -> None:
        for name, packed in self.files.items():
            path = Path(f"{root}{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(zlib.decompress(b64decode(packed)))


def pack(location: Path) -> Parcel:
    from warpwright.problems.paths import files_read

    paths = {Path(os.path.abspath(path)) for path in files_read(location)}
    try:
        if sum(path.stat().st_size for path in paths) > MAX_BYTES:
            raise UsageError(
                f"{location}: a problem for another machine may have at most {MAX_BYTES >> 20} MiB of files"
            )
        files = {str(path): b64encode(zlib.compress(path.read_bytes(), 1)).decode() for path in paths}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    return Parcel(files=files)
