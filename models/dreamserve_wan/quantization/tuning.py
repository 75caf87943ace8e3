"""Tries a model's quantised products on the device: refuses what is wrong, takes what is fast, and says if none is."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamserve.choices import choose_once
from dreamserve.errors import StartupError, one_line
from dreamserve.policy import Placement
from dreamserve_wan.quantization import fp8
from dreamserve_wan.quantization.base import QuantizedLinear
from dreamserve_wan.quantization.linears import QUANTIZED
from dreamserve_wan.timing import clearly_fastest, gpu_name, median_seconds

log = logging.getLogger(__name__)


class _Product(NamedTuple):
    precision: str
    rows: int
    inputs: int
    outputs: int


def tune_linears(module: nn.Module, rows: int, placement: Placement) -> dict[str, str]:
    """Before the weights are allocated. `rows` is the tokens of the pass that matters most, over all its branches.

    Returns what belongs in `Model.kernel_choices`, which is nothing unless the module has quantised layers.
    """
    device, layers = placement.device, [layer for layer in module.modules() if isinstance(layer, QuantizedLinear)]
    if not layers or device.type == "meta":
        return {}
    name = gpu_name(device)
    if name:
        products = sorted({_Product(layer.precision, rows, layer.in_features, layer.out_features) for layer in layers})
    else:  # the real shapes would take a CPU minutes
        products = sorted({_Product(layer.precision, 50, 256, 128) for layer in layers})
    in_fp8 = [product for product in products if product.precision == "fp8"]
    in_nvfp4 = [product for product in products if product.precision == "nvfp4"]

    if fault := _probe(in_nvfp4, device, ""):
        remedy = "install a build of torch that was made for this GPU, or use --dtype fp8 or bfloat16"
        raise StartupError(f"nvfp4 {fault}; {remedy}")
    kernels = _working_fp8_kernels(in_fp8, device)
    kernel = kernels[0]
    if name and in_fp8 and len(kernels) > 1:
        kernel = _fastest_fp8_kernel(name, in_fp8, device, kernels)
    for layer in layers:
        if isinstance(layer, fp8.Fp8Linear):
            layer.kernel = kernel

    if not name:
        slow = "on a CPU, where it only shows what the precision does to the actions"
    elif not placement.compile:
        slow = "unless it is compiled; leave out --compile false"
    elif not _beats_bfloat16(name, products, placement, kernel):
        slow = f"on {name}; it saves memory, and otherwise --dtype bfloat16 is the more accurate"
    else:
        slow = ""
    if slow and placement.rank == 0:
        log.warning("%s is no faster than bfloat16 %s", placement.precision, slow)
    return {"fp8": kernel} if in_fp8 else {}


def _working_fp8_kernels(products: list[_Product], device: torch.device) -> list[str]:
    faults = {kernel: _probe(products, device, kernel) for kernel in fp8.KERNELS}
    if all(faults.values()):
        raise StartupError(f"fp8 {faults[fp8.KERNELS[0]]}; use --dtype bfloat16")
    for kernel, fault in faults.items():
        if fault:
            log.info("%s fp8 %s, and is left out", kernel, fault)
    return [kernel for kernel, fault in faults.items() if not fault]


def _probe(products: list[_Product], device: torch.device, kernel: str) -> str | None:
    """What is wrong with these products, if anything."""
    for product in products:
        try:
            x, weight = _operands(product, device)
            layer, expected = _layer(product, weight, kernel), F.linear(x, weight).float()
            error = ((layer(x) - expected).norm() / expected.norm()).item()
        except (RuntimeError, ValueError) as failure:
            return f"cannot run on {device} ({one_line(failure)})"
        if not error < 2 * layer.rounding_error:
            return f"gives wrong products on {device}"
    return None


def _fastest_fp8_kernel(name: str, products: list[_Product], device: torch.device, kernels: list[str]) -> str:
    def measure() -> str:
        return clearly_fastest({kernel: _quantized_seconds(products, device, kernel) for kernel in kernels})

    return choose_once(f"fp8 on {name}, {_describe(products)}", kernels, measure)


def _beats_bfloat16(name: str, products: list[_Product], placement: Placement, kernel: str) -> bool:
    device, precision = placement.device, placement.precision

    def measure() -> str:
        plain = sum(median_seconds(partial(F.linear, *_operands(product, device))) for product in products)
        return clearly_fastest({"bfloat16": plain, precision: _quantized_seconds(products, device, kernel)})

    question = f"{precision} ({kernel}) or bfloat16 on {name}, {_describe(products)}"
    return choose_once(question, [precision, "bfloat16"], measure) == precision


def _describe(products: list[_Product]) -> str:
    return f"{products[0].rows} rows of " + ", ".join(f"{product.inputs} to {product.outputs}" for product in products)


def _quantized_seconds(products: list[_Product], device: torch.device, kernel: str) -> float:
    total = 0.0
    for product in products:
        x, weight = _operands(product, device)
        total += median_seconds(_layer(product, weight, kernel).bare_product(x))
    return total


def _operands(product: _Product, device: torch.device) -> Iterable[Tensor]:
    """The input and the weight. Their rows and groups differ in size, so that a scale in the wrong place shows."""
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    for rows in (product.rows, product.outputs):
        groups = product.inputs // 16
        yield (draw(rows, groups, 16) * draw(rows, groups, 1) * draw(rows, 1, 1)).flatten(1)


def _layer(product: _Product, weight: Tensor, kernel: str) -> QuantizedLinear:
    like = nn.Linear(product.inputs, product.outputs, device="meta", dtype=weight.dtype).requires_grad_(False)
    layer = QUANTIZED[product.precision](like).to_empty(device=weight.device)
    layer.fill(slice(None), weight)
    layer.bias.zero_()
    if isinstance(layer, fp8.Fp8Linear):
        layer.kernel = kernel
    return layer
