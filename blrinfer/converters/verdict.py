"""Warnings, in plain words, for a result whose loss is severe or was measured on too little data."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from blrinfer.errors import option

# At 2.4 times its perplexity, SmolLM2-1.7B is near chance on a two-choice task. A KL divergence of log 2 doubles the
# perplexity on the dense model's own text.
_SEVERE_RATIO = 2.0
_SEVERE_AGREEMENT = 0.8  # one answer in five has changed, which is as many as a good ImageNet model gets wrong
_SEVERE_ERROR = 0.3  # a signal-to-noise ratio of about 10 dB
# A token's added loss has a spread of about one nat in a damaged model, so this gives the ratio to within about 6%.
_LEAST_TOKENS = 1000
_LEAST_IMAGES = 32  # which gives an agreement near the threshold a standard error of 7 points


def _severe_loss(quality: Mapping[str, Any]) -> str | None:
    """Describe the loss if it is severe."""
    if quality.get("ratio", 1) >= _SEVERE_RATIO:
        return f"the perplexity is {quality['ratio']:.3g} times the dense model's"
    if "tokens" in quality and quality["kl_divergence"] >= math.log(_SEVERE_RATIO):
        return f"the predictions are {quality['kl_divergence']:.2f} nats of KL divergence from the dense model's"
    if quality.get("agreement", 1) <= _SEVERE_AGREEMENT:
        return f"{1 - quality['agreement']:.0%} of the images get another class than the dense model gives them"
    if quality.get("output_error", 0) >= _SEVERE_ERROR:
        return f"the outputs differ from the dense model's by {quality['output_error']:.0%}"
    return None


def _shortage(report: Mapping[str, Any]) -> str | None:
    """Describe what the held-out data lacks, and how to get more."""
    held_out = report.get("held_out", {})
    if "on_calibration" in report:
        return (
            "no inputs were held out, which is too few to tell how much quality was lost; "
            "give example_inputs as a list of 8 batches or more"
        )
    if held_out.get("tokens", math.inf) < _LEAST_TOKENS:
        return (
            f"the held-out text is too short to tell how much quality was lost: {held_out['tokens']} tokens, where "
            f"{_LEAST_TOKENS} are needed. Measure it with blrinfer eval, or use more text, {option('samples')} or "
            f"{option('seq_len')}"
        )
    if held_out.get("images", math.inf) < _LEAST_IMAGES:
        return (
            f"the held-out images are too few to tell how much quality was lost: {held_out['images']}, where "
            f"{_LEAST_IMAGES} are needed. Measure it with blrinfer eval, or give more images"
        )
    return None


def warn_of_quality(report: Mapping[str, Any]) -> None:
    """Warn if a conversion's report shows a severe loss, and if it rests on too little held-out data."""
    if loss := _severe_loss(report.get("held_out") or report.get("on_calibration", {})):
        warnings.warn(f"the loss of quality is severe: {loss}. Expect poor results, or allow more room", stacklevel=2)
    if shortage := _shortage(report):
        warnings.warn(shortage, stacklevel=2)
