"""Launches every kernel on every case, for compute-sanitizer. docs/kernels.md has the commands."""

import torch

from drgrpo.bench.workloads import qwen_shaped_config
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import needed_variants
from drgrpo_kernels import attention, library
from drgrpo_kernels.verify.case import Draw, cases

QWEN = Shape.of(qwen_shaped_config())

if __name__ == "__main__":
    card = library.card()
    for variant in [
        *needed_variants(QWEN, card.architecture),
        *attention.variants(4, 2, 128, True),
    ]:
        for case in cases(variant, card.multiprocessors):
            # Made on the CPU, so that only our kernels run under the tool.
            arguments = case.arguments(Draw(0, "cpu"))
            case.op(*(x.cuda() if torch.is_tensor(x) else x for x in arguments))
            torch.cuda.synchronize()
            print(variant.kernel, case.name, flush=True)
