import sys

from vkaccel.cli import main

sys.exit(main())
