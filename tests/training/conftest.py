import pytest

from tests.support.ranks import on_ranks
from tests.support.training import checkpoint, made_once, read_metrics, train_here


def start_and_train_stock(folder, model, shared, prepare):
    train_here(folder / "start", *model, "training.steps=0", prepare=prepare)
    return train_here(folder, *shared, "experts.backend=megatron", save=False)


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """For some model settings: the overrides that start from shared weights, and stock's curve."""

    def run(*model, steps=3, prepare=None):
        def shared(folder):
            load = f"training.load={checkpoint(folder / 'start', 0)}"
            return (*model, load, f"training.steps={steps}")

        def make(folder):
            ran = on_ranks(1, start_and_train_stock, folder, model, shared(folder), prepare)
            assert ran == [{"SequentialMLP"}]

        folder = made_once(tmp_path_factory, (model, steps, prepare and prepare.__name__), make)
        return shared(folder), read_metrics(folder)

    return run
