"""The `serve` and `guard` commands."""

from typing import Any

from smoothmark.cli.options import add_settings_flags
from smoothmark_server.guard.settings import GuardSettings
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.external.loading import resolve_watermark
from smoothmark_shared.errors import validate_model


@add_settings_flags(ServerSettings)
def run_serve(**options: Any) -> None:
    """Serve a watermarked model through an OpenAI-style API.

    \b
    Examples:
      smoothmark serve
      smoothmark serve --watermark 2gram --logprobs-mode unbiased --max-logprobs 5
    """
    settings = validate_model(ServerSettings, resolve_watermark(options))
    from smoothmark_server.transport.hosting import exit_on_sigterm

    exit_on_sigterm()  # Install the handler before the slow import of torch.
    from smoothmark_server.serve import run_server

    run_server(settings)


@add_settings_flags(GuardSettings)
def run_guard(**options: Any) -> None:
    """Proxy an OpenAI-style server: reject requests that remove its watermark, and monitor for attacks.

    \b
    Examples:
      smoothmark guard --upstream http://127.0.0.1:8000
      smoothmark guard --upstream http://127.0.0.1:8000 --policy guard.toml --port 8080
    """
    settings = validate_model(GuardSettings, options)
    from smoothmark_server.transport.hosting import exit_on_sigterm

    exit_on_sigterm()
    from smoothmark_server.guard import serve

    serve.run_guard(settings)
