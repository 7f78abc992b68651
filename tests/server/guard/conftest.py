from dataclasses import dataclass, field

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from smoothmark_server.transport.hosting import run_in_thread


@dataclass
class RecordingUpstream:
    """An upstream that records each request with its body. A test may replace `build_response`."""

    url: str = ""
    requests: list = field(default_factory=list)

    async def build_response(self, request):
        return JSONResponse({"ok": True})

    async def handle_request(self, request):
        self.requests.append((request, await request.body()))
        return await self.build_response(request)

    def create_app(self):
        methods = ["GET", "POST", "PUT", "DELETE", "OPTIONS"]
        return Starlette(routes=[Route("/{path:path}", self.handle_request, methods=methods)])


@pytest.fixture(scope="module")
def shared_upstream():
    upstream = RecordingUpstream()
    with run_in_thread(upstream.create_app()) as upstream.url:
        yield upstream


@pytest.fixture
def upstream(shared_upstream):
    shared_upstream.requests.clear()
    vars(shared_upstream).pop("build_response", None)
    return shared_upstream
