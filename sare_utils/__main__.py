from sare_utils.cli import main

raise SystemExit(main())
