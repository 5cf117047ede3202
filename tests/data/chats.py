"""Short ways to write chats, and to read prepared rows back as text."""

import numpy as np

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's weather",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments='{"city": "Zürich"}', times=1):
    function = {"name": "weather", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}] * times}


def result(text):
    return {"role": "tool", "tool_call_id": "c1", "content": text}


def pair(prompt, completion="ok"):
    return {"prompt": prompt, "completion": completion}


def spans(example):
    """Start and end of each run of trained tokens."""
    return np.flatnonzero(np.diff(example.weights, prepend=0, append=0)).reshape(-1, 2)


def trained_text(split, chat, row=0):
    """For each of a row's examples, the text of each trained run."""
    return [[chat.decode(e.tokens[start:end]) for start, end in spans(e)] for e in split.examples(row)]


def all_tokens(split):
    return [[(e.tokens.tolist(), e.weights.tolist()) for e in split.examples(row)] for row in range(len(split))]


def pairs(split):
    return [(case.prompt, case.reference) for case in split.cases()]
