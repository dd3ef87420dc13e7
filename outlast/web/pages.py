"""The console's files. They hold no data, so they need no token."""

import json
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from outlast.client.wording import ADVICE, LIMITS, MAY_STILL_ACT, REASONS, RECEIPT_REASONS, Health

_FOLDER = Path(__file__).with_name("console")
# Not from `mimetypes`, which asks the machine, and some machines say that a script is plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


async def _file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name == "wording.js":
        return _wording()
    for path in _FOLDER.rglob("*"):
        if path.relative_to(_FOLDER).as_posix() == name and path.suffix in _TYPES:
            return FileResponse(path, media_type=_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})
    raise HTTPException(404)


def _wording() -> Response:
    """Serve the tables of `client/wording.py` as a JavaScript module for the console."""
    health = {each.name: each.value for each in Health}
    tables: dict[str, object] = {"HEALTH": health, "ADVICE": ADVICE, "REASONS": REASONS, "LIMITS": LIMITS}
    tables |= {"RECEIPT_REASONS": RECEIPT_REASONS, "MAY_STILL_ACT": MAY_STILL_ACT}
    script = "".join(f"export const {name} = {json.dumps(table)};\n" for name, table in tables.items())
    return Response(script, media_type=_TYPES[".js"], headers={"Cache-Control": "no-cache"})


routes = [Route("/", _file), Route("/console/{name:path}", _file)]
