"""The HTTP routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from pydantic import Field
from starlette.exceptions import HTTPException

from smoothmark_server.api.accounts import USAGE_DESCRIPTIONS, Account, AccountRegistry
from smoothmark_server.api.admission import RequestAdmission
from smoothmark_server.api.generation_handler import GenerationHandler
from smoothmark_server.api.responses import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from smoothmark_server.detection.recorded_watermarks import ServerDetector
from smoothmark_server.detection.text_detector import select_threshold
from smoothmark_server.engine.engine import Engine
from smoothmark_server.engine.sequence import SequenceState
from smoothmark_server.protocol.errors import ApiError, build_json_response
from smoothmark_server.protocol.metrics import build_labeled_counter, render_metrics
from smoothmark_server.protocol.schema.base import RequestBody, build_openapi_extra
from smoothmark_server.protocol.schema.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    SamplingBody,
    TokenizeBody,
)
from smoothmark_server.transport.body_parser import INLINE_BODY_BYTES, parse_body
from smoothmark_server.transport.body_reader import BodyReader
from smoothmark_shared.errors import InputError, ModelT

MAX_DETECT_CHARACTERS = 200_000  # The detector shares the model's cores. Use `smoothmark detect` for longer texts.

SamplingBodyT = TypeVar("SamplingBodyT", bound=SamplingBody)


class DetectBody(RequestBody):
    text: Annotated[str, Field(max_length=MAX_DETECT_CHARACTERS)]
    threshold: float | None = None
    false_positive_rate: float | None = None
    two_sided: bool = False


def create_app(engine: Engine) -> FastAPI:
    """Return the ASGI app that serves `engine`. The app's lifespan starts and stops the model thread."""
    settings, vocabulary = engine.settings, engine.vocabulary
    accounts, admission = AccountRegistry(settings), RequestAdmission(engine)
    body_reader = BodyReader(settings.max_body_bytes)

    @asynccontextmanager
    async def run_engine(_: FastAPI) -> AsyncIterator[None]:
        engine.start_thread()
        yield
        engine.stop_thread()

    # The interactive documentation pages are disabled, because they would load scripts from another host.
    app = FastAPI(
        title="smoothmark",
        lifespan=run_engine,
        docs_url=None,
        redoc_url=None,
        exception_handlers=dict.fromkeys((ApiError, InputError, HTTPException), _handle_error),
    )

    def admit_client(request: Request) -> Account:
        account = accounts.authenticate_client(_get_authorization(request))
        account.count_request()
        return account

    async def read_body(request: Request, model: type[ModelT]) -> ModelT:
        async with body_reader.read_body(request.scope, request.receive) as pending_body:
            return await parse_body(model, pending_body.take_content())

    def add_generation_route(
        path: str,
        model: type[SamplingBodyT],
        admit: Callable[[SamplingBodyT], list[SequenceState]],
        builder_type: type[ResponseBuilder],
    ) -> None:
        async def create_completion(request: Request) -> Response:
            account = admit_client(request)
            if settings.chat_only and model is CompletionBody:
                raise ApiError("this server offers only /v1/chat/completions", status=404)
            async with body_reader.read_body(request.scope, request.receive) as pending_body:
                content = pending_body.take_content()
                body = await parse_body(model, content)
                # The tokenizer releases the GIL, so large prompts are tokenized concurrently.
                sequences = admit(body) if len(content) <= INLINE_BODY_BYTES else await asyncio.to_thread(admit, body)
            builder = builder_type(sequences, body.n or 1, vocabulary, bool(body.return_tokens_as_token_ids))
            include_usage = bool(body.stream_options and body.stream_options.include_usage)
            return GenerationHandler(engine, account, builder, include_usage)

        # Starlette's route handles the request, because FastAPI's would add a sixth to a one-token request's time.
        # FastAPI's route only adds the path to the OpenAPI document.
        app.add_route(path, create_completion, methods=["POST"], include_in_schema=False)
        app.post(path, openapi_extra=build_openapi_extra(model))(create_completion)

    add_generation_route("/v1/completions", CompletionBody, admission.admit_completion, CompletionResponseBuilder)
    add_generation_route("/v1/chat/completions", ChatBody, admission.admit_chat, ChatResponseBuilder)

    model_card = {
        "id": settings.model,
        "object": "model",
        "created": 0,
        "owned_by": "smoothmark",
        "max_model_len": admission.max_length,
    }

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        admit_client(request)
        return build_json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        admit_client(request)
        admission.check_model(name)
        return build_json_response(model_card)

    @app.get("/v1/usage")
    async def get_usage(request: Request) -> Response:
        """Return the caller's usage totals. This request is neither counted nor rate limited."""
        return build_json_response(accounts.authenticate_client(_get_authorization(request)).usage)

    @app.post("/tokenize", openapi_extra=build_openapi_extra(TokenizeBody))
    async def tokenize_prompt(request: Request) -> Response:
        admit_client(request)
        body = await read_body(request, TokenizeBody)
        admission.check_model(body.model)
        if (body.prompt is None) != bool(body.messages):
            raise ApiError("exactly one of prompt and messages is required", "prompt")
        if body.prompt is None:
            tokens = await asyncio.to_thread(admission.encode_conversation, body)
        else:
            tokens = await asyncio.to_thread(vocabulary.encode, body.prompt, as_prompt=body.add_special_tokens)
        return build_json_response({"count": len(tokens), "max_model_len": admission.max_length, "tokens": tokens})

    @app.post("/detokenize", openapi_extra=build_openapi_extra(DetokenizeBody))
    async def detokenize_tokens(request: Request) -> Response:
        admit_client(request)
        body = await read_body(request, DetokenizeBody)
        admission.check_model(body.model)
        admission.check_token_ids(body.tokens, "tokens")
        return build_json_response({"prompt": await asyncio.to_thread(vocabulary.decode, body.tokens)})

    @app.get("/health")
    async def get_health() -> Response:
        return build_json_response({"status": "ok"})

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        if not accounts.is_admin(authorization := _get_authorization(request)):
            accounts.authenticate_client(authorization)
        return Response(_render_server_metrics(engine, accounts.accounts), media_type=CONTENT_TYPE_LATEST)

    if settings.admin_key:
        detector = ServerDetector(engine.watermark, vocabulary, settings)

        @app.post("/admin/detect", openapi_extra=build_openapi_extra(DetectBody))
        async def detect_text(request: Request) -> Response:
            if not accounts.is_admin(_get_authorization(request)):
                raise ApiError("this route requires the admin key", status=401, code="invalid_api_key")
            body = await read_body(request, DetectBody)
            threshold = select_threshold(body.threshold, body.false_positive_rate, two_sided=body.two_sided)
            verdict = await asyncio.to_thread(detector.detect_text, body.text, threshold)
            return build_json_response(verdict.to_json())

    return app


def _get_authorization(request: Request) -> str:
    return request.headers.get("authorization", "")


def _render_server_metrics(engine: Engine, accounts: list[Account]) -> bytes:
    return render_metrics(
        *(
            build_labeled_counter(
                f"smoothmark_{name}",
                description,
                "account",
                {account.name: account.usage[name] for account in accounts},
            )
            for name, description in USAGE_DESCRIPTIONS.items()
        ),
        CounterMetricFamily(
            "smoothmark_forward_tokens", "Tokens passed through the model", engine.runner.tokens_computed
        ),
        GaugeMetricFamily("smoothmark_queue_depth", "Sequences running or waiting", engine.queue_depth),
    )


async def _handle_error(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return build_json_response(ApiError(error.detail).to_body(), error.status_code, dict(error.headers or {}))
    return (error if isinstance(error, ApiError) else ApiError(str(error))).to_response()
