"""Makes the chunked `linear_cross_entropy` accumulate in float32, as on the CPU and on CUDA.

On any other device PyTorch sums 16-bit inputs in 16 bits, where the loss of a long batch stalls.
"""

import torch


def apply() -> None:
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)  # Older versions lack it.
    if options is None or not hasattr(options, "_resolve_auto_acc_dtype"):
        return
    resolve = options._resolve_auto_acc_dtype

    def resolve_as_on_cpu(dtype: torch.dtype, device: torch.device | None) -> torch.dtype | None:
        is_ours = device is not None and device.type == "xla"
        chosen: torch.dtype | None = resolve(dtype, torch.device("cpu") if is_ours else device)
        return chosen

    options._resolve_auto_acc_dtype = staticmethod(resolve_as_on_cpu)
