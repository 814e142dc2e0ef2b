from rlrun.cli.main import main

raise SystemExit(main())
