"""Apart from the other rewards, since a module that mentions think tags is given them."""


def after_the_thought(completions, **_):
    return [float("4" in completion[0]["content"].split("</think>")[-1]) for completion in completions]
