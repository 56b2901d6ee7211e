"""Takes the workload through Transformers' plain PyTorch attention: the baseline where vLLM's backends cannot run."""

from typing import Any

import torch
import transformers

from .workload import Answers, Passage, Scores, Workload

PLAIN_PYTORCH: dict[str, Any] = {
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "use_kernels": False,
}
"""For `from_pretrained`, which otherwise picks kernels by what is installed."""


class TransformersRunner:
    """Has the methods of `VllmRunner`. It keeps no cache, so every score comes from one whole forward pass."""

    def __init__(self, arguments: dict[str, Any], workload: Workload) -> None:
        torch.set_grad_enabled(False)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(**arguments, **PLAIN_PYTORCH)
        self._workload, self._answers = workload, Answers()

    def start(self) -> None:
        self._answers.description = f"Transformers in {self._model.dtype}"

    def prefill(self) -> None:
        self._answers.prefill = [self._score(text) for text in self._workload.texts]

    def decode(self) -> None:
        scores = [self._score(passage) for batch in self._workload.endings for passage in batch]
        self._answers.cold = self._answers.cached = scores

    def greedy(self) -> None:
        for opening in self._workload.openings:
            tokens = list(opening)
            for _ in range(self._workload.new_tokens):
                tokens.append(int(self._logprobs(tokens, 1).argmax()))
            self._answers.greedy.append(tokens[len(opening) :])

    def passkeys(self) -> None:
        self._answers.passkeys = [self._score(passage) for passage in self._workload.passkeys]

    def answers(self) -> Answers:
        return self._answers

    def close(self) -> None:
        """The model ends with its process."""

    def _score(self, passage: Passage) -> Scores:
        table = self._logprobs(passage.tokens[:-1], len(passage.tail))
        return Scores(table[range(len(table)), passage.tail].double().numpy(), table.argmax(-1).numpy())

    def _logprobs(self, tokens: list[int], last: int) -> torch.Tensor:
        logits = self._model(torch.tensor([tokens]), use_cache=False, logits_to_keep=last).logits
        return logits[0, -last:].float().log_softmax(-1)
