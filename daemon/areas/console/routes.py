"""Routes for the console's files. They hold no tenant's data, so they need no token."""

from pathlib import Path

from quart import Response

from pinfold.daemon.http.routes import PUBLIC, Routes
from pinfold.protocols.problems import Problem

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).with_name("static")
_FILES = {str(path.relative_to(_STATIC)): path for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES}
#: With trusted types and no policy, the browser refuses to parse any string as HTML. The terminal writes its own
#: style elements and attributes.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def _file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise Problem(404, "not_found", "The console has no such file. It starts at /.")
    headers = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
    return Response(
        path.read_bytes(), headers=headers, content_type=f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8"
    )


def routes() -> Routes:
    api = Routes("Console")

    @api.get("/", scopes=PUBLIC, download="text/html")
    async def get_console() -> Response:
        """Get the console's page."""
        return _file("index.html")

    @api.get("/console/<path:name>", scopes=PUBLIC, download="*/*")
    async def get_console_file(name: str) -> Response:
        """Get one of the console's scripts or styles."""
        return _file(name)

    return api
