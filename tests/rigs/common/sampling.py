"""What the stand-ins for vLLM and SGLang do: draw one response from a transformers model."""

import script
import torch


@torch.no_grad()
def sample(model, prompt, limit, options, rng, decode=None):
    """The tokens and their log-probabilities. A `regex` among the request's options is a position in the script."""
    assert options["top_p"] == 1
    temperature, tokens, log_probs, cache = options["temperature"], [], [], None
    while len(tokens) < limit and model.config.eos_token_id not in tokens:
        output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, use_cache=True)
        cache, choices = output.past_key_values, (output.logits[0, -1].float() / (temperature or 1)).log_softmax(-1)
        least = choices.topk(options["top_k"]).values[-1] if options["top_k"] > 0 else -torch.inf
        token = (
            torch.multinomial(choices.exp() * (choices >= least), 1, generator=rng) if temperature else choices.argmax()
        )
        tokens.append(script.response(int(options["regex"]))[len(tokens)] if options.get("regex") else int(token))
        log_probs.append(float(choices[tokens[-1]]))
        if any(text in decode(tokens) for text in options.get("stop") or ()):
            break
    return tokens, log_probs
