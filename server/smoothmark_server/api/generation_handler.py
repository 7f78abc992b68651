"""The lifecycle of one generation request: reserve quota, submit, respond or stream, and always settle the usage."""

import asyncio
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from smoothmark_server.api.accounts import Account
from smoothmark_server.api.responses import ResponseBuilder
from smoothmark_server.engine.engine import Engine
from smoothmark_server.protocol.errors import ApiError, build_json_response
from smoothmark_server.transport.body_reader import wait_for_disconnect

MAX_INLINE_LOGPROBS = 20_000  # A larger response would block the event loop for many milliseconds.
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
MODEL_FAILURE = ApiError("the model failed on this request", status=500)


class GenerationHandler(Response):
    """An ASGI response that sends its status and headers itself, so it does not call `Response.__init__`."""

    def __init__(self, engine: Engine, account: Account, builder: ResponseBuilder, include_usage: bool) -> None:
        self._engine, self._account, self._builder, self._include_usage = engine, account, builder, include_usage
        self._sequences, self._params = builder.sequences, builder.sequences[0].params
        self._reserved_queries = sum(
            self._params.max_tokens + (len(sequence.prompt_token_ids) - 1) * self._params.needs_prompt_logprobs
            for sequence in self._sequences
        )
        self._updated = asyncio.Event()
        self._is_settled = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, updated = asyncio.get_running_loop(), self._updated

        def notify_event_loop() -> None:
            loop.call_soon_threadsafe(updated.set)

        for sequence in self._sequences:
            sequence.on_update = notify_event_loop
        self._account.reserve_quota(self._reserved_queries)
        disconnect_task = None
        try:
            self._engine.add_request(self._sequences)
            if not self._is_finished():
                disconnect_task = asyncio.create_task(self._abort_on_disconnect(receive))
            if self._params.stream:
                await self._stream_response(send)
            else:
                await (await self._wait_for_response())(scope, receive, send)
        finally:
            if disconnect_task:
                disconnect_task.cancel()
            if not self._is_finished():
                self._engine.abort_request(self._sequences)
            self._settle_usage()

    def _is_finished(self) -> bool:
        return all(sequence.is_finished for sequence in self._sequences)

    def _settle_usage(self) -> None:
        """Called before the last byte is sent, so that the client's next usage request includes this one."""
        if not self._is_settled:
            self._is_settled, usage = True, self._builder.build_usage()
            # A client that disconnects from a stream early is still charged for `min_reply_tokens`.
            min_tokens = self._engine.settings.min_reply_tokens
            output_tokens = sum(max(min_tokens, len(state.outputs)) for state in self._sequences if state.outputs)
            queries = output_tokens + usage["echo_tokens"]
            self._account.settle_usage(self._reserved_queries, queries, usage["prompt_tokens"])

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._engine.abort_request(self._sequences)
        self._updated.set()

    async def _wait_for_update(self) -> None:
        await self._updated.wait()
        self._updated.clear()

    async def _wait_for_response(self) -> Response:
        while not self._is_finished():
            await self._wait_for_update()
        self._settle_usage()
        if not all(sequence.finish_reason for sequence in self._sequences):
            return MODEL_FAILURE.to_response()
        if self._reserved_queries * (self._params.logprobs or 1) > MAX_INLINE_LOGPROBS:
            return await asyncio.to_thread(lambda: build_json_response(self._builder.build_response()))
        return build_json_response(self._builder.build_response())

    async def _stream_response(self, send: Send) -> None:
        async def send_events(events: list[Any], is_last: bool = False) -> None:
            body = b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events) + b"data: [DONE]\n\n" * is_last
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while not self._is_finished():
            await self._wait_for_update()
            await send_events(self._builder.build_chunks())
        self._settle_usage()
        events = self._builder.build_chunks()
        if any(sequence.has_failed for sequence in self._sequences):
            events.append(MODEL_FAILURE.to_body())
        elif self._include_usage:
            events.append(self._builder.build_usage_chunk())
        await send_events(events, is_last=True)
