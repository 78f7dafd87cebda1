"""The gate: whether a model's outputs are close enough to the original's. docs/precision.md has the rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Lengths, Role, Signature, TensorSpec
from attn_runtime.bundle.task import Classification, Embedding, Task
from attn_runtime.inputs import row_count
from attn_runtime.verify.measures import MAX_DB, Tally, align, as_logarithms, decibels

# A part of a sound output can be this much under the whole.
SAMPLE_SLACK_DB, HEAD_SLACK_DB = 10.0, 6.0
GRAPH_SAMPLES = 4  # with this many, a graph gets no slack
MIN_VARIATION_DB = 3.0  # an output that ignores its input scores 0 dB or less
MIN_AGREEMENT, MIN_DECISIONS = 0.9, 20
MAX_UNEQUAL = 0.25
# For logits the threshold limits the KL divergence: to 0.05 at 25 dB. Unlikely tokens make their SNR.
DIVERGENCE_AT_0_DB, LOGITS_SLACK_DB = 16.0, 10.0


@dataclass(frozen=True)
class Case:
    """Samples of one length with the original's outputs, which may be thinned."""

    inputs: Arrays
    expected: Arrays


@dataclass(frozen=True)
class Measures:
    snr_db: float
    variation_snr_db: float | None  # SNR of what changes with the input; None if nothing does
    worst_cosine: float
    max_error: float
    worst_sample_db: float | None = None
    is_logarithmic: bool = False  # the three SNRs are those of log-probabilities


@dataclass(frozen=True)
class Parity:
    outputs: dict[str, Measures] = field(default_factory=dict)
    task: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    failures: tuple[str, ...] = ()
    agreement: dict[str, float] = field(default_factory=dict)  # integer and boolean outputs: the equal share
    margins: dict[str, float] = field(default_factory=dict)  # "OUTPUT/RULE" -> dB over its threshold
    decisions: int = 0  # how many answers the task's agreement counts

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Parity:
        outputs = {name: Measures(**measures) for name, measures in fields["outputs"].items()}
        return cls(**{**fields, "outputs": outputs, "failures": tuple(fields["failures"])})

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def worst_snr_db(self) -> float:
        snrs = (measures.snr_db for measures in self.outputs.values())
        return min(snrs, default=MAX_DB if self.agreement else -MAX_DB)

    @property
    def headroom_db(self) -> float:
        """How far the error could grow before a rule fails. Top-1 counts are too coarse to say."""
        return min((db for rule, db in self.margins.items() if not rule.endswith("/top-1")), default=-MAX_DB)


class _Finding(NamedTuple):
    rule: str
    margin_db: float
    failure: str  # what to say if the margin is too small


def _where(graph: Lengths, tally: Tally) -> str:
    return f" in the graph for length {' x '.join(map(str, graph))}" if len(set(tally.graphs)) > 1 else ""


def _under(rule: str, snr: float, least: float, where: str = "") -> _Finding:
    return _Finding(rule, snr - least, f"has an SNR of {snr:.1f} dB{where}, under {least:g} dB")


def _float_findings(tally: Tally, measures: Measures, min_snr: float) -> Iterator[_Finding]:
    yield _under("all", measures.snr_db, min_snr)
    for graph, (signal, noise, count) in tally.by_graph().items():
        slack = SAMPLE_SLACK_DB / count if count < GRAPH_SAMPLES else 0
        yield _under("graph", decibels(signal, noise), min_snr - slack, _where(graph, tally))
    each, least = list(map(decibels, *tally.by_sample())), min_snr - SAMPLE_SLACK_DB
    ruined = f" on the worst sample ({sum(snr < least for snr in each)} of {len(each)} miss)"
    yield _under("sample", min(each), least, ruined)
    for head, snr in tally.by_head().items():
        yield _under("head", snr, min_snr - HEAD_SLACK_DB, f" in head {head}")
    if (variation := measures.variation_snr_db) is not None:
        said = (
            f"does not follow its input: variation SNR is {variation:.1f} dB, under {MIN_VARIATION_DB:g} dB"
        )
        yield _Finding("variation", variation - MIN_VARIATION_DB, said)


def _unequal(rule: str, count: float, unequal: float, share: float, where: str) -> _Finding:
    allowed = max(share * count, 1)  # one near tie proves nothing
    said = f"differs in {unequal:.0f} of {count:.0f} values{where}; the limit is {int(allowed)}"
    return _Finding(rule, decibels(allowed, unequal), said)


def _discrete_findings(tally: Tally, min_snr: float) -> Iterator[_Finding]:
    # Near ties flip in proportion to the error: a tenth of them at 25 dB, a hundredth at 45.
    share = min((1 - MIN_AGREEMENT) * 10 ** ((25 - min_snr) / 20), MAX_UNEQUAL)
    yield _unequal("equal", *tally.totals, share, "")
    for graph, (count, unequal, _) in tally.by_graph().items():
        if count >= MIN_DECISIONS:
            yield _unequal("equal", count, unequal, 2 * share, _where(graph, tally))
    for count, unequal in zip(*tally.by_sample()):
        if count >= MIN_DECISIONS / 2:
            yield _unequal("equal", count, unequal, 2 * MAX_UNEQUAL, " of one sample")


def divergence_limit(min_snr: float) -> float:
    return float(DIVERGENCE_AT_0_DB * 10 ** (-min_snr / 10))


def _divergence_findings(tally: Tally, min_snr: float) -> tuple[dict[str, float], list[_Finding]]:
    mean, most = float(np.concatenate(tally.divergences).mean()), divergence_limit(min_snr)
    worst = max(float(one.mean()) for one in tally.divergences)
    findings = [
        _Finding(
            rule,
            decibels(limit, max(found, 0)),
            f"has a KL divergence of {found:.3g}{where}, over {limit:.3g}",
        )
        for rule, found, limit, where in (
            ("divergence", mean, most, ""),
            ("sample divergence", worst, most * 10 ** (SAMPLE_SLACK_DB / 10), " on the worst sample"),
        )
    ]
    same = float(tally.same_decisions / tally.decisions)
    return {
        "kl_divergence": max(mean, 0),
        "worst_sample_kl_divergence": max(worst, 0),
        "top_token_agreement": same,
    }, findings


def _task_findings(task: Task, tally: Tally, min_snr: float) -> tuple[dict[str, float], list[_Finding]]:
    if tally.divergences:
        return _divergence_findings(tally, min_snr)
    if isinstance(task, Embedding):
        return {"mean_cosine": sum(tally.cosines) / len(tally.cosines), "min_cosine": min(tally.cosines)}, []
    decides = tally.spec.shape[-1] != 1 or tally.boundary is not None
    if not (isinstance(task, Classification) and decides and tally.decisions):
        return {}, []
    share = float(tally.same_decisions / tally.decisions)
    said = f"has a top-1 agreement of {share:.0%}, under {MIN_AGREEMENT:.0%}"
    finding = _Finding("top-1", decibels(1 - MIN_AGREEMENT, 1 - share), said)
    return {"top1_agreement": share}, [finding] if tally.decisions >= MIN_DECISIONS else []


def _boundary(task: Task, spec: TensorSpec) -> float | None:
    if isinstance(task, Classification) and spec.shape[-1] == 1 and len(task.labels) == 2:
        return 0.5 if task.scoring == "none" else 0.0
    return None


def _measures(tally: Tally) -> Measures:
    worst = min(map(decibels, *tally.by_sample()))
    return Measures(
        decibels(*tally.totals), tally.variation_snr_db(), min(tally.cosines), tally.max_error, worst
    )


def _judged(tally: Tally, logarithms: Tally | None, min_snr: float) -> tuple[Measures, list[_Finding]]:
    """Probabilities are held to the rules twice: as logarithms, which are reported, and as they are."""
    plain = _measures(tally)
    least = min_snr - LOGITS_SLACK_DB if tally.divergences else min_snr
    findings = list(_float_findings(tally, plain, least))
    if logarithms is None:
        return plain, findings
    measures = replace(
        _measures(logarithms), worst_cosine=plain.worst_cosine, max_error=plain.max_error, is_logarithmic=True
    )
    return measures, [
        *_float_findings(logarithms, measures, min_snr),
        *(_Finding("probabilities", one.margin_db, f"{one.failure}, as probabilities") for one in findings),
    ]


def compare(
    signature: Signature,
    task: Task,
    pairs: Iterable[tuple[Case, Arrays]],
    min_snr: float,
    allowances: Mapping[str, float] | None = None,
    is_half: bool = False,
    steps: Mapping[str, float] | None = None,
) -> Parity:
    """Hold each case's actual outputs to every rule, leaving padding out. Checking nothing is a failure.

    `allowances` lowers thresholds by so many dB, under the keys of `Parity.margins`. `is_half` says that
    the file may compute in fp16, where small probabilities vanish. `steps` has those of integer outputs.
    """
    tallies = {spec.name: Tally(spec, _boundary(task, spec)) for spec in signature.outputs}
    logarithms = {
        spec.name: Tally(spec)
        for spec in signature.outputs
        if spec.role in (Role.PROBABILITIES, Role.SIGMOID)
    }
    failures, samples, decisions = [], 0, 0
    for case, actual in pairs:
        samples += row_count(case.inputs)
        graph = signature.graph_for(signature.lengths_of(case.inputs))
        for name, tally in list(tallies.items()):
            try:
                pair = align(signature, tally.spec, case.inputs, case.expected, actual)
                tally.add(graph, pair)
                if name in logarithms:
                    step = (steps or {}).get(name, 0)
                    logarithms[name].add(graph, as_logarithms(pair, tally.spec.role, min_snr, is_half, step))
            except ValueError as problem:
                failures.append(f"{name} {problem}")
                del tallies[name]
    if not samples:
        return Parity(failures=("there are no samples to compare",))

    outputs, agreement = {}, {}
    scores: dict[str, float] = {}
    margins = dict.fromkeys(["comparable"] * len(failures), -MAX_DB)
    for name, tally in tallies.items():
        if tally.is_discrete:
            agreement[name] = 1 - tally.totals[1] / max(tally.totals[0], 1)
            findings = list(_discrete_findings(tally, min_snr))
        else:
            outputs[name], findings = _judged(tally, logarithms.get(name), min_snr)
            if name == task.output:
                scores, more = _task_findings(task, tally, min_snr)
                findings += more
                decisions = int(tally.decisions)
        missed = []
        for rule, margin, failure in findings:
            key = f"{name}/{rule}"
            margins[key] = min(margin, margins.get(key, margin))
            if margin + (allowances or {}).get(key, 0) < 0:
                missed.append(f"{name} {failure}")
        failures += missed[:1]  # the broadest rule comes first, and the others would repeat it
    is_constant = all(tally.variation_snr_db() is None for tally in (*tallies.values(), *logarithms.values()))
    if not failures and allowances is None and is_constant and samples > 1:
        failures.append("the original gives one result for every sample, so they prove nothing")
    return Parity(outputs, scores, samples, tuple(failures), agreement, margins, decisions)
