"""Checks that every C kernel has to pass."""

import subprocess

import torch
from torch.autograd import forward_ad

from fedweave.models.kernels import compiler

FILLED = """
static float *filled(long count) {
    float *values = malloc(count * sizeof(float));
    for (long i = 0; i < count; i++) values[i] = (i * 37 % 19 - 6) / 9.0f;
    return values;
}
"""


def run_under_sanitizers(name, main, **macros):
    checked = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    defined = [f"-D{key}={text}" for key, text in macros.items()]
    build = [
        "cc",
        *compiler.FLAGS,
        *checked,
        *defined,
        f"-I{compiler.SOURCE_FOLDER}",
        "-o",
        "checked",
        "-",
        "-lm",
    ]
    subprocess.run(build, input=f'#include "{name}.c"{FILLED}{main}', text=True, check=True)
    subprocess.run("./checked", env={"ASAN_OPTIONS": "detect_leaks=0"}, check=True)


def higher_derivatives(layers, maps):
    """What a user's strategy may ask for: a Hessian's product, a batch of gradients, each image's
    own gradient, and a forward-mode derivative."""
    maps = maps.clone().requires_grad_()
    values = [maps, *layers.parameters()]
    first = torch.autograd.grad(layers(maps).sin().mean(), values, create_graph=True)
    second = torch.autograd.grad(sum(grads.square().sum() for grads in first), values)
    two = layers(maps).flatten()[:2]
    batch = torch.autograd.grad(two, values, torch.eye(2).to(two), is_grads_batched=True)
    each = torch.vmap(torch.func.grad(lambda image: layers(image[None]).sin().mean()))(maps)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layers(forward_ad.make_dual(maps, maps.cos()))).tangent
    return [*second, *batch, each, tangent]
