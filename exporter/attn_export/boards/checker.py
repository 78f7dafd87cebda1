"""check.pyz: the runtime package as a zip application."""

import io
import zipfile
from pathlib import Path

import attn_runtime

_MAIN = """\
from pathlib import Path

from attn_runtime.cli import main

raise SystemExit(main(own_bundle=Path(__file__).parent.parent))
"""


def checker_bytes() -> bytes:
    package = Path(attn_runtime.__file__).parent
    files = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    members = {"__main__.py": _MAIN.encode()} | {
        path.relative_to(package.parent).as_posix(): path.read_bytes() for path in files
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            # A fixed date, so fixed bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
