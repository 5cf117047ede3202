"""Agents that use the `openai` package, as a user would write them."""

import json
from contextlib import suppress

from openai import APIStatusError, APITimeoutError, OpenAI

TRACK = {
    "type": "function",
    "function": {"name": "track", "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}}},
}
_client = OpenAI(api_key="none yet", base_url="http://127.0.0.1:9")


def user(text):
    return {"role": "user", "content": text}


def as_the_row_says(row, messages, base_url, api_key, model):
    """One process then does for all the scripts below."""
    client = _client.with_options(base_url=base_url, api_key=api_key)

    def ask(chat, retries=2, **settings):
        completions = client.with_options(max_retries=retries).chat.completions
        if not settings.pop("stream", False):
            return completions.create(model=model, messages=chat, **settings).choices[0].message
        chunks = [chunk.choices[0].delta for chunk in completions.create(model=model, messages=chat, stream=True)]
        return {"role": "assistant", "content": "".join(delta.content or "" for delta in chunks)}

    return globals()[row.get("script", "follows_up")](ask, messages)


def uses_tools(ask, messages):
    while (reply := ask(messages, tools=[TRACK], temperature=0, top_p=0.1, seed=1, max_tokens=9999)).tool_calls:
        # As frameworks do, it drops the reasoning and writes the arguments anew.
        calls = [call.model_dump() for call in reply.tool_calls]
        calls[0]["function"]["arguments"] = json.dumps(json.loads(calls[0]["function"]["arguments"]), indent=1)
        messages += [{"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "lost"} for call in calls]
    return "lost" in reply.content


def follows_up(ask, messages):
    first = ask(messages, stream=True)
    second = ask([*messages, first, user("Sure?")]).content
    return sum(map((first["content"] + second).count, "aeiou")) / 10


def asks_aside(ask, messages):
    first = ask(messages)
    ask([user("Another chat.")])
    ask([*messages, first, user("Sure?")])
    return "no number"


def summarises(ask, messages):
    ask(messages)
    ask([*messages, {"role": "assistant", "content": "In short: yes."}, user("Sure?")])


def retries(ask, messages):
    ask(messages, timeout=0.5, retries=8)


def retries_by_hand(ask, messages):
    with suppress(APITimeoutError):
        ask(messages, timeout=0.5, retries=0)
    ask(messages)


def asks_twice(ask, messages):
    ask(messages)
    ask(messages)


def never_stops(ask, messages):
    while True:
        messages += [ask(messages), user("More.")]


def ignores_refusals(ask, messages):
    while True:
        with suppress(APIStatusError):
            ask(messages)


def overflows(ask, messages):
    try:
        ask([*messages, ask(messages), user("More. " * 1000)])
    except APIStatusError as error:
        return error.code == "context_length_exceeded"
