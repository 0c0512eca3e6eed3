from dyvec_tl.cli import main

raise SystemExit(main())
