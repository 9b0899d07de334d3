"""Perplexity, and how far one model's predictions are from another's."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.errors import BlrinferError
from blrinfer.models.examples import Example, outputs_of
from blrinfer.models.layers import check_tokens
from blrinfer.progress import track

_LOGITS_AT_ONCE = 2**26
ROWS_AT_ONCE = 256  # rows of logits that a GPU holds in float32 at one time


@torch.no_grad()
def output_error(model: nn.Module, baseline: nn.Module, examples: Iterable[Example]) -> float:
    """Return the relative L2 error of all the model's floating-point outputs against the baseline's."""
    sums = torch.zeros(2, dtype=torch.float64)
    for example in examples:
        for ours, theirs in zip(outputs_of(model, example), outputs_of(baseline, example), strict=True):
            sums += torch.stack([(ours - theirs).square().sum(), theirs.square().sum()]).cpu()
    if not sums.isfinite().all():
        raise BlrinferError("the outputs are not finite")
    return (sums[0] / sums[1].clamp_min(1e-300)).sqrt().item()


def _standard_error(values: Tensor) -> float:
    """Return the standard error of the mean of [windows, tokens], by window, as its tokens are correlated."""
    samples = values.mean(1) if len(values) > 1 else values[0]
    return (samples.std() / math.sqrt(len(samples))).item() if len(samples) > 1 else 0.0


def _perplexity(loss: float) -> float:
    if loss > 700:
        raise BlrinferError(f"the mean loss is {loss:.0f}, so the perplexity overflows: the model is broken")
    return math.exp(loss)


def _token_metrics(labels: Tensor, logits: Tensor, baseline: Tensor | None = None) -> dict[str, Tensor]:
    """Return each token's loss, KL divergence and agreement. labels: [tokens, 1]; the rest: [tokens, vocabulary]."""
    ours = logits.float().log_softmax(-1)
    metrics = {"loss": -ours.gather(1, labels)[:, 0]}
    if baseline is not None:
        theirs = baseline.to(ours.device).float().log_softmax(-1)
        metrics["baseline_loss"] = -theirs.gather(1, labels)[:, 0]
        metrics["kl"] = torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours)).sum(-1)
        metrics["agreement"] = (ours.argmax(-1) == theirs.argmax(-1)).float()
    return metrics


class Scores:
    """Per-token metrics, gathered a batch of windows at a time."""

    def __init__(self) -> None:
        self.rows: dict[str, list[Tensor]] = {}

    def add(self, tokens: Tensor, logits: Tensor, baseline: Tensor | None = None) -> None:
        """Score a batch. tokens: [windows, length]; logits and baseline: [windows, length, vocabulary]."""
        if baseline is not None and baseline.shape != logits.shape:
            raise BlrinferError(
                f"the baseline has another vocabulary: {baseline.shape[-1]} tokens, and the model {logits.shape[-1]}"
            )
        # On a CPU, temporaries that stay in its cache are several times faster.
        rows = 16 if logits.device.type == "cpu" else ROWS_AT_ONCE
        for window, labels in enumerate(tokens[:, 1:, None].to(logits.device)):
            sides = [side[window, :-1].split(rows) for side in (logits, baseline) if side is not None]
            parts = [_token_metrics(*part) for part in zip(labels.split(rows), *sides, strict=True)]
            for name in parts[0]:
                done = self.rows.setdefault(name, [])
                done.append(torch.cat([part[name] for part in parts]).cpu().double())
                if not done[-1].isfinite().all():
                    raise BlrinferError(f"the {name.replace('_', ' ')} is not finite in window {len(done)}")

    def result(self, processes: ProcessGroup = SINGLE_PROCESS) -> dict[str, float]:
        rows = {
            name: torch.stack(processes.unshard(self.rows.get(name, ())))
            for name in processes.all_gather(list(self.rows))[0]
        }
        loss = rows["loss"]
        perplexity = _perplexity(loss.mean().item())
        result = {
            "perplexity": perplexity,
            "perplexity_standard_error": perplexity * _standard_error(loss),
            "tokens": loss.numel(),
            "windows": len(loss),
        }
        if "kl" in rows:
            baseline = _perplexity(rows["baseline_loss"].mean().item())
            result |= {
                "baseline_perplexity": baseline,
                "ratio": perplexity / baseline,
                "ratio_standard_error": perplexity / baseline * _standard_error(loss - rows["baseline_loss"]),
                "kl_divergence": rows["kl"].mean().item(),
                "top_token_agreement": rows["agreement"].mean().item(),
            }
        return result


def windows_at_once(model: Any, length: int) -> int:
    """Return the batch size at which the logits take a few hundred megabytes."""
    return max(1, _LOGITS_AT_ONCE // (length * model.config.get_text_config().vocab_size))


def logits_of(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens.to(model.device), use_cache=False).logits


@torch.no_grad()
def evaluate(
    model: Any, windows: Tensor, baseline: Any = None, progress: bool = False, processes: ProcessGroup = SINGLE_PROCESS
) -> dict[str, float]:
    """Score every token of windows: [windows, length] but the first of each."""
    for scored in filter(None, (model, baseline)):
        check_tokens(scored, windows)
    scores, batches = Scores(), processes.shard(windows).split(windows_at_once(model, windows.shape[1]))
    for tokens in track(list(filter(len, batches)), "Evaluating", progress):
        scores.add(tokens, logits_of(model, tokens), None if baseline is None else logits_of(baseline, tokens))
    return scores.result(processes)
