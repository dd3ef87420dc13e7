"""The console's files. They hold no data, so they need no token."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("console")
# Not from `mimetypes`, which asks the machine, and some machines say that a script is plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


async def _file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    for path in _FOLDER.glob("*"):
        if path.name == name and path.suffix in _TYPES:
            return FileResponse(path, media_type=_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})
    raise HTTPException(404)


routes = [Route("/", _file), Route("/console/{name}", _file)]
