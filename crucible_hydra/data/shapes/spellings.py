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
LATER_REFERENCES = ("answers", "golden_answers", "reward_model")
"""Since data.rules=2."""
ALTERNATIVES = ("text", "target", "aliases")
"""Keys under which an answer that is an object lists what is right."""
LABELS = ("label", "category", "class", "intent", "sentiment", "topic")
PREFERENCES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
INSTRUCTION_EXTRAS = ("input", "context")
QUESTIONS = ("instruction", "question", "problem", "query")
QUESTION_EXTRAS = ("context", "passage", "choices", "options")
"""Added to any of QUESTIONS. A `prompt` or an `input` is taken to be whole."""
PROMPT_PART = re.compile(
    r"(.*_)?(context|passage|paragraph|document|article|schema)s?(_?\d)?|(answer_)?(choice|option)s?(_?[a-e\d])?|"
    r"op[a-d]|endings|instruction|question|input|text|story|table|background|evidence|facts?|premise|hypothesis"
)
"""A model cannot answer without these, so they may not go unread."""
IMAGES = ("image", "images", "img", "picture", "photo", "image_path", "image_file", "image_url")
CAPTIONS = ("caption", "text")
SYSTEMS = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions", "toolconfig")
CONTEXT = frozenset((*SYSTEMS, *TOOLS, "history"))
VERDICTS = ("label", "kto_tag", "desirable", "is_desirable")
"""True or false: whether the row's answer is a good one."""
MAYBE_VERDICTS = (*VERDICTS, "correct", "is_correct", "good", "is_good", "thumbs_up", "feedback", "verdict", "reward")
SWITCHES = ("weight", "train", "training", "trainable")
"""True or 1, false or 0: whether the row is trained."""

# Messages.
ROLES = _meaning(
    system="system developer",
    user="user human prompter",
    assistant="assistant gpt chatgpt model bot chatbot ai function_call",
    tool="tool function observation ipython function_response",
)
WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_weight", "loss_mask", "step_loss_mask")
MESSAGE_KEYS = _meaning(
    role="role from",
    content="content value",
    reasoning_content="reasoning_content thinking reasoning",
) | dict.fromkeys(WEIGHTS, "weight")
CONTENTS = ("content", "parts", "text", "message")

# Parts of a message. The name is the part's `type` or, where it has none, the key that holds it.
PARTS = _meaning(
    text="text input_text output_text",
    reasoning="thinking reasoning reasoningcontent",
    call="tool_use tooluse tool_call function_call functioncall",
    result="tool_result toolresult function_response functionresponse",
    json="json",
    image="image image_url input_image inline_data inlinedata",
)
PICTURES = ("image_url", "image", "source", "url", "path", "inline_data", "inlinedata")
TEXTS = ("text", "value", "content")
THOUGHTS = ("thinking", "reasoning", "reasoningtext", *TEXTS)
RESULTS = ("content", "response", "output")

# Tools.
TOOL_LISTS = ("tools", "functiondeclarations", "function_declarations")
TOOL_DEFINITIONS = ("function", "toolspec")
TOOL_KEYS = _meaning(parameters="input_schema inputschema")
ARGUMENTS = ("arguments", "parameters", "args", "input")
CALL_IDS = ("tool_use_id", "tooluseid", "call_id", "id")

# Text.
IMAGE_TAG = "<image>"
TRANSCRIPT_ROLE = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# As JSON writes the text: a backspace, form feed, tab or line end, and then the rest of a LaTeX command.
LOST_BACKSLASH = re.compile(
    r"\\(?<!\\\\)(begin\{|bar\{|text(bf|it)?\{|right[)\]|\\]|"
    r"(boxed|beta|binom|frac|forall|times|theta|tfrac|nabla)(?![a-z]))"
)
TEMPLATED = re.compile(r"<\|(im_start|start_header_id|user|start)\|>|<start_of_turn>|\[INST\]|<\uff5cUser\uff5c>")

# Fields that are not read. Any that is not listed here is reported.
BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uuid|url|source|meta|metadata|timestamp|date|split)|unnamed.*|__index_level_\d+__|"
    r"created_at|updated_at|license|schemaversion|parallel_tool_calls|tool_choice|toolchoice|cache_control|"
    r"signature|thoughtsignature|finish_reason|(chosen|rejected)_(score|rating|model)|score_(chosen|rejected)|"
)
MAYBE_CONTENT = re.compile(r"(?!data(set)?_source$).+_(source|date|index)")
"""Of those, the names that are reported all the same, such as `python_source`."""
DEFAULTS = {"status": "success", "is_error": False, "thought": False, "loss_weight": 1}
"""Harmless with these values."""
MEDIA = frozenset(f"{name}{ending}" for name in ("image", "audio", "video") for ending in ("", "s", "_url", "_path"))
FILE_COLUMN = re.compile(r"(.*_)?(image|img|photo|picture|audio|video|file|filename|path|url)s?(_.*)?")
MEDIA_FILE = re.compile(r"data:(image|audio|video)/.*|.*\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4)(\?.*)?")
ROW_MASKS = frozenset(
    ("loss_mask", "loss_masks", "loss_weight", "loss_scale", "completion_mask", "assistant_masks", "train_detail")
)
"""These choose which text is trained, in ways that we cannot follow."""
MESSAGE_MASKS = ROW_MASKS | {"mask", "train_details", "training_detail", "training_details"}
PART_MASKS = MESSAGE_MASKS | {*WEIGHTS, "masked"}
OPTIONAL = frozenset(
    (*CHATS, *PROMPTS, *ANSWERS, *INSTRUCTION_EXTRAS, *CONTEXT, *CONTENTS, *ARGUMENTS, *MEDIA, *MESSAGE_MASKS)
) | {"tool_calls", "function_call", "tool_call_id", "reasoning_content", "name", "annotations", "citations", "refusal"}
"""Harmless when they are empty."""
