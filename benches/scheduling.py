"""The default task scheduler beside round-robin, in equal time.

python benches/scheduling.py [--time 60]
"""

import argparse

from common import row
from networks import Network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=int, default=60)
    seconds = parser.parse_args().time
    row("Model", "Round-robin", "Default rule: speed")
    for network in (Network("resnet18"), Network("minilm")):
        builds = {
            rule: ["--db", network.tune(rule, "--time", seconds, "--scheduler", rule)[0]]
            for rule in ("round-robin", "default")
        }
        results, _ = network.race(builds)
        row(
            network.name,
            f"{results['round-robin'][0] * 1e3:.2f} ms",
            f"{results['default'][1]:.2f}",
        )
