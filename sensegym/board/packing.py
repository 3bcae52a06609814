"""Results and certificates as JSON, with per-cluster totals packed, and the checks of what they claim."""

import base64
import lzma
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sensegym.core.records import Episodes
from sensegym.evaluation.hypothesis_test import guaranteed_ratios
from sensegym.evaluation.optimum import optimal_score
from sensegym.evaluation.scoring import RATIOS, SHARES, Result, cluster_ratio, restore_result
from sensegym.evaluation.sweep_certificates import MAX_REASON_LENGTH, Cheapest
from sensegym.stats.bounds import by_cluster, padded_bound
from sensegym.stats.guarantee import refutes

COLUMNS = SHARES["weighted_icv"]
CERTIFICATE_COLUMNS = tuple(dict.fromkeys([*COLUMNS, *SHARES["icv"], *RATIOS["budget"]]))
ADJUSTMENTS = "weighted_icv_adjustments"  # An optional column, from version 3 on. It alone has a sign.
FLAT_SCALE = "weighted_icv_flat_scale"  # One number, beside that column.
OPTIMUM_CONFIDENCE = 1 - 1e-6
GRID_ERROR = 0.01  # Relative: an optimum is computed on a grid.


def pack(totals: np.ndarray, signed: bool = False) -> str:
    """Round the running sum, so that each total is within one step, and their sum within half a step."""
    counts = np.diff(np.rint(np.cumsum(totals)), prepend=0)
    if signed:  # Zigzag encoding: 0, -1, 1, -2 become 0, 1, 2, 3.
        counts = 2 * np.abs(counts) - (counts < 0)
    planes = counts.astype("<u4").view(np.uint8).reshape(-1, 4).T  # The high bytes, mostly 0, lie together.
    return base64.b64encode(lzma.compress(planes.tobytes(), preset=1)).decode()


def unpack(text: str, max_count: int, signed: bool = False) -> np.ndarray:
    decoder = lzma.LZMADecompressor()
    planes = np.frombuffer(decoder.decompress(base64.b64decode(text), 4 * max_count + 1), np.uint8)
    counts = planes.reshape(4, -1).T.copy().view("<u4")[:, 0].astype(float)
    return np.where(counts % 2, -(counts + 1), counts) / 2 if signed else counts


def result_to_json(result: Result, columns: tuple[str, ...] = COLUMNS) -> dict[str, Any]:
    episodes = result.per_episode
    packed = map(pack, by_cluster(episodes.clusters, *(episodes.totals[name] for name in columns)))
    per_cluster: dict[str, Any] = dict(zip(columns, packed, strict=True))
    if "weighted_icv" in episodes.adjustments:
        (adjustments,) = by_cluster(episodes.clusters, episodes.adjustments["weighted_icv"])
        per_cluster[ADJUSTMENTS] = pack(adjustments, signed=True)
        per_cluster[FLAT_SCALE] = episodes.flat_scales["weighted_icv"]
    return result.to_dict() | {"per_cluster": per_cluster}


def result_from_json(
    content: dict[str, Any], max_clusters: int, columns: tuple[str, ...] = COLUMNS
) -> Result:
    """Its `per_episode` has one row per cluster, only these totals, and the weighted ICV's adjustments."""
    fields = dict(content)
    packed = fields.pop("per_cluster")
    if "senses" in columns and "senses" not in packed:  # Before version 3, every sense opened an interval.
        packed = packed | {"senses": packed["intervals"]}
    totals = {name: unpack(packed[name], max_clusters) for name in columns}
    clusters = np.arange(len(totals["steps"]))
    adjustments, flat_scales = {}, {}
    if ADJUSTMENTS in packed:
        adjustments["weighted_icv"] = unpack(packed[ADJUSTMENTS], max_clusters, signed=True)
        flat_scales["weighted_icv"] = float(packed[FLAT_SCALE])
    episodes = Episodes(clusters, clusters, totals, {}, adjustments=adjustments, flat_scales=flat_scales)
    return restore_result(fields, episodes)


def certificate_to_json(cheapest: Cheapest) -> dict[str, Any]:
    result = cheapest.result
    return vars(cheapest) | {"result": result and result_to_json(result, CERTIFICATE_COLUMNS)}


def certificate_from_json(content: dict[str, Any], max_clusters: int) -> Cheapest:
    stored = content["result"]
    result = None if stored is None else result_from_json(stored, max_clusters, CERTIFICATE_COLUMNS)
    return Cheapest(content["scheduler"], content["env"], result, content["reason"])


def contradiction(result: Result) -> str | None:
    """What a stored result claims against its own data, beyond the rounding of `pack`."""
    violated, steps = cluster_ratio(result.per_episode, adjusted=False)
    if not (len(steps) and steps.all() and np.all(violated <= steps + 1)):
        return "its per-episode totals are impossible"
    adjusted, _ = cluster_ratio(result.per_episode)
    if adjusted.sum() != violated.sum():
        return "its per-episode adjustments do not sum to 0"
    if not all(-1 <= scale <= 1 for scale in result.per_episode.flat_scales.values()):
        return f"its {FLAT_SCALE} is outside [-1, 1]"
    step = 1 / steps.sum()
    for label, claimed, counted, slack in (
        ("weighted ICV", result.weighted_icv, violated.sum() * step, step),
        ("upper bound", result.weighted_icv_u95, padded_bound(adjusted, steps), 3 * step * len(steps) ** 0.5),
    ):
        if not abs(claimed - counted) <= slack:
            return f"it claims a {label} of {claimed:.6g}, and its own episodes give {counted:.6g}"
    pairs = [(result.violated_time, result.weighted_icv), (result.icv, result.icv_u95)]
    if result.eventful_icv is not None or result.eventful_icv_u95 is not None:
        pairs.append((result.eventful_icv, result.eventful_icv_u95))  # type: ignore[arg-type]
    if not all(0 <= low <= high + 1e-9 <= 1 + 2e-9 for low, high in pairs):
        return "its shares and bounds are out of order"
    if not all(map(math.isfinite, [result.budget, *result.outcomes.values()])):
        return "its budget or outcomes are not numbers"
    return None


def certificate_contradiction(cheapest: Cheapest, alpha: float) -> str | None:
    """The same for a certificate. Its totals are whole numbers, which `pack` keeps exactly."""
    result, reason = cheapest.result, cheapest.reason
    if result is None:
        plain = isinstance(reason, str) and reason.isprintable() and len(reason) <= MAX_REASON_LENGTH
        return None if plain else "it has neither a certificate nor a reason"
    if fault := contradiction(result):
        return fault
    for name, label in (("budget", "senses per step"), ("icv", "as its ICV")):
        counts, wholes = cluster_ratio(result.per_episode, name)
        if not (wholes.all() and np.all(counts <= wholes)):
            return "its per-episode totals are impossible"
        claimed, counted = getattr(result, name), counts.sum() / wholes.sum()
        if not math.isclose(claimed, counted, abs_tol=1e-9):
            return f"it claims {claimed:.6g} {label}, and its own episodes give {counted:.6g}"
    if not result.certified or refutes(guaranteed_ratios(result.per_episode), alpha):
        return "it claims a certificate that its own result denies"
    return None


def beats_optimum(results: Iterable[Result]) -> str | None:
    """The first result that is significantly better than the best possible one, in words.

    A certificate's is judged at the senses that it took. An episode's end needs no margin. It only cuts an
    interval short, which the optimum is free to do too.
    """
    for result in results:
        budget = result.target_budget or result.budget
        if (optimum := optimal_score(result.env, budget)) is None:
            continue
        if padded_bound(*cluster_ratio(result.per_episode), OPTIMUM_CONFIDENCE) < (1 - GRID_ERROR) * optimum:
            return (
                f"it beats the best possible score: on {result.env} at {budget:.4g} senses per step it has "
                f"{result.weighted_icv:.4f}, and no scheduler can expect less than {optimum:.4f} from its "
                "observations"
            )
    return None
