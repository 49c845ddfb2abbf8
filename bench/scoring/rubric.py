"""The rating scale that human raters and the language model judge share."""

SCALE = (0, 1, 2)
RUBRIC = {
    "relevance": ("Suits neither the conversation nor the personas", "Suits one of the two", "Suits both"),
    "fluency": ("Broken off, or a struggle to follow", "Correct, but awkward", "Reads naturally"),
    "informativeness": ("Says nothing", "Vague, with a little content", "Says something definite"),
}
"""The meaning of each value of `SCALE`, by criterion."""
CRITERIA = list(RUBRIC)
INSTRUCTION = (
    "Give every reply 0, 1 or 2 on each criterion. Where no personas are shown, judge relevance by the conversation."
)


def get_judge_metric_name(criterion: str) -> str:
    return f"model-labelled-{criterion}"
