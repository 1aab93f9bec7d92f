from sare_utils.cli.arguments import main

raise SystemExit(main())
