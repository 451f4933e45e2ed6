"""PyTorch's tensors as NumPy arrays. PyTorch gives NumPy neither a parameter nor bfloat16."""

from __future__ import annotations

import sys
from typing import Any

from tpose.core.errors import UsageError
from tpose.core.ml_floats import ML_TYPES, stand_in


def of_tensor(tensor: Any, label: str) -> Any:
    """A NumPy array over a tensor's own memory."""
    torch, name = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    try:
        plain = tensor.detach().resolve_conj().resolve_neg()
        if name not in ML_TYPES:
            return plain.numpy()
        bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
        return plain.view(bits).numpy().view(stand_in(name))
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"{label} is not a dense tensor of a plain type in the host's memory.",
            "Convert it first, as with cpu(), to_dense() or dequantize().",
        ) from error
