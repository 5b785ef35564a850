import sys

from ropekit._cli import main

sys.exit(main())
