"""Drops an attention mask that hides nothing, or just the future.

Some libraries pass one whenever they are traced, and attention is faster without it.
"""

from collections.abc import Mapping

import attrs
import torch

from dnnbackend.torch.compiler.constants import Constant
from dnnbackend.torch.compiler.recording import Buffer, Call


def without_plain_mask(call: Call, constants: Mapping[Buffer, Constant]) -> Call:
    if call.op.namespace != "aten" or "scaled_dot_product" not in call.op.__name__:
        return call
    name = "attn_mask" if call.argument("attn_mask") else "attn_bias"
    if (mask := call.argument(name)) is None or mask.buffer not in constants:
        return call
    values = mask.of(constants[mask.buffer].tensor)
    if values.dtype == torch.bool:
        kept, hidden = values, ~values
    else:
        kept, hidden = values == 0, values == -torch.inf
    if kept.all():
        return _with_arguments(call, {name: None})
    lengths = [call.argument(each).geometry.shape[-2] for each in ("query", "key")]
    past = kept.new_ones(lengths).tril()
    is_causal = torch.where(past, kept, hidden).all()
    return _with_arguments(call, {name: None, "is_causal": True}) if is_causal else call


def _with_arguments(call: Call, changed: Mapping[str, object]) -> Call:
    arguments, keywords = list(call.arguments), dict(call.keywords)
    for at, each in enumerate(call.op._schema.arguments):
        if each.kwarg_only:
            keywords |= {each.name: changed[each.name]} if each.name in changed else {}
        elif at >= len(arguments):
            arguments.append(changed.get(each.name, each.default_value))
        elif each.name in changed:
            arguments[at] = changed[each.name]
    return attrs.evolve(call, arguments=tuple(arguments), keywords=keywords)
