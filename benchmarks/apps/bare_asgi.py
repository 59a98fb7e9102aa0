"""The least that an ASGI app needs, so that no web framework's cost is timed."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]


class BareApp(ABC):
    content_type = b"application/json"

    @abstractmethod
    async def answer(self, request: bytes) -> bytes: ...

    async def __call__(
        self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        request, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            request, more = request + message["body"], message["more_body"]
        body = await self.answer(request)
        headers = [(b"content-type", self.content_type), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
