from .reward import Result, score, score_async
