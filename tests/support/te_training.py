"""The trainer on Transformer Engine's own layers and Adam, on the CPU.

Usage: te_training.py RELEASE RUNS, where RUNS is a JSON list of [folder, *overrides].
"""

import json
import sys
from unittest import mock

from tests.support import te_source


def main(release, runs):
    te_source.load(te_source.Setup(release))
    te_source.run_tes_own_layers()
    from moe_plugin.training import ranks
    from tests.support.training import train_here

    def report(run):
        from moe_plugin.megatron.compat.optimizer_state import member_optimizers

        kinds = {type(module).__name__ for module in run.model[0].modules()}
        kinds |= {type(member.optimizer).__name__ for member in member_optimizers(run.optimizer)}
        print("built", *sorted(kinds))

    with ranks.world(), mock.patch("torch.cuda.is_available", return_value=True):
        for run in runs:
            print("experts on", *train_here(*run, prepare=report))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
