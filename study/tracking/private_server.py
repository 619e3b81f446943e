"""MLflow's server for one user. It serves only requests with its token, and ends when its standard input is closed.

A browser gives the token once, in a link's query, and keeps it as a cookie. MLflow's client gives it as
MLFLOW_TRACKING_TOKEN. The server gets the token and the store's address from the environment, as every user of a
machine can read a command line.
"""

import os
import secrets
import sys
import threading
from typing import Any

TOKEN_VARIABLE = "STUDY_UI_TOKEN"
_REFUSAL = "Open the whole link that 'study ui' has printed, with its token."


class _TokenGuard:
    """ASGI middleware that refuses every request without the token, apart from the health check."""

    def __init__(self, app: Any, token: str, port: int) -> None:
        self._app = app
        self._token = token
        self._cookie = f"study_ui_{port}"  # the ports of one host share their cookies

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.requests import HTTPConnection
        from starlette.responses import PlainTextResponse, RedirectResponse

        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        response: Any = PlainTextResponse(_REFUSAL, 403)
        if self._is_the_token(request.query_params.get("token", "")):
            response = RedirectResponse("/")  # the browser keeps what follows the # in the link
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        has_the_token = any(map(self._is_the_token, (bearer, request.cookies.get(self._cookie, ""))))
        if has_the_token and "token" not in request.query_params:
            await self._app(scope, receive, send)
        else:
            await response(scope, receive, send)

    def _is_the_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(), self._token.encode())


def _end_with_the_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def main(host: str, port: int, artifacts: str) -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    import uvicorn
    from mlflow.server import constants, handlers

    uri = os.environ["MLFLOW_BACKEND_STORE_URI"]
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = uri
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifacts
    handlers.initialize_backend_stores(uri, uri, artifacts)
    from mlflow.server.fastapi_app import app

    uvicorn.run(_TokenGuard(app, os.environ.pop(TOKEN_VARIABLE), port), host=host, port=port, log_level="warning")
