import sys

from capped_card.card import CudaCard
from capped_card.stage import main

sys.exit(main(CudaCard()))
