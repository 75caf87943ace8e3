"""Seconds a chunk, calculated from the counted work and a GPU's published rates. Good to about a quarter."""

from dataclasses import asdict, dataclass
from statistics import mean

from dreamserve.robot import Robot
from dreamserve.runner.dry_run import Product, Work
from dreamserve.runner.known_gpus import KNOWN_GPUS, KnownGpu, find_gpu
from dreamserve.runner.plan import Plan

ERROR = 0.25
_CONVOLUTION_SHARE = 0.5  # of the rate on a large product: assumed, for a few hundredths of the work
# How often the kernels around a product move its activations again, as counted for compiled transformer layers
# (`make check-traffic`) and for convolutions that are not compiled. Attention lies between linear layers.
_CROSSINGS = {"linear": 2, "attention": 0, "convolution": 3}
_NEGLIGIBLE = 0.001  # of the work: so little may be in a precision that has no rate


@dataclass(frozen=True)
class Estimate:
    """The time that the GPU is busy. Launching the work, and the front end, come on top."""

    seconds_per_chunk: float  # the mean of the counted calls
    longest_call_seconds: float
    parts: dict[str, float]  # of the mean: linear, attention, convolution, and the traffic between them


class NoEstimate(Exception):
    """Its text says why any figure would mislead."""


def rated_gpu(plan: Plan, attention: str) -> KnownGpu:
    """The plan's GPU, if its rates apply. Ask before counting the work, which takes seconds."""
    gpu = find_gpu(plan.machine.name)
    if gpu is None:
        raise NoEstimate(f"no rates are known for {plan.machine.name}; plan --gpu takes {', '.join(KNOWN_GPUS)}")
    if plan.precision not in gpu.linear_tflops:
        raise NoEstimate(f"no rate is known for {plan.precision} on {gpu.device_name}")
    if attention not in gpu.attention_tflops:
        raise NoEstimate(f"no rate is known for --attention {attention} on {gpu.device_name}")
    if not plan.placement.compile:
        raise NoEstimate("it holds only for a compiled model, and one that is not can be several times slower")
    return gpu


def estimate(work: Work | None, plan: Plan, attention: str) -> Estimate:
    gpu = rated_gpu(plan, attention)
    if work is None or not work.tflop_per_call:
        raise NoEstimate("the model's work could not be counted")
    if work.depends_on_values:
        raise NoEstimate("with these settings the model decides its work as it runs; fixed steps get an estimate")

    calls, unrated = [], 0
    for products in work.calls:
        parts = dict.fromkeys((*_CROSSINGS, "traffic"), 0.0)
        for product, count in products.items():
            tflops = _tflops(product, gpu, attention)
            unrated += 0 if tflops else count * product.flops
            arithmetic = product.flops / tflops / 1e12 if tflops else 0
            parts[product.kind] += count * max(arithmetic, product.own_bytes / gpu.bytes_per_second)
            parts["traffic"] += count * traffic_bytes(product) / gpu.bytes_per_second
        calls.append(parts)
    if unrated / len(calls) / 1e12 > _NEGLIGIBLE * work.tflop_per_call:
        raise NoEstimate("part of the model runs in a precision for which no rate is known")

    totals = [sum(parts.values()) for parts in calls]
    if plan.placement.ranks > 1:
        raise NoEstimate(
            f"only one GPU's work is counted. One would take about {mean(totals):.2f} s, and two at least half of that"
        )
    return Estimate(mean(totals), max(totals), {part: mean(parts[part] for parts in calls) for part in calls[0]})


def traffic_bytes(product: Product) -> int:
    """What is moved for this product outside it. Quantising writes about a byte more for each value."""
    return _CROSSINGS[product.kind] * product.activation_bytes + product.quantized_values


def _tflops(product: Product, gpu: KnownGpu, attention: str) -> float | None:
    linear = gpu.linear_tflops.get(product.precision)
    if linear is None or product.kind == "linear":
        return linear
    return gpu.attention_tflops[attention] if product.kind == "attention" else _CONVOLUTION_SHARE * linear


def estimate_figures(estimated: Estimate | NoEstimate) -> dict[str, object]:
    """For JSON. One of the two is None."""
    if isinstance(estimated, NoEstimate):
        return {"estimate": None, "why_no_estimate": str(estimated)}
    return {"estimate": asdict(estimated), "why_no_estimate": None}


def describe_estimate(estimated: Estimate, robot: Robot) -> list[str]:
    which = "with a full cache" if robot.commits else "as the mean over a window"
    parts = ", ".join(
        f"{part} {seconds / estimated.seconds_per_chunk:.0%}" for part, seconds in estimated.parts.items()
    )
    return [
        f"estimate: {estimated.seconds_per_chunk:.2f} s a chunk, {which} ({parts})",
        "  not measured: the GPU's time for the counted work at published rates, to about a quarter",
    ]


def judge_motion(estimated: Estimate, robot: Robot, robots_that_fit: int) -> tuple[bool | None, str]:
    """Whether an arm would keep moving, or None if that cannot be said; and the words."""
    if not robot.may_overlap:
        rate = "" if robot.fps else ", and it has no control rate to compare that with"
        return False, f"it stands still during every call, since this model cannot be asked ahead{rate}"
    if not robot.fps:
        return None, "this robot has no control rate; it keeps moving if a call takes at most half of a chunk's time"
    allowed, longest = robot.chunk_seconds / 2, estimated.longest_call_seconds
    reason = f"the longest call, {longest:.2f} s, is {{}} the {allowed:.2f} s of half a chunk"
    if longest > allowed:
        close = longest * (1 - ERROR) <= allowed
        verdict = f"it would {'probably ' * close}stop between chunks: {reason.format('over')}"
    elif robots_that_fit < 2:
        return None, f"{reason.format('within')}, but overlap takes two sessions, which would rebuild on every call"
    else:
        close = longest * (1 + ERROR) > allowed
        verdict = f"it would {'probably ' * close}keep moving, with overlap: {reason.format('within')}"
    return (None, f"{verdict}. That is close, so measure it with bench") if close else (longest <= allowed, verdict)
