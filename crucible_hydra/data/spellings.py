"""Every name under which vendors and tools write the same thing, as `plain_name` gives it."""

import re


def _meaning(**spellings: str) -> dict[str, str]:
    return {name: meaning for meaning, names in spellings.items() for name in names.split()}


# Columns. Where several of one kind are present, the first wins.
CHATS = ("messages", "conversations", "conversation", "contents")
QUESTIONS_AND_ANSWERS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("question", "answer"),
    ("question", "response"),
)
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
ANSWERS = ("completion", "response", "output", "answer")
REFERENCES = (*ANSWERS, "solution", "reference", "ground_truth", "target")
LABELS = ("label", "category", "class", "intent", "sentiment", "topic")
PREFERENCES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
INSTRUCTION_EXTRAS = ("input", "context")
SYSTEMS = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions", "toolconfig")
CONTEXT = frozenset((*SYSTEMS, *TOOLS, "history"))
VERDICTS = ("label", "kto_tag", "desirable", "is_desirable")
"""True or false: whether the row's answer is a good one."""

BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uuid|url|source|meta|metadata|timestamp|date|split)|unnamed.*|__index_level_\d+__|"
)
