"""The time of `netcarve --help`, beside that of starting Python and of importing PyTorch.

python benchmarks/startup.py
"""

import statistics

from measuring import measure

for arguments in (["-c", "pass"], ["-m", "netcarve", "--help"], ["-c", "import torch"]):
    seconds = statistics.median(measure(*arguments).seconds for _ in range(9))
    print(f"python {' '.join(arguments):20} {seconds:.3f} s")
