import sys

from dnnbackend.cli import main

sys.exit(main())
