"""Whether a metric is better high or low, as far as its name tells."""

import re
from typing import Literal

_HIGH = re.compile(
    r"acc|accuracy|top|topk|match|precision|recall|auc|auroc|auprc|rocauc|m?ap|m?iou|dice|psnr|ssim"
    r"|rewards?|returns?|success|bleu|rouge.*|meteor|cider|ndcg|hits?|mrr|reciprocal|spearmanr?|pearsonr?|mcc"
)
_LETTERED = re.compile(r"(?<![a-z])(f[-_]?(\d|score|measure|beta)|r[-_]?(\d|squared)|[pr](@|_at_)\d)")
_LOW = re.compile(r"loss|errors?|err|r?mse|mae|nll|ppl|perplexity|wer|cer|penalty|dist|distance")


def usual_mode(metric: str) -> Literal["min", "max"]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric)  # For valAcc; mAP is found as it stands.
    words = set(re.findall(r"[a-z]+", f"{metric} {spaced}".lower()))
    is_rank = metric.lower().endswith("rank") and "reciprocal" not in words
    if is_rank or any(map(_LOW.fullmatch, words)):
        return "min"
    return "max" if _LETTERED.search(spaced.lower()) or any(map(_HIGH.fullmatch, words)) else "min"
