"""Has the stand-in for SGLang answer each of slime's samples with the scripted response of its number."""

from patching import after


@after("slime.rollout.sglang_rollout")
def ask_for_the_script(module):
    generate = module.generate

    async def generate_scripted(args, sample, sampling_params):
        return await generate(
            args, sample, sampling_params | {"regex": str(sample.index)}
        )  # The router drops new fields.

    module.generate = generate_scripted
