import sys

from jitdnn.cli import main

sys.exit(main())
