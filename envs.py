"""The flags of inference_patches.envs. `python envs.py` prints them with their current values."""

from inference_patches.envs import *  # noqa: F403
from inference_patches.envs import FLAGS

if __name__ == "__main__":
    for flag in FLAGS:
        print(f"{flag.name}={int(flag.is_on())}\n    {flag.purpose}")
