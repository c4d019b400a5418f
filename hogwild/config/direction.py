"""Whether a metric is better high or low, as far as its name tells."""

import re
from typing import Literal

_HIGH = re.compile(
    r"acc|accuracy|top|topk|match|precision|recall|auc|auroc|auprc|rocauc|m?ap|m?iou|dice|psnr|ssim|fscore"
    r"|rewards?|returns?|success|bleu|rouge.*|meteor|cider|ndcg|hits?|mrr|reciprocal|spearmanr?|pearsonr?|mcc"
)
_LOW = re.compile(r"loss|errors?|err|r?mse|mae|nll|ppl|perplexity|wer|cer")


def usual_mode(metric: str) -> Literal["min", "max"]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric)  # For valAcc; mAP is found as it stands.
    words = set(re.findall(r"[a-z]+", f"{metric} {spaced}".lower()))
    if any(map(_LOW.fullmatch, words)) or ("rank" in words and "reciprocal" not in words):
        return "min"
    numbered = re.search(r"(?<![a-z])(f1|r2|[pr]@\d)", spaced.lower())
    return "max" if numbered or any(map(_HIGH.fullmatch, words)) else "min"
