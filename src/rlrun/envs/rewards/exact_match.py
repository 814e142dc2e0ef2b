"""1 if the response is the answer, but for letter case, outer spaces and a last full stop."""


def score(response: str, answer: str) -> float:
    return float(_bare(response) == _bare(answer))


def _bare(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()
