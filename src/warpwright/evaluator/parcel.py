"""What another machine needs in order to judge as this one would: the same code, and the problem's files."""

import hashlib
import zlib
from base64 import b64decode, b64encode
from functools import cache
from importlib import metadata
from pathlib import Path

from warpwright.errors import UsageError
from warpwright.records import Record

MAX_BYTES, MAX_FILES = 256 << 20, 10_000


@cache
def version() -> str:
    """The release, and a hash of the code that verdicts depend on: two commits may share a release's number."""
    package = Path(__file__).parents[1]
    paths = [package / "records.py", package / "candidates/warpkit.py"]
    paths += [path for part in ("evaluator", "problems") for path in sorted((package / part).rglob("*.py"))]
    code = hashlib.sha256(b"\0".join(path.read_bytes().replace(b"\r\n", b"\n") for path in paths))
    try:
        release = metadata.version("warpwright")
    except metadata.PackageNotFoundError:  # run from a checkout
        release = "0"
    return f"{release}+{code.hexdigest()[:8]}"


class Parcel(Record):
    """A problem's files, compressed, by their absolute paths on the machine that sends them."""

    files: dict[str, str]

    def unpack(self, root: Path) -> None:
        for name, packed in self.files.items():
            path = root / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(zlib.decompress(b64decode(packed)))


def pack(location: Path) -> Parcel:
    try:
        paths, size = [], 0
        for path in _files(location):
            paths.append(path)
            size += path.stat().st_size
            if size > MAX_BYTES or len(paths) > MAX_FILES:
                limits = f"{MAX_BYTES >> 20} MiB in {MAX_FILES:,} files"
                raise UsageError(f"{location}: a problem that is sent to another machine may have at most {limits}")
        return Parcel(files={str(path): b64encode(zlib.compress(path.read_bytes(), 1)).decode() for path in paths})
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def _files(location: Path) -> list[Path]:
    return [location]
