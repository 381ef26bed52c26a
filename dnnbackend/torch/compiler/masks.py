"""Drops an attention mask that hides nothing. Some libraries pass one whenever they are traced."""

from collections.abc import Mapping

import attrs
import torch

from dnnbackend.torch.compiler.constants import Constant
from dnnbackend.torch.compiler.recording import Buffer, Call, View, mapped


def without_idle_mask(call: Call, constants: Mapping[Buffer, Constant]) -> Call:
    if call.op.namespace != "aten" or "scaled_dot_product" not in call.op.__name__:
        return call
    mask = call.argument("attn_mask") or call.argument("attn_bias")
    if mask is None or mask.buffer not in constants:
        return call
    values = mask.of(constants[mask.buffer].tensor)
    is_idle = values.all() if values.dtype == torch.bool else not values.any()
    if not is_idle:
        return call
    given = call.arguments, call.keywords
    arguments, keywords = mapped(lambda each: None if each is mask else each, View, given)
    return attrs.evolve(call, arguments=arguments, keywords=keywords)
