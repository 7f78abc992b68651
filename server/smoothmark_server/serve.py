"""Loading the model and serving it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from starlette.applications import Starlette
from starlette.types import ASGIApp

from smoothmark_server.api.app import create_app
from smoothmark_server.engine.engine import Engine
from smoothmark_server.guard.middleware import Guard
from smoothmark_server.keys.registration import propose_key, record_served_watermark
from smoothmark_server.settings import ServerSettings
from smoothmark_server.transport.hosting import bind_socket, get_base_url, run_in_thread, run_until_stopped
from smoothmark_server.watermarks import WATERMARKS
from smoothmark_server.watermarks.external.loading import resolve_watermark
from smoothmark_shared.errors import validate_model
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.progress import console


@dataclass(frozen=True)
class RunningServer:
    url: str
    model: str
    engine: Engine = field(repr=False)


def build_engine(settings: ServerSettings) -> Engine:
    """Load the model, and record the watermark in the key file once all settings have been accepted."""
    WATERMARKS.validate_name(settings.watermark)
    name = settings.checkpoint_name
    proposed_key = propose_key(settings, name)
    if settings.guard:
        Guard(Starlette())  # Raises if the guard's policy is invalid.
    vocabulary = Vocabulary(name)
    watermark = settings.build_watermark(vocabulary, proposed_key)
    cache_bytes = settings.cache_mb and settings.cache_mb << 20
    runner = ModelRunner.from_pretrained(name, settings.device, settings.dtype, cache_bytes, settings.backend)
    engine = Engine(runner, vocabulary, watermark, settings)
    recorded = record_served_watermark(settings, name, proposed_key)
    if proposed_key not in (None, recorded.key):  # Another process changed the key file while the model loaded.
        return Engine(runner, vocabulary, recorded.build_watermark(vocabulary), settings)
    return engine


def run_server(settings: ServerSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in flight."""
    with bind_socket(settings.host, settings.port) as listener:  # Bind first, to report a busy port early.
        # Only the model thread may have an OpenMP thread pool. With a second pool on too few cores, the workers
        # sleep between operations instead of spinning, and a single client's throughput drops by a third.
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        engine = build_engine(settings)
        engine.torch_thread_count = thread_count
        app = _create_guarded_app(engine)
        for weakness in engine.watermark.list_weaknesses():
            console.print(f"Warning: {weakness}")
        listener.listen()
        console.print(
            f"Serving {settings.model} on the {engine.runner.backend_name} backend at {get_base_url(listener)}"
        )
        run_until_stopped(app, listener, settings.shutdown_seconds)


@contextmanager
def running(**settings: Any) -> Iterator[RunningServer]:
    """Run `smoothmark serve` in a thread, with its flags as keywords. `port` defaults to a free port."""
    server_settings = validate_model(ServerSettings, {"port": 0, **resolve_watermark(settings)})
    # Report a busy port before the watermark is recorded.
    bind_socket(server_settings.host, server_settings.port).close()
    engine = build_engine(server_settings)
    with run_in_thread(_create_guarded_app(engine), server_settings.host, server_settings.port) as url:
        yield RunningServer(url, server_settings.model, engine)


def serve_engine(engine: Engine) -> AbstractContextManager[str]:
    """Serve an engine that is already built on a free loopback port, and yield the base URL."""
    return run_in_thread(_create_guarded_app(engine))


def _create_guarded_app(engine: Engine) -> ASGIApp:
    app = create_app(engine)
    return Guard(app) if engine.settings.guard else app
