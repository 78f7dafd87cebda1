from attn_runtime.cli import main

raise SystemExit(main())
