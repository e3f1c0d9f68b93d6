"""Steering a patch past a defense that removes what it finds suspicious."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.attacks.optimisers import unit
from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.defenses.defended import Defended

_MARGIN = 1.0  # in logits: how far under the threshold a patch tries to stay
_MOST_PRESSURE = 3.0


def steered(
    ascent: Tensor,
    parameters: Tensor,
    form: Parameterisation,
    renderer: Renderer,
    defended: Defended,
    weight: float,
) -> Tensor:
    """`ascent`, turned away from the defense's `suspicion` as far as that is roused.

    Both directions are brought to one size, so `weight` means the same for every loss and defense.
    """
    parameters = parameters.detach().requires_grad_()
    region = renderer.region(form.picture(parameters)[:3])
    view = renderer.paste(region)
    rgb = view.rgb.requires_grad_()
    logits = defended.suspicion(replace(view, rgb=rgb), renderer.box)
    if logits is None or not logits.requires_grad:
        return ascent
    logits = renderer.on_patch(logits) + _MARGIN
    if not len(logits):
        return ascent
    # One suspicious spot may cost the whole patch, so the worst count as well as the mean.
    costs = functional.softplus(logits)
    worst = costs.topk(-(-len(costs) // 20)).values.mean()
    (at_frame,) = torch.autograd.grad(costs.mean() + worst / 2, rgb)
    (louder,) = torch.autograd.grad(region, parameters, renderer.box.crop(at_frame))
    return turned_away(ascent, louder, weight, worst.detach())


def turned_away(ascent: Tensor, louder: Tensor, weight: Tensor | float, worst: Tensor) -> Tensor:
    """`ascent`, less the gradient of a suspicion whose `worst` part is this far over its aim."""
    pressure = weight * worst.clamp(max=_MOST_PRESSURE) * ascent.abs().mean().clamp(min=1e-9)
    return ascent - pressure * unit(louder.nan_to_num(0, 0, 0))
