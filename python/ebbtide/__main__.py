import sys

from ebbtide._command import main

sys.exit(main())
