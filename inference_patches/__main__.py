import os
import sys

if sys.path[0] == os.getcwd():  # which `python -m` put there, and may be a stranger's checkpoint
    del sys.path[0]

from inference_patches.cli import main

raise SystemExit(main())
