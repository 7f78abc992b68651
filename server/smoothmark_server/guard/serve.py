"""The guard as a reverse proxy."""

import logging
from contextlib import AbstractContextManager

from smoothmark_server.guard.middleware import Guard
from smoothmark_server.guard.policy import GuardPolicy
from smoothmark_server.guard.settings import GuardSettings
from smoothmark_server.guard.upstream import UpstreamProxy
from smoothmark_server.transport.addresses import is_loopback
from smoothmark_server.transport.hosting import bind_socket, get_base_url, run_in_thread, run_until_stopped
from smoothmark_shared.errors import validate_model
from smoothmark_shared.progress import console


def run_guard(settings: GuardSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in flight."""
    policy = GuardPolicy.from_file(settings.policy) if settings.policy else GuardPolicy()
    logging.basicConfig(format="%(asctime)s %(message)s")
    with bind_socket(settings.host, settings.port) as listener:
        listener.listen()
        verb = "Watching" if settings.watch_only else "Guarding"
        console.print(f"{verb} {settings.upstream} at {get_base_url(listener)}")
        is_public = not is_loopback(listener.getsockname()[0])
        app = Guard(UpstreamProxy(settings.upstream), policy, settings.watch_only, settings.metrics_key, is_public)
        run_until_stopped(app, listener, settings.shutdown_seconds)


def guarding(
    upstream_url: str, policy: GuardPolicy | None = None, watch_only: bool = False
) -> AbstractContextManager[str]:
    """Run the guard in a thread, on a free loopback port, and yield its base URL."""
    root_url = validate_model(GuardSettings, {"upstream": upstream_url}).upstream
    return run_in_thread(Guard(UpstreamProxy(root_url), policy or GuardPolicy(), watch_only))
