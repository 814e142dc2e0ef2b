"""A stand-in for SGLang's HTTP server: it samples with transformers, and takes the weights that slime sends."""

import base64
import json
import os
import pickle
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from sampling import sample

Json = dict[str, Any]


class MultiprocessingSerializer:
    """By value, where SGLang's sends a CUDA handle."""

    @staticmethod
    def serialize(value: object, output_str: bool) -> str:
        return base64.b64encode(pickle.dumps(value)).decode()


def kill_process_tree(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


class Engine:
    def __init__(self, args: Any) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        # Random until slime sends weights, so a parameter that it fails to send spoils the log-probabilities.
        self.model = AutoModelForCausalLM.from_pretrained(args.model_path, dtype=torch.bfloat16).eval()
        for weight in self.model.requires_grad_(False).parameters():
            weight.normal_()
        self.tokenizer = AutoTokenizer.from_pretrained(args.model_path)
        self.random, self.version = torch.Generator().manual_seed(args.random_seed), "0"

    def generate(self, input_ids: list[int], sampling_params: Json, **_: Any) -> Json:
        limit = sampling_params["max_new_tokens"]
        tokens, log_probs = sample(self.model, input_ids, limit, sampling_params, self.random, self.tokenizer.decode)
        counts = {"prompt_tokens": len(input_ids), "completion_tokens": len(tokens), "weight_version": self.version}
        drawn = [[log_prob, token, None] for log_prob, token in zip(log_probs, tokens, strict=True)]
        reason = {"type": "stop" if self.tokenizer.eos_token_id in tokens or len(tokens) < limit else "length"}
        return {
            "text": self.tokenizer.decode(tokens, skip_special_tokens=sampling_params["skip_special_tokens"]),
            "meta_info": {**counts, "finish_reason": reason, "output_token_logprobs": drawn},
        }

    def update_weights_from_tensor(self, serialized_named_tensors: list[str], weight_version: str, **_: Any) -> Json:
        from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

        bucket = FlattenedTensorBucket(**pickle.loads(base64.b64decode(serialized_named_tensors[0])))
        return self._load(bucket.reconstruct_tensors(), weight_version)

    def init_weights_update_group(self, master_address: str, master_port: int, rank_offset: int, **group: Any) -> Json:
        from slime.utils.distributed_utils import init_process_group

        self.group = init_process_group(init_method=f"tcp://{master_address}:{master_port}", rank=rank_offset, **group)
        return {}

    def update_weights_from_distributed(self, weight_version: str, **sent: Any) -> Json:
        kinds = zip(sent["shapes"], sent["dtypes"], strict=True)
        weights = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in kinds]
        for weight in weights:
            self.group.broadcast(weight, 0).wait()
        return self._load(zip(sent["names"], weights, strict=True), weight_version)

    def _load(self, weights: Any, version: str) -> Json:
        state = self.model.state_dict()
        for name, weight in weights:
            state[name].copy_(weight)
        self.version = version
        return {"success": True}


def launch_server(args: Any) -> None:
    """Any other request, such as for health, to pause or to free memory, succeeds and does nothing."""
    engine, lock = Engine(args), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            answer = {"model_path": args.model_path}
            if method := getattr(engine, self.path.strip("/"), None):
                with lock:
                    answer = method(**body)
            text = json.dumps(answer).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST  # noqa: N815

        def log_message(self, *_: Any) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
