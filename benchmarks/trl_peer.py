"""TRL's GRPOTrainer on a frozen run's model, data, reward and recipe: the peer of step.py and race.py.

python benchmarks/trl_peer.py RUN_DIR ACCURACY SETTINGS_AS_JSON    trains until then, and prints each evaluation
"""

import json
import sys
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

from rlrun.embedded.prompts import open_env
from rlrun.store.folder import RunFolder


def chat(problem):
    return [message._asdict() for message in problem.prompt]


class Peer:
    """TRL's trainer, configured from a frozen run."""

    def __init__(self, run_dir, bf16, attention, micro_batch, **options):
        """`options` go to `GRPOConfig`."""
        self.run = run = RunFolder(run_dir).read().run
        self.problems, self.held_out, self.grader = open_env(run_dir)
        algorithm, optim, lora = run.algorithm, run.optim, run.model.lora
        weights = torch.bfloat16 if bf16 and lora.rank else torch.float32  # As in rlrun, what is trained stays fp32.
        config = trl.GRPOConfig(
            output_dir=str(run_dir / "trl"),
            use_cpu=True,
            bf16=bf16,
            model_init_kwargs={"dtype": weights, "attn_implementation": attention},
            gradient_checkpointing=False,  # The name that the older transformers beside vLLM knows too.
            seed=run.run.seed,
            max_steps=run.run.steps * algorithm.minibatches,
            num_generations=algorithm.group_size,
            generation_batch_size=algorithm.samples_per_step,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=algorithm.samples_per_update // micro_batch,
            max_completion_length=run.rollout.max_response_tokens,
            loss_type="dapo",  # The mean over tokens.
            beta=algorithm.kl_beta,
            use_bias_correction_kl=False,
            epsilon=algorithm.clamp_eps_lower,
            optim="adamw_torch_fused",
            learning_rate=optim.lr,
            lr_scheduler_type=optim.schedule,
            adam_beta2=optim.adam_beta2,
            weight_decay=optim.weight_decay,
            max_grad_norm=optim.grad_clip,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        adapters = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
        rows = [{"prompt": chat(problem), "problem": problem.for_reward} for problem in self.problems]
        self.trainer = trl.GRPOTrainer(
            model=run.model.path,
            args=config,
            reward_funcs=self.reward,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=adapters if lora.rank else None,
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        # rlrun's fix, so that a quirk of torch does not decide the race: see `_feed_head_contiguously`.
        head = self.trainer.model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())

    def reward(self, completions, problem, **_):
        return [result.score for result in self.grader.score_all([turn["content"] for (turn,) in completions], problem)]

    def train(self, after_step):
        """Train, calling `after_step` with the number of each finished rollout, until that returns True."""
        updates = self.run.algorithm.minibatches

        class Hook(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step % updates == 0 and after_step(state.global_step // updates):
                    control.should_training_stop = True

        self.trainer.add_callback(Hook)
        self.trainer.train()
        self.grader.close()

    def evaluate(self):
        """Evaluate greedily, in one call of `generate`: TRL's own evaluation would sample, and compute a loss too."""
        model, tokenizer, problems = self.trainer.model, self.trainer.processing_class, self.held_out
        texts = tokenizer.apply_chat_template(list(map(chat, problems)), add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=self.run.rollout.max_response_tokens)
        responses = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        results = self.grader.score_all(responses, [problem.for_reward for problem in problems])
        return sum(result.score for result in results) / len(results)


def main(run_dir, goal, settings):
    torch.set_num_threads(1)
    peer = Peer(Path(run_dir), **json.loads(settings))

    def has_learnt(step):
        if step % peer.run.run.eval_every:
            return False
        accuracy = peer.evaluate()
        print(json.dumps({"step": step, "accuracy": accuracy}), flush=True)
        return accuracy >= float(goal)

    has_learnt(0)
    peer.train(has_learnt)


if __name__ == "__main__":
    main(*sys.argv[1:])
