"""The driver and the cards."""

from collections import Counter
from collections.abc import Sequence

from inference_patches.runtime import inventory
from inference_patches.runtime.devices import VOLTA
from inference_patches.runtime.inventory import Gpu
from inference_patches.serving.doctor.diagnosis import Diagnosis

_VOLTA_DRIVERS = "A V100 needs NVIDIA's proprietary driver, of a release from 525 to 580."


def check_driver(diagnosis: Diagnosis) -> None:
    driver = inventory.driver()
    if isinstance(driver, str):
        message = f"The NVIDIA driver does not answer ({driver}). {_VOLTA_DRIVERS}"
        diagnosis.note("driver", "warning", message)
        return
    described = "{}, for CUDA {}.{}".format(driver.version, *driver.cuda)
    if driver.cuda < (12, 0):
        diagnosis.note("driver", "fault", f"{described}, is too old. {_VOLTA_DRIVERS}")
    elif not driver.cards:
        diagnosis.note("driver", "warning", f"{described}, drives no card. {_VOLTA_DRIVERS}")
    else:
        diagnosis.note("driver", "ok", described)


def check_cards(diagnosis: Diagnosis, gpus: Sequence[Gpu]) -> None:
    kinds = Counter(f"{gpu.name} of {gpu.total_bytes / 2**30:.1f} GiB" for gpu in gpus)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    capabilities = {gpu.capability for gpu in gpus}
    if not gpus:
        diagnosis.note(
            "cards",
            "warning",
            "No GPU found: the same server, hooks and packed weights run on the PyTorch "
            "references, slowly. No kernel runs. If there is one, check CUDA_VISIBLE_DEVICES.",
        )
    elif max(capabilities) < VOLTA:
        diagnosis.note("cards", "fault", f"{listed}: the kernels need a V100 or newer.")
    elif len(capabilities) > 1 and "tensor_parallel_size" not in diagnosis.given:
        message = f"{listed} are of different kinds. Choose the V100s with CUDA_VISIBLE_DEVICES."
        diagnosis.note("cards", "fault", message)
    elif VOLTA not in capabilities:
        message = f"{listed}: not V100s. Our kernels run here too, but are tuned for Volta."
        diagnosis.note("cards", "warning", message)
    else:
        diagnosis.note("cards", "ok", listed)
