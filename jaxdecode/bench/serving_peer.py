"""transformers' batched `generate`, on the same weights, for the serving benchmark."""

import copy
import time
import types
from collections.abc import Sequence

import numpy as np
import torch
import transformers

from jaxdecode.demo.config import MODEL_KEYS
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models.layers import Weights
from jaxdecode.demo.models.llama import HEAD
from jaxdecode.demo.result import Timeline


class Transformers:
    def __init__(self, ours: Model, weights: Weights, use_gpu: bool) -> None:
        transformers.logging.set_verbosity_error()
        if ours.pretrained:
            config = copy.deepcopy(ours.pretrained.checkpoint.config.get_text_config())
        else:
            config = transformers.LlamaConfig(
                **{key: getattr(ours.llama, key) for key in MODEL_KEYS}
            )
        config.bos_token_id = config.eos_token_id = config.pad_token_id = None
        config.tie_word_embeddings = HEAD not in weights
        dtype = ours.config.dtype
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        for name, parameter in model.named_parameters():
            parameter.data.copy_(torch.from_numpy(weights[name].astype(np.float32)))
        self._device = "cuda" if use_gpu and torch.cuda.is_available() else "cpu"
        self._model = model.to(self._device).eval()
        self.device_name = torch.cuda.get_device_name() if self._device == "cuda" else "cpu"
        self.versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
        self._generate([[0]], 2)  # The first call sets up threads and kernels.

    def serve(self, jobs: Sequence[Job], batch_size: int) -> Timeline:
        """Runs each batch until its longest request ends, as `generate` must."""
        timeline = Timeline([], [])
        start = time.perf_counter()
        for first in range(0, len(jobs), batch_size):
            batch = jobs[first : first + batch_size]
            limits = [job.request.max_new_tokens for job in batch]
            tokens, times = self._generate([job.ids for job in batch], max(limits))
            for row, limit in zip(tokens, limits, strict=True):
                timeline.tokens.append(row[:limit])
                timeline.times.append([moment - start for moment in times[:limit]])
        return timeline

    def _generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int
    ) -> tuple[list[list[int]], list[float]]:
        width = max(map(len, prompts))
        ids = torch.tensor(
            [[-1] * (width - len(p)) + list(p) for p in prompts], device=self._device
        )
        times: list[float] = []  # When each step's tokens arrive.
        clock = types.SimpleNamespace(
            put=lambda _: times.append(time.perf_counter()), end=lambda: None
        )
        output = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            streamer=clock,
        )
        return output[:, width:].tolist(), times[1:]  # The prompts are streamed first.
