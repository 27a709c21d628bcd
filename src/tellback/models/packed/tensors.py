"""Moving the host's small arrays to a device, without waiting for that device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    own = torch.from_numpy(np.array(array, order="C"))
    return own.to(device, non_blocking=device.type == "cuda")
