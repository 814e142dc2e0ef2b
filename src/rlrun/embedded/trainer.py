"""The loop: sample, reward, learn, evaluate, save."""

from __future__ import annotations

import itertools
import logging
import math
import random
import signal
import threading
import time
from collections.abc import Sequence
from statistics import fmean

import transformers

from rlrun.backends.embedded.options import MARKER, MAX_SAMPLING_ROUNDS, PRECISION_FILE, SCRATCH_MODEL, Options
from rlrun.config.schema import Run
from rlrun.embedded import episodes, objective, prompts, scratch
from rlrun.embedded.checkpoints import Checkpoints
from rlrun.embedded.decoding import Memory
from rlrun.embedded.learner import DivergedError, Learner
from rlrun.embedded.policy import Policy, load_pretrained
from rlrun.embedded.prompts import Problem, Prompt, open_env
from rlrun.embedded.samples import Sample, Sampler
from rlrun.envs.layout import ENV_FOLDER
from rlrun.findings import RlrunError, error
from rlrun.runtime import metrics, reward_failures, sample_log
from rlrun.runtime.files import write_atomically
from rlrun.runtime.limits import Limits
from rlrun.runtime.player import Player
from rlrun.runtime.reward import tag_of
from rlrun.runtime.sample_metrics import Group
from rlrun.store.base_model import pinned
from rlrun.store.checkpoints import as_trained, read_parent
from rlrun.store.folder import RunFolder

log = logging.getLogger(__name__)


class Trainer:
    """The training loop. A step depends only on the weights, optimiser, seed and its number, so resuming is exact."""

    def __init__(self, folder: RunFolder) -> None:
        transformers.logging.disable_progress_bar()
        record = folder.read()
        self.run_dir, self.steps = folder.path, record.steps
        self.run = run = pinned(as_trained(record.run, read_parent(folder.path), folder.path), record.pins)
        problems, held_out, self.grader = open_env(self.run_dir)
        self.sample_log = sample_log.SampleLog(self.run_dir)

        weights = run.model.path or str(self.run_dir / SCRATCH_MODEL)
        if run.model.from_scratch:
            assert run.model.architecture is not None
            scratch.create_model(
                self.run_dir / SCRATCH_MODEL, run.model.architecture, problems + held_out, run.run.seed
            )
        self.policy = Policy(self._with_first_precision(run), weights, Options.model_validate(run.native_args))
        write_atomically(self.run_dir / PRECISION_FILE, "bf16" if self.policy.low_precision else "fp32")
        self.tokenizer = load_pretrained(transformers.AutoTokenizer, run.model.tokenizer or weights)
        self.learner = Learner(self.policy, run.algorithm, run.optim)
        self.checkpoints = Checkpoints(self.run_dir, self.policy, self.tokenizer, self.learner.optimizer)

        train = self._encode(problems, "training", at_least=run.algorithm.prompts_per_step)
        self.order = prompts.Order(train, run.algorithm.prompts_per_step, run.run.seed if run.env.shuffle else None)
        self.held_out = self._encode(held_out, "held-out", at_least=1)
        declared = self.policy.model.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        self.stop_tokens = frozenset(token for token in ends if token is not None)
        self.player = None
        if run.env.agents:
            self.player = Player(self.run_dir / ENV_FOLDER, self.tokenizer, self.grader, context=self._context)

    @property
    def _context(self) -> int | None:
        context = getattr(self.policy.model.config.get_text_config(), "max_position_embeddings", None)
        return context if context and context > 0 else None

    def _with_first_precision(self, run: Run) -> Run:
        """Keep the precision that `auto` chose at the start, though the run may resume on another machine."""
        file = self.run_dir / PRECISION_FILE
        if not (MARKER.saved_step(self.run_dir) and file.exists()):
            return run
        native = {**run.native_args, "precision": file.read_text().strip()}
        return run.model_copy(update={"native": {**run.native, run.backend.name: native}})

    def train(self) -> None:
        saved = self.checkpoints.restore()
        metrics.drop_rows_from(self.run_dir, saved + 1 if saved else 0)
        sample_log.drop_after(self.run_dir, saved)
        if saved:
            log.info("resuming after step %d", saved)
        else:
            self._record({"step": 0, **self.evaluate(0)})
        stop_requested = threading.Event()
        previous = signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
        try:
            self._train_from(saved, stop_requested)
        finally:
            signal.signal(signal.SIGTERM, previous)
            self.grader.close()
            if self.player:
                self.player.close()

    def _train_from(self, saved: int, stop_requested: threading.Event) -> None:
        settings, limits, ended = self.run.run, Limits.read(self.run_dir), time.monotonic()
        for step in range(saved + 1, self.steps + 1):
            row: metrics.Row = {"step": step}
            last = step == self.steps
            try:
                row |= self.train_step(step)
                if last or step == limits.until or _is_due(step, settings.eval_every):
                    row |= self.evaluate(step)
            except DivergedError as diverged:
                self._record(row | diverged.row)
                raise
            started, ended = ended, time.monotonic()
            self._record(row | {"seconds": round(ended - started, 3)})
            # The supervisor would see these too, but steps can be quicker than it.
            is_stopping = step == limits.until or limits.rule_met(self.run_dir, since=step)
            is_exiting = last or is_stopping or _is_due(step, settings.exit_every) or stop_requested.is_set()
            if is_exiting or _is_due(step, settings.save_every):
                self.checkpoints.save(step)
            if is_exiting:
                return

    def train_step(self, step: int) -> dict[str, float]:
        samples, drawn = self._rollout(step)
        lr = objective.learning_rate(step, self.steps, self.run.optim)
        return {
            **self.sample_log.add(step, sample_log.TRAIN, drawn),
            "entropy": fmean(entropy for sample in samples for entropy in sample.entropies),
            "response_tokens": fmean(len(sample.response) for sample in samples),
            **self.learner.learn(samples, lr),
            "lr": lr,
        }

    def evaluate(self, step: int) -> dict[str, float]:
        """Score the held-out prompts. Every evaluation uses the same seed."""
        rollout, drawn = self.run.rollout, list[Group]()

        def temperature_of(prompt: Prompt) -> float:
            return float(tag_of(prompt.problem.for_reward).get("temperature", rollout.eval_temperature))

        for temperature, batch in itertools.groupby(self.held_out, temperature_of):
            sampler = self._sampler(temperature, rollout.eval_top_p)
            drawn += self._sample(list(batch), rollout.eval_samples, sampler, f"{self.run.run.seed} eval")[1]
        return self.sample_log.add(step, sample_log.EVAL, drawn)

    def _sampler(self, temperature: float, top_p: float) -> Sampler:
        rollout = self.run.rollout
        has_stop_text = self._has_stop_text if rollout.stop else None
        return Sampler(self.stop_tokens, temperature or 1, top_p, not temperature, rollout.top_k, has_stop_text)

    def _has_stop_text(self, response: Sequence[int]) -> bool:
        """Tell whether the last token completes a stop text. A token is at least a byte, so the end is enough."""
        stop = self.run.rollout.stop
        end = response[-1 - max(len(text.encode()) for text in stop) :]
        ending = self.tokenizer.decode(end, skip_special_tokens=True)
        return any(text in ending for text in stop)

    def _rollout(self, step: int) -> tuple[list[Sample], list[Group]]:
        """Return the samples to train on, and all the groups that were drawn."""
        run, size = self.run, self.run.algorithm.group_size
        sampler = self._sampler(run.rollout.temperature, run.rollout.top_p)
        kept: list[Sample] = []
        dropped: list[Sample] = []
        drawn: list[Group] = []
        for attempt in range(MAX_SAMPLING_ROUNDS):
            seed = f"{run.run.seed} {step}" + (f" {attempt}" if attempt else "")
            requested = self.order.spare_batch(seed) if attempt else self.order.batch(step)
            samples, groups = self._sample(requested, size, sampler, seed)
            drawn += groups
            for group in (samples[first : first + size] for first in range(0, len(samples), size)):
                is_flat = len({sample.reward for sample in group}) == 1
                if is_flat and run.algorithm.dynamic_sampling:
                    dropped += group
                else:
                    kept += group
            if len(kept) >= run.algorithm.samples_per_step:
                break
        return (kept + dropped)[: run.algorithm.samples_per_step], drawn

    def _sample(
        self, batch: Sequence[Prompt], each: int, sampler: Sampler, seed: str
    ) -> tuple[list[Sample], list[Group]]:
        """Draw and grade samples. Return them for training, and as groups for the log."""
        rng, requested = random.Random(seed), [prompt for prompt in batch for _ in range(each)]
        samples, logged = (self._play if self.player else self._answer)(requested, sampler, rng)
        return samples, [logged[first : first + each] for first in range(0, len(logged), each)]

    def _play(self, requested: Sequence[Prompt], sampler: Sampler, rng: random.Random) -> tuple[list[Sample], Group]:
        assert self.player is not None

        def generate(turns: Sequence[Sample], memories: Sequence[Memory]) -> None:
            self.policy.generate(turns, sampler, memories)
            _refuse_nan(turns)

        problems = [prompt.problem for prompt in requested]
        samples, played, results = zip(*episodes.play(self.player, problems, generate, rng), strict=True)
        logged = []
        for sample, episode, result, problem in zip(
            samples, played, self.grader.settle(results), problems, strict=True
        ):
            sample.reward = result.reward
            logged.append(sample_log.played(result, problem.for_reward, episode.transcript))
        return list(samples), logged

    def _answer(self, requested: Sequence[Prompt], sampler: Sampler, rng: random.Random) -> tuple[list[Sample], Group]:
        samples = [
            Sample(prompt.tokens, prompt.max_response_tokens, [rng.random() for _ in range(prompt.max_response_tokens)])
            for prompt in requested
        ]
        self.policy.generate(samples, sampler)
        _refuse_nan(samples)
        contents = [[token for token in sample.response if token not in self.stop_tokens] for sample in samples]
        responses = [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in contents]
        problems = [prompt.problem.for_reward for prompt in requested]
        results = self.grader.score_all(responses, problems, [len(sample.response) for sample in samples])
        logged = []
        for sample, result, problem, response in zip(samples, results, problems, responses, strict=True):
            sample.reward = result.reward
            finish = "stop" if sampler.has_stopped(sample) else "length"
            logged.append(sample_log.graded(result, problem, response, len(sample.response), finish))
        return samples, logged

    def _encode(self, problems: Sequence[Problem], kind: str, at_least: int) -> list[Prompt]:
        rollout = self.run.rollout
        fitting = prompts.encode(problems, self.tokenizer, rollout, self._context)
        if len(fitting) < at_least:
            message = (
                f"Only {len(fitting)} of {len(problems)} {kind} prompts fit rollout.max_prompt_tokens="
                f"{rollout.max_prompt_tokens or 'null'}, rollout.max_total_tokens={rollout.max_total_tokens or 'null'} "
                f"and the model's context, but a step needs {at_least}. Raise the limits."
            )
            raise RlrunError(error("prompts-too-long", message, "rollout.max_prompt_tokens"))
        return fitting

    def _record(self, row: dict[str, float]) -> None:
        if failures := reward_failures.read_failures(self.run_dir).total:
            row[reward_failures.METRIC] = failures
        metrics.append_row(self.run_dir, row)
        figures = "  ".join(f"{name} {value:.4g}" for name, value in row.items() if name != "step")
        log.info("step %d  %s", row["step"], figures)


def _refuse_nan(samples: Sequence[Sample]) -> None:
    """A broken model still draws tokens; they would score 0, give no gradient, and pass for a run."""
    if not all(math.isfinite(log_prob) for sample in samples for log_prob in sample.log_probs):
        raise DivergedError("The model's probabilities are NaN", {"entropy": math.nan})


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
