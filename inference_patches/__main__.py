from inference_patches.cli import main

raise SystemExit(main())
