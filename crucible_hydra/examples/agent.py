"""The agent of `+experiment=agent`: an ordinary loop around an OpenAI client, which knows nothing of training."""

import json
from typing import Any

from openai import AsyncOpenAI

STATUSES = ("packed", "shipped", "delayed", "delivered")
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": "track",
            "description": "Gives the status of an order.",
            "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]},
        },
    }
]

# Making a client takes longer than a turn does, so the episodes share its connections.
_client = AsyncOpenAI()


async def support(row: dict[str, Any], messages: list[Any], api_key: str, model: str) -> float:
    """Gets a point for looking the order up, and another for then naming its status and no other."""
    client, found = _client.with_options(api_key=api_key), False
    for _ in range(2):
        reply = (await client.chat.completions.create(model=model, messages=messages, tools=TOOLS)).choices[0].message
        if not reply.tool_calls:
            named = [word for word in STATUSES if word in (reply.content or "").lower()]
            return found + (named == [row.get("status")])
        messages.append(reply)
        for call in reply.tool_calls:
            assert call.type == "function"
            result = track(row, json.loads(call.function.arguments).get("order"))
            found |= result in STATUSES
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return found


def track(row: dict[str, Any], order: Any) -> str:
    """A question that someone types has no row, and may be about any order."""
    if isinstance(order, int) and row.get("order", order) == order:
        return str(row.get("status", STATUSES[order % len(STATUSES)]))
    return f"This customer has no order {order}."
