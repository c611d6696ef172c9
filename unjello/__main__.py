import sys

from unjello.app.cli.main import main

sys.exit(main())
