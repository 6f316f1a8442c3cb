from pytest_rig.cli import main

raise SystemExit(main())
