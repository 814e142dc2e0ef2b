"""A plan as text: what will run where, its memory and cost, the findings, and the command."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.filesize import decimal

from rlrun import backends, launch
from rlrun.backends.base import Command
from rlrun.cli import output
from rlrun.cli.views import data
from rlrun.config.layers import Rank
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, note
from rlrun.memory.estimate import Estimate
from rlrun.plan import costs
from rlrun.plan.checks.memory import in_gib, itemised
from rlrun.plan.planner import Plan, PlannedRun
from rlrun.store.job import Job

ALIKE_SHOWN = 4
MEMORY_PARTS_SHOWN = 4


def print_plan(plan: Plan, stream: TextIO, *, with_command: bool, with_all_notes: bool) -> None:
    if len(plan.runs) == 1:
        job = plan.runs[0].job
        so_far = [("so far", _resume_status(plan.runs[0]))] if with_command and plan.runs[0].resume_state.state else []
        output.print_table([*_description(job), *_memory_rows(plan.runs), *_economy(plan), *so_far], stream)
    elif plan.runs:
        _print_sweep(plan, stream)
    if findings := plan.all_findings():
        print(file=stream)
        routine = [] if with_all_notes else [finding for finding in findings if _is_routine(finding, plan)]
        folded = dict.fromkeys(routine if len(routine) > 1 else ())
        print_findings([finding for finding in findings if finding not in folded], stream)
        if folded:
            counts = Counter(finding.code for finding in folded)
            codes = ", ".join(code if times == 1 else f"{code} ({times})" for code, times in counts.items())
            output.print_findings([note("routine", f"--notes shows {len(folded):,} more: {codes}.")], stream)
    if with_command:
        command = list(command_lines(plan.runs[0].job.command)) if len(plan.runs) == 1 else []
        for lines in filter(None, [command, launch.preview(plan.to_train())]):
            print("", *(f"  {line}".rstrip() for line in lines), sep="\n", file=stream)


def _is_routine(finding: Finding, plan: Plan) -> bool:
    """Tell whether a note comes with every run of this backend and these presets, and asks for no decision."""
    if finding.level == "note" and finding.code == "ignored-key":
        origins = (plan.runs[0].composed.settings.origins.get(key) for key in finding.keys)
        return all(origin and origin.rank == Rank.PACKAGED for origin in origins)
    return finding.level == "note" and (finding.is_difference or finding.code in ("will-download", "offload"))


def print_findings(findings: Sequence[Finding], stream: TextIO) -> None:
    """Print findings, but only the first few of those that the points of a sweep repeat with other numbers."""
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.level, finding.code, finding.keys].append(finding)
    for (level, code, keys), group in alike.items():
        if len(group) > ALIKE_SHOWN + 1:
            # It has no fix, since each of the findings that it stands for may need another.
            rest = Finding(level, code, keys, f"And {len(group) - ALIKE_SHOWN:,} more like these; --json has them all.")
            group[ALIKE_SHOWN:] = [rest]
        output.print_findings(group, stream)


def varied_headings(runs: Sequence[PlannedRun]) -> list[str]:
    full = [axis.key for axis in runs[0].varied]
    short = [key.rpartition(".")[2] for key in full]
    return short if len({*short, "id", "steps", "reward"}) == len(short) + 3 else full


def varied_cells(run: PlannedRun) -> list[str]:
    return [format_value(axis.value) for axis in run.varied]


def command_lines(command: Command) -> Iterator[str]:
    """Format the command for a shell, with each flag beside its values."""
    if command.how_to_start:
        yield f"# {command.how_to_start}"
    yield f"cd {shlex.quote(command.directory)}"
    if command.variables:
        yield from _folded(["export", *(f"{name}={shlex.quote(value)}" for name, value in command.variables.items())])
    start = [shlex.quote(word) for word in (*command.runner, command.entrypoint)]
    yield from _folded([*start, *(shlex.join(argument.words) for argument in command.arguments)])


def _folded(pieces: Sequence[str]) -> Iterator[str]:
    line, room = pieces[0], output.width() - 4
    for piece in pieces[1:]:
        if len(line) + 1 + len(piece) > room:
            yield f"{line} \\"
            line = f"  {piece}"
        else:
            line += f" {piece}"
    yield line


def _print_sweep(plan: Plan, stream: TextIO) -> None:
    runs = plan.runs
    title = f"Sweep {plan.sweep.id}" if plan.sweep else "A sweep"
    print(f"{title}: {len(runs):,} runs, in {output.short_path(runs[0].job.directory.parent)}", file=stream)
    updates = [_updates(run.job) for run in runs]
    optional = [
        ("updates", updates if len(set(updates)) > 1 else []),
        ("so far", [_resume_status(run) for run in runs]),
        ("", [_worst_level(run) for run in runs]),
    ]
    rows = [["id", *varied_headings(runs)], *([run.job.id, *varied_cells(run)] for run in runs)]
    for heading, cells in optional:
        if any(cells):
            rows = [[*row, cell] for row, cell in zip(rows, [heading, *cells], strict=True)]
    output.print_table(rows, stream, indent="  ")
    shared = set.intersection(*(set(_description(run.job)) for run in runs))
    print(file=stream)
    common = [line for line in _description(runs[0].job) if line in shared]
    output.print_table([*common, *_memory_rows(runs), *_economy(plan), _work(plan)], stream)


def _resume_status(run: PlannedRun) -> str:
    action, state, saved = run.resume_state
    if state is None:
        return ""
    if action == "skip" and state == "stopped":
        return f"stopped at step {saved}"
    if action == "skip":
        return "queued" if state == "pending" else state
    if saved and action != "start":
        return f"{state}: resumes after step {saved}"
    return state if state == "pending" else f"{state}: starts again"


def _work(plan: Plan) -> tuple[str, str]:
    """Describe what a launch would train."""
    actions = Counter(run.resume_state.action for run in plan.runs)
    left = plan.costs()
    summary = f"{len(left):,} of {count(len(plan.runs), 'run')}"
    if details := [f"{actions[action]:,} to {action}" for action in ("resume", "retry") if actions[action]]:
        summary += f" ({', '.join(details)})"
    if left and all(cost.gpu_hours for cost in left):
        summary += f", asking for {costs.in_words(left)}; more if they meet their time limit"
    return "to train", summary


def _economy(plan: Plan) -> Iterator[tuple[str, str]]:
    sweep = plan.limits
    if halving := sweep and sweep.halving:
        rounds = [f"{size:,} to step {step:,}" for size, step in zip(halving.sizes, halving.rounds, strict=True)]
        rounds[0] = rounds[0].replace(" ", " settings ", 1)
        share = halving.steps_after(0) / halving.rounds[-1]
        yield "halving", f"{', then '.join(rounds)}, by eval_reward: {share:.0%} of the steps"
    if sweep and sweep.gpu_hours:
        spent = f", of which {costs.in_figures(sweep.spent)} are spent" if sweep.spent else ""
        yield "budget", f"{sweep.gpu_hours:g} GPU-hours{spent}"
    left = [run for run in plan.runs if run.resume_state.action != "skip"]
    if known := [run for run in left if run.expected_gpu_hours]:
        hours = costs.in_figures(sum(run.expected_gpu_hours or 0 for run in known))
        earlier = count(sum(rate.runs for rate in {run.rate for run in known} if rate), "earlier run")
        part = f" for {len(known):,} of the {len(left):,} runs" if len(known) < len(left) else ""
        yield "expected", f"about {hours} GPU-hours{part}, going by {earlier} of the same shape"


def _sampling(job: Job) -> Iterator[tuple[str, str]]:
    run, rollout = job.run, job.run.rollout
    has_turns = bool(run.env.agents)
    tokens = {"prompt": rollout.max_prompt_tokens, "turn" if has_turns else "response": rollout.max_response_tokens}
    limits = [f"{limit:,} a {what}" for what, limit in tokens.items() if limit]
    total = rollout.episode_tokens if has_turns else rollout.max_total_tokens
    limits += [f"{total:,} in all" + (f", in {count(rollout.max_turns, 'turn')}" if has_turns else "")] if total else []
    notes = [f"up to {', '.join(limits)}"] if limits else []
    notes += [] if rollout.thinking is None else [f"thinking {'on' if rollout.thinking else 'off'}"]
    notes += [f"stop at {format_value(rollout.stop)}"] if rollout.stop else []
    if notes:
        yield "tokens", "; ".join(notes)
    cell = backends.get(run.backend.name).support_of(run)["rollout.eval_samples"]
    if (run.run.eval_every or run.evaluates_only) and (run.env.is_portable or cell.level == "exact"):
        ways = run.eval_sampling or {"": (rollout.eval_samples, rollout.eval_temperature)}
        nucleus = _nucleus(rollout.eval_top_p, rollout.top_k)
        each = {
            name: f"{count(samples, 'sample')} a prompt, " + (f"at temperature {heat:g}{nucleus}" if heat else "greedy")
            for name, (samples, heat) in ways.items()
        }
        alike = set(each.values())
        yield "held out", alike.pop() if len(alike) == 1 else "; ".join(f"{name}: {way}" for name, way in each.items())


def _nucleus(top_p: float, top_k: int | None) -> str:
    return (f", top-p {top_p:g}" if top_p < 1 else "") + (f", top-k {top_k}" if top_k else "")


def _parent_description(job: Job) -> list[tuple[str, str]]:
    parent = job.parent
    if parent is None:
        return []
    role = "; they are the KL reference" if job.run.algorithm.uses_reference else ""
    weights = f"the weights of {parent.reference} ({parent.name})"
    return [("from", weights if job.run.evaluates_only else f"{weights}{role}; a new optimiser")]


def _description(job: Job) -> list[tuple[str, str]]:
    run, algorithm, optim = job.run, job.run.algorithm, job.run.optim
    tuning = f"LoRA rank {run.model.lora.rank}" if run.model.lora.rank else "all weights"
    title = backends.get(run.backend.name).title
    words = ["your", title, run.installed.version] if run.installed else [title, run.backend.version]
    trainer = " ".join(filter(None, words))
    samples = f"{count(algorithm.prompts_per_step, 'prompt')} x {count(algorithm.group_size, 'sample')}"
    updates = (
        f"{count(algorithm.updates_per_step, 'update')} a rollout, of {count(algorithm.samples_per_update, 'sample')}"
    )
    clamp = f"ratio clamped to [{1 - algorithm.clamp_eps_lower:g}, {1 + algorithm.clamp_eps_upper:g}]"
    terms = f"KL beta {algorithm.kl_beta:g}, {algorithm.loss_aggregation}"
    intervals = {"evaluate": run.run.eval_every, "save": run.run.save_every, "restart": run.run.exit_every}
    total = count(job.facts.steps, "rollout")
    if run.run.epochs and not job.facts.steps:
        total = count(run.run.epochs, "epoch")
    length = [total, *(f"{verb} every {n}" for verb, n in intervals.items() if n)]
    model = (run.model.path or run.model.name) + ("" if run.evaluates_only else f" ({tuning})")
    rows = [
        ("run", f"{job.name}  ({output.short_path(job.directory)})"),
        ("evaluates" if run.evaluates_only else "trains", f"{model} on {run.env.name}, with {trainer}"),
        *_parent_description(job),
        *data.description(job),
        ("where", f"{_hardware(run)}; launcher {run.launcher.name}"),
    ]
    if run.evaluates_only:
        return [*rows, *_sampling(job), ("samples", _sample_log(job))]
    return [
        *rows,
        (
            "rollout",
            f"{samples} at temperature {run.rollout.temperature:g}{_nucleus(run.rollout.top_p, run.rollout.top_k)}",
        ),
        *_sampling(job),
        ("updates", f"{updates}; lr {optim.lr:g}, {optim.schedule}"),
        *_baseline_description(run),
        ("loss", _native(run, "algorithm.policy_loss") or f"{algorithm.policy_loss}, {clamp}, {terms}"),
        ("length", ", ".join(length)),
        *([("stop if", "; or ".join(run.run.stop_if))] if run.run.stop_if else []),
        ("samples", _sample_log(job)),
    ]


def _sample_log(job: Job) -> str:
    run, keep = job.run, job.run.run.save_samples
    if keep == 0 or not job.command.logs_samples:
        return "none are kept" if keep == 0 else "none are kept, as rlrun cannot see this trainer's"
    kept = [] if run.evaluates_only else [f"{'all groups' if keep == 'all' else count(keep, 'group')} a step"]
    size = costs.sample_log_bytes(job)
    more = ", and more for the groups that are dropped" if keep == "all" and run.algorithm.dynamic_sampling else ""
    return " and ".join([*kept, "all held-out ones"]) + (
        f"; up to about {decimal(size, precision=0)}{more}" if size else ""
    )


def _baseline_description(run: Run) -> list[tuple[str, str]]:
    if run.algorithm.compares_within_groups:
        return []
    usual = {"batch_mean": "the mean of the rollout's tokens", "critic": "a critic, which is trained too"}
    return [("baseline", _native(run, "algorithm.baseline") or usual.get(run.algorithm.baseline, "native"))]


def _native(run: Run, key: str) -> str | None:
    """Name what really runs where native keys decide."""
    given = backends.get(run.backend.name).native_algorithm(run, key)
    keys = ", ".join(f"{name}={format_value(value)}" for name, value in given.items())
    return f"{keys} (native, not portable)" if given else None


def _hardware(run: Run) -> str:
    hardware, parallel = run.hardware, run.model.parallel
    if not hardware.gpus:
        return "the CPU"
    gpus = f"{count(hardware.nodes, 'node')} x {hardware.gpus_per_node} {(hardware.gpu or 'gpu').upper()}"
    gpus += f" ({run.rollout.separate_gpus} only generate)" if run.rollout.separate_gpus else ""
    gpus += f" ({hardware.reserved_gpus} reserved)" if hardware.reserved_gpus else ""
    replicas, spare = divmod(run.training_gpus, parallel.gpus_per_replica)
    if run.training_gpus <= 1 or spare:
        return gpus
    sizes = {"tensor": parallel.tensor, "pipeline": parallel.pipeline, "context": parallel.context, "data": replicas}
    return f"{gpus}, as " + " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)


def _updates(job: Job) -> str:
    return f"{job.facts.steps} x {job.run.algorithm.updates_per_step}"


def _worst_level(run: PlannedRun) -> str:
    return next((finding.level for finding in run.findings if finding.level != "note"), "")


def _memory_rows(runs: Sequence[PlannedRun]) -> Iterator[tuple[str, str]]:
    """Describe the memory estimate and the cost. A sweep shows the estimate of the run that needs most."""
    if estimated := [(run.memory, run) for run in runs if run.memory]:
        found, run = max(estimated, key=lambda pair: (max(pair[0].loads.values(), default=0), _peak(pair[0])))
        lines = list(_memory_lines(found, on_cpu=not run.job.run.hardware.gpus))
        which = f", for the fullest run, {run.job.id}" if any(other != found for other, _ in estimated) else ""
        rough = "" if found.is_counted_exactly else "rough "
        yield "memory", f"{rough}estimate in GiB{which}: {lines[0]}"
        yield from (("", line) for line in lines[1:])
    elif all(run.job.run.hardware.gpus and not run.job.run.model.architecture for run in runs):
        yield "memory", "no estimate: no config.json on this machine gives the model's shape"
    if len(runs) == 1 and runs[0].cost.gpu_hours:
        yield "cost", f"asks for {costs.in_words([runs[0].cost])}; more if it meets its time limit"


def _peak(found: Estimate) -> int:
    return max(found.training_bytes, found.generating_bytes)


def _memory_lines(found: Estimate, *, on_cpu: bool) -> Iterator[str]:
    checkpoint = f"{in_gib(found.checkpoint_bytes)} a checkpoint"
    if on_cpu:
        yield f"{in_gib(found.host_bytes)} of RAM, {checkpoint}"
        return
    capacity = f" of {in_gib(found.capacity)}" if found.capacity else ""
    host = f"{in_gib(found.host_bytes)} or more of RAM a node, " if found.host_bytes else ""
    yield f"{in_gib(_peak(found))}{capacity} a GPU, {host}{checkpoint}"
    yield f"training {in_gib(found.training_bytes)}: {itemised(found.training, MEMORY_PARTS_SHOWN)}"
    yield f"generating {in_gib(found.generating_bytes)}: {itemised(found.generating, MEMORY_PARTS_SHOWN)}"
