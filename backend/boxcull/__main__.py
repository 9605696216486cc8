import sys

from boxcull.cli import main

sys.exit(main())
