import hashlib
import os
import pathlib
import uuid


def unpack(files: dict[str, str]) -> pathlib.Path:
    """Write files to a folder named after their contents: compilers need real files, and cache by their paths."""
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = cache / "exported-kernels" / hashlib.sha256(ascii(files).encode()).hexdigest()[:24]
    for name, text in files.items():
        path = folder / name
        if not path.is_file() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = cache / "exported-kernels" / uuid.uuid4().hex  # other processes may be reading `path`
            draft.write_bytes(text.encode())
            draft.replace(path)
    return folder
