"""Writes scikit-learn's copy of the handwritten digits as a CSV file.

Each of the 1,797 rows holds 64 pixels from 0 to 16, then the digit. The data is
"Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998),
from the UCI Machine Learning Repository.
"""

import gzip
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    spec = find_spec("sklearn")
    if spec is None or spec.origin is None:
        sys.exit("scikit-learn is missing: pip install scikit-learn")
    packed = Path(spec.origin).parent / "datasets/data/digits.csv.gz"
    Path(sys.argv[1]).write_bytes(gzip.decompress(packed.read_bytes()))
